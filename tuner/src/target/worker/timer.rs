//! Times candidates under the driver that programs use.

use std::time::{Duration, Instant};

use anyhow::Result;
use fastrand::Rng;
use nibblesmith_check::cpu::{Input, Packed};
use rayon::iter::ParallelIterator;

use super::loader::Loader;
use super::protocol::{Footprint, TimeSetup};
use crate::problem::convolution::Convolution;
use crate::target::candidate::Code;

const MAX_COPIES: u64 = 2048;

pub struct Timer {
    loader: Loader,
    copies: Vec<Packed>,
    repeat: usize,
    /// Counts across samples, so that each call gets the copy that has waited longest.
    calls: usize,
    n: usize,
    k: usize,
    conv: Option<Convolution>,
    x: Input,
    y: Vec<f32>,
}

pub fn copies_to_fill(weight_mib: u64, packed_bytes: u64) -> u64 {
    (1 + (weight_mib << 20) / packed_bytes.max(1)).min(MAX_COPIES)
}

impl Timer {
    pub fn new(setup: &TimeSetup) -> Result<Self> {
        let TimeSetup { n, k, conv, .. } = *setup;
        let loader = Loader::new(&setup.signature)?;
        let unpacked = setup.weights(loader.signature())?;
        let repeat = unpacked.matrix.repeat;
        let weights = Packed::new(&unpacked, conv.map(|conv| conv.0))?;
        let count = copies_to_fill(setup.weight_mib, weights.bytes() as u64);
        // On all cores, because faulting in the pages is most of a short run's set-up.
        let copies = rayon::iter::repeat_n(weights, count as usize).collect();
        let x = Input::new(loader.signature().mode(), Vec::new());
        Ok(Self { loader, copies, repeat, calls: 0, n, k, conv, x, y: Vec::new() })
    }

    pub fn footprint(&self) -> Footprint {
        Footprint {
            packed_bytes: self.copies[0].bytes(),
            copies: self.copies.len(),
            repeat: self.repeat,
        }
    }

    /// The mean time of whole calls, preparing the activations included, in microseconds.
    pub fn sample(
        &mut self,
        variant: &str,
        code: &Code,
        m: usize,
        threads: usize,
        length: Duration,
    ) -> Result<f64> {
        let (mut random, inputs) =
            (Rng::with_seed(0), self.conv.map_or(m * self.k, |it| it.0.input_len()));
        if self.x.floats.len() != inputs {
            // Over the range of a byte, for the mode that takes them as codes.
            let floats = (0..inputs).map(|_| 255.0 * (random.f32() - 0.5)).collect();
            self.x = Input::new(self.loader.signature().mode(), floats);
        }
        self.y.resize(m * self.n, f32::NAN);
        let mut runner = self.loader.runner(variant, code, threads)?;
        let mut call = || {
            let weights = &self.copies[self.calls % self.copies.len()];
            self.calls += 1;
            runner.run(weights, &self.x, &mut self.y)
        };
        // The first call wakes the threads and loads the code. It counts only if it is so long
        // that neither matters.
        let start = Instant::now();
        call()?;
        let first = start.elapsed();
        if first >= length.max(Duration::from_millis(5)) {
            return Ok(first.as_secs_f64() * 1e6);
        }
        let (start, mut count) = (Instant::now(), 0.0);
        loop {
            call()?;
            count += 1.0;
            let elapsed = start.elapsed();
            if first + elapsed >= length && !elapsed.is_zero() {
                return Ok(elapsed.as_secs_f64() * 1e6 / count);
            }
        }
    }
}
