//! The error bounds of docs/numerics.md: that they hold, and that they can nearly be reached.

use fastrand::Rng;
use nibblesmith::affine::Affine;
use nibblesmith::formats::{Grouped, Int8};
use nibblesmith::{Context, Kernel, Packed, TensorScheme};

use crate::{quantized, uniform};

const N: usize = 16;
const K: usize = 256;
const GROUP: usize = 64;
const UNIT_ROUNDOFF: f64 = f32::EPSILON as f64 / 2.0;

#[derive(Kernel)]
#[kernel(weights = Grouped)]
#[only(width = 8, block = 32)]
#[tiling(m = 1)]
struct F32;

#[derive(Kernel)]
#[kernel(weights = Grouped, activations = i16(group = 64))]
#[only(width = 8, block = 32)]
#[tiling(m = 1)]
struct I16;

#[derive(Kernel)]
#[kernel(weights = Grouped, activations = i8(group = 64))]
#[only(width = 8, block = 32)]
#[tiling(m = 1)]
struct I8;

/// The greatest error of any output, as a share of its bound. `peak` is the greatest code of an
/// activation, and `terms` has the magnitude of each weight's terms.
fn share_of_bound(packed: &Packed, peak: f64, x: &[f32], w: &[f32], terms: &[f64]) -> f64 {
    let mut y = [f32::NAN; N];
    packed.matmul(x, &mut y).unwrap();
    let half_step = |k: usize| {
        let group = x[k / GROUP * GROUP..][..GROUP].iter();
        group.fold(0.0, |most, x| f64::from(x.abs()).max(most)) / peak / 2.0
    };
    let share = |n: usize| {
        let (mut exact, mut bound) = (0.0, 0.0);
        for k in 0..K {
            let (x, w) = (f64::from(x[k]), f64::from(w[n * K + k]));
            let rounding = (K + 8) as f64 * UNIT_ROUNDOFF * (x.abs() + half_step(k));
            exact += x * w;
            bound += half_step(k) * w.abs() + rounding * terms[n * K + k];
        }
        (f64::from(y[n]) - exact).abs() / bound
    };
    (0..N).map(share).max_by(f64::total_cmp).unwrap()
}

#[test]
fn modes_that_take_floats_keep_their_bounds() {
    let mut rng = Rng::with_seed(1);
    let codes: Vec<u8> = (0..N * K).map(|_| rng.u8(..)).collect();
    let scales = uniform(N * K / GROUP, &mut rng);
    let zeros: Vec<f32> = scales.iter().map(|_| 255.0 * rng.f32()).collect();
    let (scales_in, zero_points) = (scales[..].into(), zeros[..].into());
    let weights = Grouped { width: 8, group: GROUP, codes: &codes, scales: scales_in, zero_points };
    let w = weights.dequantize([N, K]).unwrap();
    let term = |at: usize| scales[at / GROUP].abs() * (f32::from(codes[at]) + zeros[at / GROUP]);
    let terms: Vec<f64> = (0..N * K).map(|at| term(at).into()).collect();
    for (packed, peak) in [
        (F32::pack(weights, [N, K]), f64::INFINITY),
        (I16::pack(weights, [N, K]), 32767.0),
        (I8::pack(weights, [N, K]), 127.0),
    ] {
        let packed = packed.unwrap();
        for spread in [0.0, 3.0, 20.0] {
            let x = uniform(K, &mut rng).into_iter().map(|x| x * (spread * rng.f32()).exp());
            let share = share_of_bound(&packed, peak, &Vec::from_iter(x), &w, &terms);
            assert!(share <= 1.0, "{share} of the bound, with codes up to {peak}");
        }
        if peak.is_finite() {
            // Beside an outlier, all else rounds to zero, and against the first row's signs.
            let worst =
                |k: usize| if k.is_multiple_of(GROUP) { peak as f32 } else { 0.49 * w[k].signum() };
            let share =
                share_of_bound(&packed, peak, &Vec::from_iter((0..K).map(worst)), &w, &terms);
            assert!((0.8..=1.0).contains(&share), "{share} of the bound, with codes up to {peak}");
        }
    }
}

#[test]
fn quantized_activations_cost_three_roundings() {
    let (mut rng, k) = (Rng::with_seed(2), 4096);
    // The values have one sign, so that the sums do not fit an `f32`.
    let codes: Vec<i8> = (0..N * k).map(|_| rng.i8(0..)).collect();
    let (scales, x) = (uniform(N, &mut rng), Vec::from_iter((0..k).map(|_| rng.u8(..))));
    let w = quantized::Linear::pack(Int8 { codes: &codes, scales: &scales }, [N, k]).unwrap();
    let (affine, mut y) = (Affine::<u8>::per_tensor(0.3_f32, 5), [f32::NAN; N]);
    Context::new().matmul(&w, affine.view(&x, [k]), &mut y).unwrap();
    for (n, y) in y.into_iter().enumerate() {
        let products =
            x.iter().zip(&codes[n * k..]).map(|(&x, &w)| (f64::from(x) - 5.0) * f64::from(w));
        let exact = products.sum::<f64>() * f64::from(0.3_f32) * f64::from(scales[n]);
        assert!((f64::from(y) - exact).abs() <= 3.0 * UNIT_ROUNDOFF * exact.abs());
    }
}
