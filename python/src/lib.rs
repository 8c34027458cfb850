//! `nibblesmith._native`, which only the package's own Python calls. `_native.pyi` has its types.
//!
//! Products take bare addresses, which that Python has from tensors that it has checked.
#![cfg(feature = "extension")]

mod cpu;
mod cuda;
mod error;
mod kernels;
mod matrix;
mod model;
mod scheme;
mod values;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        cpu::{Packed, use_openmp},
        cuda::{Device, Plan},
        matrix::Matrix,
        model::Model,
        scheme::{Hessian, Scheme, built_in_names},
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_export]
    const HAS_ALL_KERNELS: bool = cfg!(feature = "all-kernels");
}
