//! The harness of matmuls and of dequantizing.

use std::borrow::Cow;
use std::sync::Arc;

use anyhow::{Error, Result};
use nibblesmith::gpu::{Element, Matmul, Target};
use nibblesmith::internal::gpu::{GpuKernel, forced, matmul_of, pack_records, problem, variant};
use nibblesmith_dsl::gpu::Variant;
use nibblesmith_dsl::gpu::bound::{self, Expected, Rounding};
use nibblesmith_dsl::ir::conv::{Geometry, position, positions};
use nibblesmith_dsl::ir::matrix::Matrix;
use nibblesmith_dsl::ir::reference::{matmul_quantized, same};

use super::{Codes, Device, Form, Fuse, Host, kernel, wrong};
use crate::inputs::Inputs;
use crate::weights::Weights;
use crate::within;

/// Weights that are packed for a device, but still on the host.
#[derive(Clone)]
pub struct Packed {
    pub matmul: Matmul,
    pub shards: Vec<Vec<u8>>,
}

/// Activations, and what their product with some weights must be.
#[derive(Clone)]
pub struct Reference {
    pub x: Host,
    rows: Vec<usize>,
    columns: Vec<usize>,
    /// If `x` is the input of this convolution, `x` and `y` each count as one row.
    conv: Option<Geometry>,
    /// The sums in those rows and columns, with the arithmetic of the mode.
    pub sums: Vec<Expected>,
}

/// One matmul, ready for a device, and its right answer.
pub struct Case {
    pub weights: Weights,
    pub packed: Packed,
    pub reference: Reference,
    /// Unused elements between the rows of `x` and of `y`.
    pub gap: usize,
}

impl Packed {
    pub fn new(kernel: &Arc<GpuKernel>, target: &Target, weights: &Weights) -> Result<Self> {
        let matmul = matmul_of(kernel.clone(), target, &weights.matrix)?;
        Ok(Self { shards: pack_records(&matmul, &weights.records)?, matmul })
    }

    pub fn force(&mut self, variant: Variant) {
        self.matmul = forced(&self.matmul, variant);
    }

    /// From the host to the host. `inputs` are `x`, then the operands of `epilogue`.
    pub fn multiply(
        &self,
        device: &mut impl Device,
        inputs: &[Host],
        epilogue: &impl Fuse,
        y: Host,
    ) -> Result<Host> {
        let w = device.upload_weights(self)?;
        device.with_copies(inputs, y, |device, inputs, y| {
            device.multiply(&w, &inputs[0], epilogue, &inputs[1..], y)
        })
    }

    /// The weights must dequantize to exactly `expected`, with and without gaps between the rows.
    pub fn check_dequantize(
        &self,
        device: &mut impl Device,
        expected: &[f32],
        output: Element,
    ) -> Result<()> {
        let (w, [n, k]) = (device.upload_weights(self)?, self.matmul.shape());
        let expected = Host::new(expected, output).values();
        for gap in [0, 3] {
            let y = Host::poisoned(Form::dense(output, n, k).with_gap(gap));
            let y = device.with_copies(&[], y, |device, _, y| device.dequantize(&w, y))?;
            y.require_written()?;
            for (at, (got, &expected)) in y.values().into_iter().zip(&expected).enumerate() {
                if got != expected && !same(got, expected) {
                    let (row, column) = (at / k, at % k);
                    return Err(wrong(format!(
                        "y[{row}][{column}] is {got:e} and not {expected:e}"
                    )));
                }
            }
        }
        Ok(())
    }
}

impl Reference {
    /// For the whole output. Codes are random, since the inputs are floats.
    pub fn new(inputs: &Inputs, element: Element) -> Self {
        let [m, n, k] = inputs.shape();
        let form = Form::dense(element, m, k);
        let x =
            if form.codes.is_some() { Host::random(form, 0) } else { Host::of(form, &inputs.x) };
        Self::of(&inputs.weights, x, [m, n])
    }

    /// A case with `m` rows of random activations, for a sample of the output that has its corners.
    pub fn sampled(weights: &Weights, m: usize, element: Element) -> Self {
        const MOST: [usize; 2] = [12, 64];
        Self::of(weights, activations(Form::dense(element, m, weights.matrix.k)), MOST)
    }

    /// The same for a convolution.
    pub fn sampled_conv(weights: &Weights, geometry: Geometry, element: Element) -> Self {
        let x = activations(Form::dense(element, 1, geometry.input_len()));
        let (columns, conv) = (sample(geometry.output_len(), 128), Some(geometry));
        Self { x, rows: vec![0], columns, conv, sums: Vec::new() }
            .with_sums(weights, Rounding::OfMode)
    }

    /// An output of the type of `x`, for `m` by `n` sums. Its codes span most of the sample.
    pub fn output(&self, [m, n]: [usize; 2]) -> Form {
        let [rows, width] = if self.conv.is_some() { [1, m * n] } else { [m, n] };
        let form = Form::dense(self.x.form.element, rows, width);
        let peak = self.sums.iter().fold(1e-30, |peak: f64, sum| peak.max(sum.value.abs()));
        Form {
            codes: form.codes.map(|codes| Codes { scale: peak as f32 / 128.0, ..codes }),
            ..form
        }
    }

    /// For at most so many rows and columns.
    fn of(weights: &Weights, x: Host, most: [usize; 2]) -> Self {
        // A transform mixes the columns of a block.
        let (n, block) = (weights.matrix.n, weights.matrix.transform.output.block);
        let blocks = sample(n / block, most[1].div_ceil(block).max(2)).into_iter();
        let columns = blocks.flat_map(|index| index * block..(index + 1) * block).collect();
        let rows = sample(x.form.rows, most[0]);
        Self { x, rows, columns, conv: None, sums: Vec::new() }.with_sums(weights, Rounding::OfMode)
    }

    /// What `variant` must give, on the weights that this was made for.
    pub fn for_variant(&self, weights: &Weights, variant: Variant) -> Cow<'_, Self> {
        match variant.rounding() {
            Rounding::OfMode => Cow::Borrowed(self),
            rounding => Cow::Owned(self.clone().with_sums(weights, rounding)),
        }
    }

    fn with_sums(self, weights: &Weights, rounding: Rounding) -> Self {
        let sums = match &self.conv {
            None => sums(weights, rounding, &self.x, [&self.rows, &self.columns]),
            Some(geometry) => {
                let sum = |&at: &usize| {
                    let (patch, channel) = patch(geometry, &self.x, at);
                    sums(weights, rounding, &patch, [&[0], &[channel]])[0]
                };
                self.columns.iter().map(sum).collect()
            }
        };
        Self { sums, ..self }
    }

    /// All of `y` must be written, and within the error bound.
    pub fn compare(&self, y: &Host) -> Result<()> {
        self.compare_with(y, |sum, _| sum)
    }

    /// `epilogue` turns the sum in a row and a column into the output.
    pub fn compare_with(
        &self,
        y: &Host,
        epilogue: impl Fn(Expected, [usize; 2]) -> Expected,
    ) -> Result<()> {
        y.require_written()?;
        let places =
            self.rows.iter().flat_map(|&row| self.columns.iter().map(move |&column| [row, column]));
        let cells = places.zip(&self.sums).map(|(at, sum)| (at, y.real(at), epilogue(*sum, at)));
        let mut faults = cells.filter(|(at, _, expected)| !y.admits(*at, *expected));
        let Some(([row, column], got, Expected { value, tolerance })) = faults.next() else {
            return Ok(());
        };
        Err(wrong(format!(
            "y[{row}][{column}] is {got:e} and not within {tolerance:.1e} of {:e}; {} more are wrong",
            value as f32,
            faults.count()
        )))
    }
}

impl Case {
    /// Sets `inputs` up on `device`, with an `x` of the type `element`.
    pub fn new(device: &impl Device, inputs: Inputs, element: Element) -> Result<Self> {
        let kernel = kernel(&inputs.weights.signature, Default::default());
        Self::of(&kernel, device.target(), Reference::new(&inputs, element), inputs.weights)
    }

    pub fn of(
        kernel: &Arc<GpuKernel>,
        target: &Target,
        reference: Reference,
        weights: Weights,
    ) -> Result<Self> {
        Ok(Self { packed: Packed::new(kernel, target, &weights)?, weights, reference, gap: 0 })
    }

    pub fn problem(&self) -> nibblesmith_dsl::gpu::Problem<'_> {
        let Form { rows, element, .. } = self.reference.x.form;
        problem(&self.packed.matmul, rows, element)
    }

    /// The reference for the variant that runs.
    pub fn expected(&self) -> Cow<'_, Reference> {
        let Form { rows, element, .. } = self.reference.x.form;
        self.reference.for_variant(&self.weights, variant(&self.packed.matmul, rows, element).0)
    }

    /// The result must be right, and have the same bits a second time.
    ///
    /// The first call has poison after `x` and `y`. The second has buffers of their exact sizes,
    /// since an emulator sees any access beyond those.
    pub fn check<D: Device>(&self, device: &mut D, output: Element) -> Result<Host> {
        let (dense, n) = (&self.reference.x, self.weights.matrix.n);
        let x = Host::of(dense.form.with_gap(self.gap), &dense.values());
        let y = Host::poisoned(Form::dense(output, x.form.rows, n).with_gap(self.gap));
        let w = device.upload_weights(&self.packed)?;
        let mut multiply = |x: &Host, y: &Host| {
            let (x, mut y) = (device.copy(x)?, device.copy(y)?);
            device.multiply(&w, &x, &(), &[], &mut y)?;
            device.fetch(&y)
        };
        let first = multiply(&x.clone().guarded(), &y.clone().guarded())?;
        self.expected().compare(&first)?;
        if multiply(&x, &y)?.buffer != first.buffer {
            return Err(wrong("a second run gives other bits"));
        }
        Ok(first)
    }

    pub fn check_dequantize(&self, device: &mut impl Device, output: Element) -> Result<()> {
        self.packed.check_dequantize(device, &self.weights.decoded(), output)
    }
}

/// The product of some rows of `x` and some rows of the weights, which are whole Hadamard blocks.
pub(super) fn sums(
    Weights { signature, matrix, records }: &Weights,
    rounding: Rounding,
    x: &Host,
    [rows, columns]: [&[usize]; 2],
) -> Vec<Expected> {
    let (transform, n) = (&matrix.transform, columns.len());
    let places = rows.iter().flat_map(|&row| (0..matrix.k).map(move |column| [row, column]));
    let mut chosen = Vec::from_iter(places.map(|place| x.value(place)));
    if transform.has_input() {
        chosen = Host::new(&transform.inputs(&chosen, matrix.k), x.form.element).values();
    }
    let plain = &Matrix { n, transform: Default::default(), ..matrix.clone() };
    let read = |at: usize, block, lane, words: &mut [_]| records(columns[at], block, lane, words);
    let sums = match x.form.codes {
        None => bound::matmul_with(signature, rounding, plain, rows.len(), &chosen, read),
        // Codes are multiplied as integers, and give the very bits that the CPU does.
        Some(Codes { scale, zero_point, .. }) => {
            let centred = Vec::from_iter(chosen.iter().map(|&code| code as i32 - zero_point));
            let sums = matmul_quantized(signature, plain, rows.len(), &centred, scale, read);
            sums.into_iter().map(|sum| Expected { value: sum.into(), tolerance: 0.0 }).collect()
        }
    };
    let mut side = transform.output.clone();
    side.vector = side.vector.map(|v| columns.iter().map(|&column| v[column]).collect());
    bound::transformed(&side, &sums, n)
}

/// Random, and if floats so small that sums stay within `f16`.
fn activations(form: Form) -> Host {
    let (random, shrink) = (Host::random(form, 0), if form.codes.is_some() { 1.0 } else { 16.0 });
    Host::of(form, &Vec::from_iter(random.values().into_iter().map(|x| x / shrink)))
}

/// The inputs of the output at index `at`, in the order of a row of weights, and which row that is.
fn patch(geometry: &Geometry, x: &Host, at: usize) -> (Host, usize) {
    let (filter, from, to) =
        (&geometry.filter, geometry.input_strides(), geometry.output_strides());
    let (pixel, channel) =
        (at / to.pixel % (to.image / filter.outputs), at / to.channel % filter.outputs);
    let (first, k) = (channel / filter.group_outputs() * filter.group_inputs, filter.matrix()[1]);
    let mut values = vec![x.form.codes.map_or(0.0, |codes| codes.zero_point as f32); k];
    for tap in positions(filter.axes.map(|axis| axis.taps)) {
        let Some(source) = geometry.source(position(geometry.output, pixel), tap) else { continue };
        for input in 0..filter.group_inputs {
            values[filter.column(input, tap)] =
                x.value([0, from.at(at / to.image, source, first + input)]);
        }
    }
    (Host::of(Form { width: k, ..x.form }, &values), channel)
}

/// Adds the shape of a matmul to an error.
pub fn at([m, n, k]: [usize; 3]) -> impl FnOnce(Error) -> Error {
    within(format!("at {m}x{n}x{k}"))
}

/// All of `0..len`, or its two ends and others up to `most`.
fn sample(len: usize, most: usize) -> Vec<usize> {
    if len <= most {
        return (0..len).collect();
    }
    let mut rng = fastrand::Rng::with_seed(0);
    [0, len - 1].into_iter().chain((2..most).map(|_| rng.usize(..len))).collect()
}
