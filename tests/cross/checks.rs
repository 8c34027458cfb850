//! What runs on every machine, real or emulated.

use fastrand::Rng;
use nibblesmith::affine::Affine;
use nibblesmith::conv::{Conv, ConvKernel, Nhwc};
use nibblesmith::formats::{Int8, Iq4Nl, Q4_0, Q4K};
use nibblesmith::internal::{KernelSpec, Routines, active_isa, missing_features};
use nibblesmith::{Epilogue, Kernel, Scheme};
use nibblesmith_dsl::cpu::variant::{Isa, Tile, Variant};
use nibblesmith_dsl::ir::reference;
use nibblesmith_dsl::stable_hash;

use nibblesmith_check::cpu::Problem;
use nibblesmith_check::inputs::{Fill, Inputs};
use nibblesmith_check::weights::random_matrix;

#[derive(Kernel)]
#[kernel(weights = Q4K, activations = i8)]
struct Bytes;

#[derive(Kernel)]
#[kernel(weights = Iq4Nl, activations = i16)]
struct Pairs;

#[derive(Kernel)]
#[kernel(weights = Q4_0, activations = f32)]
struct Floats;

#[derive(Kernel)]
#[kernel(op = conv, weights = Int8, activations = quantized)]
struct Convolution;

#[derive(Epilogue)]
#[epilogue(silu(acc + bias[n]))]
struct Gate<'a> {
    bias: &'a [f32],
}

/// Checks the derived kernels. Returns the active set, whether it fuses, and a hash of the results
/// of a user's calls.
pub fn derived() -> String {
    let rng = &mut Rng::with_seed(0);
    for spec in [Bytes::spec(), Pairs::spec(), Floats::spec(), &Convolution::specs()[0]] {
        check_default_tiles(spec, rng);
    }
    let results = [
        product::<Q4K, Bytes>(rng),
        product::<Iq4Nl, Pairs>(rng),
        product::<Q4_0, Floats>(rng),
        convolutions(rng),
    ];
    let near_one = std::hint::black_box(1.0 + f32::EPSILON);
    let rounding = if reference::fma(near_one, near_one, -(near_one * near_one)) != 0.0 {
        "fused"
    } else {
        "unfused"
    };
    format!("{} {rounding} {:016x}", active_isa().unwrap(), stable_hash(&format!("{results:?}")))
}

/// Compares those of `tiles` that run here with the reference, and counts them.
///
/// # Safety
/// The routines were generated for their tile and for `signature`.
pub unsafe fn compare(signature: &str, tiles: &[(Tile, Routines)], rng: &mut Rng) -> usize {
    let signature: nibblesmith_dsl::ir::signature::Signature = signature.parse().unwrap();
    let tiles = tiles.iter().filter(|(tile, _)| missing_features(tile.isa).is_empty());
    let numerics = signature.numerics();
    let blocks = if numerics.repeats { 5 } else { 3 };
    for fill in Fill::ALL {
        let matrix = random_matrix(numerics, [rng.usize(12..40), blocks], rng);
        let problem =
            Problem::matmul(&Inputs::of(&signature, rng.usize(4..8), matrix, fill, rng)).unwrap();
        for (tile, routines) in tiles.clone() {
            let variant = Variant { tile: *tile, depth: rng.usize(1..=blocks) * numerics.block };
            let threads = if cfg!(target_family = "wasm") { 1 } else { rng.usize(1..3) };
            // SAFETY: the caller's promise, and the set was detected.
            unsafe { problem.assert(variant, routines, threads) };
        }
    }
    tiles.count()
}

fn check_default_tiles(spec: &KernelSpec, rng: &mut Rng) {
    let sets = Isa::native().filter(|isa| missing_features(*isa).is_empty());
    let tiles = sets.flat_map(|isa| spec.space(isa).default_tiles());
    let tiles: Vec<_> = tiles.map(|tile| (tile, spec.routines(tile).unwrap())).collect();
    // SAFETY: these are the kernel's own routines. The fork keeps the caller's random numbers
    // the same however many instruction sets there are.
    unsafe { compare(&spec.signature().to_string(), &tiles, &mut rng.fork()) };
}

fn floats(len: usize, rng: &mut Rng) -> Vec<f32> {
    (0..len).map(|_| rng.f32() - 0.5).collect()
}

/// Quantizes, packs and multiplies, with direct and expanded tiles.
fn product<S: Scheme, K: for<'a> Kernel<Weights<'a> = &'a [u8]>>(rng: &mut Rng) -> Vec<f32> {
    let [n, k] = [19, 256];
    let w = K::pack(&S::quantize(&floats(n * k, rng), [n, k]).unwrap(), [n, k]).unwrap();
    let bias = &floats(n, rng);
    let multiply = |m: usize| {
        let mut y = vec![0.0; m * n];
        w.matmul_with(&floats(m * k, rng), Gate { bias }, &mut y).unwrap();
        y
    };
    [1, 2, 3, 27].map(multiply).concat()
}

/// One convolution for each method: shallow, deep, Winograd's, depthwise.
fn convolutions(rng: &mut Rng) -> Vec<f32> {
    let convolve = |(channels, side, groups): (usize, usize, usize)| {
        let filter = [32, channels / groups, side, side];
        let codes = &Vec::from_iter((0..filter.iter().product()).map(|_| rng.i8(..)));
        let conv = Conv::new(filter).padding([side / 2; 2]).groups(groups);
        let w = Convolution::pack(Int8 { codes, scales: &floats(32, rng) }, conv).unwrap();
        let shape = Nhwc([1, 5, 6, channels]);
        let x = Vec::from_iter((0..shape.elements()).map(|_| rng.u8(..)));
        let mut y = vec![0.0; w.output_shape(shape).unwrap().elements()];
        w.conv(Affine::<u8>::per_tensor(0.02, 114).view(&x, shape), &mut y).unwrap();
        y
    };
    [(3, 3, 1), (300, 1, 1), (32, 3, 1), (32, 3, 32)].map(convolve).concat()
}
