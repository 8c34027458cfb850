//! A variant with code to run, and the ways in which it can fail.

use std::ffi::OsString;
use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

use crate::problem::variant::Variant;

#[derive(Clone)]
pub struct Candidate {
    pub variant: Variant,
    /// Of the source of its tile alone, so that it does not depend on the batch.
    pub source_hash: String,
    pub compiler: String,
    pub code: Result<Code, Failure>,
}

/// Where a tile's routines are.
#[derive(Clone, Serialize, Deserialize)]
pub enum Code {
    /// In this program.
    Menu,
    /// In the library at this path.
    Library(OsString),
    /// A worker makes them for its GPU, from the variant's name.
    Gpu,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    pub kind: FailureKind,
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum FailureKind {
    Compile,
    Load,
    Wrong,
    Crash,
    Hang,
}

impl FailureKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Compile => "compile",
            Self::Load => "load",
            Self::Wrong => "wrong",
            Self::Crash => "crash",
            Self::Hang => "hang",
        }
    }

    pub fn because(self, detail: impl Display) -> Failure {
        Failure { kind: self, detail: detail.to_string() }
    }
}

/// One line. The database has the whole detail.
impl Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let what = match self.kind {
            FailureKind::Compile => "did not compile",
            FailureKind::Load => "did not load",
            FailureKind::Wrong => "gave a wrong answer",
            FailureKind::Crash => "crashed",
            FailureKind::Hang => "hung",
        };
        write!(f, "{what}: {}", self.detail.lines().next().unwrap_or_default())
    }
}

impl std::error::Error for Failure {}
