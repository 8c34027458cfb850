//! Candidates run in a child process, so that one that crashes or hangs takes nothing with it.

mod checker;
mod child;
mod loader;
mod process;
mod protocol;
mod timer;
mod weights;

pub use child::serve;
pub use process::Worker;
pub use protocol::{CheckSetup, Footprint, GpuSetup, Sample, TimeSetup, as_text};
pub use timer::copies_to_fill;
