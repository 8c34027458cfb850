//! Gives an error, not an abort, for work that needs more memory than there is.

use anyhow::{Result, ensure};

use super::machine;
use super::usage::WrongUsage;

/// Refuses at once what would otherwise end in the system killing a process.
pub fn require_memory(what: &str, needed: u64) -> Result<()> {
    let memory = machine::memory().unwrap_or(u64::MAX);
    let (needed_mib, memory_mib) = (needed >> 20, memory >> 20);
    let complaint = format!("{what} needs {needed_mib} MiB, and this machine has {memory_mib}");
    ensure!(needed <= memory, WrongUsage(complaint));
    Ok(())
}
