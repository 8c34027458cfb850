//! Tera templates for micro-kernels, and the code that fills them. Not a stable interface.
//!
//! Rust works out every index and range; the templates only spell the result.
#![forbid(unsafe_code)]

pub mod affine;
mod engine;
mod gpu;
mod simd;

pub use gpu::gpu_body;
pub use simd::{Code, conv, library, only_on, source};
