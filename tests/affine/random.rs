//! Seeded cases against the reference.

use std::process::Command;

use fastrand::Rng;
use nibblesmith::affine::*;
use nibblesmith::internal::{active_isa, missing_features};
use nibblesmith::{Context, bf16, f16};
use nibblesmith_dsl::cpu::variant::Isa;

use crate::reference::{Kind, parameter, round_to};

type Check = fn(Kind, &[usize], &[usize], &mut Rng);

const fn integer(bits: usize, least: i64, greatest: i64) -> Kind {
    Kind { bits, limits: [least, greatest], mantissa_bits: None }
}

const fn fp8(mantissa_bits: i32, greatest: i64) -> Kind {
    Kind { mantissa_bits: Some(mantissa_bits), ..integer(8, -greatest, greatest) }
}

const STORAGES: [(Check, Kind); 16] = [
    (check::<u8>, integer(8, 0, 255)),
    (check::<i8>, integer(8, -128, 127)),
    (check::<u16>, integer(16, 0, 65535)),
    (check::<i16>, integer(16, -32768, 32767)),
    (check::<u32>, integer(32, 0, u32::MAX as i64)),
    (check::<i32>, integer(32, i32::MIN as i64, i32::MAX as i64)),
    (check::<U2>, integer(8, 0, 3)),
    (check::<I2>, integer(8, -2, 1)),
    (check::<U4>, integer(8, 0, 15)),
    (check::<I4>, integer(8, -8, 7)),
    (check::<U2x4>, integer(2, 0, 3)),
    (check::<I2x4>, integer(2, -2, 1)),
    (check::<U4x2>, integer(4, 0, 15)),
    (check::<I4x2>, integer(4, -8, 7)),
    (check::<E4M3>, fp8(3, 448)),
    (check::<E5M2>, fp8(2, 57344)),
];

#[test]
fn any_shape_type_and_convention_equals_the_reference() {
    let mut rng = Rng::with_seed(1);
    for (check, kind) in STORAGES.into_iter().cycle().take(1600) {
        let mut room = 3000;
        let mut shape = Vec::from_iter((0..rng.usize(..5)).map(|_| {
            let len =
                rng.choice([1, 2, 3, 5, 8, 31, 32, 33, 136, 256, 300, 1001]).unwrap().min(room);
            room /= len;
            len
        }));
        rng.shuffle(&mut shape);
        let sizes = [1, 1, 1, 2, 7, 8, 16, 24, 32, 128, 290, 9999, 9999, 9999];
        let block = Vec::from_iter(shape.iter().map(|_| rng.choice(sizes).unwrap()));
        crate::guard::guarded(rng.usize(..), || check(kind, &shape, &block, &mut rng));
    }
}

#[test]
fn tasks_may_end_within_rows_and_blocks() {
    let mut rng = Rng::with_seed(2);
    let tilings: [[&[usize]; 2]; 6] = [
        [&[140_001], &[140_001]],
        [&[45_001, 3], &[45_001, 1]],
        [&[131, 1001], &[16, 1]],
        [&[67, 2000], &[1, 64]],
        [&[9, 301, 49], &[9, 1, 49]],
        [&[260, 520], &[128, 128]],
    ];
    for ([shape, block], (check, kind)) in tilings.into_iter().zip(&STORAGES[9..]) {
        check(*kind, shape, block, &mut rng);
    }
}

#[test]
fn the_kernels_of_slower_sets_pass_too() {
    let slower = |isa: &Isa| *isa < active_isa().unwrap() && missing_features(*isa).is_empty();
    for isa in [Isa::Portable, Isa::Avx2].into_iter().filter(slower) {
        let output = Command::new(std::env::current_exe().unwrap())
            .args(["--exact", "random::any_shape_type_and_convention_equals_the_reference"])
            .env("NIBBLESMITH_ISA", isa.name())
            .output()
            .unwrap();
        let report = String::from_utf8_lossy(&output.stdout);
        assert!(report.contains("1 passed"), "{isa}: {report}");
    }
}

/// Outputs this large are written past the caches, if they are aligned.
#[test]
fn large_tensors_equal_their_pieces() {
    const PIECE: usize = 1000;
    let (affine, len) = (Affine::<i32>::per_tensor(0.25, 7), 2200 * PIECE + 5);
    let piece = Vec::from_iter((0..PIECE).map(|at| at as f64 - 500.0));
    let x = &piece.repeat(2201)[..len];
    for offset in [0, 1] {
        let (mut q, mut y) = (vec![0; len + 1], vec![0.0; len + 1]);
        let (q, y) = (&mut q[offset..][..len], &mut y[offset..][..len]);
        affine.quantize(x, &[len], q).unwrap();
        assert!(q.iter().zip(x).all(|(q, x)| f64::from(*q) == x * 4.0 + 7.0));
        affine.dequantize(q, &[len], y).unwrap();
        assert!(y == x);
    }
}

#[test]
fn chosen_scales_follow_each_blocks_peak() {
    let mut rng = Rng::with_seed(3);
    let tilings: [[&[usize]; 2]; 4] = [
        [&[150_001], &[150_001]],
        [&[5001, 31], &[5001, 1]],
        [&[3, 167, 301], &[2, 16, 40]],
        [&[501, 300], &[1, 300]],
    ];
    for [shape, block] in tilings {
        let x = Vec::from_iter(
            (0..shape.iter().product()).map(|_| f16::from_f32(1.0 / (rng.f32() - 0.5).tan() % 6e4)),
        );
        let affine = Affine::<i8>::new(Granularity::Block(block.into()));
        let affine = affine.choose(Method::AbsMax, &x, shape).unwrap();
        let mut peaks = vec![0.0f32; affine.scales().len()];
        for (at, x) in x.iter().enumerate() {
            let peak = &mut peaks[parameter(shape, block, at)];
            *peak = peak.max(x.to_f32().abs());
        }
        assert!(
            peaks.iter().zip(affine.scales()).all(|(peak, scale)| peak / 127.0 == *scale as f32)
        );
    }
}

fn check<Q: Storage<Element: Element>>(
    kind: Kind,
    shape: &[usize],
    block: &[usize],
    rng: &mut Rng,
) {
    let case = Case::new(kind, shape, block, rng);
    let affine = Affine::<Q>::new(Granularity::Block(block.into()))
        .with_scales(&case.scales)
        .with_zero_points(&case.zeros)
        .range(case.range[0]..=case.range[1])
        .convention(case.convention)
        .allow_negative_scales();
    match rng.u8(..4) {
        0 => case.check(&affine, rng, |x| x),
        1 => case.check(&affine, rng, |x| x as f32),
        2 => case.check(&affine, rng, |x| f16::from_f32(x as f32)),
        _ => case.check(&affine, rng, |x| bf16::from_f32(x as f32)),
    }
}

struct Case<'a> {
    kind: Kind,
    shape: &'a [usize],
    convention: Convention,
    range: [i64; 2],
    scales: Vec<f64>,
    zeros: Vec<i64>,
    /// Whether all values are ordinary, for which kernels have shortcuts.
    tame: bool,
    /// The index of each element's scale and zero point.
    parameters: Vec<usize>,
}

fn convention(rng: &mut Rng) -> Convention {
    use Precision::*;

    let mut it = Convention::default();
    it.scaling = rng.choice([Scaling::Divide, Scaling::Reciprocal]).unwrap();
    it.zero_point = rng.choice([ZeroPoint::AfterRounding, ZeroPoint::BeforeRounding]).unwrap();
    it.rounding = rng.choice([Rounding::TiesToEven, Rounding::TiesAway]).unwrap();
    it.arithmetic = rng.choice([F32, F32, F32, F64, F64, F16, Bf16]).unwrap();
    it.integers_in_fp8 = rng.u8(..4) == 0;
    it
}

impl<'a> Case<'a> {
    fn new(kind: Kind, shape: &'a [usize], block: &[usize], rng: &mut Rng) -> Self {
        let parameters =
            Vec::from_iter((0..shape.iter().product()).map(|at| parameter(shape, block, at)));
        let count = parameters.last().unwrap() + 1;
        let [least, greatest] = kind.limits;
        let scale = |rng: &mut Rng| {
            let digits = [1.0, 1.0 + rng.f64(), -1.0 - rng.f64()];
            rng.choice(digits).unwrap() * 2f64.powi(rng.i32(-12..4))
        };
        let zero = |rng: &mut Rng| rng.i64(least..=greatest) >> rng.choice([0, 0, 8, 63]).unwrap();
        let low = if rng.u8(..4) == 0 { 0 } else { rng.i64(least..greatest) };
        Self {
            kind,
            shape,
            convention: convention(rng),
            range: if rng.u8(..3) == 0 { [low, rng.i64(low + 1..=greatest)] } else { kind.limits },
            scales: (0..count).map(|_| scale(rng)).collect(),
            zeros: (0..count).map(|_| zero(rng)).collect(),
            tame: rng.u8(..3) == 0,
            parameters,
        }
    }

    /// Mostly values on and beside ties, at every magnitude that the codes reach.
    fn value(&self, at: usize, rng: &mut Rng) -> f64 {
        let reach = (self.kind.limits[1] - self.kind.limits[0]) >> rng.u32(..18) | 1;
        let tie = rng.i64(-2 * reach..=2 * reach) as f64 / 2.0 * self.scales[at];
        if self.tame {
            return tie / [1.0, 4.0][usize::from(self.kind.mantissa_bits.is_some())];
        }
        nibblesmith_check::inputs::around_tie(tie, rng)
    }

    fn check<Q: Storage<Element: Element>, R: Real + Into<f64>>(
        &self,
        affine: &Affine<Q>,
        rng: &mut Rng,
        real: fn(f64) -> R,
    ) {
        let Self { kind, shape, convention, range, scales, zeros, parameters, .. } = self;
        let describe = |at: usize| {
            let (scale, zero) = (scales[parameters[at]], zeros[parameters[at]]);
            format!(
                "{affine:?}, {}, {shape:?}, element {at}, scale {scale}, zero {zero}",
                R::PRECISION
            )
        };
        let mut context =
            Context::with_threads(if parameters.len() > 9999 { 3 } else { 1 }).unwrap();
        let per_element = 8usize.div_ceil(kind.bits);
        let field = |q: &[Q::Element], at: usize| {
            q[at / per_element].bits() >> (at % per_element * kind.bits)
                & u32::MAX >> (32 - kind.bits)
        };

        let x = Vec::from_iter(parameters.iter().map(|at| real(self.value(*at, rng))));
        let noise = Vec::from_iter(
            (0..x.len().div_ceil(per_element)).map(|_| Element::from_bits(rng.u32(..))),
        );
        let mut q = noise.clone();
        context.quantize_affine(affine, &x, shape, &mut q).unwrap();
        for (at, (&x, &p)) in x.iter().zip(parameters).enumerate() {
            let expected = kind.quantize(*convention, *range, x.into(), scales[p], zeros[p]);
            assert_eq!(field(&q, at), expected, "x = {:?}: {}", x.into(), describe(at));
        }
        assert!((x.len()..q.len() * per_element).all(|at| field(&q, at) == 0), "padding");

        let mut y = x;
        context.dequantize_affine(affine, &noise, shape, &mut y).unwrap();
        for (at, (&y, &p)) in y.iter().zip(parameters).enumerate() {
            let expected =
                kind.dequantize(convention.arithmetic, field(&noise, at), scales[p], zeros[p]);
            let (y, expected): (f64, _) = (y.into(), round_to(R::PRECISION, expected));
            let same = y.to_bits() == expected.to_bits() || y.is_nan() && expected.is_nan();
            assert!(same, "{y:?} is not {expected:?}: {}", describe(at));
        }
    }
}

trait Element: Copy {
    fn bits(self) -> u32;
    fn from_bits(bits: u32) -> Self;
}

macro_rules! elements {
    ($($type:ty)*) => {$(
        impl Element for $type {
            fn bits(self) -> u32 {
                self as u32
            }

            fn from_bits(bits: u32) -> Self {
                bits as Self
            }
        }
    )*};
}

elements!(u8 i8 u16 i16 u32 i32);
