//! How to read a chunk, as expressions that are both CUDA and WGSL.

use nibblesmith_dsl::gpu::codebooks::{self, Shelf};
use nibblesmith_dsl::gpu::layout::{self, Encoding, Layout, SLOT};
use nibblesmith_dsl::gpu::levels::Table;
use nibblesmith_dsl::ir::numerics::{self, Gain, QUAD};
use nibblesmith_dsl::ir::signature::Mode;

use crate::engine::context;

context! {
    struct Weights {
        signature: String,
        bits: u32,
        chunk: usize,
        run: usize,
        vectors: usize,
        /// Whether a plan defines where the fields lie.
        repeats: bool,
        field_words: usize,
        integer: bool,
        /// Activations that share a scale, or else a run.
        group: usize,
        /// The format of weights that are plain floats.
        plain: Option<&'static str>,
        /// The bits of a word that hold four codes.
        code_mask: String,
        /// For each slot, four codes from the array `words`, with stray bits above each.
        slots: Vec<String>,
        fields: Vec<Field>,
        codebooks: Vec<Codebook>,
        /// Products of the fields' functions, each of which takes `(row, start, i)`, and of `gain`.
        scale: String,
        offset: Option<String>,
        given_gain: bool,
        zero: bool,
        bias: i32,
        /// The table of signed bytes, four to a word, in lines. Empty if there is none.
        byte_table: Vec<String>,
        /// The bit patterns of the table of floats, likewise.
        float_table: Vec<String>,
    }

    struct Field {
        name: &'static str,
        /// `f16`, `bf16`, `f32`, `e4m3`, `given` or `integer`.
        format: &'static str,
        /// An integer is this plus its bits times the step.
        least: i32,
        step: i32,
        width: String,
        /// The bit of the value for weight `i` of the chunk that begins at weight `start`.
        bit: String,
    }

    struct Codebook {
        index: Field,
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

pub(super) fn describe(layout: &Layout) -> Weights {
    let numerics = layout.numerics();
    let value = |name: &str| {
        let present = layout.fields.iter().any(|field| field.name == name);
        present.then(|| format!("{name}(row, start, i)"))
    };
    let product = |parts: &[Option<String>]| {
        parts.iter().flatten().cloned().reduce(|left, right| left + " * " + &right)
    };
    let gain = match numerics.gain {
        Gain::One => None,
        Gain::Fixed(gain) => Some(format!("{gain:e}f")),
        Gain::Given => Some("gain".into()),
    };
    let (byte_table, float_table) = match &layout.levels.table {
        Table::None => Default::default(),
        Table::Bytes(bytes) => (lines(&Vec::from_iter(bytes.chunks(4).map(word_of))), Vec::new()),
        Table::Floats(floats) => {
            (Vec::new(), lines(&Vec::from_iter(floats.iter().map(|level| level.to_bits()))))
        }
        Table::Given => (Vec::new(), vec!["GIVEN_LEVELS".into()]),
    };
    let slots = if layout.plain().is_none() { layout.chunk / SLOT } else { 0 };
    let codebooks = layout.codebooks().iter().zip(&layout.indices).zip(codebooks::table(layout).1);
    let describe_codebook = |((codebook, index), shelf): ((&numerics::Codebook, _), _)| {
        let (Shelf { first, pitch, code_bit }, length) = (shelf, codebook.dimension);
        let weight = if layout.chunk.is_multiple_of(length) { "i" } else { "(start + i)" };
        Codebook {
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
    Weights {
        signature: title(layout),
        bits: numerics.code_bits,
        chunk: layout.chunk,
        run: layout.run,
        vectors: layout.vectors(layout.chunk),
        repeats: numerics.repeats,
        field_words: layout.field_words,
        integer: layout.is_integer(),
        group: if let Mode::I8 { group } = layout.signature.mode() { group } else { layout.run },
        plain: layout.plain().map(|format| format.name()),
        code_mask: low_bits(numerics.code_bits.min(8) as usize),
        slots: (0..slots).map(|slot| slot_codes(layout, slot)).collect(),
        fields: layout.fields.iter().map(|field| describe_field(layout, field)).collect(),
        codebooks: codebooks.map(describe_codebook).collect(),
        scale: product(&[value("scale_float"), gain, value("scale_small")])
            .unwrap_or("1.0f".into()),
        offset: product(&[value("offset_float"), value("offset_small")]),
        given_gain: numerics.gain == Gain::Given,
        zero: value("zero").is_some(),
        bias: layout.levels.bias,
        byte_table,
        float_table,
    }
}

/// The signature, without the entries of its codebooks.
fn title(layout: &Layout) -> String {
    let numerics = layout.numerics().wide();
    let codebooks = if layout.codebooks().is_empty() { "" } else { ", from codebooks" };
    format!("{numerics} activations={}{codebooks}", layout.signature.mode())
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
    let layout::Field { name, first_bit, width, group, .. } = *field;
    let (bit, width) = if layout.numerics().repeats {
        let name = name.to_uppercase();
        (format!("{name}_BIT + group_of(start, i) * {name}_WIDTH"), format!("{name}_WIDTH"))
    } else if layout.chunk.is_multiple_of(group) || group.is_multiple_of(layout.chunk) {
        (format!("{first_bit}u + i / {group}u * {width}u"), format!("{width}u"))
    } else {
        let bit = format!("{first_bit}u + (start % {group}u + i) / {group}u * {width}u");
        (bit, format!("{width}u"))
    };
    let (format, least, step) = match field.encoding {
        Encoding::Float(format) => (format.name(), 0, 1),
        Encoding::Narrowed(_) => ("given", 0, 1),
        Encoding::Steps { least, step } => ("integer", least, step),
    };
    Field { name, format, least, step, width, bit }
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
