//! How `f32` tiles get from a code to its level.

use nibblesmith_dsl::cpu::panel::PanelLayout;
use nibblesmith_dsl::gcd;
use nibblesmith_dsl::ir::numerics::{FloatFormat, Map, Numerics, QUAD};
use nibblesmith_dsl::ir::reference;

use crate::engine::context;

context! {
    /// What only `f32` activations need.
    struct Float {
        is_plain: bool,
        /// Whether a quad is its four levels already.
        is_computed: bool,
        bias: i32,
        subtracts: bool,
        codes: usize,
        /// At most one of these three; otherwise levels are integers.
        levels: Option<Vec<Level>>,
        levels_given: bool,
        mini: Option<MiniFloat>,
        /// With a table for each row: the width of a code, and a level as an expression.
        row_bits: Option<u32>,
        row_level: String,
        sharing_quads: usize,
    }

    struct Level { bits: String, value: String }

    /// Codes that are a sign and a magnitude, which shifts turn into an `f16` of their level.
    #[derive(Debug, PartialEq)]
    struct MiniFloat {
        sign_shift: u32,
        magnitude_shift: u32,
        /// The magnitude's bits after the shift, in both halves of a lane.
        magnitudes: u32,
        /// Whether the greatest magnitude is NaN although its `f16` is not.
        has_nan: bool,
        /// The bits of the `f32` that multiplies the `f16`.
        factor: u32,
    }
}

/// Tables up to this length are permuted in registers, which is faster still.
const PERMUTED: usize = 16;

pub(super) fn describe(numerics: &Numerics, layout: &PanelLayout, bias: i32) -> Float {
    let level = |level: &f32| Level {
        bits: format!("{:#010x}", level.to_bits()),
        value: level.to_string(),
    };
    let (levels, mini) = match &numerics.map {
        Map::Floats(levels) => match mini_float(levels).filter(|_| levels.len() > PERMUTED) {
            None => (Some(levels.iter().map(level).collect()), None),
            mini => (None, mini),
        },
        _ => (None, None),
    };
    let row_bits = (numerics.map == Map::Rows).then_some(numerics.code_bits);
    Float {
        is_plain: matches!(numerics.map, Map::Plain(_)),
        is_computed: numerics.map == Map::Computed,
        bias,
        subtracts: bias != 0 || numerics.zero.is_some() || numerics.float_zero.is_some(),
        codes: 1 << numerics.code_bits.min(8),
        levels,
        levels_given: matches!(numerics.map, Map::Given | Map::Rows),
        row_bits,
        row_level: subset_sum(0, row_bits.unwrap_or(0)),
        mini,
        sharing_quads: gcd(numerics.finest_group(), layout.step) / QUAD,
    }
}

/// The sum of the entries from `first` on whose lowest `bits` bits are among those of the code.
fn subset_sum(first: u32, bits: u32) -> String {
    let Some(bit) = bits.checked_sub(1) else { return format!("load(entry({first}))") };
    format!(
        "add({}, and(has{bit}, {}))",
        subset_sum(first, bit),
        subset_sum(first + (1 << bit), bit)
    )
}

/// Tries every way of making an `f16`, exactly as the template does it, on every code.
fn mini_float(levels: &[f32]) -> Option<MiniFloat> {
    let (bits, greatest) = (levels.len().ilog2(), levels.len() as u32 / 2 - 1);
    let shifts = 0..=16 - bits;
    shifts.flat_map(|shift| [(shift, false), (shift, true)]).find_map(|(shift, has_nan)| {
        let half = |code: u32| {
            let magnitude = (code & greatest) << shift;
            let nan = if has_nan { (magnitude + (1 << shift)) & 0x4000 } else { 0 };
            FloatFormat::F16.value(code << (16 - bits) & 0x8000 | magnitude | nan)
        };
        let factor = levels[1] / half(1);
        let is_exact = |(code, level): (u32, &f32)| reference::same(half(code) * factor, *level);
        (0..).zip(levels).all(is_exact).then(|| MiniFloat {
            sign_shift: 16 - bits,
            magnitude_shift: shift,
            magnitudes: (greatest << shift) * 0x1_0001,
            has_nan,
            factor: factor.to_bits(),
        })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mini_float_is_told_by_every_one_of_its_levels() {
        let mut levels: Vec<f32> = (0..256).map(|code| FloatFormat::E4m3.value(code)).collect();
        let found = |levels: &[f32]| {
            mini_float(levels)
                .map(|mini| (mini.magnitude_shift, mini.has_nan, f32::from_bits(mini.factor)))
        };
        assert_eq!(found(&levels), Some((7, false, 256.0)));
        (levels[0x7f], levels[0xff]) = (f32::NAN, f32::NAN);
        assert_eq!(found(&levels), Some((7, true, 256.0)));
        levels[0x80] = 0.0;
        assert_eq!(found(&levels), None);
    }
}
