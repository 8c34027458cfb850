//! Affine quantization, against PyTorch, ONNX Runtime and Burn.

use nibblesmith::affine::*;
use nibblesmith::{bf16, f16};
use safetensors::Dtype;
use serde_json::from_value;

use crate::case::{Case, Tensor};

pub fn check(case: &Case) {
    if case.op == "decode" {
        return check_burn(case);
    }
    let checks: &[fn(&Case)] = match case.text("storage") {
        "u2" => &[check_storage::<U2, 8>, check_storage::<U2x4, 2>],
        "i2" => &[check_storage::<I2, 8>, check_storage::<I2x4, 2>],
        "u4" => &[check_storage::<U4, 8>, check_storage::<U4x2, 4>],
        "i4" => &[check_storage::<I4, 8>, check_storage::<I4x2, 4>],
        "u8" => &[check_storage::<u8, 8>],
        "i8" => &[check_storage::<i8, 8>],
        "u16" => &[check_storage::<u16, 16>],
        "i16" => &[check_storage::<i16, 16>],
        "u32" => &[check_storage::<u32, 32>],
        "i32" => &[check_storage::<i32, 32>],
        "f8_e4m3" => &[check_storage::<E4M3, 8>],
        "f8_e5m2" => &[check_storage::<E5M2, 8>],
        other => panic!("no storage for {other}"),
    };
    checks.iter().for_each(|check| check(case));
}

fn check_storage<Q: Storage<Element: Number>, const BITS: usize>(case: &Case) {
    let real = case.tensor(if case.op == "dequantize" { "y" } else { "x" });
    match real.dtype {
        Dtype::F64 => check_types::<Q, f64>(case, real, BITS),
        Dtype::F32 => check_types::<Q, f32>(case, real, BITS),
        Dtype::F16 => check_types::<Q, f16>(case, real, BITS),
        Dtype::BF16 => check_types::<Q, bf16>(case, real, BITS),
        other => panic!("no real type for {other}"),
    }
}

fn check_types<Q: Storage<Element: Number>, R: Real + Number>(
    case: &Case,
    real: &Tensor,
    bits: usize,
) {
    let (shape, values) = (&real.shape, R::all(&real.bytes));
    let [low, high] = ["qmin", "qmax"].map(|name| case.params[name].as_f64().unwrap() as i64);
    for granularity in granularities(case, shape) {
        let affine = Affine::<Q>::new(granularity).range(low..=high);
        if case.op == "choose_qparams" {
            let affine = affine.choose(method(case), &values, shape).unwrap();
            case.expect("scale", affine.scales().iter().copied());
            case.expect("zero_point", affine.zero_points().unwrap().iter().map(|z| *z as f64));
            continue;
        }
        let mut affine =
            affine.with_scales(&case.tensor("scale").numbers()).convention(convention(case));
        if let Some(zeros) = case.optional("zero_point") {
            affine =
                affine.with_zero_points(&Vec::from_iter(zeros.numbers().iter().map(|z| *z as i64)));
        }
        let codes = Q::Element::all(&pack(&case.tensor("q").bytes, bits));
        match case.op.as_str() {
            "quantize" => {
                let mut q = vec![Q::Element::default(); codes.len()];
                affine.quantize(&values, shape, &mut q).unwrap();
                assert_eq!(q, codes, "{affine:?}");
            }
            "dequantize" => {
                let mut y = vec![R::default(); values.len()];
                affine.dequantize(&codes, shape, &mut y).unwrap();
                case.expect("y", y);
            }
            other => panic!("nothing runs {other}"),
        }
    }
}

/// The case's blocks, and the same as the source's call named them.
fn granularities(case: &Case, shape: &[usize]) -> Vec<Granularity> {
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

fn convention(case: &Case) -> Convention {
    let arithmetic = match case.text("compute") {
        "f64" => Precision::F64,
        "f32" => Precision::F32,
        "f16" => Precision::F16,
        "bf16" => Precision::Bf16,
        other => panic!("no arithmetic in {other}"),
    };
    if case.op == "dequantize" {
        return Convention { arithmetic, ..Convention::default() };
    }
    let preset = match ["scaling", "add_zero_point", "round"].map(|name| case.text(name)) {
        ["divide", "after", "even" | "none"] => Convention::ONNX,
        ["divide", "before", "even"] => Convention::ONEDNN,
        ["divide", "before", "away"] => Convention::BURN,
        ["reciprocal", "after", "even"] => Convention::TORCH,
        ["reciprocal", "before", "even"] => Convention::TORCH_GROUPED,
        other => panic!("no preset for {other:?}"),
    };
    Convention { arithmetic, ..preset }
}

fn method(case: &Case) -> Method {
    match case.text("method") {
        "minmax" => Method::MinMax,
        "minmax_nudged" => Method::MinMaxNudged,
        "symmetric" => Method::Symmetric,
        "absmax" => Method::AbsMax,
        other => panic!("no method for {other}"),
    }
}

/// Codes of a byte each, packed if they have fewer than 8 bits.
fn pack(codes: &[u8], bits: usize) -> Vec<u8> {
    if bits >= 8 {
        return codes.into();
    }
    let byte =
        |codes: &[u8]| codes.iter().rfold(0, |byte, code| byte << bits | code & ((1 << bits) - 1));
    codes.chunks(8 / bits).map(byte).collect()
}

fn check_burn(case: &Case) {
    let burn = match case.text("format") {
        "burn_affine" => Burn::Affine,
        "burn_symmetric" => Burn::Symmetric,
        other => panic!("no layout for {other}"),
    };
    let data = &case.tensor("data").bytes;
    let mut y = vec![f32::NAN; case.tensor("y").shape.iter().product()];
    burn.dequantize(data, &mut y).unwrap();
    case.expect("y", y);
    if let Some(x) = case.optional("x") {
        let (x, mut packed) = (f32::all(&x.bytes), vec![0xaa; data.len()]);
        burn.quantize(&x, burn.choose(&x).unwrap(), &mut packed).unwrap();
        assert_eq!(&packed, data);
    }
}

trait Number: Copy + Default + PartialEq + Into<f64> + std::fmt::Debug {
    fn all(bytes: &[u8]) -> Vec<Self>;
}

macro_rules! numbers {
    ($($type:ty)*) => {$(
        impl Number for $type {
            fn all(bytes: &[u8]) -> Vec<Self> {
                bytes.as_chunks().0.iter().map(|bytes| Self::from_le_bytes(*bytes)).collect()
            }
        }
    )*};
}

numbers!(u8 i8 u16 i16 u32 i32 f64 f32 f16 bf16);
