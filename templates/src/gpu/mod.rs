//! GPU matmul kernels, from the templates in `cuda/` and `wgsl/`.

mod cuda;
mod weights;
mod wgsl;

use nibblesmith_dsl::gpu::layout::Layout;

/// The part of a source that depends on the kernel alone, or `None` for an unknown `name`. Names
/// come from `Backend::menu` and `Config::body`.
pub fn gpu_body(layout: &Layout, name: &str) -> Option<String> {
    if name == "cuda" { Some(cuda::body(layout)) } else { wgsl::body(layout, name) }
}
