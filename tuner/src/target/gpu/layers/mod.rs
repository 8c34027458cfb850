//! What `verify` checks of convolutions, quantized tensors, and all that a matrix can add to its
//! numerics.

mod cases;
mod device;

use anyhow::{Error, Result};

use super::hosted::{Cuda, Wgpu};
use super::operations::Launcher;

/// Each case compiles a program, so they are shared out among workers.
const CASES_IN_A_PART: usize = 4;

pub fn check<const PART: usize>(launcher: Launcher) -> Result<()> {
    let mut seeds = PART * CASES_IN_A_PART..(PART + 1) * CASES_IN_A_PART;
    let outcome = match launcher {
        Launcher::Cuda(context, stream) => {
            seeds.try_for_each(|seed| cases::check(&mut Cuda(stream, context), seed))
        }
        Launcher::Wgsl(context, device, queue) => {
            seeds.try_for_each(|seed| cases::check(&mut Wgpu(device, queue, context), seed))
        }
    };
    outcome.map_err(Error::from_boxed)
}
