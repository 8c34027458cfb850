//! EXL3's trellis codes against GPTQModel's port: decoded, and through packed kernels.

use nibblesmith::formats::{Exl3, Exl3Mcg, Exl3Mul1};
use nibblesmith::model::Model;
use nibblesmith::{Kernel, TensorScheme};
use safetensors::tensor::TensorView;

use crate::case::Case;
use crate::checkpoints::{check_packed, number};

#[derive(Kernel)]
#[kernel(weights = [exl3])]
#[only(width = [2, 3, 4, 6])]
#[tiling(m = 1)]
struct Product;

macro_rules! run {
    ($case:expr, $scheme:ident) => {{
        let case: &Case = $case;
        let trellis = &case.tensor("trellis").elements(i16::from_le_bytes);
        let weights = $scheme { width: number(&case.params["bits"]), scale: 1.0, trellis };
        let shape = [0, 1].map(|axis| number(&case.params["shape"][axis]));
        let decoded = weights.dequantize(shape).unwrap();
        case.expect("y", decoded.iter().copied());
        check_packed(case, &Product::pack_tensors(weights, shape).unwrap(), &decoded, true);
    }};
}

pub fn check(case: &Case) {
    if case.op == "layer" {
        return check_layer(case);
    }
    assert_eq!(case.op, "decode", "nothing runs this operation");
    match case.text("codebook") {
        "3inst" => run!(case, Exl3),
        "mcg" => run!(case, Exl3Mcg),
        "mul1" => run!(case, Exl3Mul1),
        other => panic!("no scheme has the codebook `{other}`"),
    }
}

/// As the one layer of a model.
fn check_layer(case: &Case) {
    let tensors = ["trellis", "suh", "svh", "bias", "mcg", "mul1"].into_iter().filter_map(|name| {
        let tensor = case.optional(name)?;
        let view = TensorView::new(tensor.dtype, tensor.shape.clone(), &tensor.bytes).unwrap();
        Some((format!("layer.{name}"), view))
    });
    let name = format!("exl3_{}_{}.safetensors", case.text("codebook"), case.params["bits"]);
    let path = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    std::fs::write(&path, safetensors::serialize(tensors, None).unwrap()).unwrap();
    let packed = Product::load(&Model::open(path).unwrap(), "layer.weight").unwrap();

    let (x, bias) = (case.tensor("x").elements(f32::from_le_bytes), case.tensor("bias").numbers());
    let mut y = vec![f32::NAN; case.tensor("x").shape[0] * bias.len()];
    packed.matmul(&x, &mut y).unwrap();
    case.expect("out", y.iter().zip(bias.iter().cycle()).map(|(y, bias)| f64::from(*y) + bias));
}
