//! What the templates say about reading packed blocks, whatever is done with them.

mod planes;

use nibblesmith_dsl::cpu::panel::{self, Coding, PanelLayout, Source};
use nibblesmith_dsl::cpu::variant::Isa;
use nibblesmith_dsl::ir::numerics::{FloatFormat, Gain, Map, Numerics};

use super::operations;
use crate::engine::context;
use planes::{Plane, Planes};

context! {
    struct Packed {
        /// The arrays that each block has in front of its codes, and the size of all that it has.
        stored: Vec<Cells>,
        bytes: usize,
        repeats: bool,
        /// Whether anything is given at run time, and whether a block's accessors need it.
        has_given: bool,
        keeps_given: bool,
        /// Codebooks that are read with a load for each lane.
        lookups: Vec<Lookup>,
        /// Those whose indices are not bytes, and are widened to `u16` a block at a time.
        widened: Vec<Lookup>,
        /// Codebooks that are permuted, a block at a time.
        permuted: Vec<Lookup>,
    }

    #[derive(Clone)]
    struct Cells { name: String, at: usize, cells: usize, per_cell: usize, lane_type: String }

    /// The accessor of an array of group values.
    struct Field {
        name: String,
        /// The values that can be loaded.
        count: usize,
        /// For cells of two nibbles, whether a load takes `"one"` or `"both"`.
        nibbles: Option<&'static str>,
        steps: Option<Steps>,
        /// The expression that multiplies it.
        gain: Option<String>,
        /// Which of the given formats it has.
        given_format: Option<usize>,
        vector_type: &'static str,
        load: String,
    }

    /// A value is `least + step * stored`, in as many halves of a lane as it fills.
    struct Steps { step: i32, least: i32 }

    #[derive(Clone)]
    struct Lookup {
        name: String,
        dimension: usize,
        rows: usize,
        is_byte: bool,
        fields: Vec<Cells>,
        tables: Vec<String>,
        planes: Vec<Plane>,
        /// The bits of an index that choose among the pages of any plane.
        selectors: Vec<u32>,
        /// Whether any of those lies beyond the first byte.
        uses_high: bool,
    }

    struct Piece {
        /// A line of the step, or a word or a plane of `row`.
        line: usize,
        row: Option<Row>,
        shift: Option<&'static str>,
        distance: u32,
        code_bit: u32,
        /// None if its line has nothing else.
        mask: Option<String>,
    }

    /// The row of a codebook that one of the `in_step` indices of a step selects.
    struct Row { lookup: String, index: usize, in_step: usize, is_permuted: bool }
}

/// How a mode wants the scale's small integers.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Smalls {
    Integers,
    /// As `times` takes them, which is in both halves of a lane if partial sums are narrow.
    Factors {
        narrow: bool,
    },
}

pub(super) fn describe(numerics: &Numerics, layout: &PanelLayout, isa: Isa) -> Packed {
    let mut stored: Vec<Cells> =
        named_fields(layout).map(|(name, field)| cells(name, field)).collect();
    stored
        .extend((0..).zip(&layout.lookups).flat_map(|(index, lookup)| index_cells(index, lookup)));
    let all = layout.lookups.iter().zip(planes(layout, isa)).enumerate().map(describe_lookup);
    let (lookups, permuted): (Vec<_>, Vec<_>) = all.partition(|lookup| lookup.planes.is_empty());
    let keeps_given = numerics.gain == Gain::Given || numerics.map == Map::Given;
    Packed {
        stored: if numerics.repeats { Vec::new() } else { stored },
        bytes: if numerics.repeats { layout.code_bytes() } else { layout.bytes },
        repeats: numerics.repeats,
        has_given: keeps_given || numerics.repeats,
        keeps_given,
        widened: lookups.iter().filter(|lookup| !lookup.is_byte).cloned().collect(),
        lookups,
        permuted,
    }
}

pub(super) fn fields(numerics: &Numerics, layout: &PanelLayout, smalls: Smalls) -> Vec<Field> {
    let describe = |(name, stored): (&str, panel::Field)| {
        let float = ["scale", "float_zero", "offset"].iter().position(|float| *float == name);
        let format = match numerics.map {
            Map::Plain(format) => Some(format),
            _ => float.and_then(|index| numerics.floats()[index]).map(|float| float.format),
        };
        let smalls = if name == "scale_small" { smalls } else { Smalls::Integers };
        let sign = if stored.coding == Coding::Signed { 'i' } else { 'u' };
        let in_halves = stored.bundle == 2 || smalls == Smalls::Factors { narrow: true };
        Field {
            name: name.into(),
            count: stored.count / stored.bundle,
            nibbles: (stored.bits == 4).then_some(if stored.bundle == 2 { "both" } else { "one" }),
            steps: match stored.coding {
                Coding::Steps(small) => {
                    let least = small.min * if in_halves { 0x1_0001 } else { 1 };
                    Some(Steps { step: small.step, least })
                }
                _ => None,
            },
            gain: gain(numerics.gain).filter(|_| name == "scale"),
            given_format: float.filter(|_| format == Some(FloatFormat::Given)),
            vector_type: if format.is_some() { "Floats" } else { "Ints" },
            load: match format {
                Some(format) => format!("load_{}", format.name()),
                None if smalls != Smalls::Integers => format!("load_{sign}8_factors"),
                None if stored.cell_bytes() == 2 => format!("load_{sign}8_pairs"),
                None => format!("load_{sign}8"),
            },
        }
    };
    named_fields(layout).map(describe).collect()
}

/// Each lookup's planes, if `isa` permutes them.
fn planes(layout: &PanelLayout, isa: Isa) -> Vec<Option<Planes>> {
    let permutes = operations::has(isa, "permute");
    let of = |lookup| permutes.then(|| Planes::new(lookup, layout.step)).flatten();
    layout.lookups.iter().map(of).collect()
}

/// The pieces of each quad of a step.
pub(super) fn quads(layout: &PanelLayout, isa: Isa) -> Vec<Vec<Piece>> {
    let planes = planes(layout, isa);
    let row = |lookup: usize, index| Row {
        lookup: lookup_name(lookup),
        index,
        in_step: layout.step / layout.lookups[lookup].dimension,
        is_permuted: planes[lookup].is_some(),
    };
    let mask = |code_bit: u32, width: u32| format!("{:#010b}", ((1 << width) - 1) << code_bit);
    let loaded = |piece: &panel::Piece| {
        let direction = if piece.stored_bit > piece.code_bit { "right" } else { "left" };
        let (line, row) = match piece.source {
            Source::Line(line) => (line, None),
            Source::Table { lookup, .. } if planes[lookup].is_some() => return None,
            Source::Table { lookup, index, word } => (word, Some(row(lookup, index))),
        };
        let is_alone = row.as_ref().is_some_and(|row| row.in_step == layout.quads.len());
        Some(Piece {
            line,
            row,
            shift: (piece.stored_bit != piece.code_bit).then_some(direction),
            distance: piece.stored_bit.abs_diff(piece.code_bit),
            code_bit: piece.code_bit,
            mask: (!is_alone).then(|| mask(piece.code_bit, piece.width)),
        })
    };
    let describe = |(quad, stored): (usize, &Vec<panel::Piece>)| {
        let mut pieces: Vec<Piece> = stored.iter().filter_map(loaded).collect();
        for (lookup, planes) in planes.iter().enumerate() {
            let Some(Planes { quads, .. }) = planes else { continue };
            pieces.extend(quads[quad % quads.len()].iter().map(|slice| Piece {
                line: slice.plane,
                row: Some(row(lookup, quad / quads.len())),
                shift: None,
                distance: 0,
                code_bit: slice.code_bit,
                mask: Some(mask(slice.code_bit, slice.width)),
            }));
        }
        pieces
    };
    layout.quads.iter().enumerate().filter(|(_, pieces)| !pieces.is_empty()).map(describe).collect()
}

/// The group values, in the order in which they are stored.
fn named_fields(layout: &PanelLayout) -> impl Iterator<Item = (&'static str, panel::Field)> {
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

fn cells(name: &str, field: panel::Field) -> Cells {
    let (at, cells, per_cell) = (field.at, field.cells(), field.per_cell());
    Cells {
        name: name.into(),
        at,
        cells,
        per_cell,
        lane_type: format!("u{}", 8 * field.cell_bytes()),
    }
}

fn lookup_name(index: usize) -> String {
    format!("codebook_{index}")
}

fn index_cells(index: usize, lookup: &panel::Lookup) -> Vec<Cells> {
    let named = ["low", "high"].iter().zip(&lookup.fields);
    named.map(|(half, field)| cells(&format!("{}_{half}", lookup_name(index)), *field)).collect()
}

fn describe_lookup((index, (lookup, planes)): (usize, (&panel::Lookup, Option<Planes>))) -> Lookup {
    let planes = planes.map_or(Vec::new(), |planes| planes.planes);
    let selects = |bit: &u32| planes.iter().any(|plane| plane.selectors.contains(bit));
    let line = |words: &[u32]| {
        words.iter().map(|word| format!("{word:#010x},")).collect::<Vec<_>>().join(" ")
    };
    let text = |table: &Vec<u32>| table.chunks(8).map(line).collect::<Vec<_>>().join("\n");
    Lookup {
        name: lookup_name(index),
        dimension: lookup.dimension,
        rows: lookup.tables[0].len(),
        is_byte: lookup.tables[0].len() == 256,
        fields: index_cells(index, lookup),
        tables: lookup.tables.iter().map(text).collect(),
        selectors: (0..u16::BITS).filter(selects).collect(),
        uses_high: (8..u16::BITS).any(|bit| selects(&bit)),
        planes,
    }
}
