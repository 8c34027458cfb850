//! The `wgmma` family.

use nibblesmith_dsl::gpu::Family;
use nibblesmith_dsl::gpu::cuda::{Config, Wgmma};

use super::product::{self, Addressing, Multiply};
use super::scaling;
use super::source::{Macros, name};
use crate::Result;
use crate::gpu::call::{Call, Operation};
use crate::gpu::{Element, Plan};
use crate::sys::error::ensure;

pub(super) fn plan(
    call: &Call,
    addressing: &Addressing,
    config: Config,
    tile: Wgmma,
    input: Element,
) -> Result<Plan> {
    let is_matmul = matches!(call.operation, Operation::Matmul(_));
    ensure!(is_matmul, Unsupported, "the variant {config} is only for a plain matmul");
    let layout = &call.matrix.kernel.layout;
    let (shared_bytes, blocks) = (tile.dynamic_shared_bytes(layout), tile.blocks(layout));
    let macros = &|| {
        scaling::define(instruction(tile.rows), layout, input)
            .define("PANELS", tile.panels)
            .define("WARPGROUPS", tile.warpgroups)
            .define("STAGES", tile.stages)
            .define("CLUSTER", tile.cluster)
            .define("THREADS", tile.threads())
            .define("BLOCKS", blocks)
            .define("SHARED_BYTES", shared_bytes)
            .define("OPERAND", name(input))
    };
    let prepared_row_bytes = layout.chunk * input.bytes();
    let multiply = Multiply { config, prepared_row_bytes, shared_bytes, macros };
    let mut plan = product::prepare_and_multiply(call, addressing, &multiply)?;

    // Only as many blocks as the device holds at once. They share out the tiles and the slices.
    let resident = call.matrix.target.processors.saturating_mul(blocks) / tile.cluster;
    for dispatch in plan.dispatches.iter_mut().filter(|dispatch| dispatch.entry == "multiply") {
        let [tiles, slices, _] = dispatch.grid.map(|count| count as usize);
        dispatch.grid = [(tiles * slices).min(resident.max(1) * tile.cluster) as u32, 1, 1];
    }
    Ok(plan)
}

/// The parts of the instruction's text that depend on its n. It must name every sum.
fn instruction(rows: usize) -> Macros {
    let sums = rows / 2;
    let list = |items: Vec<String>, gap| {
        Vec::from_iter(items.chunks(8).map(|line| line.join(", "))).join(gap)
    };
    let numbers = |range: std::ops::Range<usize>| {
        list(range.map(|number| format!("%{number}")).collect(), ", \" \\\n    \"")
    };
    let operands =
        format!("\"{{{}}}, {{{}}}, %{}\"", numbers(0..sums), numbers(sums..sums + 4), sums + 4);
    let registers = (0..sums).map(|sum| format!("\"+f\"(d[{sum}])")).collect();
    Macros::default()
        .define("WGMMA_SHAPE", format_args!("\"m64n{rows}k16\""))
        .define("WGMMA_OPERANDS", operands)
        .define("WGMMA_SUMS(d)", list(registers, ", \\\n    "))
}
