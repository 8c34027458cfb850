//! The GPU sources. Each takes its types and convention as constants, which a plan puts first
//! with the struct `Parameters`.

macro_rules! files {
    ($($name:literal),*) => {
        concat!($("\n", include_str!(concat!("../../", $name))),*)
    };
}

/// All of the CUDA source but its constants.
pub const CUDA: &str =
    files!("cuda/ptx.cuh", "cuda/elements.cuh", "affine/floats.cuh", "affine/convert.cu");

/// All of the WGSL source but its constants and bindings.
pub const WGSL: &str = files!("wgsl/divide.wgsl", "affine/floats.wgsl", "affine/convert.wgsl");
