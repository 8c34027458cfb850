//! The `wgmma` family.

use nibblesmith_dsl::gpu::Family;
use nibblesmith_dsl::gpu::codebooks::{self, Placement};
use nibblesmith_dsl::gpu::cuda::{Config, Scaling, Wgmma};
use nibblesmith_dsl::gpu::layout::Layout;
use nibblesmith_dsl::gpu::levels::Table;
use nibblesmith_dsl::ir::numerics::Codebook;

use super::product::{self, Addressing, Multiply};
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
        let Scaling { scale_terms, is_narrow, peak } = Scaling::new(layout, input);
        nibble_tables(instruction(tile.rows), layout, scale_terms > 0)
            .define("PANELS", tile.panels)
            .define("WARPGROUPS", tile.warpgroups)
            .define("STAGES", tile.stages)
            .define("CLUSTER", tile.cluster)
            .define("THREADS", tile.threads())
            .define("BLOCKS", blocks)
            .define("SHARED_BYTES", shared_bytes)
            .define("OPERAND", name(input))
            .define("RUN_LENGTH", Wgmma::run_length(layout))
            .define("SCALE_TERMS", scale_terms)
            .define("NARROW", u8::from(is_narrow))
            .define("HAS_ZERO", u8::from(layout.numerics().zero.is_some()))
            .define("PEAK", format_args!("{peak:e}f"))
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

/// Adds what the kernel needs if codes are nibbles, which pick the bytes of pairs from a table:
/// that table, and any codebooks that it keeps in shared memory.
fn nibble_tables(macros: Macros, layout: &Layout, scales_pairs: bool) -> Macros {
    let sizes = Wgmma::nibble_words(layout);
    let stores_nibbles = layout.decoding().is_stored() && layout.numerics().code_bits == 4;
    let levels = match &layout.levels.table {
        Table::Bytes(levels) if sizes.is_some() || stores_nibbles && scales_pairs => levels,
        _ => return macros,
    };
    let unsigned = |byte: &i8| u32::from(byte.cast_unsigned() ^ 0x80);
    let word = |bytes: &[i8]| bytes.iter().rfold(0, |word, byte| word << 8 | unsigned(byte));
    let levels = Vec::from_iter(levels.chunks(4).map(|bytes| format!("{:#010x}u", word(bytes))));
    let macros = macros.define("LEVEL_BYTES", levels.join(", "));
    let Some(sizes) = sizes else { return macros };

    let (books, mut end) = (layout.decoding().codebooks(), 0);
    let placements = codebooks::table(books, layout.levels.flip).1;
    let describe = |number: usize| {
        let Codebook { dimension, index_bits, width, .. } = books[number];
        let Placement { first, pitch, code_bit } = placements[number];
        let (bit, start) = (layout.indices[number].first_bit, end);
        end += sizes[number];
        format!(
            "{{ {bit}, {index_bits}, {dimension}, {first}, {pitch}, {width}, {code_bit}, {start}, {end} }}"
        )
    };
    let books = Vec::from_iter((0..books.len()).map(describe)).join(", ");
    macros.define("BOOKS", books).define("NIBBLE_WORDS", end)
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
