//! What this machine offers.

use std::num::NonZero;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Result, ensure};
use nibblesmith::internal::{active_isa, default_threads, missing_features};
use nibblesmith_dsl::variant::Isa;
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

use crate::cli::distinct;

const BUSY_PERCENT: f32 = 25.0;
/// Two periods of a usual CPU quota.
const PROBE: Duration = Duration::from_millis(200);

/// Why this CPU cannot run `isa`, if it cannot.
pub fn obstacle(isa: Isa) -> Option<String> {
    let missing = missing_features(isa);
    (!missing.is_empty()).then(|| format!("this CPU lacks {}", missing.join(", ")))
}

/// The sets asked for, which must all run here, or else the one that programs would use.
pub fn isas(asked: &[Isa]) -> Result<Vec<Isa>> {
    for isa in asked {
        let obstacle = obstacle(*isa);
        ensure!(obstacle.is_none(), "cannot run {isa}: {}", obstacle.unwrap_or_default());
    }
    Ok(if asked.is_empty() { vec![active_isa()?] } else { distinct(asked.iter().copied()) })
}

/// The counts asked for, or else the one that programs would use.
pub fn threads(asked: &[usize]) -> Result<Vec<usize>> {
    Ok(if asked.is_empty() { vec![default_threads()?] } else { distinct(asked.iter().copied()) })
}

/// The memory that this process may use, in bytes, where the system tells.
pub fn memory() -> Option<u64> {
    let mut system = System::new();
    system.refresh_memory();
    let total = system.cgroup_limits().map_or(system.total_memory(), |limits| limits.total_memory);
    (total > 0).then_some(total)
}

/// Enough MiB of weights that none are still cached when their turn comes again.
pub fn uncached_weight_mib() -> u64 {
    let wanted = (0..8).filter_map(cache_kib).max().map_or(256, |kib| (4 * kib / 1024).max(64));
    wanted.min(memory().map_or(u64::MAX, |bytes| (bytes >> 20) / 4))
}

/// The size of a core's data cache of this level, where the system tells.
pub fn cache_bytes(level: u8) -> Option<u64> {
    let has = |index, name, value: &str| cache_property(index, name).as_deref() == Some(value);
    let is_wanted =
        |&at: &usize| has(at, "level", &level.to_string()) && !has(at, "type", "Instruction");
    let index = (0..8).find(is_wanted)?;
    Some(cache_kib(index)? << 10)
}

/// How much of the processors other programs take, if that is enough to disturb a timing.
pub fn busy_percent() -> Option<f32> {
    let mut system = System::new();
    system.refresh_cpu_usage();
    // Sooner than its minimum, the system would give the same counters again.
    thread::sleep(sysinfo::MINIMUM_CPU_UPDATE_INTERVAL.mul_f32(1.05));
    system.refresh_cpu_usage();
    let is_busy = |percent: &f32| *percent >= BUSY_PERCENT;
    let cores = thread::available_parallelism().map_or(1, NonZero::get);
    // A container's few processors can be full on an idle host.
    let own = || (cores < system.cpus().len()).then(|| denied_percent(cores))?;
    Some(system.global_cpu_usage()).filter(is_busy).or_else(own).filter(is_busy)
}

/// How much of `cores` processors this process does not get when it asks for them all.
fn denied_percent(cores: usize) -> Option<f32> {
    let (mut system, pid) = (System::new(), sysinfo::get_current_pid().ok()?);
    let mut used_ms = || {
        let kind = ProcessRefreshKind::nothing().with_cpu();
        system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, kind);
        Some(system.process(pid)?.accumulated_cpu_time() as f32)
    };
    let (before, start) = (used_ms()?, Instant::now());
    thread::scope(|scope| {
        for _ in 0..cores {
            scope.spawn(|| while start.elapsed() < PROBE {});
        }
    });
    let asked_ms = (cores as u128 * PROBE.as_millis()) as f32;
    Some(100.0 * (1.0 - (used_ms()? - before) / asked_ms))
}

fn cache_kib(index: usize) -> Option<u64> {
    cache_property(index, "size")?.strip_suffix('K')?.parse().ok()
}

fn cache_property(index: usize, name: &str) -> Option<String> {
    let path = format!("/sys/devices/system/cpu/cpu0/cache/index{index}/{name}");
    Some(fs::read_to_string(path).ok()?.trim().into())
}

#[cfg(test)]
#[test]
fn asking_for_more_processors_than_there_are_is_denied() {
    let mut system = System::new();
    system.refresh_cpu_usage();
    assert!(denied_percent(4 * system.cpus().len()).unwrap() >= BUSY_PERCENT);
}
