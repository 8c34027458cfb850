//! Ready-made schemes. Each is an ordinary declaration, like one of your own.

mod ggml;
mod list;

/// The source of every scheme here, for `nibblesmith explain`.
#[doc(hidden)]
pub const DECLARATIONS: &[&str] = &[include_str!("ggml.rs")];

pub use ggml::{
    Iq4Nl, Iq4Xs, Mxfp4, Nvfp4, Q1_0, Q2_0, Q2K, Q3K, Q4_0, Q4_1, Q4K, Q5_0, Q5_1, Q5K, Q6K, Q8_0,
    Q8_1, Q8K, Tq1_0, Tq2_0,
};
