//! How integer levels become the unsigned bytes that a dot-product instruction takes, and how
//! many products can be summed before a partial sum must be widened.
//!
//! A level is a stored byte less a bias. The bias never enters the inner loop: a partial sum
//! starts from `-bias * sum of activations`. Where partial sums are `i16` they may wrap on the
//! way, as long as the end result fits. Bytes too large for that are split into two digits,
//! which halves the speed of the arithmetic. Widening them to `i16` would need as many operations,
//! and a second form of the activations.
//! Arm multiplies signed bytes, so there large ones get a smaller bias.

use nibblesmith_dsl::cpu::variant::Isa;
use nibblesmith_dsl::ir::numerics::{Map, Numerics};
use nibblesmith_dsl::ir::signature::{ACTIVATION_MAX, Mode};

use super::operations;
use crate::engine::context;

context! {
    /// A function from codes to the bytes that are multiplied.
    struct Described {
        name: &'static str,
        meaning: String,
        bias: i32,
        table: Option<Vec<Vec<i32>>>,
        /// What is subtracted from a code that no table replaces.
        lowered: i32,
        /// The operation that multiplies it.
        dot: &'static str,
        /// How many of its products fit an `i16`.
        chain: i32,
    }
}

/// A byte for each code, and what to subtract from it.
pub(super) struct Digit {
    pub values: Vec<i32>,
    pub bias: i32,
}

impl Digit {
    /// The whole level as one digit; `None` if levels are not integers.
    pub fn whole(numerics: &Numerics) -> Option<Self> {
        let levels = numerics.integer_levels()?;
        let bias = -*levels.iter().min()?;
        Some(Self { values: levels.iter().map(|level| level + bias).collect(), bias })
    }

    /// The most quads whose products an `i16` half of a lane can hold; 0 if even the instruction's
    /// own sum of two products could saturate.
    pub fn narrow_quads(&self) -> usize {
        let fit = |magnitude: i32| i32::from(i16::MAX) / (2 * ACTIVATION_MAX * magnitude.max(1));
        let per_value =
            |&value: &i32| if fit(value) == 0 { 0 } else { fit((value - self.bias).abs()) };
        self.values.iter().map(per_value).min().unwrap_or(0) as usize
    }

    /// The same levels as signed bytes.
    fn signed(mut self, map: &Map) -> Self {
        let fit = |shift: &i32| self.values.iter().all(|value| i8::try_from(value - shift).is_ok());
        // A table can hold the levels themselves, which need no start.
        let best = if matches!(map, Map::Linear(_)) { 0 } else { self.bias };
        let shift = [best, 0].into_iter().find(fit).unwrap_or(128);
        self.values.iter_mut().for_each(|value| *value -= shift);
        Self { bias: self.bias - shift, ..self }
    }

    /// The high and the low digit in base 16.
    pub fn split(mut self, map: &Map) -> [Self; 2] {
        // A table can be shifted so that the low digit has no bias, and so needs no start.
        let shift = (-self.bias).rem_euclid(16);
        if !matches!(map, Map::Linear(_)) && self.values.iter().all(|value| value + shift <= 255) {
            self.values.iter_mut().for_each(|value| *value += shift);
            self.bias += shift;
        }
        let digit = |of: fn(i32) -> i32| Self {
            values: self.values.iter().copied().map(of).collect(),
            bias: of(self.bias),
        };
        [digit(|value| value >> 4), digit(|value| value & 15)]
    }
}

/// The digits, and the most quads in a partial sum if it is narrow.
pub(super) fn describe(
    numerics: &Numerics,
    isa: Isa,
    mode: Mode,
) -> (Vec<Described>, Option<usize>) {
    if let Map::Plain(_) = numerics.map {
        return (Vec::new(), None);
    }
    let Some(whole) = Digit::whole(numerics) else {
        let meaning = "Float levels are looked up later, by the code itself.".into();
        let (name, dot) = ("stored", "dot");
        let codes = Described { name, meaning, bias: 0, table: None, lowered: 0, dot, chain: 0 };
        return (vec![codes], None);
    };
    let narrow = matches!(mode, Mode::I8 { .. }) && operations::has_narrow_partials(isa);
    let signed = matches!(mode, Mode::I8 { .. }) && operations::has_signed_products(isa);
    let digits: Vec<_> = if narrow && whole.narrow_quads() == 0 {
        let names = [
            ("high", "The high base-16 digit of each level"),
            ("low", "The low base-16 digit of each level"),
        ];
        names.into_iter().zip(whole.split(&numerics.map)).collect()
    } else {
        vec![(("stored", "Each level"), if signed { whole.signed(&numerics.map) } else { whole })]
    };
    let most_quads = digits.iter().map(|(_, digit)| digit.narrow_quads()).min().filter(|_| narrow);
    let describe = |((name, meaning), Digit { mut values, bias }): ((_, &str), _)| {
        let peak = values.iter().fold(1, |peak, value: &i32| value.abs().max(peak));
        let is_short = peak < 128 && operations::has(isa, "dot_7_bits");
        let (lowered, byte) = (-values[0], if signed { "a signed" } else { "an unsigned" });
        values.iter_mut().for_each(|value| *value &= 0xff);
        values.resize(values.len().next_multiple_of(16), 0);
        let table = matches!(numerics.map, Map::Integers(_))
            .then(|| values.chunks(16).map(Vec::from).collect());
        Described {
            name,
            meaning: format!("{meaning}, plus {bias}, as {byte} byte."),
            bias,
            table,
            lowered,
            dot: if is_short { "dot_7_bits" } else { "dot" },
            chain: i32::from(i16::MAX) / (ACTIVATION_MAX * peak),
        }
    };
    (digits.into_iter().map(describe).collect(), most_quads)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn numerics(bits: u32, map: &str) -> Numerics {
        format!("block=32 bits={bits} map={map} scale=f16/32").parse().unwrap()
    }

    #[test]
    fn narrow_sums_follow_from_the_centred_range() {
        let quads = |bits, map| Digit::whole(&numerics(bits, map)).unwrap().narrow_quads();
        assert_eq!(quads(4, "linear:0"), 8);
        assert_eq!(quads(5, "linear:-16"), 8);
        assert_eq!(quads(6, "linear:-32"), 4);
        assert_eq!(quads(7, "linear:0"), 1);
        assert_eq!(quads(7, "linear:100"), 0);
        assert_eq!(quads(8, "linear:-128"), 0);
    }

    #[test]
    fn digits_add_up_to_the_level_and_always_fit() {
        for (bits, map) in [
            (8, "linear:-255"),
            (8, "linear:-127"),
            (7, "linear:128"),
            (1, "integers:-127,113"),
            (1, "integers:-1,254"),
        ] {
            let numerics = numerics(bits, map);
            let [high, low] = Digit::whole(&numerics).unwrap().split(&numerics.map);
            assert!(high.narrow_quads() >= 8 && low.narrow_quads() >= 8, "{map}");
            for (code, level) in numerics.integer_levels().unwrap().into_iter().enumerate() {
                assert_eq!(
                    16 * (high.values[code] - high.bias) + low.values[code] - low.bias,
                    level
                );
            }
        }
    }
}
