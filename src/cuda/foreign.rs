//! Launches plans on a stream and on memory that another runtime owns, such as PyTorch's.

use cudarc::driver::sys::{CUdeviceptr, CUstream};

use super::Context;
use super::context::Loaded;
use super::device::failed;
use crate::Result;
use crate::gpu::{Binding, Plan, Resource};
use crate::sys::error::ensure;

/// Queues `plan` on `stream`. `locate` gives the address and the size of each resource. It makes
/// the context's device the thread's current one.
///
/// # Safety
/// The stream and the memory belong to the context's device, and last as long as the work. The
/// plan is unchanged, each address has the alignment that its [`Resource`] or its elements ask
/// for, and the weights are those that were packed for the plan's matrix.
pub unsafe fn launch_on(
    context: &mut Context,
    stream: CUstream,
    plan: &Plan,
    locate: impl Fn(Resource) -> (CUdeviceptr, u64),
) -> Result<()> {
    if plan.dispatches.is_empty() {
        return Ok(());
    }
    let address = |binding: &Binding| {
        let (resource, (address, bytes)) = (binding.resource, locate(binding.resource));
        let needed = binding.offset.saturating_add(binding.bytes);
        ensure!(needed <= bytes, "{resource:?} needs {needed} bytes, but its buffer has {bytes}");
        Ok(address + binding.offset)
    };
    let addresses = plan.dispatches.iter().map(|it| it.bindings.iter().map(address).collect());
    let addresses = addresses.collect::<Result<Vec<Vec<_>>>>()?;
    context.load_program(plan)?;
    context.stream.context().bind_to_thread().map_err(failed("selecting the device"))?;
    let Loaded { module, overlaps } = context.modules.get_mut(plan.name()).expect("loaded above");
    for (dispatch, addresses) in plan.dispatches.iter().zip(&addresses) {
        // SAFETY: the module has the plan's name, which hashes its source; `address` checked each
        // range; and the rest is the caller's promise.
        unsafe { module.launch(stream, dispatch, addresses, *overlaps) }
            .map_err(|error| failed(&format!("launching {}", plan.name()))(error))?;
    }
    Ok(())
}
