//! From a model to a smaller one. `docs/quantize-models.md` is the manual.
//!
//! | what | module |
//! |---|---|
//! | what a layer's inputs are like | `hessian`, read from a file by `calibration` |
//! | quantizing one matrix | `matrix`, with error `feedback` |
//! | the schemes that a file can hold, and the matrices that get one | `format`, `source` |
//! | choosing a format for each matrix | `sample` measures, and `mix` chooses |
//! | writing the model | `output` |

#![allow(missing_docs, reason = "only this workspace uses it")]

pub mod calibration;
mod feedback;
pub mod format;
mod hessian;
mod matrix;
pub mod mix;
pub mod output;
pub mod sample;
pub mod source;

pub use hessian::Hessian;
pub use matrix::{Errors, quantize, quantize_tensors};
