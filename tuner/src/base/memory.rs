//! Gives an error, not an abort, for work that needs more memory than there is.

use anyhow::{Result, anyhow, ensure};

use super::machine;
use super::usage::WrongUsage;

/// Like `collect`, but an error where that would abort.
pub fn collect<T>(items: impl ExactSizeIterator<Item = T>) -> Result<Vec<T>> {
    let (mut list, mib) =
        (Vec::new(), items.len().saturating_mul(size_of::<T>()).div_ceil(1 << 20));
    list.try_reserve_exact(items.len())
        .map_err(|_| anyhow!("the system refused {mib} MiB of memory"))?;
    list.extend(items);
    Ok(list)
}

pub fn zeros<T: Clone + Default>(length: usize) -> Result<Vec<T>> {
    collect(std::iter::repeat_n(T::default(), length))
}

/// Refuses at once what would otherwise end in the system killing a process.
pub fn require_memory(what: &str, needed: u64) -> Result<()> {
    let memory = machine::memory().unwrap_or(u64::MAX);
    let (needed_mib, memory_mib) = (needed >> 20, memory >> 20);
    let complaint = format!("{what} needs {needed_mib} MiB, and this machine has {memory_mib}");
    ensure!(needed <= memory, WrongUsage(complaint));
    Ok(())
}
