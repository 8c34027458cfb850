//! Reads the formulas and tables that both kinds of scheme have.

pub mod attributes;
pub mod errors;
pub mod evaluate;
pub mod expr;
pub mod include;
pub mod resolve;
pub mod scope;
pub mod tables;

/// For a block scheme in which weights share the bits of their states.
pub(crate) const TRELLIS: &str = "A trellis is declared as a tensor scheme, whose code is \
                                  `window(ring, end)`; see docs/computed.md";
