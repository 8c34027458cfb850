//! Everything that the templates say about one kernel on one instruction set.

use nibblesmith_dsl::cpu::panel::{FactorFields, LINE, PanelLayout};
use nibblesmith_dsl::cpu::variant::{self, Isa};
use nibblesmith_dsl::gcd;
use nibblesmith_dsl::ir::numerics::{Map, Numerics, QUAD};
use nibblesmith_dsl::ir::record::PANEL;
use nibblesmith_dsl::ir::signature::{Mode, Signature};

use super::folded::{self, Folded};
use super::levels::{self, Float};
use super::packed::codebooks::{self, Codebooks};
use super::packed::computed::{self, Computed};
use super::packed::{self, Accessor, CodeSlice, Packed, Smalls};
use super::pairs::{self, Quantized, Wide};
use super::{digits, operations};
use crate::engine::context;

context! {
    /// What the comment at the top of a module says.
    struct Header { fingerprint: String, signature: String, isa: &'static str, parts: usize }

    /// The variables of every item's template. A tile's template has a `Tile` too.
    struct Kernel {
        target_feature: String,
        prepare_feature: String,
        lanes: usize,
        parts: usize,
        block: usize,
        step: usize,
        step_lines: usize,
        /// Zero for plain floats, which have no codes.
        step_quads: usize,
        packed: Packed,
        codebooks: Codebooks,
        computed: Option<Computed>,
        fields: Vec<Accessor>,
        quads: Vec<Vec<CodeSlice>>,
        digits: Vec<digits::Described>,
        groups: Groups,
        integer: Option<Integer>,
        wide: Option<Wide>,
        quantized: Option<Quantized>,
        float: Option<Float>,
        /// The length and the greatest code of a group of activations, where they have groups.
        group: Option<usize>,
        peak: Option<i32>,
        /// The bias of the first digit.
        bias: i32,
        prefetch: Prefetch,
        expands: bool,
        aligns_stack: bool,
    }

    /// The weights that one index of each field covers.
    struct Groups {
        scale: FactorGroups,
        zero: Option<usize>,
        float_zero: Option<usize>,
        offset: Option<FactorGroups>,
    }

    struct FactorGroups { float: usize, small: Option<usize> }

    /// What only `i8` activations need.
    struct Integer {
        span: usize,
        narrow: bool,
        /// Arm's ways to multiply, each of which has a template.
        row_pairs: bool,
        by_lane: bool,
        in_chains: bool,
        /// Iterations of the outer loop in a block. Each is a span or a step, whichever is longer.
        outer_count: usize,
        outer_steps: usize,
        /// Weights whose products go into one partial sum.
        partial_weights: usize,
        partials: Vec<PartialSum>,
        /// Whether a zero is subtracted in integers after each partial sum, or in floats after each span.
        partial_zero: bool,
        span_zero: bool,
        /// Whether direct tiles take a zero of one bit as a choice between two starts instead.
        two_starts: bool,
        /// The zero's least and greatest value.
        zeros: [i32; 2],
        /// Whether expanding subtracts such a zero from the bytes instead.
        expands_zero: bool,
        folded: Option<Folded>,
        /// The level as a signed byte, if direct tiles can move its sign to the activation rather
        /// than multiply two digits.
        signed: Option<digits::Described>,
        /// The fields that an expanded block does without.
        applied: Vec<&'static str>,
        /// Quads that share all their integers.
        unchanging: usize,
        /// Whether each partial sum needs its sum of activations.
        partial_sums: bool,
        /// Activations behind each word of sums for the offset, and whether a word holds two.
        offset_group: usize,
        paired: bool,
    }

    /// One partial sum. Positions are in weights from the start of the step.
    struct PartialSum {
        index: usize,
        start: usize,
        /// Its quads, in lists that are unpacked together so that they share their look-ups.
        unpacked: Vec<Vec<usize>>,
        ends_span: bool,
        span_start: usize,
    }

    /// The lines to ask for in each `"step"` or `"quad"`, which takes `bytes` of the stream.
    struct Prefetch { unit: &'static str, bytes: usize, lines: Vec<usize> }

    struct Tile {
        name: String,
        m: usize,
        n: usize,
        expanded: bool,
        source: &'static str,
        rows: Vec<usize>,
        panels: Vec<usize>,
        /// The vectors of a panel.
        parts: usize,
        vectors: Vec<Vector>,
        prefetch_distance: usize,
        /// The prefetch distance in blocks, if the tile's panels do not continue one another in memory.
        blocks_ahead: Option<usize>,
    }

    struct Vector { index: usize, panel: usize, part: usize }
}

pub(super) fn tile_name(tile: variant::Tile) -> String {
    format!("tile_{}x{}_{}", tile.m, tile.n, if tile.expanded { "expanded" } else { "direct" })
}

pub(super) fn header(signature: &Signature, isa: Isa) -> Header {
    Header {
        fingerprint: signature.fingerprint(),
        signature: without_entries(signature),
        isa: isa.name(),
        parts: PANEL / isa.lanes(),
    }
}

/// `expands` says whether any of the kernel's tiles on `isa` is expanded.
pub(super) fn describe(signature: &Signature, isa: Isa, expands: bool) -> Kernel {
    let (numerics, layout) = (signature.numerics(), PanelLayout::new(signature));
    let is_integer = matches!(signature.mode(), Mode::I8 { .. });
    let narrow = is_integer && operations::has_narrow_partials(isa);
    let smalls = if is_integer { Smalls::Factors { narrow } } else { Smalls::Integers };
    let (digits, most_quads) = digits::describe(numerics, isa, signature.mode());
    let quads = packed::quads(&layout, isa);
    let groups = |fields: FactorFields| FactorGroups {
        float: fields.float.part.group,
        small: fields.small.map(|small| small.part.group * small.per_load),
    };
    let bias = digits.first().map_or(0, |digit| digit.bias);
    Kernel {
        target_feature: operations::target_feature(isa),
        prepare_feature: operations::target_feature(operations::preparing_set(isa)),
        lanes: isa.lanes(),
        parts: PANEL / isa.lanes(),
        block: numerics.block,
        step: layout.step,
        step_lines: layout.step_lines,
        step_quads: if layout.state_lines > 0 { layout.quads.len() } else { quads.len() },
        computed: computed::describe(&layout),
        packed: packed::describe(numerics, &layout),
        codebooks: codebooks::describe(&layout, isa),
        fields: packed::fields(numerics, &layout, smalls),
        quads,
        groups: Groups {
            scale: groups(layout.scale),
            zero: numerics.zero.map(|zero| zero.group),
            float_zero: numerics.float_zero.map(|zero| zero.group),
            offset: layout.offset.map(groups),
        },
        integer: describe_integer(signature, isa, &layout, &digits, most_quads),
        wide: pairs::wide(signature, layout.step),
        quantized: pairs::quantized(signature, isa, layout.step),
        float: (signature.mode() == Mode::F32).then(|| levels::describe(numerics, &layout, bias)),
        group: signature.mode().group(),
        peak: signature.mode().peak(),
        bias,
        digits,
        prefetch: describe_prefetch(numerics, &layout),
        expands,
        aligns_stack: operations::has(isa, "align_stack"),
    }
}

/// The text of `signature`, less the pages that its codebooks would fill.
fn without_entries(signature: &Signature) -> String {
    let text = signature.to_string();
    let words = text.split(' ').map(|word| match word.rsplit_once(':') {
        Some((shape, _)) if word.starts_with("book=") => shape,
        _ => word,
    });
    words.collect::<Vec<_>>().join(" ")
}

/// `block_bytes` is the size of a packed block of a panel.
pub(super) fn describe_tile(tile: variant::Tile, block_bytes: usize) -> Tile {
    let parts = PANEL / tile.isa.lanes();
    let vector = |index| Vector { index, panel: index / parts, part: index % parts };
    Tile {
        name: tile_name(tile),
        m: tile.m,
        n: tile.n,
        expanded: tile.expanded,
        source: if tile.expanded { "Expanded" } else { "Packed" },
        prefetch_distance: prefetch_distance(tile),
        blocks_ahead: (!tile.expanded && tile.n > PANEL)
            .then(|| prefetch_distance(tile).div_ceil(block_bytes)),
        parts,
        rows: (0..tile.m).collect(),
        panels: (0..tile.n / PANEL).collect(),
        vectors: (0..tile.n / tile.isa.lanes()).map(vector).collect(),
    }
}

fn describe_prefetch(numerics: &Numerics, layout: &PanelLayout) -> Prefetch {
    // A step of plain floats has so many lines that asking for them at once stalls the loads.
    let is_plain = matches!(numerics.map, Map::Plain(_));
    let (unit, weights) = if is_plain { ("quad", QUAD) } else { ("step", layout.step) };
    let bytes = layout.bytes.div_ceil(numerics.block / weights);
    Prefetch { unit, bytes, lines: (0..bytes).step_by(LINE).collect() }
}

/// How far ahead of its loads a direct tile prefetches in each panel, in bytes. An x86-64 server's core
/// needs most of this in flight to reach its bandwidth.
fn prefetch_distance(tile: variant::Tile) -> usize {
    let panels = tile.n / PANEL;
    match tile.isa {
        Isa::Avx2 | Isa::AvxVnni => 8192 / panels,
        isa if isa.is_avx512() => 12288 / panels,
        _ => 2048,
    }
}

fn describe_integer(
    signature: &Signature,
    isa: Isa,
    layout: &PanelLayout,
    digits: &[digits::Described],
    most_quads: Option<usize>,
) -> Option<Integer> {
    let Mode::I8 { .. } = signature.mode() else { return None };
    let (numerics, span, step) = (signature.numerics(), signature.span(), layout.step);
    let smalls = numerics.scale.small.into_iter().chain(numerics.zero);
    let unchanging = smalls.map(|small| small.group).fold(gcd(span, step), gcd) / QUAD;
    let partial_quads =
        (1..=most_quads.unwrap_or(unchanging)).rfind(|quads| unchanging.is_multiple_of(*quads))?;
    let partial_weights = partial_quads * QUAD;
    let together = layout.lookups.iter().map(|lookup| lookup.dimension / QUAD).max().unwrap_or(1);
    let describe_partial = |index: usize| PartialSum {
        index,
        start: index * partial_weights,
        unpacked: Vec::from_iter(index * partial_quads..(index + 1) * partial_quads)
            .chunks(together)
            .map(Vec::from)
            .collect(),
        ends_span: ((index + 1) * partial_weights).is_multiple_of(span),
        span_start: index * partial_weights / span * span,
    };
    let offset_small = layout.offset.and_then(|offset| offset.small);
    // Without small integers a span's sum is exact as `f32`, so one multiply-add subtracts the zero.
    let partial_zero = numerics
        .zero
        .is_some_and(|zero| numerics.scale.small.is_some() || !zero.group.is_multiple_of(span));
    let span_zero = numerics.float_zero.is_some() || numerics.zero.is_some() && !partial_zero;
    let last = digits.last()?;
    let partial_sums = partial_zero || digits.iter().any(|digit| digit.bias != 0);
    let has_room = most_quads.is_none() || last.quads_with_zero >= partial_quads;
    let zeros = numerics.zero.map_or([0; 2], |zero| [zero.min, zero.max]);
    let expands_zero = partial_zero && digits.len() == 1 && has_room && last.has_room_for_zero;
    let folded = folded::describe(numerics, isa, digits.len(), partial_zero);
    Some(Integer {
        two_starts: isa == Isa::Avx2
            && partial_zero
            && has_room
            && layout.zero.is_some_and(|zero| zero.bits == 1),
        zeros,
        expands_zero,
        applied: [
            (expands_zero || partial_zero && folded.is_some()).then_some("zero"),
            folded.as_ref().and(numerics.scale.small).and(Some("scale_small")),
        ]
        .into_iter()
        .flatten()
        .collect(),
        unchanging,
        span,
        narrow: most_quads.is_some(),
        row_pairs: operations::has_row_pairs(isa, partial_weights),
        by_lane: operations::has(isa, "dot_lane"),
        in_chains: operations::has(isa, "add_products"),
        outer_count: numerics.block / span.max(step),
        outer_steps: span.div_ceil(step),
        partial_weights,
        partials: (0..step / partial_weights).map(describe_partial).collect(),
        partial_zero,
        span_zero,
        partial_sums,
        offset_group: offset_small
            .map_or(span, |small| gcd(span, small.part.group * small.per_load)),
        paired: offset_small.is_some_and(|small| small.per_load == 2),
        folded,
        signed: digits::signed(numerics, isa).filter(|_| digits.len() == 2),
    })
}
