//! Finding a device, and saying what went wrong with it.

use std::sync::Arc;

use cudarc::driver::sys::{CUdevice_attribute, CUresult};
use cudarc::driver::{CudaContext, DriverError};

use super::driver::has_driver;
use crate::gpu::Target;
use crate::sys::error::ensure;
use crate::{Error, ErrorKind, Result};

/// Like `CudaContext::new`, but a missing driver is an error rather than a panic.
pub fn open(ordinal: usize) -> Result<Arc<CudaContext>> {
    ensure!(
        has_driver(),
        Unsupported,
        "the NVIDIA driver's library (libcuda.so.1 or nvcuda.dll) was not found"
    );
    let count = CudaContext::device_count().map_err(failed("starting CUDA"))?;
    ensure!(
        ordinal < count as usize,
        Unsupported,
        "there is no CUDA device {ordinal}; this machine has {count}"
    );
    CudaContext::new(ordinal).map_err(failed("opening the device"))
}

/// What plans need to know of the device.
pub(super) fn describe(context: &CudaContext) -> Result<Target> {
    use CUdevice_attribute::{
        CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN as SHARED_BYTES,
        CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT as PROCESSORS,
    };
    let asking = || failed("asking about the device");
    let name = context.name().map_err(asking())?;
    let (major, minor) = context.compute_capability().map_err(asking())?;
    let capability = (10 * major + minor) as u32;
    let size = |attribute| context.attribute(attribute).map(|size| size as usize).map_err(asking());
    // An emulator's winners must not pass to a real device of the capability that it claims.
    let design =
        if name.contains("emulator") { "software".into() } else { format!("sm_{capability}") };
    let target = Target::cuda().named(&design, &name).compute_capability(capability);
    target.checked()?;
    Ok(target.processors(size(PROCESSORS)?).shared_bytes(size(SHARED_BYTES)?))
}

/// Turns the driver's code into a message about `action`.
pub(super) fn failed(action: &str) -> impl FnOnce(DriverError) -> Error {
    move |error| {
        let advice = match error.0 {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => "; the device's memory is exhausted",
            CUresult::CUDA_ERROR_NO_DEVICE => "; check the driver and CUDA_VISIBLE_DEVICES",
            CUresult::CUDA_ERROR_UNSUPPORTED_PTX_VERSION => {
                "; the driver is older than the compiler"
            }
            CUresult::CUDA_ERROR_STREAM_CAPTURE_ISOLATION => {
                "; to capture a graph, call `disable_event_tracking` on cudarc's context first"
            }
            CUresult::CUDA_ERROR_ILLEGAL_ADDRESS
            | CUresult::CUDA_ERROR_MISALIGNED_ADDRESS
            | CUresult::CUDA_ERROR_ILLEGAL_INSTRUCTION
            | CUresult::CUDA_ERROR_ECC_UNCORRECTABLE
            | CUresult::CUDA_ERROR_LAUNCH_TIMEOUT
            | CUresult::CUDA_ERROR_LAUNCH_FAILED => {
                "; earlier work may be the cause, and the device is lost to this process"
            }
            _ => "",
        };
        let reason = error.error_string().map(|text| text.to_string_lossy()).unwrap_or_default();
        let kind = match error.0 {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => ErrorKind::OutOfMemory,
            CUresult::CUDA_ERROR_NO_DEVICE => ErrorKind::Unsupported,
            _ => ErrorKind::Device,
        };
        kind.error(format!("{action} failed: {reason} ({:?}){advice}", error.0))
    }
}
