//! GPU kernels, from the templates in `cuda/` and `wgsl/`.

mod codebooks;
mod computed;
mod cuda;
mod decoding;
mod stored;
mod weights;
mod wgsl;

use nibblesmith_dsl::gpu::layout::Layout;
use nibblesmith_dsl::gpu::{Backend, Body};

macro_rules! templates {
    ($($name:literal),*) => {
        &[$(($name, include_str!(concat!("../../", $name, ".tera")))),*]
    };
}

/// The name and the text of each template.
pub(crate) const TEMPLATES: &[(&str, &str)] = templates![
    "cuda/codebooks.cuh",
    "cuda/components.cuh",
    "cuda/computed.cuh",
    "cuda/stored.cuh",
    "cuda/weights.cuh",
    "wgsl/codebooks.wgsl",
    "wgsl/components.wgsl",
    "wgsl/computed.wgsl",
    "wgsl/float_fragments.wgsl",
    "wgsl/fused.wgsl",
    "wgsl/gemv.wgsl",
    "wgsl/integer_fragments.wgsl",
    "wgsl/stored.wgsl",
    "wgsl/tiled.wgsl",
    "wgsl/weights.wgsl"
];

/// The part of a source that depends on the kernel alone, or `None` for an unknown `name`. Names
/// come from `Backend::default_bodies` and `Config::body`.
pub fn gpu_body(layout: &Layout, name: &str) -> Option<String> {
    let backend = name.split_once('_')?.0.parse().ok()?;
    let shared = Body::ALL.into_iter().find(|body| body.name(backend) == name);
    match (backend, shared) {
        (Backend::Cuda, Some(body)) => Some(cuda::shared_body(layout, body)),
        (Backend::Cuda, None) => cuda::family_body(name),
        (_, Some(body)) => Some(wgsl::shared_body(layout, body)),
        (_, None) => wgsl::tile_body(layout, name),
    }
}
