//! What the templates say about reading packed blocks, whatever is done with them.

pub(super) mod codebooks;
pub(super) mod computed;
mod planes;

use nibblesmith_dsl::cpu::panel::{self, Coding, PanelLayout, Source};
use nibblesmith_dsl::cpu::variant::Isa;
use nibblesmith_dsl::ir::numerics::{FloatFormat, Gain, Map, Numerics};

use crate::engine::context;
use codebooks::Row;

context! {
    struct Packed {
        /// The arrays that each block has in front of its codes, and the size of all that it has.
        stored: Vec<Containers>,
        bytes: usize,
        /// The size of a block together with the fields that it may share.
        block_bytes: usize,
        repeats: bool,
        /// Whether anything is given at run time, and whether a block's accessors need it.
        has_given: bool,
        keeps_given: bool,
        /// Whether each panel is given the tables of its own rows.
        row_tables: bool,
    }

    #[derive(Clone)]
    struct Containers { name: String, at: usize, containers: usize, per_container: usize, lane_type: String }

    /// The accessor of an array of group values.
    struct Accessor {
        name: String,
        /// The values that can be loaded.
        count: usize,
        /// For containers of two nibbles, whether a load takes `"one"` or `"both"`.
        nibbles: Option<&'static str>,
        /// Whether a container has eight values.
        is_bit: bool,
        steps: Option<Steps>,
        /// The expression that multiplies it.
        gain: Option<String>,
        /// Which of the given formats it has.
        given_format: Option<usize>,
        vector_type: &'static str,
        load: String,
    }

    /// A value is `least + step * stored`, in as many halves of a lane as it fills.
    struct Steps { step: i32, least: i32, add: &'static str }

    struct CodeSlice {
        /// A line of the step, or a word or a plane of `row`.
        line: usize,
        row: Option<Row>,
        shift: Option<&'static str>,
        distance: u32,
        code_bit: u32,
        /// None if its line has nothing else.
        mask: Option<String>,
    }
}

/// How a mode wants the scale's small integers.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Smalls {
    Integers,
    /// As factors of partial sums, which stand in both halves of a lane if those are narrow.
    Factors {
        narrow: bool,
    },
}

pub(super) fn describe(numerics: &Numerics, layout: &PanelLayout) -> Packed {
    let mut stored: Vec<Containers> =
        named_fields(layout).map(|(name, field)| containers(name, field)).collect();
    stored.extend(codebooks::stored_indices(layout));
    let keeps_given =
        numerics.gain == Gain::Given || matches!(numerics.map, Map::Given | Map::Rows);
    Packed {
        stored: if numerics.repeats { Vec::new() } else { stored },
        bytes: if numerics.repeats { layout.code_bytes() } else { layout.bytes },
        block_bytes: layout.bytes,
        repeats: numerics.repeats,
        has_given: keeps_given || numerics.repeats,
        keeps_given,
        row_tables: numerics.map == Map::Rows,
    }
}

pub(super) fn fields(numerics: &Numerics, layout: &PanelLayout, smalls: Smalls) -> Vec<Accessor> {
    let describe = |(name, stored): (&str, panel::PanelField)| {
        let float = ["scale", "float_zero", "offset"].iter().position(|float| *float == name);
        let format = match numerics.map {
            Map::Plain(format) => Some(format),
            _ => float.and_then(|index| numerics.floats()[index]).map(|float| float.format),
        };
        let smalls = if name == "scale_small" { smalls } else { Smalls::Integers };
        let sign = if stored.coding == Coding::Signed { 'i' } else { 'u' };
        let in_halves = stored.per_load == 2 || smalls == Smalls::Factors { narrow: true };
        Accessor {
            name: name.into(),
            count: stored.count / stored.per_load,
            nibbles: (stored.bits == 4).then_some(if stored.per_load == 2 {
                "both"
            } else {
                "one"
            }),
            is_bit: stored.bits == 1,
            steps: match stored.coding {
                Coding::Steps(small) => {
                    let least =
                        if in_halves { small.min << 16 | small.min & 0xffff } else { small.min };
                    let add = if in_halves && least < 0 { "add_pairs" } else { "add" };
                    Some(Steps { step: small.step, least, add })
                }
                _ => None,
            },
            gain: gain(numerics.gain).filter(|_| name == "scale"),
            given_format: float.filter(|_| format == Some(FloatFormat::Given)),
            vector_type: if format.is_some() { "Floats" } else { "Ints" },
            load: match format {
                Some(format) => format!("load_{}", format.name()),
                None if smalls != Smalls::Integers => format!("load_{sign}8_factors"),
                None if stored.container_bytes() == 2 => format!("load_{sign}8_pairs"),
                None => format!("load_{sign}8"),
            },
        }
    };
    named_fields(layout).map(describe).collect()
}

/// The slices of each quad of a step.
pub(super) fn quads(layout: &PanelLayout, isa: Isa) -> Vec<Vec<CodeSlice>> {
    let planes = codebooks::planes(layout, isa);
    let describe = |(quad, stored): (usize, &Vec<panel::CodeSlice>)| {
        let loaded = stored.iter().filter_map(|slice| match slice.source {
            Source::Line(line) => Some(describe_slice(slice, line)),
            Source::Table { lookup, .. } if planes[lookup].is_some() => None,
            Source::Table { lookup, index, word } => {
                Some(codebooks::loaded(layout, [lookup, index], describe_slice(slice, word)))
            }
        });
        loaded.chain(codebooks::permuted(layout, &planes, quad)).collect()
    };
    layout.quads.iter().enumerate().filter(|(_, slices)| !slices.is_empty()).map(describe).collect()
}

fn describe_slice(slice: &panel::CodeSlice, line: usize) -> CodeSlice {
    let direction = if slice.stored_bit > slice.code_bit { "right" } else { "left" };
    CodeSlice {
        line,
        row: None,
        shift: (slice.stored_bit != slice.code_bit).then_some(direction),
        distance: slice.stored_bit.abs_diff(slice.code_bit),
        code_bit: slice.code_bit,
        mask: Some(mask(slice.code_bit, slice.width)),
    }
}

fn mask(code_bit: u32, width: u32) -> String {
    format!("{:#010b}", ((1 << width) - 1) << code_bit)
}

/// The group values, in the order in which they are stored.
fn named_fields(layout: &PanelLayout) -> impl Iterator<Item = (&'static str, panel::PanelField)> {
    let fields = [
        ("zero", layout.zero),
        ("float_zero", layout.float_zero),
        ("scale", Some(layout.scale.float)),
        ("scale_small", layout.scale.small),
        ("offset", layout.offset.map(|offset| offset.float)),
        ("offset_small", layout.offset.and_then(|offset| offset.small)),
    ];
    fields.into_iter().filter_map(|(name, field)| Some((name, field?)))
}

fn gain(gain: Gain) -> Option<String> {
    match gain {
        Gain::One => None,
        Gain::Fixed(gain) => {
            Some(format!("f32::from_bits({:#010x}) /* {gain:e} */", gain.to_bits()))
        }
        Gain::Given => Some("self.given.gain".into()),
    }
}

fn containers(name: &str, field: panel::PanelField) -> Containers {
    let (at, containers, per_container) = (field.at, field.containers(), field.per_container());
    Containers {
        name: name.into(),
        at,
        containers,
        per_container,
        lane_type: format!("u{}", 8 * field.container_bytes()),
    }
}
