//! A gate and an up projection, whose outputs are multiplied.

use super::call::{Call, Operation};
use super::chooser::Chooser;
use super::matrix::DeviceMatrix;
use super::plan::Earlier;
use super::{Fused, Matmul, Plan, Tensor};
use crate::sys::error::ensure;
use crate::{ErrorKind, Result};

/// The gate or the up projection.
pub(super) struct Side<'a, B> {
    pub matrix: &'a DeviceMatrix,
    pub chooser: &'a Chooser,
    pub epilogue: &'a Fused<B>,
}

impl Matmul {
    /// Plans `y = f(x * gate^T) * g(x * up^T)`, where `f` and `g` are the epilogues beside the two
    /// matrices. With `silu(acc)` and [`Fused::none`] that is SwiGLU.
    ///
    /// Matrices of one format usually get one plan, which writes only the product. Otherwise there
    /// are two, to be run in order, and the first leaves its values in `y`, rounded to its type.
    /// Resources count the gate's tensors and shards, and then those of `up`.
    ///
    /// # Errors
    /// If the matrices differ in shape, if `y` is quantized or an epilogue reads it, and as
    /// [`plan`](Self::plan).
    pub fn plan_gated<B, C>(
        x: &Tensor<B>,
        gate: (&Self, &Fused<B>),
        up: (&Self, &Fused<B>),
        y: &Tensor<C>,
    ) -> Result<Vec<Plan>> {
        check_shapes(&gate.0.shape(), &up.0.shape())?;
        let sides = [gate, up].map(|(Self { matrix, chooser, .. }, epilogue)| Side {
            matrix,
            chooser,
            epilogue,
        });
        plan(gate.0.operation(x, y)?, x, sides, y)
    }
}

pub(super) fn check_shapes(gate: &[usize], up: &[usize]) -> Result<()> {
    ensure!(gate == up, "the gate has the shape {gate:?}, but the up projection has {up:?}");
    Ok(())
}

pub(super) fn plan<B, C>(
    operation: Operation,
    x: &Tensor<B>,
    [gate, up]: [Side<B>; 2],
    y: &Tensor<C>,
) -> Result<Vec<Plan>> {
    gate.matrix.check_same_backend(up.matrix)?;
    y.check_uncoded("y")?;
    ensure!(
        !gate.epilogue.reads_output() && !up.epilogue.reads_output(),
        "the epilogues of a gated product cannot read `y[m][n]`"
    );
    let both = Call::new(gate.matrix, operation, x, &gate.epilogue.times(up.epilogue), y)?;
    let stands_alone =
        !both.is_routed() && gate.chooser.stands_alone(gate.matrix, both.m, x.element);
    if gate.matrix.lies_like(up.matrix) && !stands_alone {
        match both.gated(up.matrix).product(gate.chooser) {
            // A device that cannot bind the buffers of both sides may still bind those of each.
            Err(error) if error.kind() == ErrorKind::TooLarge => {}
            plan => return Ok(vec![plan?]),
        }
    }
    let first = Call::new(gate.matrix, operation, x, gate.epilogue, y)?;
    let second = Call::new(up.matrix, operation, x, &Fused::old_output().times(up.epilogue), y)?;
    let earlier =
        Earlier { tensors: first.tensors.len(), outputs: 0, shards: gate.matrix.shard_count() };
    Ok(vec![first.product(gate.chooser)?, second.product(up.chooser)?.after(earlier)])
}
