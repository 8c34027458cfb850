//! oneDNN's quantized convolutions, with the activations and the weights in both layouts.

use nibblesmith::affine::{Affine, Code, Convention};
use nibblesmith::conv::{Conv, ConvKernel, Nchw, Nhwc, PackedConv, Shape};
use nibblesmith::formats::Int8;
use nibblesmith::{Element, Epilogue, Kernel, RowsMut, bf16};
use safetensors::Dtype;

use crate::case::{Case, Tensor};

#[derive(Kernel)]
#[kernel(op = conv, weights = Int8, activations = quantized)]
#[tiling(m = 4, n = 16)]
struct Int8Conv;

pub fn check(case: &Case) {
    for (weights_last, last) in [(false, false), (false, true), (true, false), (true, true)] {
        let run = Run { case, w: pack(case, weights_last), last };
        let y = match case.tensor("out").dtype {
            Dtype::U8 => run.codes(|number| number as u8),
            Dtype::I8 => run.codes(|number| number as i8),
            Dtype::BF16 => run.floats(bf16::from_f64),
            _ => run.floats(|number| number as f32),
        };
        let shape = &case.tensor("out").shape;
        let pixels = y.len() / shape[0] / shape[1];
        case.expect("out", if last { transpose(&y, [pixels, shape[1]]) } else { y });
    }
}

fn pack(case: &Case, channels_last: bool) -> PackedConv {
    let list =
        |name: &str| -> Vec<usize> { serde_json::from_value(case.params[name].clone()).unwrap() };
    let (weight, groups) = (case.tensor("weight"), number(case, "groups") as usize);
    let (mut shape, mut codes) = (weight.shape.clone(), weight.elements(i8::from_le_bytes));
    let transposed = case.op == "conv_transpose";
    if transposed {
        (shape[0], shape[1]) = (shape[1] * groups, shape[0] / groups);
    } else if channels_last {
        codes = transpose(&codes, [shape[1], shape[2..].iter().product()]);
    }
    let conv = if channels_last { Conv::channels_last(last(&shape)) } else { Conv::new(shape) };
    let mut conv = conv
        .stride(list("stride"))
        .padding(list("padding"))
        .dilation(list("dilation"))
        .groups(groups);
    if transposed {
        conv = conv.transposed().output_padding(list("output_padding"));
        codes = conv.outputs_first(&codes).unwrap();
    }
    let scales = case.tensor("weight_scale").elements(f32::from_le_bytes);
    Int8Conv::pack(Int8 { codes: &codes, scales: &scales }, conv).unwrap()
}

struct Run<'a> {
    case: &'a Case,
    w: PackedConv,
    /// Whether the activations have their channels last.
    last: bool,
}

impl Run<'_> {
    fn codes<Q: Code + Into<f64>>(&self, cast: fn(f64) -> Q) -> Vec<f64> {
        let (mut y, new, old) = (self.output(cast), self.affine("out"), self.affine("accum"));
        let view = new.view_mut(&mut y);
        self.into(if self.case.text("binary") == "sum" { view.previously(&old) } else { view });
        y.into_iter().map(Into::into).collect()
    }

    fn floats<T: nibblesmith::Float + Into<f64>>(&self, cast: fn(f64) -> T) -> Vec<f64> {
        let mut y = self.output(cast);
        self.into((&mut y).into());
        y.into_iter().map(Into::into).collect()
    }

    /// What the output holds before the call.
    fn output<T: Copy>(&self, cast: fn(f64) -> T) -> Vec<T> {
        let stale = || vec![cast(77.0); self.case.tensor("out").shape.iter().product()];
        self.case.optional("accum").map_or_else(stale, |old| self.laid_out(old, cast))
    }

    fn into<Y: Element>(&self, y: RowsMut<Y>) {
        let bias = self.case.optional("bias").map(|bias| bias.elements(f32::from_le_bytes));
        macro_rules! with {
            ($formula:expr $(, $name:ident = $index:literal)*) => {{
                #[derive(Epilogue)]
                #[epilogue($formula)]
                struct Post<'a> { bias: Option<&'a [f32]>, $($name: f32),* }
                $(let $name = self.case.params["unary_args"][$index].as_f64().unwrap() as f32;)*
                self.with(Post { bias: bias.as_deref(), $($name),* }, y)
            }};
        }
        match (self.case.text("binary"), self.case.text("unary")) {
            ("none", "none") => with!(acc + bias[n]),
            ("none", "relu") => with!(relu(acc + bias[n])),
            ("none", "hardtanh") => with!(hardtanh(acc + bias[n], low, high), low = 0, high = 1),
            ("none", "hardswish") => with!(hardswish(acc + bias[n])),
            ("none", "swish") => with!(swish(acc + bias[n])),
            ("sum", "none") => with!(acc + bias[n] + y[m][n]),
            ("sum", "relu") => with!(relu(acc + bias[n] + y[m][n])),
            other => panic!("no epilogue is {other:?}"),
        }
    }

    fn with<Y: Element>(&self, epilogue: impl Epilogue, y: RowsMut<Y>) {
        let x = self.case.tensor("x");
        let shape: Shape<_> = if self.last { Nhwc(last(&x.shape)) } else { Nchw(x.shape.clone()) };
        let done = if x.dtype == Dtype::I8 {
            let codes = self.laid_out(x, |number| number as i8);
            self.w.conv_with(self.affine("x").view(&codes, shape), epilogue, y)
        } else {
            let codes = self.laid_out(x, |number| number as u8);
            self.w.conv_with(self.affine("x").view(&codes, shape), epilogue, y)
        };
        done.unwrap();
    }

    fn affine<Q: Code>(&self, name: &str) -> Affine<Q> {
        let [scale, zero] =
            ["scale", "zero_point"].map(|part| number(self.case, &format!("{name}_{part}")));
        Affine::per_tensor(scale, zero as i32).convention(Convention::ONEDNN)
    }

    fn laid_out<T: Copy>(&self, tensor: &Tensor, cast: fn(f64) -> T) -> Vec<T> {
        let values: Vec<T> = tensor.numbers().into_iter().map(cast).collect();
        let sizes = [tensor.shape[1], tensor.shape[2..].iter().product()];
        if self.last { transpose(&values, sizes) } else { values }
    }
}

fn number(case: &Case, name: &str) -> f64 {
    case.params[name].as_f64().unwrap()
}

/// `shape` with its second size last.
fn last(shape: &[usize]) -> Vec<usize> {
    [&shape[..1], &shape[2..], &shape[1..2]].concat()
}

/// Transposes each of the matrices that `values` consists of.
fn transpose<T: Copy>(values: &[T], [rows, columns]: [usize; 2]) -> Vec<T> {
    let size = rows * columns;
    (0..values.len())
        .map(|at| values[at / size * size + at % rows * columns + at % size / rows])
        .collect()
}
