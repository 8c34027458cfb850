//! Weights that are not quantized, as GGUF files store some tensors of every model.

use crate::{Scheme, bf16, f16};

/// Plain `f16` weights, in rows of any length.
#[derive(Scheme, Clone, Copy)]
#[scheme(block = 1, value = w)]
#[repr(C)]
pub struct F16 {
    w: f16,
}

/// Plain `bf16` weights, in rows of any length.
#[derive(Scheme, Clone, Copy)]
#[scheme(block = 1, value = w)]
#[repr(C)]
pub struct Bf16 {
    w: bf16,
}

/// Plain `f32` weights, in rows of any length.
#[derive(Scheme, Clone, Copy)]
#[scheme(block = 1, value = w)]
#[repr(C)]
pub struct F32 {
    w: f32,
}
