//! What `ggml`, `ik`, `bonsai`, `checkpoints` and `exl3` stand for in a kernel's `weights`.
//!
//! `list! { [callback] rest }` expands to `callback! { [names] rest }`.

use nibblesmith_dsl::ir::tensor::Declaration;
use nibblesmith_dsl::same_name;

use crate::TensorScheme;
use crate::scheme::blocks::BlockFormat;

#[doc(hidden)]
#[macro_export]
macro_rules! __ggml_schemes {
    ([$($callback:tt)*] $($rest:tt)*) => {
        $($callback)*! {
            [
                Q1_0, Q2_0, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q8_1, Q2K, Q3K, Q4K, Q5K, Q6K, Q8K,
                Iq4Nl, Iq4Xs, Tq1_0, Tq2_0, Mxfp4, Nvfp4,
                Iq1S, Iq1M, Iq2Xxs, Iq2Xs, Iq2S, Iq3Xxs, Iq3S, F16, Bf16, F32,
            ]
            $($rest)*
        }
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! __ik_schemes {
    ([$($callback:tt)*] $($rest:tt)*) => {
        $($callback)*! {
            [
                Q6_0, Iq2K, Iq3K, Iq4K, Iq5K, Iq6K, Iq2Ks, Iq2Kl, Iq3Ks, Iq4Ks, Iq4Kss, Iq5Ks,
                Iq1Kt, Iq2Kt, Iq3Kt, Iq4Kt,
            ]
            $($rest)*
        }
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! __bonsai_schemes {
    ([$($callback:tt)*] $($rest:tt)*) => {
        $($callback)*! { [Pq2_0, Ptq1_0,] $($rest)* }
    };
}

/// The lists of block schemes, joined.
#[doc(hidden)]
#[macro_export]
macro_rules! __block_schemes {
    ([$($more:ident,)*] @ [$($names:tt)*] [$next:ident $($lists:ident)*] $($rest:tt)*) => {
        $crate::$next! {
            [$crate::__block_schemes] @ [$($names)* $($more,)*] [$($lists)*] $($rest)*
        }
    };
    ([$($more:ident,)*] @ [$($names:tt)*] [] [$($callback:tt)*] $($rest:tt)*) => {
        $($callback)*! { [$($names)* $($more,)*] $($rest)* }
    };
    ($($call:tt)*) => {
        $crate::__block_schemes! { [] @ [] [__ggml_schemes __ik_schemes __bonsai_schemes] $($call)* }
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! __checkpoints_schemes {
    ([$($callback:tt)*] $($rest:tt)*) => {
        $($callback)*! {
            [
                Int8, Int8Grouped, Grouped, Gptq, Awq, MatMulNBits, MatMulNBitsFloatZeros, Mlx,
                PackQuantized, PackQuantizedPadded, Bnb4, Bnb4Nested, BitNet, Fp8Block,
                MxE2m1, MxE2m3, MxE3m2, MxE4m3, MxE5m2, Nvfp4Scaled, Nvfp4Divided,
            ]
            $($rest)*
        }
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! __exl3_schemes {
    ([$($callback:tt)*] $($rest:tt)*) => {
        $($callback)*! { [Exl3, Exl3Mcg, Exl3Mul1,] $($rest)* }
    };
}

macro_rules! block_formats {
    ([$($scheme:ident,)*]) => { [$(BlockFormat::of::<super::$scheme>()),*] };
}

macro_rules! declarations {
    ([$($scheme:ident,)*]) => { &[$((stringify!($scheme), super::$scheme::declaration)),*] };
}

/// The built-in schemes, for reading a model without a kernel.
#[derive(Clone, Copy)]
pub(crate) struct BuiltIn {
    pub blocks: &'static [BlockFormat],
    tensors: [&'static [(&'static str, Declare)]; 2],
}

/// Gives a tensor scheme's declaration, which it makes on the first call.
pub type Declare = fn() -> &'static Declaration;

impl BuiltIn {
    /// Inline, so that only the programs that open a model compile the declarations.
    #[inline]
    pub fn new() -> Self {
        let blocks = const { &__block_schemes!([block_formats]) };
        Self {
            blocks,
            tensors: [__checkpoints_schemes!([declarations]), __exl3_schemes!([declarations])],
        }
    }

    /// The tensor scheme of this name, in any case.
    pub fn tensor_scheme(&self, name: &str) -> Option<&'static Declaration> {
        Some(self.tensors.into_iter().flatten().find(|scheme| same_name(scheme.0, name))?.1())
    }
}
