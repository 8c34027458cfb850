//! Checks kernels against the reference. The tests and `nibblesmith verify` both use it.
//!
//! [`signatures`], [`declarations`], [`weights`] and [`inputs`] draw what is checked, from seeds.
//! [`cpu`] wants the reference's bits. `gpu` has one `Device` trait, and a harness for each operation.

#![allow(missing_docs, reason = "only this workspace uses it")]

pub mod cpu;
pub mod declarations;
mod failure;
#[cfg(feature = "gpu")]
pub mod gpu;
pub mod inputs;
pub mod signatures;
mod testing;
pub mod weights;

pub use failure::{Failure, FailureKind, within};
pub use testing::{report_skip, seeds, skip};
