//! The ways in which a kernel can fail a check.

use std::fmt::{self, Display};

use anyhow::Error;

#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Failure {
    pub kind: FailureKind,
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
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

/// One line. The tuner's database has the whole detail.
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

/// Puts `place` before an error's text. A [`Failure`] keeps its kind.
pub fn within(place: impl Display) -> impl FnOnce(Error) -> Error {
    move |error| match error.downcast::<Failure>() {
        Ok(Failure { kind, detail }) => kind.because(format!("{place}, {detail}")).into(),
        Err(error) => Error::msg(format!("{place}, {error:#}")),
    }
}
