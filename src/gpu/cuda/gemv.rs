//! The GEMV family.

use nibblesmith_dsl::gpu::cuda::{Config, Gemv};

use super::product::{self, Addressing, Multiply};
use super::scaling;
use super::source::Macros;
use crate::Result;
use crate::gpu::Plan;
use crate::gpu::call::Call;

pub(super) fn plan(
    call: &Call,
    addressing: &Addressing,
    config: Config,
    tile: Gemv,
) -> Result<Plan> {
    let layout = &call.matrix.kernel.layout;
    let (prepared_row_bytes, shared_bytes) =
        (tile.prepared_row_bytes(layout), tile.dynamic_shared_bytes(layout));
    let macros = &|| {
        let macros = Macros::default();
        if tile.feed.is_direct { scaling::level_bytes(macros, layout, false) } else { macros }
            .define("PANELS", tile.panels)
            .define("WARPS", tile.warps)
            .define("SHARED_BYTES", shared_bytes)
    };
    let multiply = Multiply { config, prepared_row_bytes, shared_bytes, macros };
    product::prepare_and_multiply(call, addressing, &multiply)
}
