//! The largest values, images and distances.

use nibblesmith::Context;
use nibblesmith::affine::Affine;
use nibblesmith::conv::{Conv, ConvKernel, Nhwc, PackedConv};
use nibblesmith::formats::Int8;

use crate::{FourBit, Int8Conv};

fn filled(level: i8, shape: &[usize], change: impl Fn(Conv) -> Conv) -> PackedConv {
    let codes = vec![level; shape.iter().product()];
    Int8Conv::pack(Int8 { codes: &codes, scales: &[1.0] }, change(Conv::new(shape))).unwrap()
}

/// Each pair lies on the two sides of the greatest sum that a fast method holds.
#[test]
fn the_largest_codes_neither_saturate_nor_overflow() {
    let winograd = [1827, 1828].map(|channels| ([16, channels, 3, 3], 1));
    let depthwise = [257, 259].map(|taps| ([2, 1, 2, taps], 2));
    for (shape, groups) in
        [([3, 64, 1, 1], 1), ([3, 640, 1, 1], 1)].into_iter().chain(winograd).chain(depthwise)
    {
        let k: usize = shape[1..].iter().product();
        for level in [-128, 127] {
            let w = filled(level, &shape, |conv| conv.groups(groups));
            let (x, mut y) = (vec![255; k * groups], vec![f32::NAN; shape[0]]);
            let affine = Affine::<u8>::per_tensor(1.0, 0);
            w.conv(affine.view(&x, Nhwc([1, shape[2], shape[3], shape[1] * groups])), &mut y)
                .unwrap();
            assert_eq!(y, vec![(255 * i32::from(level) * k as i32) as f32; shape[0]], "{shape:?}");
        }
    }
}

#[test]
fn scratch_is_a_few_mib_a_thread_whatever_the_image() {
    let same = |conv: Conv| conv.padding([1, 1]);
    let layers = [
        filled(1, &[16, 256, 3, 3], same),
        filled(1, &[16, 256, 3, 3], |conv| conv.stride([2, 2])),
        filled(1, &[16, 256, 4, 4], |conv| conv.transposed().stride([2, 2])),
        filled(1, &[256, 1, 3, 3], |conv| conv.groups(256)),
        filled(1, &[256, 1, 9, 9], |conv| conv.groups(256).dilation([2000, 2000])),
        filled(1, &[256, 4, 3, 3], |conv| conv.groups(64)),
        FourBit::pack(&[0; 16 * 72 * 18], same(Conv::new([16, 256, 3, 3]))).unwrap(),
    ];
    for threads in [1, 3] {
        let context = Context::with_threads(threads).unwrap();
        for w in &layers {
            let bytes = context.conv_scratch_bytes(w, Nhwc([8, 20_000, 20_000, 256])).unwrap();
            assert!(bytes <= threads * (3 << 20), "{w:?} needs {bytes} bytes on {threads} threads");
        }
    }
}

#[test]
fn an_image_of_many_passes_is_right_throughout() {
    let (w, shape) = (filled(1, &[1, 64, 64], |conv| conv), Nhwc([1, 400, 64]));
    let x: Vec<u8> = (0..shape.elements()).map(|at| (at / 64 / 2) as u8).collect();
    let (affine, mut y) = (Affine::<u8>::per_tensor(1.0, 0), vec![f32::NAN; 337]);
    Context::with_threads(1).unwrap().conv_with(&w, affine.view(&x, shape), (), &mut y).unwrap();
    let sum = |first: usize| x[first * 64..][..64 * 64].iter().map(|code| f32::from(*code)).sum();
    assert_eq!(y, (0..337).map(sum).collect::<Vec<f32>>());
}

#[test]
fn the_greatest_distances_overflow_nothing() {
    const FAR: usize = i32::MAX as usize - 1;
    let affine = Affine::<u8>::per_tensor(1.0, 1);
    for (inputs, groups) in [(2, 1), (1, 2), (200, 1)] {
        let x = vec![4; inputs * groups];
        let check = |change: fn(Conv) -> Conv, products: &[usize]| {
            let w = filled(2, &[2, inputs, 2], |conv| change(conv.groups(groups)));
            let mut y = vec![f32::NAN; 2 * products.len()];
            w.conv(affine.view(&x, Nhwc([1, 1, x.len()])), &mut y).unwrap();
            let sums = products.iter().flat_map(|products| [(6 * inputs * products) as f32; 2]);
            assert_eq!(y, sums.collect::<Vec<_>>());
        };
        check(|conv| conv.stride([FAR]).dilation([FAR]).padding([FAR]), &[1, 1]);
        check(|conv| conv.stride([FAR]).padding([FAR]), &[0, 1]);
        check(|conv| conv.transposed().stride([FAR]).output_padding([1]), &[1, 1, 0]);
    }
}

#[test]
fn an_empty_batch_gives_an_empty_result_and_an_empty_image_its_padding() {
    let affine = Affine::<u8>::per_tensor(1.0, 9);
    for (shape, groups) in [([16, 16, 3, 3], 1), ([16, 1, 3, 3], 16), ([16, 16, 4, 4], 1)] {
        let w = filled(1, &shape, |conv| conv.groups(groups).padding([2, 2]));
        assert_eq!(w.output_shape(Nhwc([0, 5, 5, 16])).unwrap().elements(), 0);
        w.conv(affine.view(&[], Nhwc([0, 5, 5, 16])), &mut [0.0; 0]).unwrap();
        let mut y = vec![f32::NAN; w.output_shape(Nhwc([1, 3, 0, 16])).unwrap().elements()];
        w.conv(affine.view(&[], Nhwc([1, 3, 0, 16])), &mut y).unwrap();
        assert!(!y.is_empty() && y.iter().all(|value| *value == 0.0));
    }
}
