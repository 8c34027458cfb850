//! CUDA. Only the reading of weights is a template: the kernels take the rest as constants, so
//! that one text serves every variant.

use nibblesmith_dsl::gpu::codebooks;
use nibblesmith_dsl::gpu::cuda::{has_runs, unabsorbed_bias};
use nibblesmith_dsl::gpu::layout::Layout;

use super::weights::{self, Weights};
use crate::engine::{context, indent, render};

macro_rules! file {
    ($name:literal) => {
        include_str!(concat!("../../cuda/", $name))
    };
}

context! {
    struct Format { weights: Weights, unabsorbed_bias: i32, has_runs: bool, codebook_table: Vec<String> }
}

pub(super) fn body(layout: &Layout) -> String {
    let format = Format {
        weights: weights::describe(layout),
        unabsorbed_bias: unabsorbed_bias(layout),
        has_runs: has_runs(layout),
        codebook_table: weights::lines(&codebooks::table(layout).0),
    };
    [
        file!("ptx.cuh"),
        file!("elements.cuh"),
        "#if CONV\n",
        file!("window.cuh"),
        "#endif\n#if !DEPTHWISE\n",
        &indent(&render("cuda/weights", &format)),
        "#endif\n#if DEQUANTIZE\n",
        file!("dequantize.cu"),
        "#else\n",
        file!("epilogue.cuh"),
        "#if DEPTHWISE\n",
        file!("depthwise.cu"),
        "#else\n",
        file!("activations.cuh"),
        file!("prepare.cu"),
        "#if STAGES == 0\n",
        file!("matvec.cu"),
        "#else\n",
        file!("fragments.cuh"),
        file!("mma.cu"),
        "#endif\n#endif\n#endif\n",
    ]
    .join("\n")
}
