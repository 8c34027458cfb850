//! What the files of the `affine` family mean, for the CPU's tests and the GPUs'.

use nibblesmith::affine::*;
use nibblesmith::{bf16, f16};
use serde_json::from_value;

use crate::case::Case;

pub trait Check {
    /// A code takes `bits` in memory.
    fn check<Q: Storage<Element: Scalar>>(&mut self, case: &Case, bits: usize);
}

/// Narrow codes are checked both packed and not.
pub fn for_each_storage<C: Check>(case: &Case, checker: &mut C) {
    type Entry<C> = (&'static str, fn(&mut C, &Case, usize), usize);
    let storages: [Entry<C>; _] = [
        ("u2", C::check::<U2>, 8),
        ("u2", C::check::<U2x4>, 2),
        ("i2", C::check::<I2>, 8),
        ("i2", C::check::<I2x4>, 2),
        ("u4", C::check::<U4>, 8),
        ("u4", C::check::<U4x2>, 4),
        ("i4", C::check::<I4>, 8),
        ("i4", C::check::<I4x2>, 4),
        ("u8", C::check::<u8>, 8),
        ("i8", C::check::<i8>, 8),
        ("u16", C::check::<u16>, 16),
        ("i16", C::check::<i16>, 16),
        ("u32", C::check::<u32>, 32),
        ("i32", C::check::<i32>, 32),
        ("f8_e4m3", C::check::<E4M3>, 8),
        ("f8_e5m2", C::check::<E5M2>, 8),
    ];
    let named = Vec::from_iter(storages.iter().filter(|entry| entry.0 == case.text("storage")));
    assert!(!named.is_empty(), "no storage for {}", case.text("storage"));
    named.into_iter().for_each(|(_, check, bits)| check(checker, case, *bits));
}

pub fn range(case: &Case) -> std::ops::RangeInclusive<i64> {
    let [low, high] = ["qmin", "qmax"].map(|name| case.params[name].as_f64().unwrap() as i64);
    low..=high
}

pub fn burn(case: &Case) -> Burn {
    match case.text("format") {
        "burn_affine" => Burn::Affine,
        "burn_symmetric" => Burn::Symmetric,
        other => panic!("no layout for {other}"),
    }
}

/// The case's blocks, and the same as the source's call named them.
pub fn granularities(case: &Case, shape: &[usize]) -> Vec<Granularity> {
    let block: Vec<usize> = from_value(case.params["block"].clone()).unwrap();
    let axis = case.params["axis"].as_i64().unwrap_or(-1) as isize;
    let named = match case.params["granularity"].as_str() {
        Some("tensor") => Some(Granularity::Tensor),
        Some("token") => Some(Granularity::Token),
        Some("channel") => Some(Granularity::Channel { axis }),
        Some("group") => {
            let size = block[axis.rem_euclid(shape.len() as isize) as usize];
            Some(Granularity::Group { axis, size })
        }
        _ => None,
    };
    named.into_iter().chain([Granularity::Block(block)]).collect()
}

pub fn convention(case: &Case) -> Convention {
    let arithmetic = match case.text("compute") {
        "f64" => Precision::F64,
        "f32" => Precision::F32,
        "f16" => Precision::F16,
        "bf16" => Precision::Bf16,
        other => panic!("no arithmetic in {other}"),
    };
    if case.op == "dequantize" {
        return computing_in(arithmetic, Convention::default());
    }
    let preset = match ["scaling", "add_zero_point", "round"].map(|name| case.text(name)) {
        ["divide", "after", "even" | "none"] => Convention::ONNX,
        ["divide", "before", "even"] => Convention::ONEDNN,
        ["divide", "before", "away"] => Convention::BURN,
        ["reciprocal", "after", "even"] => Convention::TORCH,
        ["reciprocal", "before", "even"] => Convention::TORCH_GROUPED,
        other => panic!("no preset for {other:?}"),
    };
    computing_in(arithmetic, preset)
}

fn computing_in(arithmetic: Precision, mut convention: Convention) -> Convention {
    convention.arithmetic = arithmetic;
    convention
}

/// Codes of a byte each, packed if they have fewer than 8 bits.
pub fn pack(codes: &[u8], bits: usize) -> Vec<u8> {
    if bits >= 8 {
        return codes.into();
    }
    let byte =
        |codes: &[u8]| codes.iter().rfold(0, |byte, code| byte << bits | code & ((1 << bits) - 1));
    codes.chunks(8 / bits).map(byte).collect()
}

pub trait Scalar: Copy + Default + PartialEq + Into<f64> + std::fmt::Debug {
    fn all(bytes: &[u8]) -> Vec<Self>;
}

macro_rules! numbers {
    ($($type:ty)*) => {$(
        impl Scalar for $type {
            fn all(bytes: &[u8]) -> Vec<Self> {
                bytes.as_chunks().0.iter().map(|bytes| Self::from_le_bytes(*bytes)).collect()
            }
        }
    )*};
}

numbers!(u8 i8 u16 i16 u32 i32 f64 f32 f16 bf16);
