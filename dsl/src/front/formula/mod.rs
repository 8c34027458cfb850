//! Reads the formulas and tables that both kinds of scheme have.

pub mod attributes;
pub mod errors;
pub mod evaluate;
pub mod expr;
pub mod include;
pub mod resolve;
pub mod scope;
pub mod tables;
