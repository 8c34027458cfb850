//! What the tuner and its worker say to each other, as one line of JSON each.

use std::ffi::OsString;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::candidate::{Code, Failure};
use crate::shape::Shape;

#[derive(Clone, Serialize, Deserialize)]
pub enum Request {
    /// Answered with `Done`.
    SetUpChecks(CheckSetup),
    /// Answered with `Packed`.
    SetUpTiming(TimeSetup),
    /// Answered with `Done`.
    Check { variant: String, code: Code },
    /// Answered with `Microseconds`.
    Time { variant: String, code: Code, m: usize, threads: usize, length: Duration },
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    Done,
    Packed(Footprint),
    Microseconds(f64),
    /// The candidate's fault.
    Failed(Failure),
    /// Nothing that another candidate would escape.
    Error(String),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct CheckSetup {
    pub signature: String,
    /// The greatest depth of the variants to come, which one problem must exceed.
    pub deepest: usize,
    pub threads: Vec<usize>,
    /// Problems to check besides the usual ragged ones.
    pub shapes: Vec<Shape>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct TimeSetup {
    pub signature: String,
    pub n: usize,
    pub k: usize,
    pub tensor: Option<ModelTensor>,
    pub weight_mib: u64,
}

/// A tensor in a built-in format. Of a stack of matrices, the first is used.
#[derive(Clone, Serialize, Deserialize)]
pub struct ModelTensor {
    pub file: OsString,
    pub name: String,
    pub format: String,
    /// Where its bytes start in the file.
    pub offset: u64,
}

/// The weights that calls rotate through.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Footprint {
    pub packed_bytes: usize,
    pub copies: usize,
}
