//! How integer levels become the unsigned bytes that a dot-product instruction takes, and how
//! many products can be summed before a partial sum must be widened.
//!
//! A level is a stored byte less a bias. The bias never enters the inner loop: a partial sum
//! starts from `-bias * sum of activations`. Where partial sums are `i16` they may wrap on the
//! way, as long as the end result fits. Bytes too large for that are split into two digits,
//! which halves the speed of the arithmetic. Where a table is nearly a line, the code itself is the
//! high digit, and only what the line misses is looked up.
//! Most AVX2 tiles need no digits where levels are signed bytes: they move the signs to the activations.
//! Arm multiplies signed bytes, so there large ones get a smaller bias.

use nibblesmith_dsl::cpu::variant::Isa;
use nibblesmith_dsl::ir::numerics::{Map, Numerics, QUAD, Small};
use nibblesmith_dsl::ir::signature::{ACTIVATION_MAX, Mode};

use super::operations;
use crate::engine::context;

/// This times any small integer fits `i16`.
const MAX_WORTH: i32 = 128;

context! {
    /// A function from codes to the bytes that are multiplied.
    struct Described {
        name: &'static str,
        meaning: String,
        bias: i32,
        /// What it counts for in the level.
        worth: i32,
        table: Option<Vec<Vec<i32>>>,
        is_code: bool,
        /// What is subtracted from a code that no table replaces.
        lowered: i32,
        /// The operation that multiplies it.
        dot: &'static str,
        /// How many of its products fit an `i16`.
        chain: i32,
        /// The most quads in a narrow partial sum of it, less the zero.
        quads_with_zero: usize,
        /// Whether it is still a byte that `dot` takes once the zero is subtracted.
        has_room_for_zero: bool,
    }
}

/// A byte for each code, and what to subtract from it.
pub(super) struct Digit {
    pub values: Vec<i32>,
    pub bias: i32,
    pub worth: i32,
}

impl Digit {
    /// The whole level as one digit; `None` if levels are not integers.
    pub fn whole(numerics: &Numerics) -> Option<Self> {
        numerics.integer_levels().map(Self::unsigned)
    }

    fn unsigned(mut values: Vec<i32>) -> Self {
        let bias = -values.iter().copied().fold(i32::MAX, i32::min);
        values.iter_mut().for_each(|value| *value += bias);
        Self { values, bias, worth: 1 }
    }

    /// The most quads whose products an `i16` half of a lane can hold; 0 if even the instruction's
    /// own sum of two products could saturate.
    pub fn narrow_quads(&self) -> usize {
        let fit = |magnitude: i32| i32::from(i16::MAX) / (2 * ACTIVATION_MAX * magnitude.max(1));
        let per_value =
            |&value: &i32| if fit(value) == 0 { 0 } else { fit((value - self.bias).abs()) };
        self.values.iter().map(per_value).min().unwrap_or(0) as usize
    }

    /// The same, once any value of `zero` is subtracted.
    fn narrow_quads_with(&self, zero: Option<Small>) -> usize {
        let less =
            |zero: i32| Self { values: self.values.iter().map(|it| it - zero).collect(), ..*self };
        zero.map_or([0; 2], |zero| [zero.min, zero.max])
            .map(|it| less(it).narrow_quads())
            .into_iter()
            .fold(usize::MAX, usize::min)
    }

    /// The code as the high digit, with the slope and the middle that leave the least low digit.
    /// `None` if partial sums would then be shorter than `quads`.
    fn split_at_line(&self, zero: Option<Small>, quads: usize) -> Option<[Self; 2]> {
        let count = self.values.len() as i32;
        let slope = (self.values[self.values.len() - 1] - self.values[0]) / (count - 1);
        let lines = (slope - 1..=slope + 2).filter(|worth| (1..=MAX_WORTH).contains(worth));
        let split = |worth: i32, bias: i32| {
            let rest = (0..)
                .zip(&self.values)
                .map(|(code, value)| value - self.bias - worth * (code - bias));
            [Self { values: (0..count).collect(), bias, worth }, Self::unsigned(rest.collect())]
        };
        let all =
            lines.flat_map(|worth| [count / 2 - 1, count / 2].map(|middle| split(worth, middle)));
        all.filter(|digits| digits.iter().all(|digit| digit.narrow_quads() >= quads))
            .max_by_key(|[_, low]| low.narrow_quads_with(zero))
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

    pub fn describe(
        mut self,
        numerics: &Numerics,
        isa: Isa,
        signed: bool,
        (name, meaning): (&'static str, &str),
    ) -> Described {
        let peak = self.values.iter().fold(1, |peak, value: &i32| value.abs().max(peak));
        let is_short = peak < 128 && operations::has(isa, "dot_7_bits");
        let fits =
            |zero: Small| zero.max <= 0 && peak - zero.min < if is_short { 128 } else { 256 };
        let (quads_with_zero, is_code) = (
            self.narrow_quads_with(numerics.zero),
            (0..).zip(&self.values).all(|(code, value)| code == *value),
        );
        let (lowered, byte) = (-self.values[0], if signed { "a signed" } else { "an unsigned" });
        self.values.iter_mut().for_each(|value| *value &= 0xff);
        self.values.resize(self.values.len().next_multiple_of(16), 0);
        let table = (matches!(numerics.map, Map::Integers(_)) && !is_code)
            .then(|| self.values.chunks(16).map(Vec::from).collect());
        Described {
            name,
            meaning: format!("{meaning}, plus {}, as {byte} byte.", self.bias),
            bias: self.bias,
            worth: self.worth,
            table,
            is_code,
            lowered,
            dot: if is_short { "dot_7_bits" } else { "dot" },
            chain: i32::from(i16::MAX) / (ACTIVATION_MAX * peak),
            quads_with_zero,
            has_room_for_zero: !signed && numerics.zero.is_some_and(fits),
        }
    }

    /// The high and the low digit in base 16.
    pub fn split(mut self, map: &Map) -> [Self; 2] {
        // A table can be shifted so that the low digit has no bias, and so needs no start.
        let shift = (-self.bias).rem_euclid(16);
        if !matches!(map, Map::Linear(_)) && self.values.iter().all(|value| value + shift <= 255) {
            self.values.iter_mut().for_each(|value| *value += shift);
            self.bias += shift;
        }
        let digit = |worth, of: fn(i32) -> i32| Self {
            values: self.values.iter().copied().map(of).collect(),
            bias: of(self.bias),
            worth,
        };
        [digit(16, |value| value >> 4), digit(1, |value| value & 15)]
    }
}

/// The digits, and the most quads in a partial sum if it is narrow.
pub(super) fn describe(
    numerics: &Numerics,
    isa: Isa,
    mode: Mode,
) -> (Vec<Described>, Option<usize>) {
    if !numerics.has_byte_codes() {
        return (Vec::new(), None);
    }
    let Some(whole) = Digit::whole(numerics) else {
        let meaning = "Float levels are looked up later, by the code itself.".into();
        let codes = Digit::unsigned((0..1 << numerics.code_bits).collect());
        return (
            vec![Described { meaning, ..codes.describe(numerics, isa, false, ("stored", "")) }],
            None,
        );
    };
    let narrow = matches!(mode, Mode::I8 { .. }) && operations::has_narrow_partials(isa);
    let signed = matches!(mode, Mode::I8 { .. }) && operations::has_signed_products(isa);
    let digits: Vec<_> = if narrow && whole.narrow_quads() == 0 {
        let (is_table, quads) =
            (matches!(numerics.map, Map::Integers(_)), numerics.finest_group() / QUAD);
        let (meanings, digits) =
            match is_table.then(|| whole.split_at_line(numerics.zero, quads.min(8))).flatten() {
                Some(digits) => (
                    [
                        "Each code less that of the middle",
                        "What a line through the codes misses of each level",
                    ],
                    digits,
                ),
                None => (
                    ["The high base-16 digit of each level", "The low base-16 digit of each level"],
                    whole.split(&numerics.map),
                ),
            };
        ["high", "low"].into_iter().zip(meanings).zip(digits).collect()
    } else {
        vec![(("stored", "Each level"), if signed { whole.signed(&numerics.map) } else { whole })]
    };
    let most_quads = digits.iter().map(|(_, digit)| digit.narrow_quads()).min().filter(|_| narrow);
    let describe = |(names, digit): (_, Digit)| digit.describe(numerics, isa, signed, names);
    (digits.into_iter().map(describe).collect(), most_quads)
}

/// Each level as a signed byte, if `isa` can multiply those and every level is one, also less any zero.
pub(super) fn signed(numerics: &Numerics, isa: Isa) -> Option<Described> {
    let values = numerics.integer_levels().filter(|_| isa == Isa::Avx2)?;
    let zeros = numerics.zero.map_or([0; 3], |zero| [0, zero.min, zero.max]);
    let fits = |level: &i32| zeros.iter().all(|zero| i8::try_from(level - zero).is_ok());
    let level = values.iter().all(fits).then_some(Digit { values, bias: 0, worth: 1 })?;
    Some(level.describe(numerics, isa, true, ("signed", "Each level")))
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
    fn a_table_near_a_line_has_the_code_as_its_high_digit() {
        let table = "integers:-127,-104,-83,-65,-49,-35,-22,-10,1,13,25,38,53,69,89,113";
        let whole = Digit::whole(&numerics(4, table)).unwrap();
        let [high, low] = whole.split_at_line(None, 8).unwrap();
        for (code, value) in whole.values.iter().enumerate() {
            let sum = high.worth * (code as i32 - high.bias) + low.values[code] - low.bias;
            assert_eq!(sum, value - whole.bias);
        }
        let scattered = Digit::whole(&numerics(2, "integers:-127,100,-90,113")).unwrap();
        assert!(scattered.split_at_line(None, 4).is_none());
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
