//! The harness of what an engine calls beside plain products: several matrices at once, gated
//! products and experts. A seeded case is one call, which runs on a few routings.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Error, Result};
use fastrand::Rng;
use nibblesmith::Epilogue;
use nibblesmith::gpu::{Backend, Element, Experts, Fused, Matmul, Plan, Target, Tensor};
use nibblesmith::internal::gpu::{GpuKernel, Stacker, Store};
use nibblesmith_dsl::gpu::ELEMENTS;
use nibblesmith_dsl::gpu::Variant;
use nibblesmith_dsl::gpu::bound::{self, Expected};
use nibblesmith_dsl::ir::matrix::Matrix;
use nibblesmith_dsl::ir::signature::Signature;

use super::matmul::{self, Packed};
use super::{Array, Device, Form, Host, kernel, wrong};
use crate::weights::{Weights, ordered_matrix, random_transform, shuffled_columns};
use crate::within;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Each,
    Gated,
    Experts,
    GatedExperts,
}

/// Each kind of call on few rows, which GEMV kernels take, and on many.
pub const KINDS: usize = 8;

/// Between them these have both modes, both lengths of chunk, gains, tables and codebooks.
const SIGNATURES: [&str; 7] = [
    "block=256 bits=4 map=linear:0 scale=f16/256*0..63/32 offset=f16/256*0..63/32 activations=i8/256",
    "block=16 bits=4 map=given scale=e4m3/16 gain=given repeats activations=f32",
    "block=32 bits=4 map=linear:0 zero=0..16/32 scale=given/32 repeats activations=i8/32",
    "block=32 bits=3 map=integers:1,3,5,7,-1,-3,-5,-7 scale=f16/32*1..31:2/16 gain=0.125 \
     book=4:2:2:0123321010322201 book=8:1:1:0110100110010111 activations=f32",
    "block=32 bits=4 map=linear:-8 scale=f16/32 activations=i8/32",
    "block=32 bits=5 map=linear:0 scale=f16/32 offset=f16/32 gain=given activations=f32",
    "block=32 bits=16 map=plain:f16 scale=f32/32 activations=f32",
];

/// The experts of a layer. The last is never chosen.
const EXPERTS: usize = 7;

/// What a device's functions and roundings may add, for each unit of a value.
const ROUNDING: f64 = 1e-4;

#[derive(Epilogue)]
#[epilogue(silu(acc * alpha + bias[n]))]
struct Gate<'a> {
    alpha: f32,
    bias: Option<&'a [f32]>,
}

#[derive(Epilogue)]
#[epilogue((acc * alpha + bias[n]) * weight[m] + skip[m][n])]
struct Linear<'a> {
    alpha: f32,
    bias: Option<&'a [f32]>,
    weight: Option<&'a [f32]>,
    skip: Option<&'a [f32]>,
}

/// The weights of one product, or its experts, and its epilogue.
pub struct Side {
    weights: Vec<Weights>,
    packed: Vec<Packed>,
    is_gate: bool,
    alpha: f32,
    /// `bias`, `weight` and `skip`. A bias may have a row for each expert.
    operands: [Option<Host>; 3],
}

/// One call, with the device's copies of its inputs.
pub struct Call<'a, B> {
    sides: &'a [Side],
    /// Whether the two sides are a gate and an up projection.
    pub is_gated: bool,
    pub x: &'a Array<B>,
    /// Only experts have these.
    pub choices: Option<&'a Array<B>>,
    operands: &'a [[Option<Array<B>>; 3]],
}

impl<'a, B> Call<'a, B> {
    /// The epilogue of each side.
    pub fn epilogues<T>(&self, tensor: impl Fn(&'a Array<B>) -> Tensor<T>) -> Vec<Fused<T>> {
        let fuse = |(side, operands): (&Side, &'a [Option<Array<B>>; 3])| {
            let [bias, weight, skip] =
                operands.each_ref().map(|operand| operand.as_ref().map(&tensor));
            match side.is_gate {
                true => Gate::on_gpu(side.alpha, bias),
                false => Linear::on_gpu(side.alpha, bias, weight, skip),
            }
        };
        self.sides.iter().zip(self.operands).map(fuse).collect()
    }

    /// The matrix of each side, unless they are experts.
    pub fn matrices(&self) -> impl Iterator<Item = &'a Packed> {
        self.sides.iter().map(|side| &side.packed[0])
    }

    /// The experts of each side, in `store`.
    pub fn stacks<S: Store>(&self, store: &S) -> Result<Vec<S::Packed>> {
        let stack = |side: &Side| {
            let mut stacker = Stacker::new(store, side.packed.len())?;
            for Packed { matmul, shards } in &side.packed {
                stacker.push_packed(matmul, shards)?;
            }
            Ok(stacker.finish()?)
        };
        self.sides.iter().map(stack).collect()
    }

    /// The plans and their shards, for a launcher of one's own.
    pub fn plans(&self, target: &Target, ys: &[Form]) -> Result<(Vec<Plan>, Vec<Vec<u8>>)> {
        let tensor = |array: &Array<B>| array.form.tensor(());
        let (x, e, ys) = (
            &tensor(self.x),
            self.epilogues(tensor),
            Vec::from_iter(ys.iter().map(|y| y.tensor(()))),
        );
        if let Some(choices) = &self.choices.map(tensor) {
            let (w, shards): (Vec<_>, Vec<_>) = self.stacks(target)?.into_iter().unzip();
            let plans = match &w[..] {
                [gate, up] => Experts::plan_gated(choices, x, (gate, &e[0]), (up, &e[1]), &ys[0])?,
                _ => vec![w[0].plan(choices, x, &e[0], &ys[0])?],
            };
            return Ok((plans, shards.concat()));
        }
        let w = Vec::from_iter(self.matrices().map(|packed| &packed.matmul));
        let plans = match self.is_gated {
            true => Matmul::plan_gated(x, (w[0], &e[0]), (w[1], &e[1]), &ys[0])?,
            false => {
                Matmul::plan_each(x, &Vec::from_iter((0..w.len()).map(|i| (w[i], &e[i], &ys[i]))))?
            }
        };
        Ok((plans, self.matrices().flat_map(|packed| packed.shards.clone()).collect()))
    }
}

/// A seeded call.
struct Case {
    kind: Kind,
    sides: Vec<Side>,
    x: Host,
    /// The rows of `y`.
    m: usize,
    output: Element,
}

/// Runs the case with this seed. Each [`KINDS`] seeds in a row have every kind.
pub fn check(device: &mut impl Device, seed: usize) -> Result<()> {
    check_seeded(device, seed, false, None)
}

/// The same, with the variant that `variant` gives for the type of `x` in place of the default.
pub fn check_forced(
    device: &mut impl Device,
    seed: usize,
    variant: &dyn Fn(Element) -> Variant,
) -> Result<()> {
    check_seeded(device, seed, false, Some(variant))
}

/// The same, on matrices that have transforms.
pub fn check_transformed(device: &mut impl Device, seed: usize) -> Result<()> {
    check_seeded(device, seed, true, None).map_err(within("with transforms"))
}

fn check_seeded(
    device: &mut impl Device,
    seed: usize,
    has_transforms: bool,
    variant: Option<&dyn Fn(Element) -> Variant>,
) -> Result<()> {
    let rng = &mut Rng::with_seed(seed as u64);
    let mut case = Case::new(device.target(), seed, has_transforms, rng)?;
    if let Some(variant) = variant.map(|variant| variant(case.x.form.element)) {
        case.sides.iter_mut().flat_map(|side| &mut side.packed).for_each(|it| it.force(variant));
    }
    let signatures =
        Vec::from_iter(case.sides.iter().map(|side| side.weights[0].signature.to_string()));
    let place = format!("in engine call {seed} ({:?}, m = {}, {signatures:?})", case.kind, case.m);
    let routings = match case.kind {
        Kind::Each | Kind::Gated => vec![None],
        _ => Vec::from_iter(routings(case.m, rng).map(Some)),
    };
    routings
        .iter()
        .try_for_each(|choices| case.check(device, choices.as_deref()))
        .map_err(within(place))
}

/// Runs `count` experts of `n` by `k` on `rows` of `x`, which have `each` random choices.
pub fn check_experts(
    device: &mut impl Device,
    sizes @ [count, n, k, rows, each]: [usize; 5],
) -> Result<()> {
    let signature: Signature = SIGNATURES[4].parse().map_err(Error::msg)?;
    let (kernel, rng) = (kernel(&signature, Default::default()), &mut Rng::with_seed(0));
    let expert = |seed| Weights::seeded(&signature, Matrix::new([n, k]), false, seed << 32);
    let weights = Vec::from_iter((0..count as u64).map(expert));
    let packed = pack(&kernel, device.target(), &weights, false)?;
    let sides =
        vec![Side { weights, packed, is_gate: false, alpha: 1.0, operands: [None, None, None] }];
    let (x, m) = (Host::random(Form::dense(Element::F32, rows, k), 0), rows * each);
    let choices = Vec::from_iter((0..m).map(|_| rng.u32(..count as u32)));
    let case = Case { kind: Kind::Experts, sides, x, m, output: Element::F32 };
    case.check(device, Some(&choices)).map_err(within(format!("with the sizes {sizes:?}")))
}

/// An uneven routing with choices that are no experts, and one in which all choose the same.
fn routings(m: usize, rng: &mut Rng) -> [Vec<u32>; 2] {
    let chosen = EXPERTS as u32 - 1;
    let mut uneven = Vec::from_iter((0..m).map(|_| rng.u32(..chosen).max(rng.u32(..chosen))));
    for stray in [EXPERTS as u32, u32::MAX] {
        uneven[rng.usize(..m)] = stray;
    }
    [uneven, vec![rng.u32(..chosen); m]]
}

impl Case {
    fn new(target: &Target, seed: usize, has_transforms: bool, rng: &mut Rng) -> Result<Self> {
        let kind = [Kind::Each, Kind::Gated, Kind::Experts, Kind::GatedExperts][seed / 2 % 4];
        let (is_many, round) = (seed % 2 == 1, seed / KINDS);
        let has_experts = matches!(kind, Kind::Experts | Kind::GatedExperts);
        // A down projection has a row of x for each choice.
        let each = if has_experts { [3, 1, 2][round % 3] } else { 1 };
        let m = match (has_experts, is_many) {
            (false, false) => 1 + round % 2,
            (false, true) => [11, 35, 4][round % 3],
            (true, false) => 6,
            (true, true) => [96, 18, 342][round % 3],
        };
        // A long row is split among blocks, if they are few.
        let k = if is_many && !has_experts { 1280 } else { 256 * rng.usize(1..=2) };
        let (first, other) = (seed + 2 * round, seed + 2 * round + 1 + round % 5);
        let formats = match kind {
            Kind::Each => vec![first, first, other],
            Kind::Experts => vec![first],
            _ => vec![first, if round % 4 == 2 { other } else { first }],
        };
        let [input, output] = [(); 2].map(|()| ELEMENTS[rng.usize(..ELEMENTS.len())]);
        // With one multiprocessor, small matrices get the tiles of large ones.
        let target = if round % 3 == 2 { target.clone().processors(1) } else { target.clone() };
        let x = Host::random(Form::dense(input, m / each, k).with_gap(rng.usize(..3)), rng.u64(..));

        let (mut sides, mut kernels, mut n) = (Vec::new(), HashMap::new(), rng.usize(17..90));
        let (columns_seed, count) = (rng.u64(..), if has_experts { EXPERTS } else { 1 });
        for (index, format) in
            formats.into_iter().map(|format| format % SIGNATURES.len()).enumerate()
        {
            let signature: Signature = SIGNATURES[format].parse().map_err(Error::msg)?;
            let kernel =
                kernels.entry(format).or_insert_with(|| kernel(&signature, Default::default()));
            if kind == Kind::Each {
                n = rng.usize(1..150);
            }
            // Matrices share a transform of the input, as in Bonsai, or each has its own on both sides, as in EXL3.
            let is_own = (seed + seed / 4 + round) % 2 == 1;
            n = n.next_multiple_of(if has_transforms && is_own { 16 } else { 1 });
            let weights = Vec::from_iter((0..count).map(|expert| {
                // Columns are in order, shuffled alike, or shuffled for each expert.
                let order = [None, Some(0), Some(expert as u64)][(seed + round) % 3];
                let shuffle =
                    |order| shuffled_columns(k, 256, &mut Rng::with_seed(columns_seed ^ order));
                let mut matrix = Matrix {
                    columns: order.map(shuffle),
                    gain: 0.5 + rng.f32(),
                    tensor_scale: 0.5 + rng.f32(),
                    ..ordered_matrix(signature.numerics(), [n, k], 2)
                };
                if has_transforms {
                    let own = if is_own { 1 + index * count + expert } else { 0 };
                    let (rng, blocks) = (&mut Rng::with_seed(own as u64), [128, 16]);
                    matrix.transform = random_transform(signature.mode(), [n, k], blocks, rng);
                    if !is_own {
                        matrix.transform.output = Default::default();
                    }
                }
                Weights::seeded(&signature, matrix, false, rng.u64(..))
            }));
            let packed = pack(kernel, &target, &weights, round % 2 == 1 && kind != Kind::Each)?;

            let mut operand = |is_present: bool, rows, width| {
                is_present.then(|| Host::random(Form::dense(output, rows, width), rng.u64(..)))
            };
            let is_alone = kind == Kind::Experts;
            let operands = [
                operand(
                    kind != Kind::Each || round % 2 == 1 && index != 1,
                    [count, 1][round % 2],
                    n,
                ),
                operand(is_alone, 1, m),
                operand(is_alone, m, n),
            ];
            let is_gate = index == 0 && matches!(kind, Kind::Gated | Kind::GatedExperts);
            let mut side = Side { weights, packed, is_gate, alpha: 1.0, operands };
            // The sums are to be as large as the operands.
            let sums = side.sums(&x, 0, &[0]);
            side.alpha =
                (n as f64 / sums.iter().map(|sum| sum.value.abs()).sum::<f64>().max(1e-30)) as f32;
            sides.push(side);
        }
        Ok(Self { kind, sides, x, m, output })
    }

    /// The results must be right, and have the same bits a second time.
    fn check<D: Device>(&self, device: &mut D, choices: Option<&[u32]>) -> Result<()> {
        let is_gated = self.sides[0].is_gate;
        let groups = Vec::from_iter(self.sides.chunks(if is_gated { 2 } else { 1 }));
        let olds = Vec::from_iter(groups.iter().map(|sides| {
            Host::random(
                Form::dense(self.output, self.m, sides[0].n()).with_gap(sides[0].n() % 3),
                1,
            )
        }));
        let words =
            choices.map(|choices| choices.iter().flat_map(|choice| choice.to_le_bytes()).collect());
        let words = words.map(|words| Host::from_bytes(words, Element::U32, None));
        // The second run has buffers of their exact sizes, since an emulator sees any access beyond those.
        let mut run = |is_guarded: bool| {
            let copy = |host: &Host| {
                device.copy(&if is_guarded { host.clone().guarded() } else { host.clone() })
            };
            let mut operands = Vec::new();
            for Side { operands: [bias, weight, skip], .. } in &self.sides {
                let [bias, weight, skip] =
                    [bias, weight, skip].map(|host| host.as_ref().map(copy).transpose());
                operands.push([bias?, weight?, skip?]);
            }
            let (x, choices) = (&copy(&self.x)?, words.as_ref().map(copy).transpose()?);
            let mut ys = olds.iter().map(copy).collect::<Result<Vec<_>>>()?;
            let call = Call {
                sides: &self.sides,
                is_gated,
                x,
                choices: choices.as_ref(),
                operands: &operands,
            };
            device.engine_call(&call, &mut ys)?;
            ys.iter().map(|y| device.fetch(y)).collect::<Result<Vec<_>>>()
        };
        let (ys, again) = (run(true)?, run(false)?);
        for (index, sides) in groups.into_iter().enumerate() {
            self.compare(sides, choices, &olds[index], &ys[index])
                .map_err(within(format!("in output {index}")))?;
            if ys[index].buffer != again[index].buffer {
                return Err(wrong("a second run gives other bits"));
            }
        }
        Ok(())
    }

    /// `y` is the product of the outputs of `sides`. A row that chose no expert is still `old`.
    fn compare(&self, sides: &[Side], choices: Option<&[u32]>, old: &Host, y: &Host) -> Result<()> {
        let (n, each) = (sides[0].n(), self.m / self.x.form.rows.max(1));
        let exactly = |value: f32| Expected { value: value.into(), tolerance: 0.0 };
        let mut expected = Vec::from_iter(old.values().into_iter().map(exactly));
        for expert in 0..sides[0].weights.len() {
            let chose =
                |row: &usize| choices.is_none_or(|choices| choices[*row] as usize == expert);
            let rows = Vec::from_iter((0..self.m).filter(chose));
            for (index, side) in sides.iter().enumerate() {
                let sums =
                    side.sums(&self.x, expert, &Vec::from_iter(rows.iter().map(|row| row / each)));
                for (at, sum) in sums.into_iter().enumerate() {
                    let (row, column) = (rows[at / n], at % n);
                    let (own, whole) =
                        (side.finish(sum, expert, [row, column]), &mut expected[row * n + column]);
                    *whole = if index == 0 { own } else { self.times(*whole, own) };
                }
            }
        }
        for (at, (got, expected)) in y.values().into_iter().zip(expected).enumerate() {
            if !expected.admits(got, self.output) {
                let (row, column) = (at / n, at % n);
                let choice = choices
                    .map_or(String::new(), |choices| format!(", with the choice {}", choices[row]));
                return Err(wrong(format!(
                    "y[{row}][{column}] is {got:e} for {expected:?}{choice}"
                )));
            }
        }
        Ok(())
    }

    /// The gate's value may have been rounded to the type of `y`.
    fn times(&self, gate: Expected, up: Expected) -> Expected {
        let rounding = match self.output {
            Element::F16 => 2f64.powi(-11),
            Element::Bf16 => 2f64.powi(-8),
            _ => 0.0,
        };
        let slack = gate.tolerance + rounding * (gate.value.abs() + gate.tolerance);
        let tolerance = slack * (up.value.abs() + up.tolerance) + gate.value.abs() * up.tolerance;
        Expected { value: gate.value * up.value, tolerance }
    }
}

/// With `is_cramped`, a WGSL device binds only three experts or half a matrix, and only some rows of a tensor.
fn pack(
    kernel: &Arc<GpuKernel>,
    target: &Target,
    weights: &[Weights],
    is_cramped: bool,
) -> Result<Vec<Packed>> {
    let mut target = target.clone();
    if is_cramped && target.backend() == Backend::Wgsl {
        let shards = Packed::new(kernel, &target, &weights[0])?.shards;
        let (bytes, columns) = (shards[0].len(), weights.len() * shards.get(1).map_or(0, Vec::len));
        let most = if weights.len() > 1 { 3 * bytes + 64 } else { (bytes / 2 + 256).max(8192) };
        target = target.binding_bytes(most.max(columns));
    }
    weights.iter().map(|weights| Packed::new(kernel, &target, weights)).collect()
}

impl Side {
    fn n(&self) -> usize {
        self.weights[0].matrix.n
    }

    /// These `rows` of `x` times one of its matrices.
    fn sums(&self, x: &Host, expert: usize, rows: &[usize]) -> Vec<Expected> {
        let (weights, columns) = (&self.weights[expert], Vec::from_iter(0..self.n()));
        let sums = |rounding| matmul::sums(weights, rounding, x, [rows, &columns]);
        match rows.len() {
            0 => Vec::new(),
            _ => bound::with_exact_weights(&weights.signature, sums),
        }
    }

    /// What the epilogue makes of `sum`.
    fn finish(&self, sum: Expected, expert: usize, [row, column]: [usize; 2]) -> Expected {
        let [bias, weight, skip] = self.operands.each_ref().map(Option::as_ref);
        let bias = bias.map_or(0.0, |bias| bias.value([expert % bias.form.rows, column]));
        let weight = weight.map_or(1.0, |weight| weight.value([0, row]));
        let skip = skip.map_or(0.0, |skip| skip.value([row, column]));
        let [alpha, bias, weight, skip] = [self.alpha, bias, weight, skip].map(f64::from);
        let inner = sum.value * alpha + bias;
        let value =
            if self.is_gate { inner / (1.0 + (-inner).exp()) } else { inner * weight + skip };
        // Neither formula is steeper than 1.1.
        Expected { value, tolerance: 1.1 * alpha * sum.tolerance + ROUNDING * (1.0 + inner.abs()) }
    }
}
