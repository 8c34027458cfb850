//! What the tuner and its worker say to each other, as one line of JSON each.

use std::time::Duration;

use nibblesmith::gpu::Backend;
use serde::{Deserialize, Serialize};

use crate::problem::convolution::Convolution;
use crate::problem::size::Size;
use crate::scheme::Origin;
use crate::source::checkpoint::ModelTensor;
use crate::target::candidate::{Code, Failure};
use crate::target::gpu::{Cubins, Trial};

#[derive(Clone, Serialize, Deserialize)]
pub enum Request {
    /// Answered with `Done`. From then on, timing is the GPU's.
    OpenGpu(GpuSetup),
    /// Answered with `Done`. It needs no set-up.
    Compile(Cubins, Trial),
    /// Answered with `Done`.
    Attempt(Trial),
    /// Answered with `GigabytesPerSecond`.
    Copy { bytes: usize },
    /// Answered with `Peaks`.
    Peaks,
    /// Answered with `Done`.
    SetUpChecks(CheckSetup),
    /// Answered with `Packed`.
    SetUpTiming(Box<TimeSetup>),
    /// Answered with `Done`.
    Check { variant: String, code: Code },
    /// Answered with `Timed`.
    Time { variant: String, code: Code, m: usize, threads: usize, length: Duration },
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    Done,
    Packed(Footprint),
    Timed(Sample),
    GigabytesPerSecond(f64),
    Peaks(Option<[f64; 2]>),
    /// The candidate's fault.
    Failed(Failure),
    /// Nothing that another candidate would escape.
    Error(String),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct GpuSetup {
    #[serde(with = "as_text")]
    pub backend: Backend,
    pub index: usize,
    pub cubins: Option<Cubins>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct CheckSetup {
    pub signature: String,
    /// The greatest depth of the variants to come, which one problem must exceed.
    pub deepest: usize,
    pub threads: Vec<usize>,
    /// Problems to check besides the usual ragged ones.
    pub sizes: Vec<Size>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct TimeSetup {
    pub signature: String,
    pub n: usize,
    pub k: usize,
    pub conv: Option<Convolution>,
    pub tensor: Option<ModelTensor>,
    /// The tensor scheme whose groups synthetic weights have.
    pub scheme: Option<Origin>,
    pub weight_mib: u64,
}

/// The weights that calls rotate through.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Footprint {
    pub packed_bytes: usize,
    pub copies: usize,
    /// The blocks that share a scale, if the matrix decides that.
    pub repeat: usize,
}

#[derive(Serialize, Deserialize)]
pub struct Sample {
    /// The mean time of a call.
    pub microseconds: f64,
    /// Spent on a variant's first use, which no budget pays for.
    pub preparing: Duration,
}

/// For `#[serde(with)]` on a type that prints and parses.
pub mod as_text {
    use std::fmt::Display;
    use std::str::FromStr;

    use serde::{Deserialize, Deserializer, Serializer, de};

    pub fn serialize<S: Serializer>(value: &impl Display, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(value)
    }

    pub fn deserialize<'a, T: FromStr<Err: Display>, D: Deserializer<'a>>(
        from: D,
    ) -> Result<T, D::Error> {
        String::deserialize(from)?.parse().map_err(de::Error::custom)
    }
}
