//! GPU kernels, run through their launchers. `suite.rs` has what every back end must pass.
//!
//! `NIBBLESMITH_TEST_SEEDS=100..400` tries other random numerics.

#[macro_use]
mod suite;

mod affine;
mod banks;
mod browser;
#[path = "../golden/case.rs"]
mod case;
#[path = "../golden/conv_cases.rs"]
mod conv_cases;
mod cuda;
#[path = "../../examples/cuda_graph.rs"]
mod cuda_graph;
mod direct;
mod engines;
#[path = "../common/formats.rs"]
mod formats;
#[path = "../golden/affine_cases.rs"]
mod golden_affine;
mod imma;
mod layers;
mod models;
#[path = "../../examples/own_device.rs"]
mod own_device;
mod scaled;
mod wgmma;
mod wgsl;
