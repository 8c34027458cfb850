//! Whether NVIDIA's libraries can be loaded. cudarc panics if they cannot.
//!
//! cudarc has `is_culib_present` only if it loads them at run time. Where another crate, such as
//! candle, has it link them instead, the globs below find no such name, and this module's own
//! function answers.

#[allow(dead_code, reason = "used only if the libraries are linked")]
unsafe fn is_culib_present() -> bool {
    true
}

pub fn has_driver() -> bool {
    #[allow(unused_imports)]
    use cudarc::driver::sys::*;
    // SAFETY: this only loads NVIDIA's library.
    unsafe { is_culib_present() }
}

pub fn has_nvrtc() -> bool {
    #[allow(unused_imports)]
    use cudarc::nvrtc::sys::*;
    // SAFETY: this only loads NVIDIA's library.
    unsafe { is_culib_present() }
}
