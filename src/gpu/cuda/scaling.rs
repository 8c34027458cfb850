//! The constants of the kernels that scale their weights.

use nibblesmith_dsl::gpu::codebooks::{self, Placement};
use nibblesmith_dsl::gpu::cuda::{Scaling, SharedBook};
use nibblesmith_dsl::gpu::layout::Layout;
use nibblesmith_dsl::gpu::levels::Table;
use nibblesmith_dsl::ir::numerics::Codebook;

use super::source::Macros;
use crate::gpu::Element;

/// Adds what a kernel needs to round the weights of `layout` to `operand`.
pub(super) fn define(macros: Macros, layout: &Layout, operand: Element) -> Macros {
    let Scaling { scale_terms, is_narrow, peak } = Scaling::new(layout, operand);
    level_bytes(macros, layout, scale_terms > 0)
        .define("RUN_LENGTH", Scaling::run_length(layout))
        .define("SCALE_TERMS", scale_terms)
        .define("NARROW", u8::from(is_narrow))
        .define("HAS_ZERO", u8::from(layout.numerics().zero.is_some()))
        .define("PEAK", format_args!("{peak:e}f"))
}

/// Adds the table of levels, if codes are nibbles that pick its bytes.
pub(super) fn level_bytes(macros: Macros, layout: &Layout, scales_pairs: bool) -> Macros {
    let has_books = Scaling::nibble_words(layout).is_some();
    let stores_nibbles = layout.decoding().is_stored() && layout.numerics().code_bits == 4;
    let levels = match &layout.levels.table {
        Table::Bytes(levels) if has_books || stores_nibbles && scales_pairs => levels,
        _ => return macros,
    };
    let unsigned = |byte: &i8| u32::from(byte.cast_unsigned() ^ 0x80);
    let word = |bytes: &[i8]| bytes.iter().rfold(0, |word, byte| word << 8 | unsigned(byte));
    let levels = Vec::from_iter(levels.chunks(4).map(|bytes| format!("{:#010x}u", word(bytes))));
    macros.define("LEVEL_BYTES", levels.join(", "))
}

/// Adds the codebooks that the kernel keeps in shared memory, if any.
pub(super) fn shared_books(macros: Macros, layout: &Layout, shared: &[SharedBook]) -> Macros {
    if shared.is_empty() {
        return macros;
    }
    let (books, mut end) = (layout.decoding().codebooks(), 0);
    let placements = codebooks::table(books, layout.levels.flip).1;
    let describe = |number: usize| {
        let Codebook { dimension, index_bits, width, .. } = books[number];
        let Placement { first, pitch, code_bit } = placements[number];
        let (bit, start) = (layout.indices[number].first_bit, end);
        let SharedBook { words, copies } = shared[number];
        end += shared[number].bytes();
        format!(
            "{{ {bit}, {index_bits}, {dimension}, {first}, {pitch}, {width}, {code_bit}, {start}, {words}, {copies} }}"
        )
    };
    let books = Vec::from_iter((0..books.len()).map(describe)).join(", ");
    macros.define("BOOKS", books)
}
