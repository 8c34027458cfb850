//! The source that gets the codes of weights, for each way of decoding.

use nibblesmith_dsl::gpu::Backend;
use nibblesmith_dsl::gpu::layout::Layout;
use nibblesmith_dsl::ir::numerics::Decoding;

use super::{codebooks, stored};
use crate::engine::render;

/// In CUDA it defines `raw_codes`. In WGSL it defines `load_segment` for stored codes, and
/// `quad_of_codes` for those that come from indices. Plain floats have no codes.
pub(super) fn source(layout: &Layout, backend: Backend) -> String {
    let extension = if backend == Backend::Cuda { "cuh" } else { "wgsl" };
    let template = |name: &str| format!("{backend}/{name}.{extension}");
    match layout.decoding() {
        Decoding::Stored if layout.plain().is_some() => String::new(),
        Decoding::Stored => render(&template("stored"), &stored::describe(layout)),
        Decoding::Codebooks(all) => {
            render(&template("codebooks"), &codebooks::describe(layout, all))
        }
    }
}
