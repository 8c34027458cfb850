//! A worker's open device.

use std::time::Duration;

use anyhow::{Context, Error, Result, ensure};
use nibblesmith::gpu::Backend;
use nibblesmith_check::gpu::variants::Checker;
use nibblesmith_check::gpu::{Device, affine, engines, layers, transforms};

use super::timer::{self, Timed, Timer};
use super::trial::{SEEDS_IN_A_TRIAL, Trial};
use super::{cuda, wgsl};
use crate::target::candidate::{Failure, FailureKind};
use crate::target::worker::{Footprint, GpuSetup, Sample, TimeSetup};

/// All that a worker does on a GPU, whatever its back end.
pub trait OpenDevice {
    fn check(&mut self, trial: &Trial) -> Result<()>;
    fn set_up_timing(&mut self, setup: &TimeSetup) -> Result<Footprint>;
    fn sample(&mut self, variant: &str, m: usize, length: Duration) -> Result<Sample>;
    fn copy_bandwidth(&mut self, bytes: usize) -> Result<f64>;
    fn peaks(&mut self) -> Result<Option<[f64; 2]>>;
}

struct Opened<D: Timed> {
    checker: Option<Checker>,
    timer: Option<Timer<D>>,
    device: D,
}

pub fn open(setup: GpuSetup) -> Result<Box<dyn OpenDevice>> {
    match setup.backend {
        Backend::Cuda => {
            opened(cuda::open_with(setup.index, setup.cubins.context("CUDA needs a cache")?)?)
        }
        _ => opened(wgsl::open(setup.index)?),
    }
}

fn opened<D: Timed + 'static>(mut device: D) -> Result<Box<dyn OpenDevice>> {
    // A device that is already lost must not pass for a faulty candidate.
    echo(device.device())?;
    Ok(Box::new(Opened { checker: None, timer: None, device }))
}

/// Fails if the device no longer works.
fn echo(device: &mut impl Device) -> Result<()> {
    let buffer = device.upload(b"echo")?;
    let answer = device.download(&buffer).map_err(|error| Error::msg(detail(error)))?;
    ensure!(answer == b"echo", "the device does not keep what it is sent");
    Ok(())
}

/// An error's text, without the kind of failure.
fn detail(error: Error) -> String {
    error.downcast::<Failure>().map_or_else(|error| format!("{error:#}"), |failure| failure.detail)
}

impl<D: Timed> OpenDevice for Opened<D> {
    fn check(&mut self, trial: &Trial) -> Result<()> {
        let (device, seeds) = (self.device.device(), |first| first..first + SEEDS_IN_A_TRIAL);
        let seeded = match trial {
            Trial::Kernel(trial) => {
                self.checker.take_if(|checker| checker.signature != trial.signature);
                let checker = self.checker.get_or_insert_with(|| Checker::new(&trial.signature));
                return checker.check(device, trial.check, trial.subject());
            }
            &Trial::Affine(first) => seeds(first).try_for_each(|seed| affine::check(device, seed)),
            &Trial::Layers(first) => seeds(first).try_for_each(|seed| layers::check(device, seed)),
            &Trial::Transforms(first) => {
                seeds(first).try_for_each(|seed| transforms::check(device, seed))
            }
            &Trial::Engines(first) => {
                seeds(first).try_for_each(|seed| engines::check(device, seed))
            }
        };
        // Any error of a seeded case counts as its failure.
        seeded.map_err(|error| {
            let kind = if echo(device).is_ok() { FailureKind::Wrong } else { FailureKind::Crash };
            kind.because(detail(error)).into()
        })
    }

    fn set_up_timing(&mut self, setup: &TimeSetup) -> Result<Footprint> {
        // The old copies go first, so that memory need not hold both.
        self.timer = None;
        Ok(self.timer.insert(Timer::new(&mut self.device, setup)?).footprint())
    }

    fn sample(&mut self, variant: &str, m: usize, length: Duration) -> Result<Sample> {
        let timer = self.timer.as_mut().context("timing was not set up")?;
        timer.sample(&mut self.device, variant.parse().map_err(Error::msg)?, m, length)
    }

    fn copy_bandwidth(&mut self, bytes: usize) -> Result<f64> {
        timer::copy_bandwidth(&mut self.device, bytes)
    }

    fn peaks(&mut self) -> Result<Option<[f64; 2]>> {
        self.device.peaks()
    }
}
