//! What oneDNN's quantized layers have in common: the types, and the operations after the product.

use nibblesmith::affine::{Affine, Code, Convention};
use nibblesmith::{Element, Epilogue, Operand, RowsMut, bf16};
use safetensors::Dtype;

use crate::affine_cases::Scalar;
use crate::case::Case;

/// A kind of layer. Its output, and so the epilogue's `accum`, is laid out like the case's `out`.
pub trait Layer {
    /// `x` holds the case's tensor `x`.
    fn run<X: Code, Y: Element>(
        &self,
        case: &Case,
        x: (&Affine<X>, &[X]),
        epilogue: &dyn Epilogue,
        y: RowsMut<Y>,
    );
}

pub fn check(case: &Case, layer: &impl Layer) {
    match case.tensor("out").dtype {
        Dtype::F32 => check_floats::<f32>(case, layer),
        Dtype::BF16 => check_floats::<bf16>(case, layer),
        Dtype::U8 => check_codes::<u8>(case, layer),
        Dtype::I8 => check_codes::<i8>(case, layer),
        other => panic!("no output in {other}"),
    }
}

fn check_floats<Y: nibblesmith::Float + Scalar>(case: &Case, layer: &impl Layer) {
    let mut y = old_output::<Y>(case);
    run(case, layer, (&mut y).into());
    case.expect("out", y);
}

fn check_codes<Y: Code + Scalar>(case: &Case, layer: &impl Layer) {
    let (out, old, mut y) = (affine::<Y>(case, "out"), affine(case, "accum"), old_output(case));
    let view = out.view_mut(&mut y);
    run(case, layer, if case.text("binary") == "sum" { view.previously(&old) } else { view });
    let expected = Y::all(&case.tensor("out").bytes);
    let differing = y.iter().zip(&expected).filter(|(got, expected)| got != expected).count();
    assert!(differing <= y.len().div_ceil(100), "{differing} of {} codes differ", y.len());
    case.expect("out", y);
}

fn old_output<Y: Scalar>(case: &Case) -> Vec<Y> {
    match case.text("binary") {
        "sum" => Y::all(&case.tensor("accum").bytes),
        _ => Y::all(&vec![0x7b; case.tensor("out").bytes.len()]),
    }
}

fn affine<Q: Code>(case: &Case, tensor: &str) -> Affine<Q> {
    let scale = case.params[format!("{tensor}_scale")].as_f64().unwrap_or(1.0);
    let zero_point = case.params[format!("{tensor}_zero_point")].as_i64().unwrap_or(0);
    Affine::per_tensor(scale, zero_point).convention(Convention::ONEDNN)
}

fn run<Y: Element>(case: &Case, layer: &impl Layer, y: RowsMut<Y>) {
    let x = case.tensor("x");
    with_epilogue(case, |epilogue| match x.dtype {
        Dtype::U8 => layer.run(case, (&affine(case, "x"), &x.bytes), epilogue, y),
        Dtype::I8 => layer.run(case, (&affine(case, "x"), &i8::all(&x.bytes)), epilogue, y),
        other => panic!("no activations in {other}"),
    });
}

fn with_epilogue(case: &Case, run: impl FnOnce(&dyn Epilogue)) {
    let bias = case.optional("bias").map(|bias| f32::all(&bias.bytes));
    let added = (case.text("binary") == "add").then(|| case.tensor("accum"));
    let added: Option<Vec<f32>> =
        added.map(|tensor| tensor.numbers().into_iter().map(|value| value as f32).collect());
    let (bias, accum) = (bias.as_deref(), added.as_ref().map(Operand::from));
    let argument = |index: usize| case.params["unary_args"][index].as_f64().unwrap() as f32;
    macro_rules! fused {
        ($formula:expr $(, $name:ident = $value:expr)*) => {{
            #[derive(Epilogue)]
            #[epilogue($formula)]
            struct Fused<'a> {
                bias: Option<&'a [f32]>,
                accum: Option<Operand<'a>>,
                $($name: f32,)*
            }
            run(&Fused { bias, accum, $($name: $value,)* })
        }};
    }
    match (case.text("binary") == "sum", case.text("unary")) {
        (true, "none") => fused!(acc + bias[n] + accum[m][n] + y[m][n]),
        (true, "relu") => fused!(relu(acc + bias[n] + accum[m][n] + y[m][n])),
        (false, "none") => fused!(acc + bias[n] + accum[m][n]),
        (false, "relu") => fused!(relu(acc + bias[n] + accum[m][n])),
        (false, "tanh") => fused!(tanh(acc + bias[n] + accum[m][n])),
        (false, "gelu") => fused!(gelu(acc + bias[n] + accum[m][n])),
        (false, "gelu_tanh") => fused!(gelu_tanh(acc + bias[n] + accum[m][n])),
        (false, "swish") => fused!(swish(acc + bias[n] + accum[m][n])),
        (false, "hardswish") => fused!(hardswish(acc + bias[n] + accum[m][n])),
        (false, "leaky_relu") => {
            fused!(leaky_relu(acc + bias[n] + accum[m][n], slope), slope = argument(0));
        }
        (false, "hardtanh") => fused!(
            hardtanh(acc + bias[n] + accum[m][n], low, high),
            low = argument(0),
            high = argument(1)
        ),
        other => panic!("no epilogue for {other:?}"),
    }
}
