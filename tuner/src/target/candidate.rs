//! A variant with code to run, and the ways in which it can fail.

use std::ffi::OsString;

pub use nibblesmith_check::{Failure, FailureKind};
use serde::{Deserialize, Serialize};

use crate::problem::variant::Variant;

#[derive(Clone)]
pub struct Candidate {
    pub variant: Variant,
    /// The hash of the source of its tile alone, so that it does not depend on the batch.
    pub source_hash: String,
    pub compiler: String,
    pub code: Result<Code, Failure>,
}

/// Where a tile's routines are.
#[derive(Clone, Serialize, Deserialize)]
pub enum Code {
    /// In this program.
    Carried,
    /// In the library at this path.
    Library(OsString),
    /// A worker makes them for its GPU, from the variant's name.
    Gpu,
}
