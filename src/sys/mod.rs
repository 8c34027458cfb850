//! What the machine and the process provide: memory, threads, the processor's features, settings.

#[cfg(feature = "cudarc")]
pub(crate) mod cache;
pub(crate) mod detect;
pub(crate) mod error;
#[cfg(target_os = "linux")]
pub(crate) mod huge_pages;
#[cfg_attr(target_os = "linux", path = "mapped/linux.rs")]
#[cfg_attr(not(target_os = "linux"), path = "mapped/other.rs")]
pub(crate) mod mapped;
pub(crate) mod memory;
pub(crate) mod plain;
pub(crate) mod pool;
pub(crate) mod settings;
pub(crate) mod vectors;
