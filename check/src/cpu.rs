//! The harness of matmuls and convolutions on the CPU, which must give the reference's bits.

use anyhow::{Error, Result, bail};
use fastrand::Rng;
use nibblesmith::Context;
use nibblesmith::internal::{self, Panels, Routines, active_isa};
use nibblesmith_dsl::cpu::variant::{Isa, Variant};
use nibblesmith_dsl::ir::conv::{self, Geometry, Integers};
use nibblesmith_dsl::ir::reference;
use nibblesmith_dsl::ir::signature::{Mode, Signature};

use crate::FailureKind;
use crate::inputs::{Fill, Inputs, mixed_activations};
use crate::weights::Weights;

#[derive(Clone)]
pub enum Packed {
    Matmul(Panels),
    Conv(Box<(internal::conv::Weights, Geometry)>),
}

/// Activations, as either operation takes them.
pub struct Input {
    pub floats: Vec<f32>,
    /// In `quantized` mode, the floats as codes, with a scale of 1 and no zero point.
    codes: Option<Vec<i8>>,
}

/// A variant's routines, and the threads that run them.
pub struct Runner<'a> {
    context: &'a mut Context,
    variant: Variant,
    routines: Routines,
}

/// One call, and its right answer.
pub struct Problem {
    description: String,
    /// M, N and K, of a matmul.
    shape: Option<[usize; 3]>,
    weights: Packed,
    x: Input,
    expected: Vec<f32>,
}

impl Packed {
    /// For a convolution with this geometry, or else for a matmul.
    pub fn new(weights: &Weights, geometry: Option<Geometry>) -> Result<Self> {
        let Weights { signature, matrix, records } = weights;
        let Some(geometry) = geometry else {
            return Ok(Self::Matmul(Panels::pack_matrix(signature, matrix.clone(), records)?));
        };
        Self::conv(weights, geometry, active_isa()?)
    }

    /// A convolution's method, and so its layout, depends on the instruction set.
    fn conv(weights: &Weights, geometry: Geometry, isa: Isa) -> Result<Self> {
        let (Weights { signature, matrix, records }, filter) = (weights, geometry.filter);
        let packed =
            internal::conv::Weights::pack(signature, isa, filter, matrix.clone(), records)?;
        Ok(Self::Conv((packed, geometry).into()))
    }

    pub fn bytes(&self) -> usize {
        match self {
            Self::Matmul(panels) => panels.bytes(),
            Self::Conv(conv) => conv.0.bytes(),
        }
    }
}

impl Input {
    pub fn new(mode: Mode, floats: Vec<f32>) -> Self {
        let codes = (mode == Mode::Quantized).then(|| floats.iter().map(|x| *x as i8).collect());
        Self { floats, codes }
    }
}

impl<'a> Runner<'a> {
    /// # Safety
    /// The processor has the variant's instruction set. The routines were generated for its tile,
    /// and for the signature of all weights that the runner is given.
    pub unsafe fn new(context: &'a mut Context, variant: Variant, routines: Routines) -> Self {
        Self { context, variant, routines }
    }

    pub fn run(&mut self, weights: &Packed, x: &Input, y: &mut [f32]) -> Result<()> {
        use internal::conv::run;

        let Self { context, variant, routines } = self;
        // SAFETY: the promise made to `new`.
        Ok(unsafe {
            match (weights, &x.codes) {
                (Packed::Matmul(w), _) => {
                    internal::run(context, w, *variant, routines, &x.floats, y)
                }
                (Packed::Conv(w), Some(x)) => run(context, &w.0, &w.1, *variant, routines, x, y),
                (Packed::Conv(w), None) => {
                    run(context, &w.0, &w.1, *variant, routines, &x.floats, y)
                }
            }
        }?)
    }
}

impl Problem {
    /// A matmul of seeded inputs.
    pub fn new(signature: &Signature, shape: [usize; 3], fill: Fill, rng: &mut Rng) -> Self {
        Self::matmul(&Inputs::new(signature, shape, fill, rng)).expect("the matrix is valid")
    }

    pub fn matmul(inputs: &Inputs) -> Result<Self> {
        let Inputs { weights: weights @ Weights { signature, matrix, records }, m, x, .. } = inputs;
        Ok(Self {
            description: inputs.to_string(),
            shape: Some(inputs.shape()),
            weights: Packed::new(weights, None)?,
            expected: reference::matmul_of(signature, matrix, *m, x, records),
            // A copy, which the caller may have put between guard pages.
            x: Input { floats: x.clone(), codes: None },
        })
    }

    /// A matmul with `m` rows of [`mixed_activations`].
    pub fn mixed_matmul(weights: Weights, m: usize) -> Result<Self> {
        let x = mixed(weights.signature.mode(), m, weights.matrix.k);
        Self::matmul(&Inputs { weights, m, x, fill: None })
    }

    /// A convolution of [`mixed_activations`].
    pub fn mixed_conv(weights: &Weights, geometry: Geometry) -> Result<Self> {
        let channels = geometry.filter.inputs();
        let x = mixed(weights.signature.mode(), geometry.input_len() / channels, channels);
        Self::conv(weights, geometry, x, active_isa()?)
    }

    /// A convolution of `x`, for the variants of `isa`.
    pub fn conv(weights: &Weights, geometry: Geometry, x: Vec<f32>, isa: Isa) -> Result<Self> {
        let Weights { signature, matrix, records } = weights;
        let (numerics, x) = (signature.numerics(), Input::new(signature.mode(), x));
        let packed = Packed::conv(weights, geometry, isa)?;
        let expected = if let Some(codes) = &x.codes {
            let codes = Vec::from_iter(codes.iter().copied().map(i32::from));
            let integers = Integers::new(numerics, matrix, records).map_err(Error::msg)?;
            conv::reference::integers(&geometry, &codes, 1.0, &integers)
        } else {
            conv::reference::floats(&geometry, &x.floats, &conv::decode(numerics, matrix, records))
        };
        let description = format!("{signature}, {geometry:?}");
        Ok(Self { description, shape: None, weights: packed, x, expected })
    }

    /// The method of a convolution that takes no variant's tile.
    pub fn fixed_method(&self) -> Option<&'static str> {
        match &self.weights {
            Packed::Matmul(_) => None,
            Packed::Conv(conv) => conv.0.fixed_method(),
        }
    }

    pub fn check(&self, runner: &mut Runner) -> Result<()> {
        self.compare(runner, &self.x, &self.expected)
    }

    /// Checks a matmul on every count of rows that leaves a part of a tile.
    pub fn check_remainders(&self, runner: &mut Runner) -> Result<()> {
        let Some([all, n, k]) = self.shape else { return Ok(()) };
        // A row's result does not depend on its batch, so one reference serves all.
        (1..=all.min(runner.variant.tile.m + 1)).try_for_each(|m| {
            let first = m.min(all - m);
            let x = Input { floats: self.x.floats[first * k..][..m * k].into(), codes: None };
            let outcome = self.compare(runner, &x, &self.expected[first * n..][..m * n]);
            outcome.map_err(crate::within(format!("on {m} of the rows")))
        })
    }

    /// [`check`](Self::check) for a test, which it fails by panicking.
    ///
    /// # Safety
    /// As for [`Runner::new`].
    pub unsafe fn assert(&self, variant: Variant, routines: &Routines, threads: usize) {
        let context = &mut Context::with_threads(threads).unwrap();
        // SAFETY: the caller's promise.
        if let Err(error) = self.check(&mut unsafe { Runner::new(context, variant, *routines) }) {
            panic!("{variant}, {threads} threads, {}: {error}", self.description);
        }
    }

    fn compare(&self, runner: &mut Runner, x: &Input, expected: &[f32]) -> Result<()> {
        // Not NaN, which some of the right answers are.
        let mut y = vec![f32::MIN; expected.len()];
        runner.run(&self.weights, x, &mut y)?;
        let Some(at) = y.iter().zip(expected).position(|(a, b)| !reference::same(*a, *b)) else {
            return Ok(());
        };
        let place =
            self.shape.map_or(at.to_string(), |[_, n, _]| format!("{}][{}", at / n, at % n));
        let (found, expected) = (y[at], expected[at]);
        bail!(FailureKind::Wrong.because(format!("y[{place}] is {found:e} and not {expected:e}")))
    }
}

fn mixed(mode: Mode, m: usize, k: usize) -> Vec<f32> {
    // In this mode they are cut to integers, which would leave nothing of the random ones.
    let gain = if mode == Mode::Quantized { 256.0 } else { 1.0 };
    mixed_activations(m, k).into_iter().map(|x| gain * x).collect()
}
