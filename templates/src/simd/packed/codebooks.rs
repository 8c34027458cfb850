//! What the templates say about blocks whose decoding is by codebooks. The layout has a look-up
//! for each stored index, and none for any other decoding.
//!
//! A row is found with a scalar load for each lane, which on Zen 3 is twice as fast as a gather, or
//! with byte permutations where there is VBMI.

use nibblesmith_dsl::cpu::panel::{self, PanelLayout};
use nibblesmith_dsl::cpu::variant::Isa;

use super::planes::{Plane, Planes};
use super::{CodeSlice, Containers, containers, mask};
use crate::engine::context;
use crate::simd::operations;

context! {
    struct Codebooks {
        /// Codebooks that are read with a load for each lane.
        loaded: Vec<Lookup>,
        /// The loaded codebooks whose indices are not bytes, and are widened to `u16` a block at a time.
        widened: Vec<Lookup>,
        /// Codebooks that are permuted, a block at a time.
        permuted: Vec<Lookup>,
    }

    #[derive(Clone)]
    struct Lookup {
        name: String,
        dimension: usize,
        rows: usize,
        is_byte: bool,
        fields: Vec<Containers>,
        tables: Vec<String>,
        planes: Vec<Plane>,
        /// The bits of an index that choose among the pages of any plane.
        selectors: Vec<u32>,
        /// Whether any of those lies beyond the first byte.
        uses_high: bool,
    }

    /// The row of a codebook that one of the `in_step` indices of a step selects.
    struct Row { lookup: String, index: usize, in_step: usize, is_permuted: bool }
}

pub(in crate::simd) fn describe(layout: &PanelLayout, isa: Isa) -> Codebooks {
    let all = layout.lookups.iter().zip(planes(layout, isa)).enumerate().map(describe_lookup);
    let (loaded, permuted): (Vec<_>, Vec<_>) = all.partition(|lookup| lookup.planes.is_empty());
    let widened = loaded.iter().filter(|lookup| !lookup.is_byte).cloned().collect();
    Codebooks { loaded, widened, permuted }
}

/// The arrays of indices in a block.
pub(super) fn stored_indices(layout: &PanelLayout) -> impl Iterator<Item = Containers> {
    (0..).zip(&layout.lookups).flat_map(|(index, lookup)| index_containers(index, lookup))
}

/// Each lookup's planes, if `isa` permutes them.
pub(super) fn planes(layout: &PanelLayout, isa: Isa) -> Vec<Option<Planes>> {
    let permutes = operations::has(isa, "permute");
    let of = |lookup| permutes.then(|| Planes::new(lookup, layout.step)).flatten();
    layout.lookups.iter().map(of).collect()
}

/// `slice`, whose line is a word of the row that one index of a step selects.
pub(super) fn loaded(
    layout: &PanelLayout,
    [lookup, index]: [usize; 2],
    slice: CodeSlice,
) -> CodeSlice {
    let row = row(layout, lookup, index, false);
    let is_alone = row.in_step == layout.quads.len();
    CodeSlice { row: Some(row), mask: slice.mask.filter(|_| !is_alone), ..slice }
}

/// The slices that permuted codebooks give to one quad of a step.
pub(super) fn permuted(
    layout: &PanelLayout,
    planes: &[Option<Planes>],
    quad: usize,
) -> Vec<CodeSlice> {
    let mut slices = Vec::new();
    for (lookup, planes) in planes.iter().enumerate() {
        let Some(Planes { quads, .. }) = planes else { continue };
        slices.extend(quads[quad % quads.len()].iter().map(|bits| CodeSlice {
            line: bits.plane,
            row: Some(row(layout, lookup, quad / quads.len(), true)),
            shift: None,
            distance: 0,
            code_bit: bits.code_bit,
            mask: Some(mask(bits.code_bit, bits.width)),
        }));
    }
    slices
}

fn row(layout: &PanelLayout, lookup: usize, index: usize, is_permuted: bool) -> Row {
    let in_step = layout.step / layout.lookups[lookup].dimension;
    Row { lookup: lookup_name(lookup), index, in_step, is_permuted }
}

fn lookup_name(index: usize) -> String {
    format!("codebook_{index}")
}

fn index_containers(index: usize, lookup: &panel::Lookup) -> Vec<Containers> {
    let named = ["low", "high"].iter().zip(&lookup.fields);
    named
        .map(|(half, field)| containers(&format!("{}_{half}", lookup_name(index)), *field))
        .collect()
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
        fields: index_containers(index, lookup),
        tables: lookup.tables.iter().map(text).collect(),
        selectors: (0..u16::BITS).filter(selects).collect(),
        uses_high: (8..u16::BITS).any(|bit| selects(&bit)),
        planes,
    }
}
