//! Quantized convolutions against oneDNN, with the activations and the weights in both layouts.

use nibblesmith::affine::{Affine, Code};
use nibblesmith::conv::{Conv, ConvKernel, Nchw, Nhwc, PackedConv};
use nibblesmith::formats::Int8;
use nibblesmith::{Element, Epilogue, Kernel, RowsMut};

use crate::affine_cases::Scalar;
use crate::case::{Case, Tensor};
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
    let mut transposed = case.clone();
    for (_, tensor) in transposed.tensors.iter_mut().filter(|(_, tensor)| tensor.shape.len() > 2) {
        *tensor = with_channels_last(tensor);
    }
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
    let list = |name| serde_json::from_value::<Vec<usize>>(case.params[name].clone()).unwrap();
    let (groups, is_transposed) =
        (case.params["groups"].as_u64().unwrap() as usize, case.op != "conv");
    let mut weight = case.tensor("weight").clone();
    let stored = i8::all(&weight.bytes);
    if is_transposed {
        (weight.shape[0], weight.shape[1]) = (weight.shape[1] * groups, weight.shape[0] / groups);
    }
    let mut conv = Conv::new(&weight.shape);
    if channels_last {
        weight = with_channels_last(&weight);
        conv = Conv::channels_last(&weight.shape);
    }
    conv = conv
        .groups(groups)
        .stride(list("stride"))
        .padding(list("padding"))
        .dilation(list("dilation"));
    let mut codes = i8::all(&weight.bytes);
    if is_transposed {
        conv = conv.transposed().output_padding(list("output_padding"));
        codes = conv.outputs_first(&stored).unwrap();
    }
    let scales = &f32::all(&case.tensor("weight_scale").bytes);
    Int8Conv::pack(Int8 { codes: &codes, scales }, conv).unwrap()
}

fn with_channels_last(Tensor { dtype, shape, bytes }: &Tensor) -> Tensor {
    let elements: Vec<&[u8]> = bytes.chunks(dtype.bitsize() / 8).collect();
    let (channels, image) = (shape[1], elements.len() / shape[0]);
    let source =
        |at: usize| at / image * image + at % channels * (image / channels) + at % image / channels;
    Tensor {
        dtype: *dtype,
        shape: [&shape[..1], &shape[2..], &[channels]].concat(),
        bytes: (0..elements.len()).flat_map(|at| elements[source(at)]).copied().collect(),
    }
}
