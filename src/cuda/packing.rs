//! Loads the matrices of a model, and packs experts, onto the device.

crate::gpu::packing_methods!(cudarc::driver::CudaSlice<u8>);
