//! How to look codes up in codebooks.

use nibblesmith_dsl::gpu::codebooks::{self, Placement};
use nibblesmith_dsl::gpu::layout::Layout;
use nibblesmith_dsl::ir::numerics::{Codebook, QUAD};

use super::weights::{FieldReader, describe_field, lines, low_bits};
use crate::engine::context;

context! {
    struct Codebooks {
        codebooks: Vec<Lookup>,
        /// The words of all codebooks, in lines.
        table: Vec<String>,
    }

    struct Lookup {
        index: FieldReader,
        /// The quads of a row, and which of them weight `i` is in.
        quads: usize,
        quad: String,
        /// Its first word in the table, the quads in a word, and the bits between them.
        first: usize,
        per_word: usize,
        pitch: usize,
        mask: String,
        code_bit: u32,
    }
}

pub(super) fn describe(layout: &Layout, all: &[Codebook]) -> Codebooks {
    let (words, placements) = codebooks::table(all, layout.levels.flip);
    let lookup = |((codebook, index), placement): ((&Codebook, _), _)| {
        let (Placement { first, pitch, code_bit }, length) = (placement, codebook.dimension);
        let weight = if layout.chunk.is_multiple_of(length) { "i" } else { "(start + i)" };
        Lookup {
            index: describe_field(layout, index),
            quads: length / QUAD,
            quad: format!("{weight} % {length}u / 4u"),
            first,
            per_word: 8 / pitch,
            pitch,
            mask: low_bits(codebook.width as usize),
            code_bit,
        }
    };
    let codebooks = all.iter().zip(&layout.indices).zip(placements).map(lookup).collect();
    Codebooks { codebooks, table: lines(&words) }
}
