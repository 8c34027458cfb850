//! Products of one launch, and kernels in the mode `i8` that take `x` as it is.

use fastrand::Rng;
use nibblesmith::formats::Q4_0;
use nibblesmith::gpu::{Element, Fused, Matmul, Plan, Target, Tensor};
use nibblesmith::internal::gpu::{forced, problem};
use nibblesmith_check::gpu::epilogues::Formula;
use nibblesmith_check::gpu::variants::{Check, Checker, Subject};
use nibblesmith_check::gpu::{Host, engines};
use nibblesmith_check::inputs::{Fill, Inputs};
use nibblesmith_check::seeds;
use nibblesmith_check::signatures::{random_computed, random_rich_signature};
use nibblesmith_check::weights::random_transform;
use nibblesmith_dsl::gpu::bound::{Expected, Rounding};
use nibblesmith_dsl::gpu::{ELEMENTS, Variant};
use nibblesmith_dsl::ir::matrix::Matrix;

use crate::cuda::open;
use crate::formats::FORMATS;
use crate::suite::{Floats, Q4_0_NUMERICS, check_numerics, multiply, signature};

const GEMV: &str = "matvec_direct_m2_p1_w4";
const MMA: &str = "mma_float_direct_m8_p2_w4_s2";

#[derive(nibblesmith::Kernel)]
#[kernel(weights = Q4_0, activations = i8, backends = cuda)]
struct Integers;

fn variant(input: Element, config: &str) -> Variant {
    format!("cuda-{input}_{config}").parse().unwrap()
}

fn format(name: &str) -> &'static str {
    FORMATS.iter().find(|it| it.name == name).unwrap().numerics
}

#[test]
fn each_type_and_kind_of_scheme() {
    let Some(mut device) = open() else { return };
    let (f32, f16, bf16) = (Element::F32, Element::F16, Element::Bf16);
    let odd = "block=12 bits=3 map=linear:-200 zero=0..1/4 scale=f16/12";
    let rows = "block=32 bits=3 map=rows scale=given/32 offset=given/32 repeats";
    let cases = [
        (format("q4_k"), "i8/256", bf16, GEMV),
        (format("q4_k"), "i8/256", f16, MMA),
        (format("q6_k"), "i8/512", f32, "matvec_direct_m1_p1_w8"),
        (format("iq2_xs"), "i8/256", f16, "matvec_float_direct_m1_p1_w4"),
        (format("iq3_s"), "i8/256", bf16, GEMV),
        (format("iq2_xs"), "f32", bf16, MMA),
        (odd, "i8/36", f16, GEMV),
        (odd, "i8/36", f32, MMA),
        (rows, "f32", f16, MMA),
        (
            "block=16 bits=4 map=linear:-8 zero=0..3/16 scale=f16/16",
            "i8/16",
            bf16,
            "mma_float_m8_p1_w4_s2_k2",
        ),
    ];
    for (seed, (numerics, mode, input, config)) in (0..).zip(cases) {
        let rng = &mut Rng::with_seed(seed);
        check_numerics(&mut device, &signature(numerics, mode), variant(input, config), rng);
    }
}

#[test]
#[ignore = "long"]
fn random_numerics() {
    let Some(mut device) = open() else { return };
    for seed in seeds(0..14) {
        let (rng, turn) = (&mut Rng::with_seed(seed), seed as usize);
        let signature = match seed % 2 {
            0 => random_rich_signature(seed as u32 / 2 % 8 + 1, rng),
            _ => random_computed(seed, rng),
        };
        let variant = variant(ELEMENTS[turn % 3], [GEMV, MMA][turn / 2 % 2]);
        check_numerics(&mut device, &signature, variant, rng);
    }
}

/// Those have strides that leave rows misaligned, a K that wraps the pipeline around, and a NaN.
#[test]
fn the_checks_of_verify_pass() {
    let Some(mut device) = open() else { return };
    // SAFETY: this context has one stream. A chain is captured, which events would spoil.
    unsafe { device.stream.context().disable_event_tracking() };
    let mut checker = Checker::new(&signature(Q4_0_NUMERICS, "i8/32"));
    for (input, config, check, shape) in [
        (Element::Bf16, "matvec_direct_m1_p4_w4", Check::Ragged, [1, 160, 2304]),
        (Element::F32, "mma_float_direct_m16_p4_w4_s3", Check::Ragged, [9, 160, 2304]),
        (Element::F16, "mma_scaled_direct_m16_p1_w8_s2", Check::Ragged, [9, 160, 2304]),
        (Element::F16, GEMV, Check::Chain, [2, 160, 160]),
        (Element::Bf16, MMA, Check::Epilogue(Formula::Accumulate), [5, 61, 160]),
    ] {
        let subject = Subject { variant: variant(input, config), output: input, shape };
        checker.check(&mut device, check, subject).unwrap();
    }
}

/// The seeds have several products, some with codebooks, a gated one, and gated experts.
#[test]
fn the_calls_of_engines() {
    let Some(mut device) = open() else { return };
    for (seed, config) in [(0, GEMV), (2, GEMV), (8, GEMV), (1, MMA), (3, MMA), (7, MMA)] {
        engines::check_forced(&mut device, seed, &|input| variant(input, config)).unwrap();
    }
}

#[test]
fn a_transform_takes_prepare_and_empty_sizes_give_zeros() {
    let Some(mut device) = open() else { return };
    let (signature, shape) = (signature(Q4_0_NUMERICS, "i8/32"), [128, 256]);
    let rng = &mut Rng::with_seed(0);
    for variant in [GEMV, MMA].map(|config| variant(Element::F16, config)) {
        let transform = random_transform(signature.mode(), shape, [128, 128], rng);
        let matrix = Matrix { transform, ..Matrix::new(shape) };
        multiply(&mut device, Inputs::of(&signature, 3, matrix, Fill::Random, rng), variant);
        for shape in [[2, 3, 0], [0, 3, 32], [2, 0, 32]] {
            let inputs = Inputs::new(&signature, shape, Fill::Random, rng);
            assert_eq!(
                multiply(&mut device, inputs, variant).values(),
                vec![0.0; shape[0] * shape[1]]
            );
        }
    }
}

/// All activations but the first of a row lie at or beside a tie between two codes.
#[test]
fn codes_beside_ties_are_the_cpus_at_any_scale() {
    let Some(mut device) = open() else { return };
    let (numerics, m) = (signature("block=32 bits=1 map=linear:0 scale=f16/32", "i8/32"), 200);
    let rng = &mut Rng::with_seed(1);
    let mut inputs = Inputs::new(&numerics, [m, 32, 32], Fill::Random, rng);
    for row in inputs.x.chunks_mut(32) {
        let peak = (1.0 + rng.f32()) * 2f32.powi(rng.i32(-80..80));
        let tie = |rng: &mut Rng| (rng.i32(-127..127) as f32 + 0.5) * (peak / 127.0);
        row.fill_with(|| f32::from_bits(tie(rng).to_bits() + rng.u32(..3) - 1));
        row[0] = peak;
    }
    // The reference multiplies the CPU's codes, and one that differed would be far outside its bound.
    multiply(&mut device, inputs, variant(Element::F32, GEMV));
}

#[test]
fn up_to_16_rows_a_contender_is_one_launch_without_scratch() {
    let matmul = Matmul::new::<Integers>(&Target::cuda(), [4096, 4096]).unwrap();
    let entries = |plans: &[Plan]| {
        Vec::from_iter(plans.iter().flat_map(|it| &it.dispatches).map(|it| it.entry))
    };
    for (m, input) in (1..=16).flat_map(|m| ELEMENTS.map(|input| (m, input))) {
        let (rows, none) = (&Tensor::new((), input, m * 4096), &Fused::none());
        let w = &forced(&matmul, problem(&matmul, m, input).contenders()[0]);
        for plans in [
            vec![w.plan(rows, none, rows).unwrap()],
            Matmul::plan_each(rows, &[(w, none, rows); 3]).unwrap(),
            Matmul::plan_gated(rows, (w, none), (w, none), rows).unwrap(),
        ] {
            assert_eq!((entries(&plans), plans[0].scratch_bytes), (vec!["multiply"], 0));
        }
        assert_eq!(entries(&[matmul.plan(rows, none, rows).unwrap()]), ["prepare", "multiply"]);
    }
}

#[test]
fn i8_has_every_variant_of_f32_and_its_default_from_nine_rows_of_16_bits() {
    let target = Target::cuda().compute_capability(90).shared_bytes(227 << 10);
    let integers = Matmul::new::<Integers>(&target, [4096, 4096]).unwrap();
    let floats = Matmul::new::<Floats>(&target, [4096, 4096]).unwrap();
    for m in [1, 2, 8, 9, 64, 1000] {
        for input in ELEMENTS {
            let [own, others] = [&integers, &floats].map(|it| problem(it, m, input).candidates());
            let is_twin = |own: Variant, other: Variant| {
                own.rounding() != Rounding::OfMode
                    && own.to_string().replace("float_", "") == other.to_string()
            };
            for other in &others {
                assert!(own.iter().any(|own| is_twin(*own, *other)), "{other}");
            }
            assert_eq!(is_twin(own[0], others[0]), m > 8 && input != Element::F32, "{}", own[0]);
        }
    }
}

/// Convolutions and joint launches are checked against both arithmetics at once.
#[test]
fn the_bound_for_either_arithmetic_admits_both_and_nothing_beyond() {
    let codes = Expected { value: 10.0, tolerance: 0.25 };
    let either = codes.or(Expected { value: 11.0, tolerance: 0.125 });
    let admitted = [9.7, 9.75, 11.125, 11.3, f32::NAN].map(|y| either.admits(y, Element::F32));
    assert_eq!(admitted, [false, true, true, false, false]);
}

/// Stored winners have these names, from before `i8` could take `x` as it is.
#[test]
fn a_name_without_a_feed_still_quantizes_x_in_a_launch_of_its_own() {
    let matmul = Matmul::new::<Integers>(&Target::cuda(), [4096, 4096]).unwrap();
    let rows = Tensor::new((), Element::F16, 64 * 4096);
    for config in ["matvec_m4_p2_w16", "mma_m64_p2_w4_s3_k2"] {
        let variant = variant(Element::F16, config);
        assert_eq!(variant.to_string(), format!("cuda-f16_{config}"));
        let plan = forced(&matmul, variant).plan(&rows, &Fused::none(), &rows).unwrap();
        assert!(plan.source().contains("#define TAKES_FLOATS 0"));
        assert_eq!((variant.rounding(), plan.dispatches[0].entry), (Rounding::OfMode, "prepare"));
    }
}

#[test]
fn i8_on_floats_gives_the_bits_of_f32() {
    let Some(mut device) = open() else { return };
    let [integers, floats] =
        [("i8/32", "mma_float"), ("f32", "mma")].map(|(mode, family)| -> Host {
            let inputs = Inputs::new(
                &signature(Q4_0_NUMERICS, mode),
                [9, 20, 416],
                Fill::Random,
                &mut Rng::with_seed(2),
            );
            multiply(
                &mut device,
                inputs,
                variant(Element::F16, &format!("{family}_m16_p1_w4_s3_k1")),
            )
        });
    assert_eq!(integers.buffer, floats.buffer);
}
