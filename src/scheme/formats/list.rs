//! What `ggml` stands for in a kernel's `weights`.

#[doc(hidden)]
#[macro_export]
macro_rules! __ggml_schemes {
    (=> [$($callback:tt)*] $($kernel:tt)*) => {
        $($callback)*! {
            [
                Q1_0, Q2_0, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q8_1, Q2K, Q3K, Q4K, Q5K, Q6K, Q8K,
                Iq4Nl, Iq4Xs, Tq1_0, Tq2_0, Mxfp4, Nvfp4,
                Iq1S, Iq1M, Iq2Xxs, Iq2Xs, Iq2S, Iq3Xxs, Iq3S, F16, Bf16, F32,
            ]
            $($kernel)*
        }
    };
    ($($kernel:tt)*) => {
        $crate::__ggml_schemes! { => [$crate::internal::add_ggml] $($kernel)* }
    };
}
