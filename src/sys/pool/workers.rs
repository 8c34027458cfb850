//! Threads that spin briefly after a job, then sleep. A matmul can be over in microseconds,
//! which is less than a work-stealing pool takes to hand it out.

use std::any::Any;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8, AtomicUsize, fence};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::affinity::{Affinity, current_processor};
use super::{Job, Work};

/// Long enough to bridge the gap between two layers of a model.
pub(super) const SPIN: Duration = Duration::from_micros(200);
/// The work that pays for waking one worker. That takes the caller microseconds, and the worker
/// comes tens of them later, with cold caches.
const WAKE: Work = Work(130e3);
/// What the time of earlier jobs counts toward that. More jobs may not follow, and a worker that was woken in vain
/// should cost only a few percent of their time.
const EARLIER: f32 = 0.25;
/// After a pause, even deciding takes a microsecond, so it is done once for this much work.
const DECIDE: Work = Work(40e3);

// The states of a mailbox. Its worker takes an offer, unless the caller withdraws it first.
const EMPTY: u8 = 0;
const OFFERED: u8 = 1;
const TAKEN: u8 = 2;

type Panic = Box<dyn Any + Send>;

pub(super) struct Workers {
    shared: Arc<Shared>,
    handles: Vec<JoinHandle<()>>,
    busy: Apart<AtomicBool>,
    /// The nanoseconds of jobs that `burst` has not been told of. Callers may lose each other's.
    untold: Apart<AtomicUsize>,
    burst: Apart<Mutex<Burst>>,
    /// A fork copies the handles, but not their threads.
    process: u32,
}

/// Alone in a pair of cache lines, so that writing it slows no reader of its neighbours.
#[derive(Default)]
#[repr(align(128))]
struct Apart<T>(T);

#[derive(Default)]
struct Shared {
    /// Whether `panics` has any, which spares the caller its lock.
    panicked: AtomicBool,
    /// What the job's workers panicked with, the earliest first.
    panics: Mutex<Vec<Panic>>,
    stop: AtomicBool,
    /// One for each worker. A worker polls only its own, so a job disturbs none that it leaves out.
    seats: Box<[Seat]>,
}

#[derive(Default)]
struct Seat {
    mailbox: Apart<Mailbox>,
    is_asleep: AtomicBool,
    /// The affinity that the worker gets back when it runs. Its lock orders changes of `is_asleep`.
    affinity: Mutex<Option<Affinity>>,
}

#[derive(Default)]
struct Mailbox {
    state: AtomicU8,
    /// Points to a `Job`, which lives until the state is empty again.
    job: AtomicPtr<()>,
    /// Where the job's caller runs.
    processor: AtomicUsize,
}

/// Jobs that came one after another and found workers asleep. None of them may be worth waking a
/// worker, but together they are, since the worker then stays awake for those that follow.
#[derive(Default)]
struct Burst {
    /// From its first job, or from the last one that woke a worker, to when a job starts a new burst.
    time: Option<Range<Instant>>,
}

impl Burst {
    /// Adds a job that starts `now`, and returns how many of `sleepers` to wake for it.
    fn add(&mut self, job: Work, sleepers: usize, now: Instant) -> usize {
        let start = self.time.take().filter(|time| now < time.end).map_or(now, |time| time.start);
        let earlier = now.duration_since(start).as_nanos() as f32;
        let woken = Work(EARLIER * earlier + job.0).count(WAKE).min(sleepers);
        // A job may take several times its estimate.
        let end = now + SPIN + Duration::from_nanos(8 * job.0.clamp(DECIDE.0, WAKE.0) as u64);
        self.time = Some(if woken == 0 { start } else { now }..end);
        woken
    }
}

impl Workers {
    /// Starts `count` threads; fewer if the system refuses.
    pub fn new(count: usize) -> Self {
        let seats = (0..count).map(|_| Seat::default()).collect();
        let shared = Arc::new(Shared { seats, ..Shared::default() });
        let spawn = |index| {
            let shared = shared.clone();
            thread::Builder::new()
                .name(format!("nibblesmith-{}", index + 1))
                .spawn(move || shared.serve(index))
                .ok()
        };
        Self {
            handles: (0..count).map_while(spawn).collect(),
            shared,
            busy: Apart::default(),
            untold: Apart::default(),
            burst: Apart::default(),
            process: process(),
        }
    }

    pub fn count(&self) -> usize {
        self.handles.len()
    }

    /// How many of the first `wanted` workers are awake, or worth waking for a job of `work`.
    #[inline]
    pub fn available(&self, wanted: usize, work: Work) -> usize {
        // One that sleeps before others that are awake is always worth it, or they would all be left out.
        let is_awake = |seat: &Seat| !seat.is_asleep.load(Relaxed);
        let awake = self.shared.seats[..wanted].iter().rposition(is_awake).map_or(0, |at| at + 1);
        if awake == wanted {
            return wanted;
        }
        let untold = self.untold.0.load(Relaxed).saturating_add(work.0 as usize);
        if untold < DECIDE.0 as usize {
            self.untold.0.store(untold, Relaxed);
            return awake;
        }
        self.untold.0.store(0, Relaxed);
        // A forked child may have copied the lock while another thread held it.
        let Ok(mut burst) = self.burst.0.try_lock() else { return awake };
        awake + burst.add(work, wanted - awake, Instant::now())
    }

    /// Runs `job` on this thread, and on those of the first `count` workers that come in time.
    /// None come while they are busy with another caller, nor in a forked process.
    ///
    /// A panic in the job goes on in the caller, with its own payload, once every worker has left.
    pub fn run(&self, count: usize, job: Job) {
        if self.busy.0.swap(true, Acquire) {
            return job(0);
        }
        let (seats, processor) = (&self.shared.seats[..count], current_processor());
        for Seat { mailbox: Apart(mailbox), .. } in seats {
            mailbox.job.store((&raw const job).cast_mut().cast(), Relaxed);
            mailbox.processor.store(processor.unwrap_or_default(), Relaxed);
            mailbox.state.store(OFFERED, Release);
        }
        let own = catch_unwind(AssertUnwindSafe(|| {
            self.wake(seats, processor);
            job(0);
        }));
        let workers = self.close(seats);
        if let Some(panic) = own.err().or(workers) {
            resume_unwind(panic);
        }
    }

    /// Keeps them off the caller's `processor`.
    fn wake(&self, seats: &[Seat], processor: Option<usize>) {
        // With the fence in `sleep`: a worker sees its offer, or is seen to be asleep.
        fence(SeqCst);
        for (index, (seat, handle)) in seats.iter().zip(&self.handles).enumerate() {
            if !seat.is_asleep.load(Relaxed) || self.process != process() {
                continue;
            }
            let mut affinity = lock(&seat.affinity);
            if seat.is_asleep.swap(false, Relaxed) {
                *affinity =
                    processor.and_then(|own| Affinity::narrow(handle, own, [index, seats.len()]));
                drop(affinity);
                handle.thread().unpark();
            }
        }
    }

    /// Ends a job, so that no worker holds it afterwards. Returns the first panic of a worker.
    fn close(&self, seats: &[Seat]) -> Option<Panic> {
        let (Self { shared, busy, .. }, mut spins) = (self, 0);
        for state in seats.iter().map(|seat| &seat.mailbox.0.state) {
            // Workers that wake too late are not waited for.
            if state.load(Relaxed) == OFFERED {
                state.compare_exchange(OFFERED, EMPTY, Relaxed, Relaxed).ok();
            }
            while state.load(Acquire) != EMPTY {
                relax(&mut spins);
            }
        }
        let panicked = shared.panicked.load(Relaxed) && shared.panicked.swap(false, Relaxed);
        let panics = if panicked { std::mem::take(&mut *lock(&shared.panics)) } else { Vec::new() };
        busy.0.store(false, Release);
        panics.into_iter().next()
    }
}

impl Shared {
    fn serve(&self, index: usize) {
        let seat @ Seat { mailbox: Apart(mailbox), .. } = &self.seats[index];
        let (mut idle_since, mut spins) = (Instant::now(), 0);
        while !self.stop.load(Relaxed) {
            if mailbox.state.load(Relaxed) != OFFERED {
                if relax(&mut spins) && idle_since.elapsed() > SPIN {
                    seat.sleep();
                    idle_since = Instant::now();
                }
            } else if mailbox.state.compare_exchange(OFFERED, TAKEN, Acquire, Relaxed).is_ok() {
                // SAFETY: this worker took the offer, so `close` keeps the caller, and with it the
                // job, waiting until it empties its mailbox.
                let job = unsafe { *mailbox.job.load(Relaxed).cast::<Job>() };
                let is_in_the_way = current_processor() == Some(mailbox.processor.load(Relaxed));
                if let Err(panic) = catch_unwind(AssertUnwindSafe(|| job(index + 1))) {
                    lock(&self.panics).push(panic);
                    self.panicked.store(true, Relaxed);
                }
                mailbox.state.store(EMPTY, Release);
                if is_in_the_way {
                    // The next job wakes it on another processor.
                    seat.sleep();
                }
                (idle_since, spins) = (Instant::now(), 0);
            }
        }
    }
}

impl Seat {
    /// Until the next offer.
    fn sleep(&self) {
        self.is_asleep.store(true, Relaxed);
        fence(SeqCst);
        if self.mailbox.0.state.load(Relaxed) != OFFERED {
            thread::park();
        }
        let mut affinity = lock(&self.affinity);
        self.is_asleep.store(false, Relaxed);
        affinity.take().into_iter().for_each(Affinity::restore);
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn process() -> u32 {
    // Only Unix forks, and WebAssembly has no such number.
    if cfg!(unix) { std::process::id() } else { 0 }
}

/// Waits a moment. Now and then it offers the processor to other threads, and says so.
fn relax(spins: &mut u32) -> bool {
    *spins = (*spins + 1) % 512;
    if *spins == 0 {
        thread::yield_now()
    } else {
        std::hint::spin_loop()
    }
    *spins == 0
}

impl Drop for Workers {
    fn drop(&mut self) {
        if self.process != process() {
            return self.handles.drain(..).for_each(std::mem::forget);
        }
        self.shared.stop.store(true, Relaxed);
        for handle in self.handles.drain(..) {
            handle.thread().unpark();
            // Workers catch their jobs' panics, so there is no error to pass on.
            handle.join().ok();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The workers, of 63 asleep, that each of some jobs wakes when they start `gap` apart.
    fn woken(job: f32, gap: Duration) -> Vec<usize> {
        let (mut burst, start) = (Burst::default(), Instant::now());
        (0..8).map(|index| burst.add(Work(job * WAKE.0), 63, start + index * gap)).collect()
    }

    #[test]
    fn workers_are_woken_by_a_long_job_or_by_short_ones_in_a_row() {
        let pause = Duration::from_millis(5);
        assert_eq!(woken(0.9, pause), [0; 8]);
        assert_eq!(woken(0.1, SPIN), [0, 0, 0, 1, 0, 0, 1, 0]);
        assert_eq!(woken(3.5, pause), [3; 8]);
        assert_eq!(woken(1e9, pause), [63; 8]);
    }
}
