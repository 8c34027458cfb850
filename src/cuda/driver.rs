//! Whether NVIDIA's driver can be loaded. cudarc panics if it cannot.
//!
//! cudarc has `is_culib_present` only if it loads the driver at run time. Where another crate, such as
//! candle, has it link the driver instead, the glob below finds no such name, and this module's
//! own function answers.

#[allow(dead_code, reason = "used only if the driver is linked")]
unsafe fn is_culib_present() -> bool {
    true
}

pub fn has_driver() -> bool {
    #[allow(unused_imports)]
    use cudarc::driver::sys::*;
    // SAFETY: this only loads NVIDIA's library.
    unsafe { is_culib_present() }
}

/// The newest major version of CUDA that the driver runs, if there is a driver.
pub fn driver_major() -> Option<i32> {
    let mut version = 0;
    // SAFETY: the library is there, and this call needs no context.
    let is_known = has_driver()
        && unsafe { cudarc::driver::sys::cuDriverGetVersion(&mut version) }.result().is_ok();
    (is_known && version > 0).then_some(version / 1000)
}
