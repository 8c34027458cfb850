//! Which code a call runs.

use std::fmt;

use nibblesmith_dsl::gpu;

/// The code that a call runs. It prints as the lock file and the tuner name it, or as `depthwise`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Variant {
    /// `None` for a depthwise convolution, which has nothing to tune.
    pub(super) inner: Option<gpu::Variant>,
    pub(super) tuned: bool,
}

impl Variant {
    /// Whether a lock file chose it, rather than the built-in default.
    pub fn is_tuned(&self) -> bool {
        self.tuned
    }
}

impl fmt::Display for Variant {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&self.inner.map_or("depthwise".into(), |variant| variant.to_string()))
    }
}
