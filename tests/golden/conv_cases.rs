//! The golden convolutions in either layout, for any back end.

use nibblesmith::conv::Conv;

use crate::case::{Case, Tensor};

/// The same case, with the channels of its activations last.
pub fn channels_last(case: &Case) -> Case {
    let mut transposed = case.clone();
    for (_, tensor) in transposed.tensors.iter_mut().filter(|(_, tensor)| tensor.shape.len() > 2) {
        *tensor = with_channels_last(tensor);
    }
    transposed
}

/// The convolution, and its weights in that layout.
pub fn declared(case: &Case, channels_last: bool) -> (Conv, Vec<i8>) {
    let list = |name| serde_json::from_value::<Vec<usize>>(case.params[name].clone()).unwrap();
    let (groups, is_transposed) =
        (case.params["groups"].as_u64().unwrap() as usize, case.op != "conv");
    let mut weight = case.tensor("weight").clone();
    let stored = weight.elements(i8::from_le_bytes);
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
    let mut codes = weight.elements(i8::from_le_bytes);
    if is_transposed {
        conv = conv.transposed().output_padding(list("output_padding"));
        codes = conv.outputs_first(&stored).unwrap();
    }
    (conv, codes)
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
