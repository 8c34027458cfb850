//! What the templates say about the modes that multiply pairs of `i16`: `i16`, and `quantized`
//! where bytes cannot be multiplied exactly.
//!
//! No sum needs a proof here. `Signature::span` and `Signature::check_places` bound the true sums,
//! and on the way to those, `i32` may wrap.

use nibblesmith_dsl::cpu::variant::Isa;
use nibblesmith_dsl::ir::numerics::{Factor, QUAD};
use nibblesmith_dsl::ir::signature::{Mode, Signature};

use super::operations;
use crate::engine::context;

context! {
    /// What only `i16` activations need. The outer loop takes a span or a step, whichever is longer.
    struct Wide {
        span: usize,
        outer_count: usize,
        outer_steps: usize,
        /// For each span of an outer iteration, its quads within a step.
        outer_spans: Vec<Vec<usize>>,
        floats: Vec<SpanFloat>,
    }

    /// A float of the formula, with its group length and that of the integer that multiplies it.
    struct SpanFloat { name: &'static str, group: usize, small: Option<usize> }

    /// What only `quantized` activations need.
    struct Quantized {
        in_pairs: bool,
        /// Whether expanded tiles use Winograd's inner product, which spares the multipliers.
        winograd: bool,
        /// Whether levels stay unsigned, for a product of unsigned bytes that names a lane.
        by_lane: bool,
        row_pairs: bool,
    }
}

pub(super) fn wide(signature: &Signature, step: usize) -> Option<Wide> {
    let Mode::I16 { .. } = signature.mode() else { return None };
    let (numerics, span) = (signature.numerics(), signature.span());
    let quads: Vec<usize> = (0..step / QUAD).collect();
    let float_zero = numerics.float_zero.map(|float| Factor { float, small: None });
    let factors =
        [("scale", Some(numerics.scale)), ("float_zero", float_zero), ("offset", numerics.offset)];
    let describe = |(name, factor): (_, Option<Factor>)| {
        let Factor { float, small } = factor?;
        Some(SpanFloat { name, group: float.group, small: small.map(|small| small.group) })
    };
    Some(Wide {
        span,
        outer_count: numerics.block / span.max(step),
        outer_steps: span.div_ceil(step),
        outer_spans: quads.chunks(span / QUAD).map(Vec::from).collect(),
        floats: factors.into_iter().filter_map(describe).collect(),
    })
}

pub(super) fn quantized(signature: &Signature, isa: Isa, step: usize) -> Option<Quantized> {
    let by_lane = operations::has(isa, "unsigned_dot_lane");
    (signature.mode() == Mode::Quantized).then(|| Quantized {
        in_pairs: !isa.has_byte_dot() && !by_lane,
        winograd: isa == Isa::Avx2,
        by_lane,
        row_pairs: operations::has_row_pairs(isa, step),
    })
}
