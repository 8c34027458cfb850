//! The cases that a matmul's variant must pass before the tuner times it, and in `verify`.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use anyhow::{Result, ensure};
use nibblesmith::f16;
use nibblesmith::gpu::{Backend, Element, Plan, Target};
use nibblesmith::internal::gpu::{GpuKernel, forced, matmul_of};
use nibblesmith_dsl::gpu::Variant;
use nibblesmith_dsl::ir::matrix::Matrix;
use nibblesmith_dsl::ir::signature::Signature;
use serde::{Deserialize, Serialize};

use super::epilogues::{Formula, Scaled};
use super::matmul::{Case, Packed, Reference, at};
use super::{Device, Form, Fuse, Host, kernel, wrong};
use crate::inputs::Inputs;
use crate::weights::{Weights, ordered_matrix};

/// More than the widest tile, and no multiple of a panel.
const WIDE: usize = 275;
/// The most rows that a ragged check fills tiles for, unless one tile has more.
const TALLEST: usize = 128;
/// The most of K that a ragged check has.
const DEEPEST: usize = 4096;
/// Calls in a chain. An even number, so that it ends in the buffer where it began.
const LINKS: usize = 12;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Check {
    /// Small shapes that fill tiles and leave remainders, with extreme values and strides.
    Ragged,
    /// The subject's own shape, on a sample of the output.
    Whole,
    Dequantize,
    Epilogue(Formula),
    /// Calls that each read the last one's output, with nothing between them.
    Chain,
}

/// What a [`Check`] is made on.
#[derive(Clone, Copy)]
pub struct Subject {
    /// Dequantizing has no variants, and ignores this one.
    pub variant: Variant,
    pub output: Element,
    /// A problem that the variant is meant for.
    pub shape: [usize; 3],
}

/// Checks the variants of one kernel.
pub struct Checker {
    pub signature: Signature,
    kernel: Arc<GpuKernel>,
    /// Variants share these, by shape and type of `x`.
    ragged: HashMap<([usize; 3], Element), Case>,
}

impl Check {
    pub fn formula(self) -> Option<Formula> {
        match self {
            Self::Epilogue(formula) => Some(formula),
            Self::Chain => Some(Formula::Squash),
            _ => None,
        }
    }

    /// A plan with the program that it runs.
    pub fn plan(
        self,
        (kernel, signature): (&Arc<GpuKernel>, &Signature),
        target: &Target,
        Subject { variant, output, shape: shape @ [m, n, k] }: Subject,
    ) -> Result<Plan> {
        let matmul =
            forced(&matmul_of(kernel.clone(), target, &matrix(signature, shape))?, variant);
        if self == Self::Dequantize {
            return Ok(matmul.plan_dequantize(&Form::dense(output, n, k).tensor(()))?);
        }
        let operands = Formula::operands([m, n], output).map(|form| form.tensor(()));
        let epilogue = match self.formula() {
            Some(formula) => Scaled { formula, scale: 1.0 }.fuse(&operands),
            None => ().fuse(&[]),
        };
        let (x, y) = (Form::dense(variant.input, m, k), Form::dense(output, m, n));
        Ok(matmul.plan(&x.tensor(()), &epilogue, &y.tensor(()))?)
    }
}

impl Checker {
    pub fn new(signature: &Signature) -> Self {
        let kernel = kernel(signature, Default::default());
        Self { signature: signature.clone(), kernel, ragged: HashMap::new() }
    }

    pub fn check(
        &mut self,
        device: &mut impl Device,
        check: Check,
        subject: Subject,
    ) -> Result<()> {
        let Subject { output, shape, .. } = subject;
        match check {
            Check::Ragged => return self.ragged(device, subject),
            Check::Whole => self.sampled(device, subject)?.check(device, output).map(drop),
            Check::Dequantize => {
                let weights = awkward(&self.signature, shape);
                let packed = Packed::new(&self.kernel, device.target(), &weights)?;
                packed.check_dequantize(device, &weights.decoded(), output)
            }
            Check::Epilogue(formula) => {
                let case = self.sampled(device, subject)?;
                with_epilogue(device, &case, formula, output, 5).map(drop)
            }
            Check::Chain => {
                let case = self.sampled(device, subject)?;
                chain(device, &case)
            }
        }
        .map_err(at(shape))
    }

    fn ragged(&mut self, device: &mut impl Device, subject: Subject) -> Result<()> {
        let Subject { variant, output, shape: [m, _, k] } = subject;
        let block = self.signature.numerics().block;
        // An odd number of blocks leaves a part of whatever a kernel takes at a time.
        let odd = |k: usize| (k.div_ceil(block) | 1) * block;
        let tallest = TALLEST.max(variant.config.family().shape()[0]);
        let (tall, mut checked) = (m.min(tallest).next_power_of_two(), false);
        // The integer kernels have another way to store rows of whole vectors.
        let aligned =
            (variant.input == Element::U8).then_some(([tall + 9, 136, odd(160.min(k))], 16));
        for (shape, gap) in [
            ([tall + 9, WIDE, odd(384.min(k))], 0),
            ([1, 1, block], 0),
            ([tall.min(8) + 3, 19, odd(DEEPEST.min(k))], 3),
        ]
        .into_iter()
        .chain(aligned)
        {
            let case = match self.ragged.entry((shape, variant.input)) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(entry) => {
                    let (weights, target) = (awkward(&self.signature, shape), device.target());
                    let inputs = awkward_inputs(weights, shape[0], variant.input, target.backend());
                    let reference = Reference::new(&inputs, variant.input);
                    let case = Case::of(&self.kernel, target, reference, inputs.weights)?;
                    entry.insert(Case { gap, ..case })
                }
            };
            if case.problem().allows(variant) {
                case.packed.force(variant);
                case.check(device, output).map_err(at(shape))?;
                checked = true;
            }
        }
        ensure!(checked, "{variant} allows none of the shapes that it is checked on");
        Ok(())
    }

    fn sampled(&self, device: &impl Device, subject: Subject) -> Result<Case> {
        let weights = Weights::repeating(&self.signature, matrix(&self.signature, subject.shape));
        let reference = Reference::sampled(&weights, subject.shape[0], subject.variant.input);
        let mut case = Case::of(&self.kernel, device.target(), reference, weights)?;
        case.packed.force(subject.variant);
        Ok(case)
    }
}

fn matrix(signature: &Signature, [_, n, k]: [usize; 3]) -> Matrix {
    Matrix { tensor_scale: 0.7, ..ordered_matrix(signature.numerics(), [n, k], 1) }
}

fn awkward(signature: &Signature, shape: [usize; 3]) -> Weights {
    Weights::mixed(signature, matrix(signature, shape)).with_degenerate_scales()
}

fn awkward_inputs(weights: Weights, m: usize, element: Element, backend: Backend) -> Inputs {
    let (k, mut inputs) = (weights.matrix.k, Inputs::mixed(weights, m));
    if element == Element::F16 {
        inputs.x.iter_mut().for_each(|x| *x = x.clamp(f16::MIN.into(), f16::MAX.into()));
    }
    // A NaN must spoil its own row and no other. WGSL promises nothing about NaN.
    if backend == Backend::Cuda && m > 7 {
        inputs.x[7 * k + k / 2] = f32::NAN;
    }
    inputs
}

/// Checks one call with `formula`, into a `y` with `gap`. Returns the epilogue and its operands.
fn with_epilogue(
    device: &mut impl Device,
    case @ Case { weights, packed, .. }: &Case,
    formula: Formula,
    output: Element,
    gap: usize,
) -> Result<(Scaled, [Host; 3])> {
    let reference = case.expected();
    let (epilogue, shape @ [m, n]) =
        (formula.scaled_for(&reference.sums), [reference.x.form.rows, weights.matrix.n]);
    let operands = Formula::operands(shape, output).map(|it| Host::random(it, it.width as u64));
    let old = Host::random(Form::dense(output, m, n).with_gap(gap), 1);
    let inputs = [&reference.x].into_iter().chain(&operands).map(|host| host.clone().guarded());
    let y = packed.multiply(device, &Vec::from_iter(inputs), &epilogue, old.clone())?;
    let values = operands.each_ref().map(Host::reals);
    reference.compare_with(&y, |sum, at| epilogue.apply(&values, sum, at, old.real(at)))?;
    Ok((epilogue, operands))
}

/// The matrix is square. The chain must end in the same bits as one that waits after each call.
fn chain<D: Device>(device: &mut D, case: &Case) -> Result<()> {
    let first = &case.reference.x;
    let (epilogue, operands) = with_epilogue(device, case, Formula::Squash, first.form.element, 0)?;
    let operands = operands.iter().map(|host| device.copy(host)).collect::<Result<Vec<_>>>()?;
    let w = device.upload_weights(&case.packed)?;
    let mut results = Vec::new();
    for (waits, is_at_once) in [(true, false), (false, false), (false, true)] {
        let mut x = device.copy(&first.clone().guarded())?;
        let mut y = device.copy(&Host::poisoned(first.form).guarded())?;
        let mut links = |device: &mut D| {
            (0..LINKS).try_for_each(|_| {
                device.multiply(&w, &x, &epilogue, &operands, &mut y)?;
                std::mem::swap(&mut x, &mut y);
                if waits { device.download(&x.buffer).map(drop) } else { Ok(()) }
            })
        };
        if is_at_once { device.at_once(links) } else { links(device) }?;
        results.push(device.fetch(&x)?.buffer);
    }
    if results.iter().any(|result| *result != results[0]) {
        return Err(wrong("the result differs if nothing waits between calls"));
    }
    Ok(())
}
