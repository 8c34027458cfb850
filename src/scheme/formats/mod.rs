//! Ready-made schemes. Each is an ordinary declaration, like one of your own.

mod bonsai;
mod checkpoints;
mod exl3;
mod floats;
mod ggml;
mod ggml_codebooks;
mod ik;
mod ik_computed;
pub(crate) mod list;

pub use bonsai::{Pq2_0, Ptq1_0};
pub use checkpoints::{
    Awq, BitNet, Bnb4, Bnb4Nested, Fp8Block, Gptq, Grouped, Int8, Int8Grouped, MatMulNBits,
    MatMulNBitsFloatZeros, Mlx, MxE2m1, MxE2m3, MxE3m2, MxE4m3, MxE5m2, Nvfp4Divided, Nvfp4Scaled,
    PackQuantized, PackQuantizedPadded,
};
pub use exl3::{Exl3, Exl3Mcg, Exl3Mul1};
pub use floats::{Bf16, F16, F32};
pub use ggml::{
    Iq4Nl, Iq4Xs, Mxfp4, Nvfp4, Q1_0, Q2_0, Q2K, Q3K, Q4_0, Q4_1, Q4K, Q5_0, Q5_1, Q5K, Q6K, Q8_0,
    Q8_1, Q8K, Tq1_0, Tq2_0,
};
pub use ggml_codebooks::{Iq1M, Iq1S, Iq2S, Iq2Xs, Iq2Xxs, Iq3S, Iq3Xxs};
pub use ik::{Iq2K, Iq2Kl, Iq2Ks, Iq3K, Iq3Ks, Iq4K, Iq4Ks, Iq4Kss, Iq5K, Iq5Ks, Iq6K, Q6_0};
pub use ik_computed::{Iq1Kt, Iq2Kt, Iq3Kt, Iq4Kt};
