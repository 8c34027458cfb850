//! What a convolution refuses, and what it then says.

use std::fmt::Debug;

use nibblesmith::affine::Affine;
use nibblesmith::conv::{Conv, ConvKernel, Nchw, Nhwc};
use nibblesmith::formats::{Int8, Q4_0, Q8_0};
use nibblesmith::{Context, Epilogue, Kernel, Result, RowsMut};

use crate::{FourBit, Int8Conv, Int8Floats};

#[track_caller]
fn refused(result: Result<impl Debug>, expected: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(expected), "{message}");
}

#[test]
fn wrong_geometry_is_named_with_its_numbers() {
    const HUGE: usize = 1 << (usize::BITS / 2);
    let conv = || Conv::new([6, 4, 3, 3]);
    let declarations = [
        (Conv::new([6, 4]), "[6, 4] must have 3, 4 or 5 dimensions"),
        (Conv::new([6, 4, 0, 3]), "[6, 4, 0, 3] has a size of 0"),
        (Conv::new([HUGE, HUGE, 3, 3]), "too many elements"),
        (conv().groups(4), "4 groups do not divide 6 output channels"),
        (conv().groups(0), "0 groups do not divide 6"),
        (conv().groups(3), "3 groups do not divide 4 input channels"),
        (conv().groups(2), "has 4 channels, but the weights need 8, 4 for each of 2 groups"),
        (conv().stride([1, 0]), "the stride [1, 0] must be from 1 to"),
        (conv().dilation([0, 1]), "the dilation [0, 1] must be from 1 to"),
        (
            conv().padding([1]),
            "the padding [1] must have an entry for each axis of the kernel [3, 3]",
        ),
        (conv().padding([usize::MAX, 0]), "must be from 0 to 2147483647"),
        (conv().dilation([1 << 30, 1]), "spans more than 2147483647"),
        (
            conv().dilation([1, 4]).padding([0, 1]),
            "the kernel spans 9, which is more than the padded size of 7",
        ),
        (conv().stride([2, 2]).output_padding([1, 0]), "[1, 0] needs a transposed convolution"),
        (conv().transposed().output_padding([1, 0]), "must be less than the stride [1, 1]"),
        (conv().transposed().padding([0, 4]), "the padding of 4 and 4 leaves none of 7 outputs"),
        (conv().transposed().stride([1 << 30; 2]), "too many"),
    ];
    for (conv, expected) in declarations {
        refused(conv.output_shape(Nchw([1, 4, 5, 5])), expected);
    }
    refused(conv().output_shape(Nchw([1, 4, 5])), "[1, 4, 5] must have 4 dimensions");
    refused(conv().output_shape(Nhwc([1, 4, 5, 5])), "has 5 channels, but the weights need 4");
    refused(conv().output_shape(Nchw([0, 4, HUGE, HUGE])), "too many elements");
    refused(conv().transposed().output_shape(Nchw([1, 4, 0, 5])), "needs a size above 0");
    refused(
        conv().outputs_first(&[0; 7]),
        "there are 7 weights, but the shape [6, 4, 3, 3] has 216",
    );
}

#[test]
fn wrong_weights_are_refused() {
    let pack = |codes: &[i8], scales: &[f32], conv| Int8Conv::pack(Int8 { codes, scales }, conv);
    refused(pack(&[0; 5], &[1.0], Conv::new([2, 1, 3])), "5");
    refused(pack(&[0; 6], &[1.0; 3], Conv::new([2, 1, 3])), "scales");
    refused(pack(&[0; 6], &[0.0, f32::NAN], Conv::new([2, 1, 3])), "output channel 1 is NaN");
    refused(pack(&[0; 6], &[1.0], Conv::new([2, 1, 3]).stride([0])), "the stride [0]");
    refused(pack(&[-128; 65794], &[1.0], Conv::new([1, 2, 32897])), "could reach 2147516160");
    refused(FourBit::pack(&[0; 18], Conv::new([1, 3, 3, 3])), "k = 27 is not a multiple");
}

#[derive(Kernel)]
#[kernel(op = conv, weights = [Q4_0, Q8_0], activations = quantized)]
#[tiling(m = 1, n = 16)]
struct Blocks;

#[test]
fn blocks_take_quantized_activations_only_if_a_channel_has_one_scale() {
    let pack = |scales: [u8; 2]| {
        let blocks = scales.map(|scale| [&[0, scale][..], &[1; 32]].concat()).concat();
        Blocks::pack_as("q8_0", &blocks, Conv::new([1, 32, 2]))
    };
    refused(pack([0x3c, 0x40]), "output channel 0 has the scales 1 and 2");
    let (affine, mut y) = (Affine::<u8>::per_tensor(1.0, 0), [0.0]);
    pack([0x40; 2]).unwrap().conv(affine.view(&[3; 64], Nhwc([1, 2, 32])), &mut y).unwrap();
    assert_eq!(y, [384.0]);
}

#[derive(Epilogue)]
#[epilogue(acc + bias[n])]
struct Bias<'a> {
    bias: &'a [f32],
}

#[test]
fn a_wrong_call_leaves_the_output_untouched() {
    let (weights, conv) = (Int8 { codes: &[1; 12], scales: &[1.0] }, Conv::new([2, 2, 3]));
    let (w, of_floats) =
        (Int8Conv::pack(weights, conv.clone()).unwrap(), Int8Floats::pack(weights, conv).unwrap());
    let (affine, shape, mut y) = (Affine::<u8>::per_tensor(1.0, 0), Nchw([1, 2, 4]), [7.0; 4]);
    let x = affine.view(&[1; 8], shape);
    refused(w.conv(affine.view(&[1; 9], shape), &mut y), "x has 9 values, but its shape has 8");
    refused(w.conv(x, &mut y[..3]), "y has 3 values, but the output's shape [1, 2, 2] has 4");
    refused(w.conv(x, RowsMut::strided(&mut y, 2, 2)), "y takes no stride");
    refused(w.conv(shape.view(&[1.0; 8]), &mut y), "but x is floats");
    refused(of_floats.conv(x, &mut y), "x is codes");
    refused(w.conv(Affine::<u8>::per_tensor(0.0, 0).view(&[1; 8], shape), &mut y), "`Affine` of x");
    refused(w.conv_with(x, Bias { bias: &[0.0; 3] }, &mut y), "`bias` has 3 values");

    let mut context = Context::with_threads(2).unwrap();
    let needed = context.conv_scratch_bytes(&w, shape).unwrap();
    let message = format!("has {} bytes, but this call needs {needed}", needed - 1);
    refused(context.conv_in(&mut vec![0; needed - 1], &w, x, (), &mut y), &message);
    assert_eq!(y, [7.0; 4]);
}
