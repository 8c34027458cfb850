//! Loaded programs, and one launch of them.

use std::ffi::c_void;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUdeviceptr, CUfunction_attribute};
use cudarc::driver::{CudaFunction, CudaModule, DriverError};

use crate::gpu::Dispatch;

pub(super) struct Module {
    module: Arc<CudaModule>,
    functions: Vec<(&'static str, CudaFunction)>,
}

impl Module {
    pub fn new(module: Arc<CudaModule>) -> Self {
        Self { module, functions: Vec::new() }
    }

    /// With `overlap`, the kernel may start before the one ahead of it has ended.
    ///
    /// # Safety
    /// The module's device is current. The module was compiled from the dispatch's plan, and each
    /// address has the bytes that its binding needs, for as long as the stream takes.
    pub unsafe fn launch(
        &mut self,
        stream: sys::CUstream,
        dispatch: &Dispatch,
        addresses: &[CUdeviceptr],
        overlap: bool,
    ) -> Result<(), DriverError> {
        let function = self.function(dispatch)?;
        let pointers = addresses.iter().map(|address| std::ptr::from_ref(address).cast::<c_void>());
        let mut arguments: Vec<_> = pointers
            .chain([dispatch.parameters.as_ptr().cast()])
            .map(<*const _>::cast_mut)
            .collect();
        let mut attribute = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
        };
        let config = sys::CUlaunchConfig {
            gridDimX: dispatch.grid[0],
            gridDimY: dispatch.grid[1],
            gridDimZ: dispatch.grid[2],
            blockDimX: dispatch.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: dispatch.shared_bytes,
            hStream: stream,
            attrs: &mut attribute,
            numAttrs: overlap.into(),
        };
        // SAFETY: the caller's promise. The driver copies the arguments, and does not write them.
        unsafe {
            sys::cuLaunchKernelEx(&config, function, arguments.as_mut_ptr(), std::ptr::null_mut())
        }
        .result()
    }

    pub fn function(&mut self, dispatch: &Dispatch) -> Result<sys::CUfunction, DriverError> {
        if let Some((_, function)) = self.functions.iter().find(|known| known.0 == dispatch.entry) {
            return Ok(function.cu_function());
        }
        // An entry point always asks for the same amount.
        let function = self.module.load_function(dispatch.entry)?;
        function.set_attribute(
            CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
            dispatch.shared_bytes as i32,
        )?;
        let handle = function.cu_function();
        self.functions.push((dispatch.entry, function));
        Ok(handle)
    }
}
