//! The constants of the kernels that scale their weights.

use nibblesmith_dsl::gpu::codebooks::{self, Placement};
use nibblesmith_dsl::gpu::cuda::Scaling;
use nibblesmith_dsl::gpu::layout::Layout;
use nibblesmith_dsl::gpu::levels::Table;
use nibblesmith_dsl::ir::numerics::Codebook;

use super::source::Macros;
use crate::gpu::Element;

/// Adds what a kernel needs to round the weights of `layout` to `operand`.
pub(super) fn define(macros: Macros, layout: &Layout, operand: Element) -> Macros {
    let Scaling { scale_terms, is_narrow, peak } = Scaling::new(layout, operand);
    nibble_tables(macros, layout, scale_terms > 0)
        .define("RUN_LENGTH", Scaling::run_length(layout))
        .define("SCALE_TERMS", scale_terms)
        .define("NARROW", u8::from(is_narrow))
        .define("HAS_ZERO", u8::from(layout.numerics().zero.is_some()))
        .define("PEAK", format_args!("{peak:e}f"))
}

/// Adds what the kernel needs if codes are nibbles, which pick the bytes of pairs from a table:
/// that table, and any codebooks that it keeps in shared memory.
pub(super) fn nibble_tables(macros: Macros, layout: &Layout, scales_pairs: bool) -> Macros {
    let sizes = Scaling::nibble_words(layout);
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
