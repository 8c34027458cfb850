//! Runs trials, in a worker.

use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Error, Result, bail, ensure};
use nibblesmith::gpu::{Element, Matmul};
use nibblesmith::internal::gpu::{GpuKernel, forced, pack_records, problem};
use nibblesmith_dsl::gpu::bound::Expected;
use nibblesmith_dsl::ir::record::RecordLayout;
use nibblesmith_dsl::ir::signature::Signature;
use nibblesmith_dsl::lock::Lock;

use super::array::{self, Form};
use super::device::Device;
use super::epilogues::{Finish, Formula};
use super::product::{Product, degenerate_weights, require_admitted};
use super::trial::{Check, KernelTrial};
use crate::problem::shape::Shape;
use crate::target::candidate::{Failure, FailureKind};
use crate::target::worker::values::{self, Records};

/// More than the widest tile, and no multiple of a panel.
const WIDE: usize = 275;
/// The most rows that a ragged check fills tiles for, and the most of K.
const TALLEST: usize = 128;
const DEEPEST: usize = 4096;
/// Calls in a chain. An even number, so that it ends in the buffer where it began.
const LINKS: usize = 12;

/// Checks one kernel, and keeps the references that its variants share.
pub struct Checker {
    pub signature: Signature,
    kernel: Arc<GpuKernel>,
    random: Records,
    degenerate: Records,
    references: Vec<(Shape, Element, Rc<Product>)>,
}

impl Checker {
    pub fn new(signature: &Signature) -> Self {
        let matrix = values::matrix(signature.numerics(), [0; 2], 1);
        let coherent = |records| values::coherent(signature, &matrix, records);
        Self {
            signature: signature.clone(),
            kernel: super::kernel(signature, Lock::default()),
            random: coherent(values::random_weights(signature.numerics())),
            degenerate: coherent(degenerate_weights(signature.numerics())),
            references: Vec::new(),
        }
    }

    pub fn check(&mut self, device: &mut impl Device, trial: &KernelTrial) -> Result<()> {
        let shape = trial.shape;
        match trial.check {
            Check::Ragged => self.ragged(device, trial),
            Check::Whole => self.whole(device, trial).map_err(at(shape)),
            Check::Dequantize => self.dequantize(device, trial).map_err(at(shape)),
            Check::Epilogue(formula) => self.epilogue(device, trial, formula).map_err(at(shape)),
            Check::Chain => self.chain(device, trial).map_err(at(shape)),
        }
    }

    fn ragged(&mut self, device: &mut impl Device, trial: &KernelTrial) -> Result<()> {
        let (block, input) = (self.signature.numerics().block, trial.variant.input);
        // An odd number of blocks leaves a part of whatever a kernel takes at a time.
        let odd = |k: usize| (k.div_ceil(block) | 1) * block;
        let tall = trial.shape.m.min(TALLEST).next_power_of_two();
        let problems = [
            (Shape { m: tall + 9, n: WIDE, k: odd(384.min(trial.shape.k)) }, 0),
            (Shape { m: 1, n: 1, k: block }, 0),
            (Shape { m: tall.min(8) + 3, n: 19, k: odd(DEEPEST.min(trial.shape.k)) }, 3),
        ];
        let mut checked = false;
        for (shape @ Shape { m, n, k }, gap) in problems {
            let matmul = self.matrix(device, trial, shape)?;
            if !problem(&matmul, m, input).allows(trial.variant) {
                continue;
            }
            let product = self.reference(device, shape, input);
            let w = upload(device, &matmul, &self.degenerate)?;
            let x = Form { gap, ..Form::dense(input, m, k) };
            let y = Form { gap, ..Form::dense(trial.output, m, n) };
            repeatably(device, &w, &product, [x, y]).map_err(at(shape))?;
            checked = true;
        }
        ensure!(checked, "{} allows none of the shapes that it is checked on", trial.variant);
        Ok(())
    }

    fn whole(&self, device: &mut impl Device, trial: &KernelTrial) -> Result<()> {
        let (shape @ Shape { m, n, k }, input) = (trial.shape, trial.variant.input);
        let matmul = self.matrix(device, trial, shape)?;
        let w = upload(device, &matmul, &self.random)?;
        let product = Product::sampled(&self.signature, &self.random, shape, input);
        repeatably(
            device,
            &w,
            &product,
            [Form::dense(input, m, k), Form::dense(trial.output, m, n)],
        )
    }

    fn dequantize(&self, device: &mut impl Device, trial: &KernelTrial) -> Result<()> {
        let (Shape { n, k, .. }, numerics) = (trial.shape, self.signature.numerics());
        let layout = RecordLayout::new(&numerics.bound_to(&values::matrix(numerics, [n, k], 1)));
        let (mut words, mut weights) = (layout.storage(), vec![0.0; n * k]);
        for (index, block) in weights.chunks_mut(numerics.block).enumerate() {
            let blocks = k / numerics.block;
            (self.degenerate)(index / blocks, index % blocks, 0, &mut words);
            layout.record(&words, 0).decode(block);
        }
        let matmul = self.matrix(device, trial, trial.shape)?;
        let w = upload(device, &matmul, &self.degenerate)?;
        for gap in [0, 3] {
            let mut y = device.poisoned(Form { gap, ..Form::dense(trial.output, n, k) })?;
            device.dequantize(&w, &mut y)?;
            let bytes = device.download(&y.buffer)?;
            y.form.require_written(&bytes)?;
            let exact = |(index, &weight): (usize, &f32)| {
                ([index / k, index % k], Expected { value: weight.into(), tolerance: 0.0 })
            };
            require_admitted(y.form, &bytes, weights.iter().enumerate().map(exact))?;
        }
        Ok(())
    }

    fn epilogue(
        &self,
        device: &mut impl Device,
        trial: &KernelTrial,
        formula: Formula,
    ) -> Result<()> {
        let (shape @ Shape { m, n, k }, input) = (trial.shape, trial.variant.input);
        let matmul = self.matrix(device, trial, shape)?;
        let w = upload(device, &matmul, &self.random)?;
        let product = Product::sampled(&self.signature, &self.random, shape, input);
        let finish = Finish::random(formula, &product.expected, shape, trial.output);
        let (old, operands) = (array::random(m * n, trial.output, 1), finish.upload(device)?);
        let x = device.array(Form::dense(input, m, k), &product.x)?;
        let mut y = device.array(Form { gap: 5, ..Form::dense(trial.output, m, n) }, &old)?;
        device.multiply(&w, &x, Some(&operands), &mut y)?;
        product.compare_with(y.form, &device.download(&y.buffer)?, |sum, [row, column]| {
            finish.apply(sum, [row, column], old[row * n + column])
        })
    }

    /// The shape is square. The chain must end in the same bits as one that waits after each call.
    fn chain<D: Device>(&self, device: &mut D, trial: &KernelTrial) -> Result<()> {
        let (shape, form) = (trial.shape, Form::dense(trial.output, trial.shape.m, trial.shape.k));
        let matmul = self.matrix(device, trial, shape)?;
        let w = upload(device, &matmul, &self.random)?;
        let product = Product::sampled(&self.signature, &self.random, shape, form.element);
        let finish = Finish::random(Formula::Squash, &product.expected, shape, form.element);
        let operands = finish.upload(device)?;
        let fresh =
            |device: &mut D| anyhow::Ok([device.array(form, &product.x)?, device.poisoned(form)?]);

        let ([mut x, mut y], mut patient) = (fresh(device)?, Vec::new());
        for link in 0..LINKS {
            device.multiply(&w, &x, Some(&operands), &mut y)?;
            patient = device.download(&y.buffer)?;
            if link == 0 {
                product.compare_with(form, &patient, |sum, place| finish.apply(sum, place, 0.0))?;
            }
            (x, y) = (y, x);
        }
        for is_recorded in [false, true] {
            let [mut x, mut y] = fresh(device)?;
            let mut links = |device: &mut D| {
                (0..LINKS / 2).try_for_each(|_| {
                    device.multiply(&w, &x, Some(&operands), &mut y)?;
                    device.multiply(&w, &y, Some(&operands), &mut x)
                })
            };
            if is_recorded { device.at_once(links) } else { links(device) }?;
            if device.download(&x.buffer)? != patient {
                bail!(
                    FailureKind::Wrong.because("the result differs if nothing waits between calls")
                );
            }
        }
        Ok(())
    }

    fn matrix(&self, device: &impl Device, trial: &KernelTrial, shape: Shape) -> Result<Matmul> {
        Ok(forced(
            &super::matrix((&self.kernel, &self.signature), device.target(), shape)?,
            trial.variant,
        ))
    }

    fn reference(&mut self, device: &impl Device, shape: Shape, input: Element) -> Rc<Product> {
        if let Some(known) =
            self.references.iter().find(|known| (known.0, known.1) == (shape, input))
        {
            return known.2.clone();
        }
        let backend = device.target().backend();
        let product =
            Rc::new(Product::extreme(&self.signature, &self.degenerate, shape, input, backend));
        self.references.push((shape, input, product.clone()));
        product
    }
}

fn upload<D: Device>(device: &mut D, matmul: &Matmul, records: &Records) -> Result<D::Weights> {
    device.upload_weights(matmul, &pack_records(matmul, records)?)
}

/// The result must be right, and have the same bits a second time.
fn repeatably<D: Device>(
    device: &mut D,
    w: &D::Weights,
    product: &Product,
    [x, y]: [Form; 2],
) -> Result<()> {
    let x = device.array(x, &product.x)?;
    let mut run = || {
        let mut y = device.poisoned(y)?;
        device.multiply(w, &x, None, &mut y)?;
        device.download(&y.buffer)
    };
    let first = run()?;
    product.compare(y, &first)?;
    if run()? != first {
        bail!(FailureKind::Wrong.because("a second run gives other bits"));
    }
    Ok(())
}

/// Adds the shape to a failure.
pub fn at(shape: Shape) -> impl Fn(Error) -> Error {
    move |error| match error.downcast::<Failure>() {
        Ok(Failure { kind, detail }) => kind.because(format!("at {shape}, {detail}")).into(),
        Err(error) => error,
    }
}
