//! Checks of operations that belong to no scheme. `verify` runs them unless `--scheme` is given.

use std::sync::Arc;

use anyhow::Result;
use cudarc::driver::CudaStream;

use super::{affine, layers};

/// One check, which runs in a worker. Any error counts as its failure.
pub struct Operation {
    /// Operations of one name share a row of the results.
    pub name: &'static str,
    pub check: fn(Launcher) -> Result<()>,
}

/// The device, as a program would hold it.
pub enum Launcher<'a> {
    Cuda(&'a mut nibblesmith::cuda::Context, &'a Arc<CudaStream>),
    Wgsl(&'a mut nibblesmith::wgpu::Context, &'a wgpu::Device, &'a wgpu::Queue),
}

pub const OPERATIONS: &[Operation] = &[
    Operation { name: "affine", check: affine::check::<0> },
    Operation { name: "layers", check: layers::check::<0> },
    Operation { name: "affine", check: affine::check::<1> },
    Operation { name: "layers", check: layers::check::<1> },
    Operation { name: "affine", check: affine::check::<2> },
    Operation { name: "layers", check: layers::check::<2> },
    Operation { name: "affine", check: affine::check::<3> },
    Operation { name: "layers", check: layers::check::<3> },
    Operation { name: "affine", check: affine::check::<4> },
    Operation { name: "layers", check: layers::check::<4> },
    Operation { name: "affine", check: affine::check::<5> },
    Operation { name: "layers", check: layers::check::<5> },
    Operation { name: "affine", check: affine::check::<6> },
    Operation { name: "layers", check: layers::check::<6> },
    Operation { name: "affine", check: affine::check::<7> },
    Operation { name: "layers", check: layers::check::<7> },
];
