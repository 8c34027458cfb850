//! Turns an interrupt into an error, so that what is half written is removed.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, ensure};
use signal_hook::consts::signal;
use signal_hook::flag;

pub struct Interrupt(Arc<AtomicBool>);

impl Interrupt {
    /// For the rest of the process.
    pub fn catch() -> Result<Self> {
        let is_raised = Arc::default();
        for signal in [signal::SIGINT, signal::SIGTERM] {
            flag::register(signal, Arc::clone(&is_raised))?;
        }
        // A limit on the size of files then fails the write, as a full disk does.
        #[cfg(unix)]
        flag::register(signal::SIGXFSZ, Arc::default())?;
        Ok(Self(is_raised))
    }

    pub fn check(&self) -> Result<()> {
        ensure!(!self.0.load(Ordering::Relaxed), "interrupted; no model was written");
        Ok(())
    }
}
