//! Layers as quantized networks have them: `u8` with the channels last in, and codes out. With
//! VNNI, tiles read those in place, and requantize a bias and a clamp themselves.

use fastrand::Rng;
use nibblesmith::affine::{Affine, Code, Convention};
use nibblesmith::conv::{ConvKernel, PackedConv};
use nibblesmith::{Context, Epilogue};
use nibblesmith_dsl::ir::conv::{Integers, reference};

use crate::random::{Drawn, Family, assert_same, bytes, draw};
use crate::{Int8Conv, guard, int8, signed};

#[derive(Epilogue)]
#[epilogue(relu(acc + bias[n]))]
struct Relu<'a> {
    bias: &'a [f32],
}

#[derive(Epilogue)]
#[epilogue(clamp(bias[n] + acc, -6, high))]
struct Clamp<'a> {
    bias: Option<&'a [f32]>,
    high: f32,
}

/// It only looks like a bias and a clamp.
#[derive(Epilogue)]
#[epilogue(relu(acc - bias[n]))]
struct Minus<'a> {
    bias: &'a [f32],
}

struct Layer {
    drawn: Drawn,
    w: PackedConv,
    x: Vec<u8>,
    of_x: Affine<u8>,
    sums: Vec<f32>,
}

impl Layer {
    /// Scales are powers of two, so that many values are ties.
    fn new(family: Family, rng: &mut Rng) -> Self {
        let mut draws = std::iter::repeat_with(|| draw(family, 1, rng));
        let drawn = draws.find(|drawn| drawn.geometry.channels_last).unwrap();
        let [n, k] = drawn.geometry.filter.matrix();
        let scales = (0..n).map(|_| 0.5_f32.powi(rng.i32(0..12))).collect();
        let levels = signed(&bytes(n * k, rng)).iter().map(|level| level >> 4).collect();
        let weights = Integers { levels, scales };
        let (x, zero) = (bytes(drawn.geometry.input_len(), rng), rng.u8(..));
        let centred = Vec::from_iter(x.iter().map(|code| i32::from(*code) - i32::from(zero)));
        let sums = reference::integers(&drawn.geometry, &centred, 0.5, &weights);
        let w = Int8Conv::pack(int8(&weights), drawn.conv.clone()).unwrap();
        Self { drawn, w, x, of_x: Affine::per_tensor(0.5, zero), sums }
    }

    /// `formula(sum, channel)` is what `epilogue` computes.
    fn check<Q: Code + Default + PartialEq>(
        &self,
        of_y: &Affine<Q>,
        epilogue: &dyn Epilogue,
        formula: impl Fn(f32, usize) -> f32,
    ) {
        let (n, len) = (self.drawn.geometry.filter.outputs, self.sums.len());
        let real = Vec::from_iter((0..len).map(|at| formula(self.sums[at], at % n)));
        let [mut expected, mut y] = [0; 2].map(|_| vec![Q::default(); len]);
        of_y.quantize(&real, &[len], &mut expected).unwrap();
        let x = self.of_x.view(&self.x, self.drawn.shape.clone());
        let mut context = Context::with_threads(1 + len % 3).unwrap();
        context.conv_with(&self.w, x, epilogue, of_y.view_mut(&mut y)).unwrap();
        assert!(y == expected, "{:?}", self.drawn);
    }
}

#[test]
fn codes_are_those_that_quantizing_the_reference_gives() {
    let families =
        [Family::Deep, Family::Pointwise, Family::Words, Family::Sliding, Family::Depthwise];
    for (seed, family) in
        nibblesmith_check::seeds(0..6).flat_map(|seed| families.map(|it| (seed, it)))
    {
        let rng = &mut Rng::with_seed(seed);
        guard::guarded(seed as usize, || check(&Layer::new(family, rng), seed as usize, rng));
    }
}

fn check(layer: &Layer, turn: usize, rng: &mut Rng) {
    let (Layer { drawn, w, x, of_x, sums }, mut y) = (layer, vec![f32::NAN; layer.sums.len()]);
    w.conv(of_x.view(x, drawn.shape.clone()), &mut y).unwrap();
    assert_same(&y, sums, drawn);

    let conventions = [Convention::TORCH, Convention::ONEDNN, Convention::ONNX, Convention::BURN];
    let (convention, scale) = (conventions[turn % 4], [1.0, 0.3][rng.usize(..2)]);
    let of_y = Affine::<u8>::per_tensor(scale, [0, rng.u8(..)][turn % 2]).convention(convention);
    let of_signed = Affine::<i8>::per_tensor(scale, rng.i8(-99..99)).convention(convention);
    let n = drawn.geometry.filter.outputs;
    let mut bias = Vec::from_iter((0..n).map(|_| f32::from(rng.i8(..)) / 4.0));
    let relu = |value: f32| if value < 0.0 { 0.0 } else { value };

    layer.check(&of_y, &Relu { bias: &bias }, |sum, at| relu(sum + bias[at]));
    let present = rng.bool().then_some(&bias[..]);
    layer.check(&of_signed, &Clamp { bias: present, high: 20.5 }, |sum, at| {
        present.map_or(sum, |bias| bias[at] + sum).clamp(-6.0, 20.5)
    });
    match turn % 3 {
        0 => layer.check(&of_signed.range(-100..=100), &(), |sum, _| sum),
        1 if turn.is_multiple_of(2) => {
            let reversed = Affine::<u8>::per_tensor(-0.5, 200).allow_negative_scales();
            layer.check(&reversed, &Relu { bias: &bias }, |sum, at| relu(sum + bias[at]));
        }
        1 => layer.check(&of_y, &Minus { bias: &bias }, |sum, at| relu(sum - bias[at])),
        _ => {
            // A tile would turn either into the least code.
            bias[rng.usize(..n)] = [f32::NAN, 3e9][turn % 2];
            layer.check(&of_signed, &Clamp { bias: Some(&bias), high: 99.0 }, |sum, at| {
                (bias[at] + sum).clamp(-6.0, 99.0)
            });
        }
    }
}
