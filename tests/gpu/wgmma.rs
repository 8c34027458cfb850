//! The `wgmma` family, on a GPU of compute capability 9.0 or on the emulator. `scaled.rs`
//! checks how it decodes and rounds weights.

use fastrand::Rng;
use nibblesmith::conv::{Conv, Nhwc};
use nibblesmith::gpu::{Element, Fused, Matmul, Target, Tensor};
use nibblesmith::internal::gpu::{convolution_of, forced, matmul_of, problem};
use nibblesmith_check::gpu::cuda::Cuda;
use nibblesmith_check::gpu::epilogues::Formula;
use nibblesmith_check::gpu::variants::{Check, Checker, Subject};
use nibblesmith_check::gpu::{Device, kernel};
use nibblesmith_check::inputs::{Fill, Inputs};
use nibblesmith_check::skip;
use nibblesmith_check::weights::{Weights, random_transform};
use nibblesmith_dsl::gpu::Contender;
use nibblesmith_dsl::gpu::Variant;
use nibblesmith_dsl::gpu::bound::Rounding;
use nibblesmith_dsl::ir::conv;
use nibblesmith_dsl::ir::matrix::Matrix;

use crate::formats::FORMATS;
use crate::suite::{Floats, Q4_0_NUMERICS, multiply, signature};

/// The tile that is quickest to emulate.
const SMALL: &str = "m8_p1_g1_s2_c1_k1";

fn open() -> Option<Cuda> {
    let device = crate::cuda::open()?;
    if device.target().get_compute_capability() != Some(90) {
        skip("wgmma needs compute capability 9.0");
        return None;
    }
    Some(device)
}

fn variant(input: Element, config: &str) -> Variant {
    format!("cuda-{input}_wgmma_{config}").parse().unwrap()
}

#[test]
fn a_transform_on_both_sides() {
    let Some(mut device) = open() else { return };
    let (signature, shape) = (signature(Q4_0_NUMERICS, "i8/32"), [128, 256]);
    let rng = &mut Rng::with_seed(0);
    let transform = random_transform(signature.mode(), shape, [128, 128], rng);
    let inputs =
        Inputs::of(&signature, 7, Matrix { transform, ..Matrix::new(shape) }, Fill::Random, rng);
    multiply(&mut device, inputs, variant(Element::F16, SMALL));
}

/// The emulator has four multiprocessors, so its blocks take several tasks each.
#[test]
fn tiles_clusters_and_splits() {
    let Some(mut device) = open() else { return };
    let q3_k = FORMATS.iter().find(|it| it.name == "q3_k").unwrap().numerics;
    for (numerics, input, config, shape) in [
        (Q4_0_NUMERICS, Element::F16, "m16_p2_g2_s8_c1_k3", [35, 270, 416]),
        (Q4_0_NUMERICS, Element::Bf16, "m256_p1_g2_s2_c2_k1", [259, 261, 160]),
        (q3_k, Element::Bf16, "m32_p1_g1_s3_c2_k2", [70, 260, 1280]),
    ] {
        let mut rng = Rng::with_seed(2);
        let inputs = Inputs::new(&signature(numerics, "f32"), shape, Fill::Random, &mut rng);
        multiply(&mut device, inputs, variant(input, config));
    }
}

#[test]
fn the_checks_of_verify_pass() {
    let Some(mut device) = open() else { return };
    // SAFETY: this context has one stream. A chain is captured, which events would spoil.
    unsafe { device.stream.context().disable_event_tracking() };
    let mut checker = Checker::new(&signature(Q4_0_NUMERICS, "i8/32"));
    let (variant, output) = (variant(Element::F16, "m8_p1_g1_s2_c1_k2"), Element::F16);
    for check in [Check::Ragged, Check::Epilogue(Formula::Accumulate), Check::Chain] {
        checker
            .check(&mut device, check, Subject { variant, output, shape: [5, 160, 160] })
            .unwrap();
    }
}

#[test]
fn empty_sizes() {
    let Some(mut device) = open() else { return };
    for shape in [[2, 3, 0], [0, 3, 32], [2, 0, 32]] {
        let numerics = signature(Q4_0_NUMERICS, "f32");
        let inputs = Inputs::new(&numerics, shape, Fill::Random, &mut Rng::with_seed(3));
        let y = multiply(&mut device, inputs, variant(Element::Bf16, SMALL));
        assert_eq!(y.values(), vec![0.0; shape[0] * shape[1]]);
    }
}

#[test]
fn it_is_a_candidate_only_on_hopper_for_16_bit_activations_and_never_the_default() {
    for capability in [80, 89, 90, 100, 120] {
        let target = Target::cuda().compute_capability(capability).shared_bytes(227 << 10);
        let matmul = Matmul::new::<Floats>(&target, [4096, 4096]).unwrap();
        for input in [Element::F32, Element::F16, Element::Bf16] {
            let is_offered = capability == 90 && input != Element::F32;
            for m in [1, 17, 4096] {
                let problem = problem(&matmul, m, input);
                assert_eq!(problem.default().rounding(), Rounding::OfMode);
                assert_eq!(problem.contender(Contender::Wgmma).is_some(), is_offered);
                for variant in problem.candidates() {
                    assert_eq!(variant.to_string().parse(), Ok(variant));
                }
            }
            // The derive has the body, so a lock file that is read at run time can choose it.
            let [x, y] = [(); 2].map(|()| Tensor::new((), input, 4096));
            let plan = forced(&matmul, variant(input, SMALL)).plan(&x, &Fused::none(), &y);
            assert_eq!(plan.is_ok(), is_offered);
        }
    }
}

#[test]
fn a_lock_file_chooses_it_for_matmuls_and_never_for_a_convolution() {
    let (numerics, chosen) = (signature(Q4_0_NUMERICS, "f32"), variant(Element::F16, SMALL));
    let entries = [numerics.fingerprint(), conv::fingerprint(&numerics)]
        .map(|fingerprint| format!("{fingerprint} 8x64x64 threads=1 {chosen}\n"));
    let lock = format!("version 1\ndevice sm_90 Hopper\n{}", entries.concat()).parse().unwrap();
    let (kernel, target) =
        (kernel(&numerics, lock), Target::cuda().compute_capability(90).named("sm_90", "Hopper"));
    let weights = Weights::repeating(&numerics, Matrix::new([64, 64]));

    let w = matmul_of(kernel.clone(), &target, &weights.matrix).unwrap();
    let (rows, none) = (&Tensor::new((), Element::F16, 8 * 64), &Fused::none());
    let each = Matmul::plan_each(rows, &[(&w, none, rows); 2]).unwrap();
    let gated = Matmul::plan_gated(rows, (&w, none), (&w, none), rows).unwrap();
    let plans = [vec![w.plan(rows, none, rows).unwrap()], each, gated].concat();
    assert_eq!(plans.iter().filter(|plan| plan.name().contains("wgmma")).count(), 5);

    let pointwise = Conv::new([64, 64, 1]);
    let (layer, _) =
        convolution_of(kernel, &target, &pointwise, &weights.matrix, &weights.records).unwrap();
    let plan = layer.plan(rows, Nhwc([1, 8, 64]), none, rows).unwrap();
    assert!(!plan.name().contains("wgmma"));
}
