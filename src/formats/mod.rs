//! Ready-made schemes. Each is an ordinary declaration, like one of your own.

mod ggml;

pub use ggml::{Iq4Nl, Q4_0, Q4K, Q6K, Q8_0};
