//! Affine quantization on the CPU: answers worked out by hand, errors, and seeded cases.

#[path = "../common/guard.rs"]
mod guard;
mod random;
mod reference;

use nibblesmith::affine::*;
use nibblesmith::{Result, f16};

fn codes<Q: Storage>(affine: &Affine<Q>, x: &[f32]) -> Vec<Q::Element> {
    let mut q = vec![Default::default(); x.len()];
    affine.quantize(x, &[x.len()], &mut q).unwrap();
    q
}

#[test]
fn ties_follow_the_convention() {
    let x = [0.5, 1.5, 2.5, -0.5, 0.5f32.next_down()];
    let with =
        |zero, convention| codes(&Affine::<i8>::per_tensor(1.0, zero).convention(convention), &x);
    assert_eq!(with(0, Convention::ONNX), [0, 2, 2, 0, 0]);
    assert_eq!(with(0, Convention::BURN), [1, 2, 3, -1, 0]);
    assert_eq!(with(1, Convention::TORCH), [1, 3, 3, 1, 1]);
    assert_eq!(with(1, Convention::TORCH_GROUPED), [2, 2, 4, 0, 2]);
}

#[test]
fn nan_and_infinity_have_fixed_codes() {
    let x = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY];
    assert_eq!(codes(&Affine::<u8>::per_tensor(0.1, 9), &x), [9, 255, 0]);
    assert_eq!(codes(&Affine::<u8>::per_tensor(0.1, 9).range(10..=20), &x), [10, 20, 10]);
    assert_eq!(codes(&Affine::<i32>::per_tensor(0.1, true), &x), [1, i32::MAX, i32::MIN]);
    assert_eq!(codes(&Affine::<u32>::per_tensor(0.1, 0u64), &x), [0, u32::MAX, 0]);
    assert_eq!(codes(&Affine::<E4M3>::per_tensor(0.1, 0), &x), [0x7f, 0x7e, 0xfe]);
    assert_eq!(codes(&Affine::<E5M2>::per_tensor(0.1, 0), &x), [0x7f, 0x7b, 0xfb]);
}

#[test]
fn zero_and_constant_blocks_come_back() -> Result<()> {
    let (x, shape) = ([0.0f32, 0.0, 9.0, 9.0, -9.0, -9.0], [3, 2]);
    for method in [Method::MinMax, Method::MinMaxNudged, Method::Symmetric, Method::AbsMax] {
        let affine = Affine::<i8>::new(Granularity::Token).choose(method, &x, &shape)?;
        let (mut q, mut y) = ([0; 6], [f32::NAN; 6]);
        affine.quantize(&x, &shape, &mut q)?;
        affine.dequantize(&q, &shape, &mut y)?;
        assert!(y[..2] == [0.0; 2] && x.iter().zip(y).all(|(x, y)| (x - y).abs() < 0.04), "{y:?}");
    }
    Ok(())
}

#[test]
fn a_scale_whose_reciprocal_is_no_f16_works() -> Result<()> {
    let x = [0.0, 0.0, 0.1, 0.1].map(f16::from_f32);
    let mut half = Convention::ONNX;
    (half.scaling, half.arithmetic) = (Scaling::Reciprocal, Precision::F16);
    let affine = Affine::<E5M2>::new(Granularity::Tensor).convention(half).choose(
        Method::AbsMax,
        &x,
        &[4],
    )?;
    let (mut q, mut y) = ([0; 4], [f16::NAN; 4]);
    affine.quantize(&x, &[4], &mut q)?;
    affine.dequantize(&q, &[4], &mut y)?;
    assert!(x.iter().zip(y).all(|(x, y)| (*x - y).to_f32().abs() < 0.002), "{y:?}");
    Ok(())
}

#[test]
fn scalars_and_empty_tensors_work() -> Result<()> {
    let (affine, mut q) = (Affine::<u8>::per_tensor(0.5, 1), [0]);
    affine.quantize(&[2.0f32], &[], &mut q)?;
    assert_eq!(q, [5]);
    affine.quantize::<f32>(&[], &[usize::MAX, 7, 0], &mut [])?;
    let channels = Affine::<U4x2>::new(Granularity::Channel { axis: 1 }).with_scales(&[1.0; 3]);
    channels.dequantize::<f32>(&[], &[0, 3], &mut [])?;
    let chosen = channels.choose::<f32>(Method::MinMax, &[], &[0, 3])?;
    assert_eq!(chosen.scales(), [f64::from(f32::EPSILON); 3]);

    let mut packed = [9; 4];
    Burn::Symmetric.quantize::<f32>(&[], Burn::Symmetric.choose::<f32>(&[])?, &mut packed)?;
    assert_eq!(packed, 0.1f32.to_le_bytes());
    Ok(())
}

#[test]
fn changing_one_after_use_takes_effect() {
    let affine = Affine::<u8>::per_tensor(1.0, 0);
    assert_eq!(codes(&affine, &[4.0]), [4]);
    assert_eq!(codes(&affine.with_scales(&[2.0]).with_zero_points(&[1]), &[4.0]), [3]);
}

#[track_caller]
fn assert_refused<T>(result: Result<T>, expected: &str) {
    let message = result.err().expect("it was accepted").to_string();
    assert!(message.contains(expected), "`{message}` lacks `{expected}`");
}

#[test]
fn errors_name_the_value_and_write_nothing() {
    let one = Affine::<U4>::per_tensor;
    let rows = || Affine::<U4>::new(Granularity::Token);
    let mut half = Convention::ONNX;
    half.arithmetic = Precision::F16;
    let cases = [
        (one(0.0, 0), "scale 0 is 0"),
        (one(f64::NAN, 0), "scale 0 is NaN"),
        (rows().with_scales(&[1.0, f32::INFINITY]), "scale 1 is inf"),
        (one(-0.5, 0), "scale 0 is -0.5; a negative one"),
        (one(1e-60, 0), "1e-60, which is 0 in f32"),
        (one(1e5, 0).convention(half), "100000.0, which is inf in f16"),
        (one(1e-40, 0).convention(Convention::TORCH), "1e-40, whose reciprocal is no f32"),
        (one(1.0, 16), "zero point 0 is 16, outside the codes of U4, 0..=15"),
        (one(1.0, 0).with_zero_points(&[u64::MAX]), "is 18446744073709551615"),
        (one(1.0, 0).range(-1..=7), "the range -1..=7"),
        (one(1.0, 0).range(3..=3), "the range 3..=3"),
        (
            rows().with_scales(&[1.0; 3]),
            "3 scales, but Token on the shape [2, 3] needs 2, shaped [2, 1]",
        ),
        (rows().with_scales(&[1.0; 2]).with_zero_points(&[0]), "1 zero points"),
        (
            Affine::new(Granularity::Channel { axis: 2 }),
            "axis 2 is out of range for the shape [2, 3]",
        ),
        (Affine::new(Granularity::Channel { axis: -3 }), "axis -3"),
        (Affine::new(Granularity::Group { axis: 0, size: 0 }), "the group size is 0"),
        (Affine::new(Granularity::Block(vec![2])), "the block [2]"),
        (Affine::new(Granularity::Block(vec![2, 0])), "the block [2, 0]"),
    ];
    for (affine, expected) in cases {
        let mut q = [9; 6];
        assert_refused(affine.quantize(&[1.0f32; 6], &[2, 3], &mut q), expected);
        assert_eq!(q, [9; 6]);
    }

    let (x, mut y) = ([1.0f32; 5], [0.0f32; 5]);
    let packed = Affine::<I4x2>::per_tensor(1.0, 0);
    assert_refused(packed.quantize(&x, &[6], &mut [0; 3]), "5 values, but the shape [6] has 6");
    assert_refused(packed.dequantize(&[0; 2], &[5], &mut y), "length 2, but the shape [5] needs 3");
    assert_refused(packed.quantize(&x, &[usize::MAX, 2], &mut []), "too many elements");
    assert_refused(one(0.0, 0).dequantize(&[0; 5], &[5], &mut y), "scale 0 is 0");
    assert_refused(
        rows().choose(Method::MinMax, &[1.0, f32::INFINITY], &[2, 1]),
        "block 1 spans 0.0 to inf",
    );
    assert_refused(rows().choose::<f32>(Method::MinMax, &[], &[usize::MAX >> 7, 0]), "no memory");
    let negative = Affine::<i8>::new(Granularity::Tensor).range(-128..=-1);
    assert_refused(negative.choose(Method::AbsMax, &x, &[5]), "but the range is -128..=-1");

    assert_refused(
        Burn::Affine.dequantize(&[0; 15], &mut y),
        "15 bytes, but Burn::Affine packs 5 elements into 16",
    );
    assert_refused(Burn::Affine.dequantize(&[1; 16], &mut y), "zero point 0 is 16843009");
    assert_refused(Burn::Symmetric.dequantize(&[0; 12], &mut y), "scale 0 is 0");
    assert_refused(Burn::Symmetric.quantize(&x, (1.0, 3), &mut [0; 12]), "the zero point is 3");
    assert_refused(Burn::Affine.choose(&[f32::NEG_INFINITY]), "-inf");
}
