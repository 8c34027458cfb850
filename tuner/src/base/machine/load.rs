//! How much of the processors other programs take while samples are timed.
//!
//! The system counts processor time coarsely, so the meter works in windows of a fifth of a second.
//! A window counts only if the tuner ran nothing in it but itself and one worker.

use std::time::{Duration, Instant};
use std::{env, fs, thread};

use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, System};

use super::{clock, cores};

/// The view `best` has the same figure.
pub const BUSY_PERCENT: f64 = 25.0;
/// Sooner than this, `sysinfo` would give the same counters again.
const WINDOW: Duration = Duration::from_millis(210);
/// An older figure says too little about now.
const STALE: Duration = Duration::from_secs(2);

/// Whether other programs took enough to disturb a timing.
pub fn is_busy(percent: Option<f64>) -> bool {
    percent.is_some_and(|percent| percent >= BUSY_PERCENT)
}

pub struct LoadMeter {
    system: System,
    /// What tests put in place of the measurement.
    assumed: Option<f64>,
    /// The start of the present window, and whether that will count.
    window: (Counters, bool),
    /// The end of the last window that counted, and its percentage.
    latest: Option<(Instant, f64)>,
}

/// A worker's process id, and the threads that it runs kernels on.
pub type Timing = Option<(u32, usize)>;

struct Counters {
    at: Instant,
    pauses: u64,
    timing: Timing,
    /// The processor time of the tuner and the worker.
    own: Duration,
    /// For how long the worker was ready to run and got no processor. Only Linux tells.
    kept_waiting: Duration,
}

impl LoadMeter {
    pub fn new() -> Self {
        let mut system = System::new();
        let window = (Counters::read(&mut system, None), true);
        let assumed = env::var("NIBBLESMITH_TEST_BUSY").ok().and_then(|text| text.parse().ok());
        Self { system, assumed, window, latest: None }
    }

    /// Call it after other processes of the tuner have worked, such as compilers.
    pub fn discard_window(&mut self) {
        self.window.1 = false;
    }

    /// The latest percentage, without waiting. Call it between samples.
    pub fn poll(&mut self, timing: Timing) -> Option<f64> {
        if self.window.0.at.elapsed() >= WINDOW {
            let end = Counters::read(&mut self.system, timing);
            let (start, counts) = &self.window;
            if *counts && (start.pauses, start.timing) == (end.pauses, end.timing) {
                self.latest = Some((end.at, self.percent_between(start, &end)));
            }
            self.window = (end, true);
        }
        self.assumed.or(self.latest.map(|(_, percent)| percent))
    }

    /// A recent percentage, for which it waits if it must and the deadline allows.
    pub fn recent(&mut self, timing: Timing) -> Option<f64> {
        while self.assumed.is_none() && self.latest.is_none_or(|(at, _)| at.elapsed() > STALE) {
            let Ok(left) = clock::time_left() else { break };
            thread::sleep(WINDOW.saturating_sub(self.window.0.at.elapsed()).min(left));
            self.poll(timing);
        }
        self.poll(timing)
    }

    fn percent_between(&self, start: &Counters, end: &Counters) -> f64 {
        let percent = |time: Duration| 100.0 * time.div_duration_f64(end.at - start.at);
        let processors = self.system.cpus().len().max(1);
        let own = percent(end.own.saturating_sub(start.own)) / processors as f64;
        let mut others = f64::from(self.system.global_cpu_usage()) - own;
        // A container's few processors can be full on an idle host. With more threads than
        // processors, though, the worker waits for itself.
        if cores() < processors && end.timing.is_some_and(|(_, threads)| threads <= cores()) {
            others = others.max(percent(end.kept_waiting.saturating_sub(start.kept_waiting)));
        }
        if others.is_nan() { 0.0 } else { others.clamp(0.0, 100.0) }
    }
}

impl Counters {
    fn read(system: &mut System, timing: Timing) -> Self {
        let worker = timing.map(|(id, _)| id);
        let ids = Vec::from_iter(worker.into_iter().chain([std::process::id()]).map(Pid::from_u32));
        system.refresh_cpu_usage();
        let kind = ProcessRefreshKind::nothing().without_tasks().with_cpu();
        system.refresh_processes_specifics(ProcessesToUpdate::Some(&ids), true, kind);
        let own = ids.iter().filter_map(|id| Some(system.process(*id)?.accumulated_cpu_time()));
        let kept_waiting = worker.and_then(|id| {
            let line = fs::read_to_string(format!("/proc/{id}/schedstat")).ok()?;
            line.split(' ').nth(1)?.parse().ok()
        });
        Self {
            at: Instant::now(),
            pauses: clock::pauses(),
            timing,
            own: Duration::from_millis(own.sum()),
            kept_waiting: Duration::from_nanos(kept_waiting.unwrap_or(0)),
        }
    }
}
