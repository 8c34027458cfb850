//! What every floor uses: the console, the machine, and small helpers.

pub mod console;
pub mod interrupt;
pub mod lists;
pub mod machine;
pub mod memory;
pub mod statistics;

pub use nibblesmith_schemes::usage;
