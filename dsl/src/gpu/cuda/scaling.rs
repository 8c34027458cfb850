//! Scales on the weights, as the `wgmma` family and scaled `mma.sync` tiles apply them.

use crate::gcd;
use crate::gpu::Element;
use crate::gpu::layout::{FieldEncoding, Layout};
use crate::gpu::levels::Table;
use crate::ir::numerics::{FloatFormat, Gain};
use crate::ir::signature::Mode;

/// A lane's share of 128 weights of a row.
const LANE_WEIGHTS: usize = 32;
/// The most words of codebooks that a kernel keeps in shared memory.
const MOST_NIBBLE_WORDS: usize = 4096;

/// How a kernel turns the levels of one layout into weights of one 16-bit type.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Scaling {
    /// The 16-bit terms of a scale, if two levels are scaled at once. With 0, each is scaled in `f32`.
    pub scale_terms: usize,
    /// Whether levels are codes of under 8 bits, plus a constant.
    pub is_narrow: bool,
    /// At least the greatest finite |level|, and not zero. A row's own table is not counted.
    pub peak: f32,
}

impl Scaling {
    /// Pairs are for integer levels without an offset, if the type holds every difference.
    pub fn new(layout: &Layout, operand: Element) -> Self {
        let (numerics, levels) = (layout.numerics(), &layout.levels);
        let is_narrow =
            levels.table == Table::None && numerics.has_byte_codes() && numerics.code_bits < 8;
        let in_floats = |peak| Self { scale_terms: 0, is_narrow, peak };
        let Some(integers) = numerics.integer_levels() else {
            let floats = if let Table::Floats(floats) = &levels.table { &floats[..] } else { &[] };
            let finite = floats.iter().map(|level| level.abs()).filter(|level| level.is_finite());
            let computed = numerics.decoding.computed().map(|computed| computed.peak());
            return in_floats(finite.chain(computed).fold(2f32.powi(-100), f32::max));
        };
        let peak = integers.iter().fold(1, |peak, level| level.abs().max(peak)) as f32;

        // The kernel subtracts from narrow codes, or from bytes that it has made unsigned.
        let base = levels.bias - if is_narrow { 0 } else { 128 };
        let zeros = numerics.zero.map_or([0, 0], |zero| [zero.min, zero.max]);
        let bf16_holds = zeros
            .into_iter()
            .all(|zero| integers.iter().chain([&base]).all(|level| (level - zero).abs() <= 256));
        if numerics.offset.is_some()
            || numerics.float_zero.is_some()
            || operand == Element::Bf16 && !bf16_holds
        {
            return in_floats(peak);
        }

        let own = if operand == Element::F16 { FloatFormat::F16 } else { FloatFormat::Bf16 };
        let float_fits = layout.fields.iter().any(|field| {
            field.name == "scale_float"
                && matches!(field.encoding, FieldEncoding::Float(format) | FieldEncoding::Narrowed(format)
                    if format == own || format == FloatFormat::E4m3)
        });
        let gain_fits = match numerics.gain {
            Gain::One => true,
            Gain::Fixed(gain) => gain.to_bits() << 9 == 0,
            Gain::Given => false,
        };
        let fits = float_fits && gain_fits && numerics.scale.small.is_none();
        Self { scale_terms: if fits { 1 } else { 2 }, ..in_floats(peak) }
    }

    /// The activations of `quantized` are codes, which allow no rounding of the weights.
    pub(super) fn suits(layout: &Layout) -> bool {
        layout.signature.mode() != Mode::Quantized
    }

    /// The weights of a lane in which only the code changes: 4, 8, 16 or 32.
    pub fn run_length(layout: &Layout) -> usize {
        match layout.plain() {
            Some(_) => LANE_WEIGHTS,
            None => gcd(layout.numerics().finest_group(), LANE_WEIGHTS),
        }
    }

    /// The words of each codebook, if kernels keep them in shared memory with a nibble for each
    /// code. That needs rows which divide a lane's weights, and levels that are scaled in pairs.
    pub fn nibble_words(layout: &Layout) -> Option<Vec<usize>> {
        let books = layout.decoding().codebooks();
        let words = books.iter().map(|book| book.dimension.div_ceil(8) << book.index_bits);
        let fits = !books.is_empty()
            && books.iter().all(|book| LANE_WEIGHTS.is_multiple_of(book.dimension))
            && words.clone().sum::<usize>() <= MOST_NIBBLE_WORDS
            && matches!(&layout.levels.table, Table::Bytes(bytes) if bytes.len() <= 16)
            && Self::new(layout, Element::Bf16).scale_terms > 0;
        fits.then(|| words.collect())
    }

    /// About the registers that a lane needs for each panel: a batch of weights, and its rows'
    /// scales, indices and tables.
    pub(super) fn registers(layout: &Layout) -> usize {
        let runs = LANE_WEIGHTS / Self::run_length(layout);
        let has_more = layout.levels.table == Table::Rows || layout.decoding().computed().is_some();
        12 + 6 * runs + 4 * layout.indices.len() + if has_more { 16 } else { 0 }
    }
}
