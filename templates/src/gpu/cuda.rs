//! CUDA. Only the reading of weights is a template: the kernels take the rest as constants, so
//! that one text serves every tile of a family.

use nibblesmith_dsl::gpu::cuda::{self, Gemv, Imma, Mma, Wgmma};
use nibblesmith_dsl::gpu::layout::Layout;
use nibblesmith_dsl::gpu::{Arithmetic, Backend, Body};

use super::decoding;
use super::weights::{self, Weights};
use crate::engine::{context, indent, render};

macro_rules! files {
    ($($name:literal),*) => {
        [$(include_str!(concat!("../../cuda/", $name))),*].join("\n")
    };
}

context! {
    struct WeightsBody { weights: Weights, decoding: String, dots: Dots, float_dots: Dots }

    struct Dots { is_integer: bool, length: usize, unabsorbed_bias: i32, has_scale_sums: bool }
}

pub(super) fn shared_body(layout: &Layout, body: Body) -> String {
    match body {
        Body::Elements => files!("ptx.cuh", "elements.cuh"),
        Body::Weights => weights_body(layout),
        Body::Dequantize => files!("dequantize.cu"),
        Body::Epilogue => files!("epilogue.cuh"),
        Body::Rows => files!("rows.cuh"),
        Body::Experts => files!("experts.cuh"),
        Body::Window => files!("window.cuh"),
        Body::Patches => files!("patches.cuh"),
        Body::Depthwise => files!("depthwise.cu"),
        Body::Product => files!("prepare.cu"),
        Body::Hadamard => files!("hadamard.cuh"),
        Body::Pretransform => files!("pretransform.cuh"),
        Body::Posttransform => files!("posttransform.cu"),
        Body::Unfold => files!("unfold.cu"),
    }
}

pub(super) fn family_body(name: &str) -> Option<String> {
    match name {
        Gemv::BODY => Some(files!("tile.cuh", "nibbles.cuh", "gemv.cu")),
        Mma::BODY => Some(files!("tile.cuh", "mma_operands.cuh", "mma_levels.cuh", "mma.cu")),
        Mma::SCALED_BODY => Some(files!(
            "tile.cuh",
            "nibbles.cuh",
            "scaled_codes.cuh",
            "scaled_weights.cuh",
            "mma_operands.cuh",
            "mma_scaled.cuh",
            "mma.cu"
        )),
        Wgmma::BODY => Some(files!(
            "wgmma_ptx.cuh",
            "nibbles.cuh",
            "scaled_codes.cuh",
            "scaled_weights.cuh",
            "wgmma_operands.cuh",
            "wgmma.cu"
        )),
        Imma::BODY => Some(files!("imma_ptx.cuh", "imma_codes.cuh", "imma.cu")),
        _ => None,
    }
}

fn weights_body(layout: &Layout) -> String {
    let dots = |arithmetic| {
        let cuda::Dots { is_integer, length, unabsorbed_bias, has_scale_sums } =
            cuda::Dots::new(layout, arithmetic);
        Dots { is_integer, length, unabsorbed_bias, has_scale_sums }
    };
    let body = WeightsBody {
        weights: weights::describe(layout),
        decoding: decoding::source(layout, Backend::Cuda),
        dots: dots(Arithmetic::Mode),
        float_dots: dots(Arithmetic::Floats),
    };
    indent(&render("cuda/weights.cuh", &body))
}
