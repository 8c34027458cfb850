//! The GEMV family.

use nibblesmith_dsl::gpu::cuda::{Config, Gemv};

use super::product::{self, Addressing, Multiply};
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
    let multiply = Multiply {
        config,
        prepared_row_bytes: Gemv::prepared_row_bytes(&call.matrix.kernel.layout),
        shared_bytes: 0,
        macros: &|| Macros::default().define("PANELS", tile.panels).define("WARPS", tile.warps),
    };
    product::prepare_and_multiply(call, addressing, &multiply)
}
