//! Makes cudarc find a driver: the machine's own if there is one, and else the emulator.

#[path = "../cuda/emulator/mod.rs"]
pub mod emulator;

use std::sync::{Arc, LazyLock};

use nibblesmith::cuda::cudarc::driver::{CudaContext, sys};
use nibblesmith_check::skip;

/// The first device, or `None` after reporting a skip.
pub fn device() -> Option<Arc<CudaContext>> {
    static LIBRARIES: LazyLock<Result<(), String>> = LazyLock::new(|| {
        // SAFETY: this only loads NVIDIA's library.
        if unsafe { sys::is_culib_present() } {
            return Ok(());
        }
        let folder = emulator::folder()?;
        for name in ["libcuda.so", "libnvrtc.so"] {
            // SAFETY: the emulator's initializers need nothing. It is never unloaded.
            let library = unsafe { libloading::Library::new(folder.join(name)) };
            std::mem::forget(library.map_err(|error| error.to_string())?);
        }
        let note =
            b"skipped on hardware: there is no CUDA driver; the kernels are emulated instead\n";
        std::io::Write::write_all(&mut std::io::stderr(), note).map_err(|error| error.to_string())
    });
    LIBRARIES.clone().map_err(skip).ok()?;
    nibblesmith::cuda::open(0).map_err(skip).ok()
}
