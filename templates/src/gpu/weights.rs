//! How to read a chunk, as expressions that are both CUDA and WGSL.

use nibblesmith_dsl::gpu::layout::{FieldEncoding, Layout, PackedField};
use nibblesmith_dsl::gpu::levels::Table;
use nibblesmith_dsl::ir::numerics::Gain;
use nibblesmith_dsl::ir::signature::Mode;

use crate::engine::context;

context! {
    struct Weights {
        signature: String,
        bits: u32,
        chunk: usize,
        dot_length: usize,
        vectors: usize,
        /// Whether a plan defines where the fields lie.
        repeats: bool,
        field_words: usize,
        integer: bool,
        /// Activations that share a scale, or else those of a dot product.
        group: usize,
        /// The format of weights that are plain floats.
        plain: Option<&'static str>,
        /// The bits of a word that hold four codes.
        code_mask: String,
        fields: Vec<FieldReader>,
        /// Whether the fields hold indices in place of codes.
        indexed: bool,
        /// Whether codes or levels are computed from those, and whether they are the rings of a trellis.
        computed: bool,
        trellis: bool,
        /// Whether a segment is loaded as floats, plain or computed.
        floats: bool,
        /// Products of the fields' functions, each of which takes `(row, start, i)`, and of `gain`.
        scale: String,
        offset: Option<String>,
        given_gain: bool,
        zero: bool,
        bias: i32,
        /// The table of signed bytes, four to a word, in lines. Empty if there is none.
        byte_table: Vec<String>,
        /// The bit patterns of the table of floats, in lines. Empty if there is none.
        float_table: Vec<String>,
        /// Whether each row has a table, at the end of its panel.
        row_tables: bool,
    }

    struct FieldReader {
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
        Table::None | Table::Rows => Default::default(),
        Table::Bytes(bytes) => (lines(&Vec::from_iter(bytes.chunks(4).map(word_of))), Vec::new()),
        Table::Floats(floats) => {
            (Vec::new(), lines(&Vec::from_iter(floats.iter().map(|level| level.to_bits()))))
        }
        Table::Given => (Vec::new(), vec!["GIVEN_LEVELS".into()]),
    };
    Weights {
        signature: title(layout),
        bits: numerics.code_bits,
        chunk: layout.chunk,
        dot_length: layout.dot_length,
        vectors: layout.vectors(layout.chunk),
        repeats: numerics.repeats,
        field_words: layout.field_words,
        integer: layout.is_integer(),
        group: if let Mode::I8 { group } = layout.signature.mode() {
            group
        } else {
            layout.dot_length
        },
        plain: layout.plain().map(|format| format.name()),
        code_mask: low_bits(numerics.code_bits.min(8) as usize),
        fields: layout.fields.iter().map(|field| describe_field(layout, field)).collect(),
        indexed: !layout.decoding().is_stored(),
        computed: layout.decoding().computed().is_some(),
        trellis: layout.decoding().computed().is_some_and(|computed| computed.trellis().is_some()),
        floats: !numerics.has_byte_codes(),
        scale: product(&[value("scale_float"), gain, value("scale_small")])
            .unwrap_or("1.0f".into()),
        offset: product(&[value("offset_float"), value("offset_small")]),
        given_gain: numerics.gain == Gain::Given,
        zero: value("zero").is_some(),
        bias: layout.levels.bias,
        byte_table,
        float_table,
        row_tables: layout.levels.table == Table::Rows,
    }
}

/// The signature, without the tables of its decoding.
fn title(layout: &Layout) -> String {
    let numerics = layout.numerics().wide();
    let source = if layout.decoding().is_stored() { "" } else { ", decoded from indices" };
    format!("{numerics} activations={}{source}", layout.signature.mode())
}

pub(super) fn describe_field(layout: &Layout, field: &PackedField) -> FieldReader {
    let PackedField { name, first_bit, width, group, .. } = *field;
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
        FieldEncoding::Float(format) => (format.name(), 0, 1),
        FieldEncoding::Narrowed(_) => ("given", 0, 1),
        FieldEncoding::Steps { least, step } => ("integer", least, step),
    };
    FieldReader { name, format, least, step, width, bit }
}

fn word_of(bytes: &[i8]) -> u32 {
    bytes.iter().rfold(0, |word, byte| word << 8 | u32::from(byte.cast_unsigned()))
}

/// The lowest `count` bits of every byte.
pub(super) fn low_bits(count: usize) -> String {
    literal(((1 << count) - 1) * 0x0101_0101)
}

fn literal(word: u32) -> String {
    format!("{word:#010x}u")
}

pub(super) fn lines(words: &[u32]) -> Vec<String> {
    let line = |words: &[u32]| words.iter().copied().map(literal).collect::<Vec<_>>().join(", ");
    words.chunks(7).map(line).collect()
}
