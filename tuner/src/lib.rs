//! The tuner behind the `nibblesmith` command. `docs/tuning.md` is its manual.
//!
//! Each module imports only those that are listed before it.

mod base;

mod scheme;

mod problem;

mod source;

mod target;

mod search;

mod db;

mod tune;

mod show;

mod cli;

pub use cli::run;
// For tests, which put broken code into the cache.
pub use target::compiler::cache::write as write_cache_entry;
