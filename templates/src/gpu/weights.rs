//! How to read a chunk, as expressions that are both CUDA and WGSL.

use nibblesmith_dsl::gpu::layout::{self, Encoding, Layout, SLOT};
use nibblesmith_dsl::gpu::levels::Table;
use nibblesmith_dsl::signature::Mode;

use crate::engine::context;

context! {
    struct Weights {
        signature: String,
        bits: u32,
        chunk: usize,
        run: usize,
        vectors: usize,
        field_words: usize,
        integer: bool,
        /// Activations that share a scale, or else a run.
        group: usize,
        /// The bits of a word that hold four codes.
        code_mask: String,
        /// For each slot, four codes from the array `words`, with stray bits above each.
        slots: Vec<String>,
        fields: Vec<Field>,
        /// Products of the fields' functions, each of which takes `(row, start, i)`.
        scale: String,
        offset: Option<String>,
        zero: bool,
        bias: i32,
        /// The table of signed bytes, four to a word, in lines. Empty if there is none.
        byte_table: Vec<String>,
        /// The bit patterns of the table of floats, likewise.
        float_table: Vec<String>,
    }

    struct Field {
        name: &'static str,
        /// `f16`, `bf16`, `f32` or `integer`.
        format: &'static str,
        /// What an integer is stored above.
        least: i32,
        width: usize,
        /// The bit of the value for weight `i` of the chunk that begins at weight `start`.
        bit: String,
    }
}

pub(super) fn describe(layout: &Layout) -> Weights {
    let numerics = layout.numerics();
    let product = |prefix: &str| {
        let parts = layout.fields.iter().filter(|field| field.name.starts_with(prefix));
        parts.map(|field| format!("{}(row, start, i)", field.name)).reduce(|a, b| a + " * " + &b)
    };
    let (byte_words, float_words) = match &layout.levels.table {
        Table::None => Default::default(),
        Table::Bytes(bytes) => (bytes.chunks(4).map(word_of).collect(), Vec::new()),
        Table::Floats(floats) => (Vec::new(), floats.iter().map(|level| level.to_bits()).collect()),
    };
    Weights {
        signature: layout.signature.to_string(),
        bits: numerics.code_bits,
        chunk: layout.chunk,
        run: layout.run,
        vectors: layout.vectors(layout.chunk),
        field_words: layout.field_words,
        integer: layout.is_integer(),
        group: if let Mode::I8 { group } = layout.signature.mode() { group } else { layout.run },
        code_mask: low_bits(numerics.code_bits as usize),
        slots: (0..layout.chunk / SLOT).map(|slot| slot_codes(layout, slot)).collect(),
        fields: layout.fields.iter().map(|field| describe_field(layout, field)).collect(),
        scale: product("scale").expect("every scheme has a scale"),
        offset: product("offset"),
        zero: numerics.zero.is_some(),
        bias: layout.levels.bias,
        byte_table: lines(&byte_words),
        float_table: lines(&float_words),
    }
}

fn slot_codes(layout: &Layout, slot: usize) -> String {
    let mut pieces = layout.pieces(slot);
    let low = pieces.next().expect("a code has bits");
    let shifted = match low.stored_bit {
        0 => format!("words[{}]", low.vector),
        bit => format!("(words[{}] >> {bit}u)", low.vector),
    };
    pieces.next().map_or(shifted.clone(), |high| {
        let mask = low_bits(low.width);
        format!("({shifted} & {mask}) | ((words[{}] << {}u) & ~{mask})", high.vector, high.code_bit)
    })
}

fn describe_field(layout: &Layout, field: &layout::Field) -> Field {
    let (layout::Field { name, first_bit, width, .. }, group) = (*field, field.part.group);
    let bit = if layout.chunk.is_multiple_of(group) || group.is_multiple_of(layout.chunk) {
        format!("{first_bit}u + i / {group}u * {width}u")
    } else {
        format!("{first_bit}u + (start % {group}u + i) / {group}u * {width}u")
    };
    let (format, least) = match field.encoding {
        Encoding::Float(format) => (format.name(), 0),
        Encoding::Above(least) => ("integer", least),
    };
    Field { name, format, least, width, bit }
}

fn word_of(bytes: &[i8]) -> u32 {
    bytes.iter().rfold(0, |word, byte| word << 8 | u32::from(byte.cast_unsigned()))
}

/// The lowest `count` bits of every byte.
fn low_bits(count: usize) -> String {
    literal(((1 << count) - 1) * 0x0101_0101)
}

fn literal(word: u32) -> String {
    format!("{word:#010x}u")
}

pub(super) fn lines(words: &[u32]) -> Vec<String> {
    let line = |words: &[u32]| words.iter().copied().map(literal).collect::<Vec<_>>().join(", ");
    words.chunks(7).map(line).collect()
}
