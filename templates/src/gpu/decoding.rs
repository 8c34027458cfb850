//! The source that gets the codes of weights, for each way of decoding.

use nibblesmith_dsl::gpu::Backend;
use nibblesmith_dsl::gpu::layout::Layout;
use nibblesmith_dsl::ir::numerics::Decoding;

use super::{codebooks, computed, stored};
use crate::engine::render;

/// In CUDA it defines `raw_codes`. In WGSL it defines `load_segment` for stored and computed codes,
/// and `quad_of_codes` for those of codebooks. Plain floats have no codes, and computed levels define `levels`.
pub(super) fn source(layout: &Layout, backend: Backend) -> String {
    let extension = if backend == Backend::Cuda { "cuh" } else { "wgsl" };
    let template = |name: &str| format!("{backend}/{name}.{extension}");
    match layout.decoding() {
        Decoding::Stored if layout.plain().is_some() => String::new(),
        Decoding::Stored => render(&template("stored"), &stored::describe(layout)),
        Decoding::Computed(it) => {
            render(&template("computed"), &computed::describe(layout, it, backend))
        }
        Decoding::Codebooks(all) => {
            render(&template("codebooks"), &codebooks::describe(layout, all))
        }
    }
}
