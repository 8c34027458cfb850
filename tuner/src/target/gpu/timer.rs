//! Times variants with the device's own clock, in a worker.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, ensure};
use nibblesmith::gpu::{Element, Fused, Matmul, Plan};
use nibblesmith::internal::gpu::{forced, forced_convolution};
use nibblesmith_check::gpu::layers::ConvLayer;
use nibblesmith_check::gpu::matmul::{Packed, Reference, at};
use nibblesmith_check::gpu::{Array, Device, Host};
use nibblesmith_check::weights::Weights;
use nibblesmith_dsl::gpu::Variant;
use nibblesmith_dsl::ir::conv::Geometry;
use nibblesmith_dsl::ir::signature::Signature;
use nibblesmith_dsl::lock::Lock;

use crate::base::statistics::median;
use crate::problem::convolution::Convolution;
use crate::target::worker::{Footprint, Sample, TimeSetup, copies_to_fill};

/// The least that a sample lasts, and about what one recorded batch of calls does.
const SHORTEST_US: f64 = 1e3;
/// Work this long hides the host's delay, and is too slow for a cache to matter.
const LONG_US: f64 = 1e4;
/// Beyond this, recording takes longer than it saves.
const MAX_CALLS: f64 = 256.0;

type Buffer<D> = <<D as Timed>::Device as Device>::Buffer;
type Resident<D> = <<D as Timed>::Device as Device>::Weights;

/// A device, and the clock that times it.
pub trait Timed {
    type Device: Device;
    /// What lets [`time`](Self::time) repeat work without the host.
    type Recording;

    fn device(&mut self) -> &mut Self::Device;

    /// Queues a product with the variant of `plan`.
    ///
    /// # Safety
    /// The plan has no epilogue, and is for the shards of `w`.
    unsafe fn run(
        &mut self,
        plan: &Plan,
        w: &Resident<Self>,
        x: &Array<Buffer<Self>>,
        y: &mut Array<Buffer<Self>>,
    ) -> Result<()>;

    /// The device's microseconds for `repeats` times what `work` queues, which has run before.
    /// A `recording` is only ever used for the same work.
    fn time(
        &mut self,
        recording: &mut Option<Self::Recording>,
        repeats: Repeats,
        work: impl FnMut(&mut Self) -> Result<()>,
    ) -> Result<f64>;

    /// The device's microseconds for copying a whole buffer, `repeats` times.
    fn time_copy(
        &mut self,
        from: &Buffer<Self>,
        to: &mut Buffer<Self>,
        repeats: Repeats,
    ) -> Result<f64>;

    /// The GFLOP/s of the tensor cores in `bf16` and in `i8`, if kernels can use them.
    fn peaks(&mut self) -> Result<Option<[f64; 2]>> {
        Ok(None)
    }
}

#[derive(Clone, Copy)]
pub struct Repeats {
    /// These keep the device busy while the host queues the others.
    pub untimed: usize,
    pub timed: usize,
}

pub struct Timer<D: Timed> {
    weights: Weights,
    matmul: Matmul,
    /// What is timed in place of the matmul, if anything.
    conv: Option<(Geometry, ConvLayer)>,
    // Before the weights, so that recordings are dropped before what they refer to.
    problem: Option<Problem<D>>,
    copies: Vec<Resident<D>>,
}

/// One M and one element type.
struct Problem<D: Timed> {
    m: usize,
    batches: HashMap<Variant, Batch<D>>,
    reference: Reference,
    x: Array<Buffer<D>>,
    y: Array<Buffer<D>>,
}

/// Consecutive calls of one variant, each on the next copy of the weights.
struct Batch<D: Timed> {
    plan: Plan,
    calls: usize,
    recording: Option<D::Recording>,
    /// How long it took the last time.
    microseconds: f64,
}

impl<D: Timed> Timer<D> {
    pub fn new(device: &mut D, setup: &TimeSetup) -> Result<Self> {
        let signature: Signature = setup.signature.parse().map_err(Error::msg)?;
        let (weights, device) = (setup.weights(&signature)?, device.device());
        let kernel = super::kernel(&signature, Lock::default());
        let mut packed = Packed::new(&kernel, device.target(), &weights)?;
        let mut conv = None;
        if let Some(Convolution(geometry)) = setup.conv {
            let mut layer = ConvLayer::new(&kernel, device.target(), &geometry, &weights)?;
            // Running a plan takes only the shards from the resident weights.
            packed.shards = std::mem::take(&mut layer.shards);
            conv = Some((geometry, layer));
        }
        let count = copies_to_fill(setup.weight_mib, packed.matmul.size_in_bytes() as u64);
        let copies = (0..count).map(|_| device.upload_weights(&packed)).collect::<Result<_>>()?;
        Ok(Self { weights, matmul: packed.matmul, conv, problem: None, copies })
    }

    pub fn footprint(&self) -> Footprint {
        let of_conv = self.conv.as_ref().map(|(_, layer)| layer.convolution.size_in_bytes());
        Footprint {
            packed_bytes: of_conv.unwrap_or(self.matmul.size_in_bytes()),
            copies: self.copies.len(),
            repeat: self.weights.matrix.repeat,
        }
    }

    pub fn sample(
        &mut self,
        device: &mut D,
        variant: Variant,
        m: usize,
        length: Duration,
    ) -> Result<Sample> {
        let (start, [n, k]) = (Instant::now(), self.matmul.shape());
        self.problem.take_if(|problem| (problem.m, problem.x.form.element) != (m, variant.input));
        let mut problem = match self.problem.take() {
            Some(problem) => problem,
            None => self.pose(device.device(), [m, n], variant.input)?,
        };
        let mut batch = match problem.batches.remove(&variant) {
            Some(batch) => batch,
            None => self.batch(device, &mut problem, variant).map_err(at([m, n, k]))?,
        };
        let preparing = start.elapsed();

        let wanted = (length.as_secs_f64() * 1e6).max(SHORTEST_US);
        let timed = (wanted / batch.microseconds).ceil().min(MAX_CALLS) as usize;
        self.time(device, &mut problem, &mut batch, timed)?;
        let microseconds = batch.microseconds / batch.calls as f64;
        problem.batches.insert(variant, batch);
        self.problem = Some(problem);
        Ok(Sample { microseconds, preparing })
    }

    fn pose(&self, device: &D::Device, [m, n]: [usize; 2], element: Element) -> Result<Problem<D>> {
        let reference = match self.conv {
            Some((geometry, _)) => Reference::sampled_conv(&self.weights, geometry, element),
            None => Reference::sampled(&self.weights, m, element),
        };
        let x = device.copy(&reference.x.clone().guarded())?;
        let y = device.copy(&Host::poisoned(reference.output([m, n])))?;
        Ok(Problem { m, batches: HashMap::new(), reference, x, y })
    }

    /// Checks the variant on the very problem that it is timed on, and warms it up.
    fn batch(
        &self,
        device: &mut D,
        problem: &mut Problem<D>,
        variant: Variant,
    ) -> Result<Batch<D>> {
        let (x, mut y) =
            (&problem.x, device.device().copy(&Host::poisoned(problem.y.form).guarded())?);
        let (input, none, output) = (x.form.tensor(()), Fused::none(), y.form.tensor(()));
        let plan = match &self.conv {
            Some((_, layer)) => forced_convolution(&layer.convolution, variant).plan(
                &input,
                layer.input.clone(),
                &none,
                &output,
            ),
            None => forced(&self.matmul, variant).plan(&input, &none, &output),
        }?;
        // SAFETY: the plan was just made for this matrix.
        unsafe { device.run(&plan, &self.copies[0], x, &mut y) }?;
        problem
            .reference
            .for_variant(&self.weights, variant)
            .compare(&device.device().fetch(&y)?)?;

        let mut one = Batch { plan, calls: 1, recording: None, microseconds: LONG_US };
        self.time(device, problem, &mut one, 1)?;
        let calls = calls_in_a_batch(one.microseconds, self.copies.len());
        if calls == 1 {
            return Ok(one);
        }
        let mut batch = Batch { calls, recording: None, microseconds: LONG_US, plan: one.plan };
        self.time(device, problem, &mut batch, 1)?;
        Ok(batch)
    }

    fn time(
        &self,
        device: &mut D,
        problem: &mut Problem<D>,
        batch: &mut Batch<D>,
        timed: usize,
    ) -> Result<()> {
        let repeats = Repeats { untimed: usize::from(batch.microseconds < LONG_US), timed };
        let total = device.time(&mut batch.recording, repeats, |device| {
            // SAFETY: the plan was made for this matrix, of which these are copies.
            let call = |w| unsafe { device.run(&batch.plan, w, &problem.x, &mut problem.y) };
            self.copies.iter().cycle().take(batch.calls).try_for_each(call)
        })?;
        ensure!(
            total > 0.0,
            "the device's clock did not advance over {} calls",
            timed * batch.calls
        );
        batch.microseconds = total / timed as f64;
        Ok(())
    }
}

/// Whole turns through the copies, so that a repeated batch meets each after all the others.
fn calls_in_a_batch(call_us: f64, copies: usize) -> usize {
    let filling = |microseconds: f64| (microseconds / call_us).ceil();
    let turns = (filling(SHORTEST_US).min(MAX_CALLS) as usize).next_multiple_of(copies);
    turns.min(filling(LONG_US) as usize)
}

/// GB/s read and written by copying `bytes` from one buffer of the device to another.
pub fn copy_bandwidth(device: &mut impl Timed, bytes: usize) -> Result<f64> {
    const REPEATS: Repeats = Repeats { untimed: 1, timed: 8 };
    let mut noise = vec![0; 1 << 16];
    fastrand::Rng::with_seed(0).fill(&mut noise);
    let contents = noise.repeat(bytes.div_ceil(noise.len()));
    let mut upload =
        || device.device().upload(&contents).context("cannot measure the copy bandwidth");
    let (from, mut to) = (upload()?, upload()?);
    let times: Vec<f64> =
        (0..7).map(|_| device.time_copy(&from, &mut to, REPEATS)).collect::<Result<_>>()?;
    Ok((2 * contents.len() * REPEATS.timed) as f64 / median(&times) / 1e3)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_batch_takes_whole_turns_unless_its_calls_are_slow() {
        assert_eq!(calls_in_a_batch(10.0, 7), 105);
        assert_eq!(calls_in_a_batch(300.0, 24), 24);
        assert_eq!(calls_in_a_batch(2.0, 2048), 2048);
        assert_eq!(calls_in_a_batch(50_000.0, 2048), 1);
    }
}
