//! What this machine offers.

mod cgroup;
pub mod clock;
mod load;

use std::num::NonZero;
use std::sync::LazyLock;
use std::{fs, thread};

use anyhow::{Result, ensure};
use nibblesmith::internal::{active_isa, default_threads, missing_features};
use nibblesmith_dsl::cpu::variant::Isa;
use sysinfo::System;

pub use self::load::{BUSY_PERCENT, LoadMeter, is_busy};
use super::lists::distinct;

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
    static MEMORY: LazyLock<Option<u64>> = LazyLock::new(|| {
        let mut system = System::new();
        system.refresh_memory();
        let installed = Some(system.total_memory()).filter(|bytes| *bytes > 0);
        installed.into_iter().chain(cgroup::memory_limit()).min()
    });
    *MEMORY
}

/// The processors that this process may use.
pub fn cores() -> usize {
    thread::available_parallelism().map_or(1, NonZero::get)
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

fn cache_kib(index: usize) -> Option<u64> {
    cache_property(index, "size")?.strip_suffix('K')?.parse().ok()
}

fn cache_property(index: usize, name: &str) -> Option<String> {
    let path = format!("/sys/devices/system/cpu/cpu0/cache/index{index}/{name}");
    Some(fs::read_to_string(path).ok()?.trim().into())
}
