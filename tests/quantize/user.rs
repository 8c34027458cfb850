//! A scheme for each way in which the language can spell a scale, a zero or an offset.

use nibblesmith::internal::Quantizer;
use nibblesmith::{Scheme, bf16, f16};
use nibblesmith_dsl::front::block::Scheme as Declaration;
use nibblesmith_dsl::ir::wire::Wire;

use crate::{bell, error, hard_blocks, hard_importance};

/// A declaration that is read while the test runs. Its decoder is the formulas as written.
pub struct Parsed(Declaration);

impl Parsed {
    pub fn new(source: &str) -> syn::Result<Self> {
        Declaration::parse(&syn::parse_str(source)?).map(Self)
    }

    pub fn block(&self) -> usize {
        self.0.numerics().block
    }

    pub fn quantizer(&self) -> nibblesmith::Result<Quantizer<'static>> {
        Quantizer::new("S", &self.0.encoding().to_bytes(), None)
    }

    /// Quantizes and decodes, however much is lost.
    pub fn round_trip(
        &self,
        values: &[f32],
        importance: Option<&[f32]>,
    ) -> nibblesmith::Result<Vec<f32>> {
        let shape = [values.len() / self.block(), self.block()];
        let bytes = self.quantizer()?.saturate(values, shape, importance)?;
        Ok(bytes.chunks(self.0.block_bytes()).flat_map(|block| self.0.interpret(block)).collect())
    }

    #[track_caller]
    pub fn assert_finite_on_hard_blocks(&self, source: &str) {
        let (values, importance) = (hard_blocks(self.block()), hard_importance(self.block()));
        for importance in [None, Some(&importance[..])] {
            let decoded = self.round_trip(&values, importance).unwrap();
            let at = decoded.iter().position(|weight| !weight.is_finite());
            assert_eq!(at.map(|at| (values[at], decoded[at])), None, "{source}");
        }
    }
}

/// Every case may use these fields, in a block of 32.
pub const FIELDS: &str = "
    #[table(NF: [f32; 8] = [-1, -0.54, -0.23, 0, 0.17, 0.36, 0.6, 1], STEPS: [i8; 4] = [3, 4, 5, 7])]
    #[table(FIVE: [[i8; 3]; 128] = |x, t| x / pow(5, t) % 5 - 2)]
    #[table(EVEN: [[i8; 8]; 256] = |x, j| 1 - 2 * ((x % 128 | count_ones(x % 128) % 2 << 7) >> j & 1))]
    #[unpack(
        q: [u4; 32] = |i| bits(qs, 4 * i),
        t: [u3; 32] = |i| bits(ts, 3 * i),
        sign: [u1; 32] = |i| !signs >> i,
        f: [e4m3; 32] = |i| fs[i],
        cut: [u4; 32] = |i| cuts[i] & 7 | 8,
        three: [u7; 11] = |j| bits(threes, 7 * j),
        z: [u4; 4] = |g| zs >> 4 * g,
        sc: [u5; 4] = |g| bits(scs, 5 * g),
        two: [u2; 4] = |g| twos >> 2 * g,
        mini: [e4m3; 2] = |g| minis[g],
        power: e8m0 = exponent,
        short: f16 = shorts << 6,
    )]
    #[repr(C, packed)]
    struct S {
        d: f16, m: f16, ds: [f16; 4], big: f32, brain: bf16, wide: i16, s: [u8; 4], exponent: u8,
        qs: [u8; 16], ts: [u8; 12], signs: u32, fs: [u8; 32], cuts: [u8; 32], threes: [u8; 10],
        zs: u16, scs: [u8; 3], twos: u8, minis: [u8; 2], shorts: u16, bytes: [i8; 32],
    }";

#[test]
fn every_spelling_is_about_as_accurate_as_its_levels_allow() {
    // With one scale for 32 normal weights, 16 even levels err by about 0.08, and 8 by about 0.16.
    let cases = [
        ("big * (q[i] - 8)", 0.085),
        ("-brain * (8 - q[i])", 0.085),
        ("(q[i] - 8) / d", 0.085),
        ("d * d * (q[i] - 8)", 0.095),
        ("short * (q[i] - 8)", 0.095),
        ("wide * (q[i] - 8) / 4096", 0.085),
        ("(d + 0.01) * (q[i] - 8)", 0.085),
        ("power * (q[i] - 7.5)", 0.12),
        ("-power * (q[i] - 8)", 0.12),
        ("d * (2 * q[i] - 15)", 0.085),
        ("d * (cut[i] - 12)", 0.17),
        ("d * NF[t[i]]", 0.16),
        ("d * f[i]", 0.027),
        ("d * bytes[i]", 0.0055),
        ("d * (1 - 2 * sign[i]) * (2 * t[i] + 1)", 0.085),
        ("d * FIVE[three[i / 3]][i % 3]", 0.28),
        ("ds[i / 4 % 4] * (q[i] - 8)", 0.07),
        ("(if i < 8 { d } else { brain }) * (1 + (i >= 16)) * (q[i] - 8)", 0.125),
        ("big * mini[i / 16] * (q[i] - 8)", 0.08),
        ("ds[i / 8] * power * (q[i] - 8)", 0.06),
        ("d * (2 * sc[i / 8] + 1) * (q[i] - 8) / 8", 0.075),
        ("d * STEPS[two[i / 8]] * (q[i] - 8)", 0.08),
        ("power * pow(2, two[i / 8]) * (q[i] - 8)", 0.1),
        ("d * sc[i / 8] * (q[i] - z[i / 8])", 0.06),
        ("d * (z[i / 8] - q[i])", 0.075),
        ("ds[i / 8] * (q[i] - s[0] % 16)", 0.07),
        ("d * (q[i] - 8 + two[i / 8])", 0.085),
        ("d * q[i] + brain", 0.085),
        ("d * t[i] - m", 0.16),
        ("ds[i / 8] * q[i] + m", 0.08),
        ("d * q[i] + ds[i / 8]", 0.075),
        ("d * q[i] - d * m", 0.085),
        ("d * q[i] - 8 * d", 0.085),
        ("d * (q[i] - 8) + 0.5", 0.1),
        ("d * q[i] + (m * 3 + 1.5)", 0.085),
        ("d * (q[i] - 8) + m + ds[i / 8]", 0.075),
        ("d * (q[i] - z[i / 8]) + m", 0.08),
        ("d * (s[i / 8] & 15) * q[i] - m * (s[i / 8] >> 4)", 0.065),
        ("d * (sc[i / 8] * q[i] - s[i / 8])", 0.065),
        ("d * (sc[i / 8] * q[i] - 8 * z[i / 8])", 0.08),
        ("d * (bytes[i] + s[0])", 0.007),
        ("q[i] / 2 - 4", 0.15),
        ("d * (q[i] - m)", 0.075),
        ("d * (ds[i / 8] - t[i])", 0.14),
        ("ds[i / 8] * (q[i] - brain)", 0.075),
        ("d * (NF[t[i]] + mini[i / 16])", 0.16),
        ("d * (q[i] - m) + brain", 0.085),
        ("d * EVEN[s[i / 8]][i % 8]", 0.65),
        ("ds[i / 8] * (EVEN[s[i / 8]][i % 8] + 2 * t[i] * 2 - 14)", 0.1),
        ("d * (EVEN[s[i / 8]][i % 8] + two[i / 8] / 4) + m", 0.65),
    ];
    let (values, mut failures) = (bell(2048, 1), Vec::new());
    for (value, allowed) in cases {
        let scheme = Parsed::new(&format!("#[scheme(block = 32, value = {value})] {FIELDS}"));
        let scheme = scheme.unwrap_or_else(|error| panic!("{value}: {error}"));
        let error = error(&values, &scheme.round_trip(&values, None).unwrap());
        if error > allowed {
            failures.push(format!("{value} errs by {error:.4}"));
        }
        scheme.assert_finite_on_hard_blocks(value);
    }
    assert!(failures.is_empty(), "{failures:#?}");
}

#[test]
fn a_shift_that_scales_can_still_hold_a_constant_group() {
    for value in [
        "d * (q[i] - z[i / 8])",
        "d * (q[i] - m)",
        "d * q[i] - d * m",
        "d * (sc[i / 8] * q[i] - s[i / 8])",
    ] {
        let scheme =
            Parsed::new(&format!("#[scheme(block = 32, value = {value})] {FIELDS}")).unwrap();
        let values = [[9.0; 32], [-9.0; 32]].concat();
        let error = error(&values, &scheme.round_trip(&values, None).unwrap());
        assert!(error < 0.002, "{value} errs by {error}");
    }
}

#[test]
fn write_if_limits_codes_and_group_values() {
    let settings =
        "value = d * sc[i / 8] * q[i], write_if = q[i] % 2 == 1 && sc[i / 8] == 3 && q[i] < 4";
    let scheme = Parsed::new(&format!("#[scheme(block = 32, {settings})] {FIELDS}")).unwrap();
    let values: Vec<f32> = (0..32).map(|i| if i < 8 { 9.0 } else { [3.4, 2.6][i % 2] }).collect();
    let expected: Vec<f32> = values.iter().map(|value| value.round()).collect();
    assert!(error(&expected, &scheme.round_trip(&values, None).unwrap()) < 0.002);

    for (condition, message) in [
        ("q[i] > 15", "leaves no code to write"),
        ("q[i] < sc[i / 8]", "reads nothing else"),
        ("q[i] < i", "the same for every weight"),
        ("z[i / 8] < 3", "about one factor of its group"),
        ("1 < 2", "about one factor of its group"),
        ("d", "this is a float"),
    ] {
        let settings = format!("value = d * sc[i / 8] * q[i], write_if = {condition}");
        let error = Parsed::new(&format!("#[scheme(block = 32, {settings})] {FIELDS}")).err();
        assert!(
            error.as_ref().is_some_and(|error| error.to_string().contains(message)),
            "{condition}: {error:?}"
        );
    }
    let settings = "value = d * sc[i / 8] * q[i], write_if = sc[i / 8] > 40";
    let scheme = Parsed::new(&format!("#[scheme(block = 32, {settings})] {FIELDS}")).unwrap();
    let message = scheme.round_trip(&values, None).unwrap_err().to_string();
    assert_eq!(message, "a factor of S has no finite value that may be written");
}

#[test]
fn the_derive_quantizes_and_fills_in_derived_fields() {
    #[derive(Scheme, Clone, Copy)]
    #[scheme(block = 32, value = d * LEVELS[q[i]])]
    #[table(LEVELS: [i8; 8] = [-31, -18, -10, -3, 3, 10, 18, 31])]
    #[unpack(q: [u3; 32] = |i| bits(qs, 3 * i))]
    #[derived(version = 7, halves = |j| sum(q, 16 * j, 16), double = 2 * d, brain = -d)]
    #[repr(C, packed)]
    struct MyThreeBit {
        d: f16,
        qs: [u8; 12],
        version: u8,
        halves: [u8; 2],
        double: f32,
        brain: bf16,
    }

    let levels = [-31.0, -18.0, -10.0, -3.0, 3.0, 10.0, 18.0, 31.0];
    let values: Vec<f32> = (0..32).map(|i| 0.25 * levels[i / 4]).collect();
    let bytes = MyThreeBit::quantize(&values, [1, 32]).unwrap();
    assert_eq!(MyThreeBit::dequantize(&bytes, [1, 32]).unwrap(), values);
    let floats = [&0.5f32.to_le_bytes()[..], &bf16::from_f32(-0.25).to_le_bytes()].concat();
    assert_eq!(bytes[14..], [&[7, 24, 88], &floats[..]].concat());
}
