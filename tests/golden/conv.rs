//! Quantized convolutions against oneDNN, with the activations and the weights in both layouts.

use nibblesmith::affine::{Affine, Code};
use nibblesmith::conv::{ConvKernel, Nchw, Nhwc, PackedConv};
use nibblesmith::formats::Int8;
use nibblesmith::{Element, Epilogue, Kernel, RowsMut};

use crate::affine_cases::Scalar;
use crate::case::Case;
use crate::conv_cases::{channels_last, declared};
use crate::onednn::{self, Layer};

#[derive(Kernel)]
#[kernel(op = conv, weights = Int8, activations = quantized)]
#[tiling(m = 4, n = 16)]
struct Int8Conv;

struct Convolution {
    w: PackedConv,
    channels_last: bool,
}

pub fn check(case: &Case) {
    let transposed = channels_last(case);
    for weights_last in [false, true] {
        let w = pack(case, weights_last);
        onednn::check(case, &Convolution { w: w.clone(), channels_last: false });
        onednn::check(&transposed, &Convolution { w, channels_last: true });
    }
}

impl Layer for Convolution {
    fn run<X: Code, Y: Element>(
        &self,
        case: &Case,
        (affine, x): (&Affine<X>, &[X]),
        epilogue: &dyn Epilogue,
        y: RowsMut<Y>,
    ) {
        let sizes = &case.tensor("x").shape;
        let shape = if self.channels_last { Nhwc(sizes) } else { Nchw(sizes) };
        self.w.conv_with(affine.view(x, shape), epilogue, y).unwrap();
    }
}

fn pack(case: &Case, channels_last: bool) -> PackedConv {
    let (conv, codes) = declared(case, channels_last);
    let scales = &f32::all(&case.tensor("weight_scale").bytes);
    Int8Conv::pack(Int8 { codes: &codes, scales }, conv).unwrap()
}
