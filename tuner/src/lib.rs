//! The tuner behind the `nibblesmith` command. `docs/tuning.md` is its manual.
//!
//! Each module imports only those that are listed before it.

mod base;

use nibblesmith_schemes as scheme;

mod carried;

mod problem;

mod source;

#[allow(missing_docs, reason = "only benchmarks use what is exported")]
mod target;

mod search;

mod db;

mod tune;

#[allow(missing_docs, reason = "only benchmarks use what is exported")]
mod show;

mod cli;

pub use cli::run;
// For the benchmarks, which draw the same plots and measure the same ceilings.
#[doc(hidden)]
pub use {show::plots, target::roofline};
