//! Picks from the values that a slot can hold. Whatever is asked for, the pick is finite.

use nibblesmith_dsl::ir::encoding::{Table, Values};
use nibblesmith_dsl::ir::numerics::FloatFormat;

use super::lanes::{Floats, ROUNDER, Words, each, for_lanes, greater, lesser, select, sign};

const F16_MAX: f32 = 65504.0;
const F16_LEAST: f32 = 1.0 / 16_777_216.0;
const F16_LEAST_NORMAL: f32 = 1024.0 * F16_LEAST;
const BF16_MAX: f32 = f32::from_bits(0x7f7f_0000);

#[derive(Clone, Copy, Default)]
pub(super) struct Choice {
    pub value: Floats,
    /// The place in a table, or else the pattern.
    key: Words,
}

impl Choice {
    #[inline(always)]
    pub fn nearest(values: &Values, target: &Floats) -> Self {
        match values {
            Values::Float(format) => float(*format, target),
            _ => nearest_other(values, target),
        }
    }

    /// For a factor that finer ones multiply: one that is large enough, and not 0 unless that is.
    /// They can make up for a wrong sign or for too much, but not for too little.
    #[inline(never)]
    pub fn covering(values: &Values, need: &Floats) -> Self {
        let [least, most] = ends(values);
        let lacks_sign = |need: f32| if need < 0.0 { least >= 0.0 } else { most <= 0.0 };
        let need = each!(l => select(lacks_sign(need[l]), -need[l], need[l]));
        match values {
            Values::Table(table) => entries(table, each!(l => outward(&table.values, need[l]))),
            Values::Integer(..) => {
                nearest_other(values, &each!(l => need[l].abs().ceil() * sign(need[l])))
            }
            Values::Float(FloatFormat::F16) => {
                let raised = |need: f32| greater(need.abs(), F16_LEAST) * sign(need);
                Self::nearest(values, &each!(l => select(need[l] == 0.0, 0.0, raised(need[l]))))
            }
            _ => Self::nearest(values, &need),
        }
    }

    /// The entry that is `steps` further on in the table that this one is from, or its end.
    pub fn moved(&self, table: &Table, steps: i32) -> Self {
        let last = table.values.len() as u32 - 1;
        entries(table, each!(l => self.key[l].saturating_add_signed(steps).min(last)))
    }

    /// Takes `other` in the lanes where its error is less.
    #[inline(always)]
    pub fn improve(&mut self, error: &mut Floats, other: &Self, other_error: &Floats) {
        for_lanes!(l => {
            let is_better = other_error[l] < error[l];
            self.value[l] = select(is_better, other.value[l], self.value[l]);
            self.key[l] = select(is_better, other.key[l], self.key[l]);
            error[l] = select(is_better, other_error[l], error[l]);
        });
    }

    #[inline(always)]
    pub fn pattern(&self, values: &Values) -> Words {
        match values {
            Values::Table(table) => each!(l => table.patterns[self.key[l] as usize]),
            _ => self.key,
        }
    }
}

/// The least and the greatest value, which for floats are infinite.
pub(super) fn ends(values: &Values) -> [f32; 2] {
    match values {
        Values::Table(Table { values, .. }) => [values[0], values[values.len() - 1]],
        Values::Integer(min, max) => [*min as f32, *max as f32],
        Values::Float(_) | Values::Reciprocal(_) => [f32::NEG_INFINITY, f32::INFINITY],
    }
}

#[inline(never)]
fn nearest_other(values: &Values, target: &Floats) -> Choice {
    match values {
        Values::Float(format) => float(*format, target),
        Values::Table(table) => entries(table, each!(l => nearest_entry(&table.values, target[l]))),
        Values::Reciprocal(format) => {
            let least = if *format == FloatFormat::F16 { F16_LEAST } else { f32::MIN_POSITIVE };
            let divisor = each!(l => greater(1.0 / target[l].abs(), least) * sign(target[l]));
            let divisor = float(*format, &divisor);
            Choice { value: each!(l => 1.0 / divisor.value[l]), ..divisor }
        }
        Values::Integer(min, max) => {
            let integer = each!(l => (target[l].round_ties_even() as i32).clamp(*min, *max));
            Choice { value: each!(l => integer[l] as f32), key: each!(l => integer[l] as u32) }
        }
    }
}

#[inline(always)]
fn float(format: FloatFormat, target: &Floats) -> Choice {
    let (mut choice, magnitude) = (Choice::default(), each!(l => greater(target[l].abs(), 0.0)));
    let sign = each!(l => u32::from(target[l] < 0.0) << 31);
    match format {
        FloatFormat::E4m3 => unreachable!("the values of a byte are a table"),
        FloatFormat::F32 | FloatFormat::Given => {
            choice.key = each!(l => lesser(magnitude[l], f32::MAX).to_bits() | sign[l]);
            choice.value = each!(l => f32::from_bits(choice.key[l]));
        }
        FloatFormat::Bf16 => for_lanes!(l => {
            let bits = without_bits(lesser(magnitude[l], BF16_MAX), 16) | sign[l];
            (choice.value[l], choice.key[l]) = (f32::from_bits(bits), bits >> 16);
        }),
        FloatFormat::F16 => for_lanes!(l => {
            let normal = without_bits(lesser(magnitude[l], F16_MAX), 13);
            // A subnormal scale has few digits, and rounding it down would clip the weights.
            let steps = magnitude[l] / F16_LEAST + 0.45 + ROUNDER;
            let subnormal = ((steps - ROUNDER) * F16_LEAST).to_bits();
            let is_normal = magnitude[l] >= F16_LEAST_NORMAL;
            let rebiased = (normal >> 13).wrapping_sub(112 << 10);
            choice.value[l] = f32::from_bits(select(is_normal, normal, subnormal) | sign[l]);
            choice.key[l] = select(is_normal, rebiased, steps.to_bits() & 0x7ff) | sign[l] >> 16;
        }),
    }
    choice
}

/// The bits of the nearest float whose lowest `count` bits are 0.
#[inline(always)]
fn without_bits(magnitude: f32, count: u32) -> u32 {
    (magnitude.to_bits() + (1 << (count - 1))) >> count << count
}

fn entries(table: &Table, places: Words) -> Choice {
    Choice { value: each!(l => table.values[places[l] as usize]), key: places }
}

fn nearest_entry(values: &[f32], target: f32) -> u32 {
    let above = values.partition_point(|&value| value < target).min(values.len() - 1);
    let below = above.saturating_sub(1);
    select(target - values[below] < values[above] - target, below, above) as u32
}

/// The first entry from 0 outward that reaches `need`, give or take its rounding.
fn outward(values: &[f32], need: f32) -> u32 {
    let need = need * 0.999;
    let place = match need < 0.0 {
        true => values.partition_point(|&value| value <= need).saturating_sub(1),
        false => values.partition_point(|&value| value < need).min(values.len() - 1),
    };
    place as u32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_float_is_finite_near_its_target_and_what_its_pattern_says() {
        let mut rng = fastrand::Rng::with_seed(1);
        for (format, least, most, precision) in [
            (FloatFormat::F16, F16_LEAST, F16_MAX, 1.0 / 2048.0),
            (FloatFormat::Bf16, f32::from_bits(1 << 16), BF16_MAX, 1.0 / 256.0),
            (FloatFormat::F32, 0.0, f32::MAX, 0.0),
        ] {
            for _ in 0..1000 {
                let mut target = each!(_l => f32::from_bits(rng.u32(..)));
                target.0[..4].copy_from_slice(&[0.0, f32::INFINITY, f32::NAN, -F16_LEAST_NORMAL]);
                let Choice { value, key } = float(format, &target);
                for_lanes!(l => {
                    let wanted = if target[l].is_nan() { 0.0 } else { target[l].clamp(-most, most) };
                    assert_eq!(format.value(key[l]), value[l]);
                    assert!((value[l] - wanted).abs() <= least.max(precision * wanted.abs()));
                });
            }
        }
    }
}
