//! A worker's open device.

use std::time::Duration;

use anyhow::{Context, Error, Result, ensure};
use nibblesmith::gpu::Backend;

use super::checks::Checker;
use super::cuda::Cuda;
use super::device::Device;
use super::operations::OPERATIONS;
use super::timer::{self, Timer};
use super::trial::Trial;
use super::wgsl::Wgsl;
use crate::target::candidate::{Failure, FailureKind};
use crate::target::worker::{Footprint, GpuSetup, Sample, TimeSetup};

/// All that a worker does on a GPU, whatever its back end.
pub trait Station {
    fn check(&mut self, trial: &Trial) -> Result<()>;
    fn set_up_timing(&mut self, setup: &TimeSetup) -> Result<Footprint>;
    fn sample(&mut self, variant: &str, m: usize, length: Duration) -> Result<Sample>;
    fn copy_bandwidth(&mut self, bytes: usize) -> Result<f64>;
}

struct Opened<D: Device> {
    checker: Option<Checker>,
    timer: Option<Timer<D>>,
    device: D,
}

pub fn open(setup: GpuSetup) -> Result<Box<dyn Station>> {
    match setup.backend {
        Backend::Cuda => {
            opened(Cuda::open(setup.index, setup.cubins.context("CUDA needs a cache")?)?)
        }
        _ => opened(Wgsl::open(setup.index)?),
    }
}

fn opened<D: Device + 'static>(mut device: D) -> Result<Box<dyn Station>> {
    // A device that is already lost must not pass for a faulty candidate.
    echo(&mut device)?;
    Ok(Box::new(Opened { checker: None, timer: None, device }))
}

/// Fails if the device no longer works.
fn echo(device: &mut impl Device) -> Result<()> {
    let buffer = device.upload(b"echo")?;
    let answer = device.download(&buffer).map_err(|error| match error.downcast::<Failure>() {
        Ok(failure) => Error::msg(failure.detail),
        Err(error) => error,
    })?;
    ensure!(answer == b"echo", "the device does not keep what it is sent");
    Ok(())
}

impl<D: Device> Station for Opened<D> {
    fn check(&mut self, trial: &Trial) -> Result<()> {
        match trial {
            Trial::Kernel(trial) => {
                self.checker.take_if(|checker| checker.signature != trial.signature);
                let checker = self.checker.get_or_insert_with(|| Checker::new(&trial.signature));
                checker.check(&mut self.device, trial)
            }
            Trial::Operation(index) => {
                (OPERATIONS[*index].check)(self.device.launcher()).map_err(|error| {
                    let kind = if echo(&mut self.device).is_ok() {
                        FailureKind::Wrong
                    } else {
                        FailureKind::Crash
                    };
                    kind.because(format!("{error:#}")).into()
                })
            }
        }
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
}
