//! What the shared suite leaves to chance.

use std::process::Command;

use fastrand::Rng;
use nibblesmith::gpu::Element::{Bf16, F16, F32};
use nibblesmith::gpu::{Fused, Target, Tensor};
use nibblesmith::internal::gpu::description;
use nibblesmith::{Epilogue, bf16, f16};
use nibblesmith_check::gpu::matmul::Case;
use nibblesmith_check::gpu::{Device, Fuse, Host};
use nibblesmith_check::inputs::{Fill, Inputs};
use nibblesmith_check::signatures::random_signature;
use nibblesmith_check::skip;
use nibblesmith_check::weights::shuffled_columns;
use nibblesmith_dsl::gpu::layout::Layout;
use nibblesmith_dsl::gpu::{Backend, Problem};
use nibblesmith_dsl::ir::matrix::Matrix;

use super::{adapter, open, open_plain};
use crate::suite::{Floats, Q4_0_NUMERICS, check, prepare, signature, uniform};

fn check_variant(device: &mut impl Device, numerics: &str, mode: &str, variant: &str) {
    let mut rng = Rng::with_seed(1);
    let shape = if !variant.starts_with("tiled") { [9, 35, 2208] } else { [131, 133, 416] };
    let inputs = Inputs::new(&signature(numerics, mode), shape, Fill::Random, &mut rng);
    let mut case = prepare(device, inputs, F16);
    case.packed.force(format!("wgsl-f16_{variant}").parse().unwrap());
    check(device, &case, F32);
}

#[test]
fn the_least_and_the_greatest_tile_of_each_kernel() {
    let Some(mut gpu) = open() else { return };
    for (mode, variant) in [
        ("f32", "matvec_m1_p1_v2_t64_k3"),
        ("i8/32", "matvec_m8_p2_v2_t256_k1"),
        ("i8/32", "tiled_m8_n32_r2_c2_d128_k1"),
        ("f32", "tiled_m128_n128_r8_c8_d16_k2"),
    ] {
        check_variant(&mut gpu, Q4_0_NUMERICS, mode, variant);
    }
}

#[test]
fn fused_tiles_need_one_dispatch_unless_columns_are_gathered() {
    for mut gpu in [open(), open_plain()].into_iter().flatten() {
        check_fused(&mut gpu);
    }
}

/// A browser also checks that every thread reaches each barrier.
#[test]
#[ignore = "long"]
fn fused_tiles_in_a_browser() {
    let Some(mut browser) = crate::browser::open() else { return };
    check_fused(&mut browser);
}

/// K is more than one pass, and ends inside a team's step.
fn check_fused(device: &mut impl Device) {
    let q6_k = "block=256 bits=6 map=linear:-32 scale=f16/256*-128..127/16";
    for (numerics, mode, k, tile, gathers) in [
        (Q4_0_NUMERICS, "i8/32", 2208, "p2_v8_t256", false),
        (q6_k, "i8/256", 1280, "p4_v4_t256", false),
        (Q4_0_NUMERICS, "f32", 1184, "p2_v8_t128", false),
        (Q4_0_NUMERICS, "i8/32", 1184, "p1_v4_t256", true),
    ] {
        let (signature, rng) = (signature(numerics, mode), &mut Rng::with_seed(1));
        let columns = gathers.then(|| shuffled_columns(k, 32, rng));
        let matrix = Matrix { columns, ..Matrix::new([75, k]) };
        let inputs = Inputs::of(&signature, 2, matrix, Fill::Random, rng);
        let mut case = Case { gap: 3, ..prepare(device, inputs, F16) };
        case.packed.force(format!("wgsl-f16_fused_m1_{tile}_k1").parse().unwrap());
        let [x, y] = [k, 75].map(|len| Tensor::new((), F16, len));
        let plan = case.packed.matmul.plan(&x, &Fused::none(), &y).unwrap();
        assert_eq!(plan.dispatches.len(), 1 + usize::from(gathers));
        check(device, &case, F32);
    }
}

#[test]
fn a_second_subgroup_size() {
    const WIDTH: &str = "LP_NATIVE_VECTOR_WIDTH";
    let Some(info) = adapter().map(|adapter| adapter.get_info()) else { return };
    if !info.name.contains("llvmpipe") {
        return skip("only lavapipe's subgroup size can be chosen");
    }
    if std::env::var(WIDTH).is_ok_and(|width| width == "128") {
        let mut gpu = open().unwrap();
        assert!(
            info.subgroup_max_size == 4 && description(gpu.target()).features.subgroups.is_some()
        );
        return check_variant(&mut gpu, Q4_0_NUMERICS, "i8/32", "matvec_m2_p1_v2_t128_k1");
    }
    let mut child = Command::new(std::env::current_exe().unwrap());
    child.args(["--exact", "wgsl::kernels::a_second_subgroup_size"]);
    // Mesa's cache ignores the width.
    let output = child.env(WIDTH, "128").env("MESA_SHADER_CACHE_DISABLE", "true").output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(text.contains("ok. 1 passed"), "{text}");
}

#[test]
fn padding_stays_finite_beside_a_level_that_is_not() {
    let Some(mut gpu) = open() else { return };
    let levels = ["0.5", "inf"].repeat(16).join(",");
    let numerics = signature(&format!("block=4 bits=5 map=floats:{levels} scale=f16/4"), "f32");
    for m in [1, 9] {
        let mut rng = Rng::with_seed(1);
        let inputs = Inputs::new(&numerics, [m, 64, 4], Fill::Random, &mut rng);
        let case = prepare(&gpu, inputs, F32);
        assert!(case.reference.sums.iter().any(|expected| expected.value.is_finite()));
        check(&mut gpu, &case, F32);
    }
}

#[test]
fn activations_beside_a_tie_get_the_codes_of_the_cpu() {
    let Some(mut gpu) = open() else { return };
    let mut rng = Rng::with_seed(1);
    let mut inputs =
        Inputs::new(&signature(Q4_0_NUMERICS, "i8/32"), [512, 3, 32], Fill::Extreme, &mut rng);
    for group in inputs.x.chunks_mut(32) {
        let peak = (1.0 + rng.f32()) * 2f32.powi(rng.i32(-95..100));
        for x in group.iter_mut() {
            let tie = (f32::from(rng.i8(-127..127)) + 0.5) * (peak / 127.0);
            *x = f32::from_bits(tie.to_bits().wrapping_add_signed(rng.i32(-2..=2)));
        }
        group[0] = peak;
    }
    // One wrong code is over ten times the bound.
    let mut case = prepare(&gpu, inputs, F32);
    case.packed.force("wgsl-f32_matvec_m1_p1_v2_t64_k1".parse().unwrap());
    check(&mut gpu, &case, F32);
}

/// This epilogue only selects, since arithmetic may flush subnormals.
#[derive(Epilogue)]
#[epilogue(min(values[n], exp(acc + 100)))]
struct Copied<'a> {
    values: &'a [f32],
}

struct FuseCopied;

impl Fuse for FuseCopied {
    fn fuse<B: Clone>(&self, operands: &[Tensor<B>]) -> Fused<B> {
        Copied::on_gpu(operands[0].clone())
    }
}

#[test]
fn conversions_of_16_bit_floats_are_exact() {
    let halves = (0..=u16::MAX).map(|bits| f32::from(f16::from_bits(bits)));
    let halves = halves.chain((0..=u16::MAX).step_by(7).map(|bits| bf16::from_bits(bits).into()));
    let halves: Vec<f32> = halves.collect();
    // Each value, and the tie above it, which rounds to even or overflows.
    let ties = halves.windows(2).map(|pair| pair[0] / 2.0 + pair[1] / 2.0);
    let bf16_ties = halves.iter().step_by(5).map(|value| f32::from_bits(value.to_bits() | 0x8000));
    let values: Vec<f32> =
        halves.iter().copied().chain(ties).chain(bf16_ties).chain([65520.0]).collect();
    for mut gpu in [open(), open_plain()].into_iter().flatten() {
        // With no K, the epilogue is all that runs.
        let weights = uniform::<Floats>(&gpu, &[], &[], [values.len(), 0]);
        let x = Host::new(&[], F32);
        for (from, to) in [(F32, F16), (F32, Bf16), (F16, F32), (Bf16, F32)] {
            let source = Host::new(&values, from);
            let expected = Host::new(&source.values(), to);
            let y = Host { buffer: vec![0x5a; expected.buffer.len()], ..expected };
            let y = weights.multiply(&mut gpu, &[x.clone(), source], &FuseCopied, y).unwrap();
            for (got, expected) in y.values().into_iter().zip(expected.values()) {
                let same = nibblesmith_dsl::ir::reference::same(got, expected);
                assert!(same, "from {from} to {to}: {got:e} is not {expected:e}");
            }
        }
    }
}

#[test]
fn every_default_is_legal_and_compiled_and_every_candidate_reads_back() {
    let target = Target::wgsl();
    for seed in 0..64 {
        let layout = Layout::new(&random_signature(seed as u32 % 8 + 1, &mut Rng::with_seed(seed)));
        let (bodies, target) = (Backend::Wgsl.default_bodies(&layout), description(&target));
        for m in [0, 1, 2, 8, 9, 17, 33, 4096] {
            let problem = Problem { layout: &layout, target, input: F16, shape: [m, 4096, 4096] };
            let candidates = problem.candidates();
            assert!(problem.allows(candidates[0]) && bodies.contains(&candidates[0].config.body()));
            assert!((2..150).contains(&candidates.len()), "{} for m = {m}", candidates.len());
            assert!(candidates.iter().all(|variant| variant.to_string().parse() == Ok(*variant)));
        }
    }
}
