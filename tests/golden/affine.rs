//! Affine quantization, against PyTorch, ONNX Runtime and Burn.

use nibblesmith::affine::*;
use nibblesmith::{bf16, f16};
use safetensors::Dtype;

use crate::affine_cases::*;
use crate::case::{Case, Tensor};

pub fn check(case: &Case) {
    if case.op == "decode" {
        return check_burn(case);
    }
    for_each_storage(case, &mut Cpu);
}

struct Cpu;

impl Check for Cpu {
    fn check<Q: Storage<Element: Scalar>>(&mut self, case: &Case, bits: usize) {
        let real = case.tensor(if case.op == "dequantize" { "y" } else { "x" });
        match real.dtype {
            Dtype::F64 => check_types::<Q, f64>(case, real, bits),
            Dtype::F32 => check_types::<Q, f32>(case, real, bits),
            Dtype::F16 => check_types::<Q, f16>(case, real, bits),
            Dtype::BF16 => check_types::<Q, bf16>(case, real, bits),
            other => panic!("no real type for {other}"),
        }
    }
}

fn check_types<Q: Storage<Element: Scalar>, R: Real + Scalar>(
    case: &Case,
    real: &Tensor,
    bits: usize,
) {
    let (shape, values) = (&real.shape, R::all(&real.bytes));
    for granularity in granularities(case, shape) {
        let affine = Affine::<Q>::new(granularity).range(range(case));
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

fn method(case: &Case) -> Method {
    match case.text("method") {
        "minmax" => Method::MinMax,
        "minmax_nudged" => Method::MinMaxNudged,
        "symmetric" => Method::Symmetric,
        "absmax" => Method::AbsMax,
        other => panic!("no method for {other}"),
    }
}

fn check_burn(case: &Case) {
    let burn = burn(case);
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
