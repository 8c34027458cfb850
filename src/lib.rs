//! Describe a quantization format in a few lines, and get fast fused matmul kernels for it.

// Lets the derives' `::nibblesmith` paths work in this crate too.
extern crate self as nibblesmith;

mod epilogue;
mod error;
pub mod formats;
pub mod gguf;
mod scheme;

pub use epilogue::Epilogue;
pub use error::{Error, Result};
pub use half::{bf16, f16};
pub use nibblesmith_macros::{Epilogue, Scheme};
pub use scheme::Scheme;

/// What generated code and the tuner use. Not a stable interface.
#[doc(hidden)]
pub mod internal {
    pub use crate::epilogue::runtime as epilogue;
    pub use crate::scheme::load_u32;
    pub use nibblesmith_dsl::record::Words;
}
