//! Tera templates for micro-kernels, and the code that fills them. Not a stable interface.
//!
//! Rust works out every index and range; the templates only spell the result.
#![forbid(unsafe_code)]

pub mod affine;
mod engine;
mod simd;

pub use simd::{library, modules, routines, source};
