//! The `mma.sync` family.

use nibblesmith_dsl::gpu::cuda::{Config, Mma, Operands};

use super::product::{self, Addressing, Multiply};
use super::scaling;
use super::source::{Macros, name};
use crate::Result;
use crate::gpu::call::Call;
use crate::gpu::{Element, Plan};

pub(super) fn plan(
    call: &Call,
    addressing: &Addressing,
    config: Config,
    tile: Mma,
    input: Element,
) -> Result<Plan> {
    let layout = &call.matrix.kernel.layout;
    let shared_bytes = tile.dynamic_shared_bytes(layout, input);
    let macros = &|| {
        let macros = Macros::default()
            .define("PANELS", tile.panels)
            .define("WARPS", tile.warps)
            .define("STAGES", tile.stages)
            .define("DIVIDES_K", u8::from(tile.feed.is_direct))
            .define("SCALED", u8::from(tile.is_scaled()))
            .define("SHARED_BYTES", shared_bytes);
        let Some(Operands { element, x_terms, level_terms }) = tile.operands(layout, input) else {
            return macros;
        };
        if tile.is_scaled() { scaling::define(macros, layout, input) } else { macros }
            .define("OPERAND", name(element))
            .define("X_TERMS", x_terms)
            .define("LEVEL_TERMS", level_terms)
    };
    let prepared_row_bytes = tile.prepared_row_bytes(layout, input);
    let multiply = Multiply { config, prepared_row_bytes, shared_bytes, macros };
    product::prepare_and_multiply(call, addressing, &multiply)
}
