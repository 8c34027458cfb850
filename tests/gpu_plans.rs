//! Plans, with no device and no GPU crate.

#[path = "common/formats.rs"]
mod formats;

use nibblesmith::formats::{Q4_0, Q8_0};
use nibblesmith::gpu::{Element, Fused, Matmul, Plan, Resource, Target, Tensor};
use nibblesmith::{Epilogue, Kernel, Result, use_lock};
use nibblesmith_dsl::gpu::layout::Layout;
use nibblesmith_dsl::gpu::{ELEMENTS, Variant};

#[derive(Kernel)]
#[kernel(weights = Q4_0, activations = i8, backends = [wgsl, cuda])]
struct Linear;

#[derive(Kernel)]
#[kernel(weights = Q8_0, backends = [cuda])]
struct OnlyCuda;

#[derive(Epilogue)]
#[epilogue(acc * scale + bias[n])]
struct Bias<'a> {
    scale: f32,
    bias: &'a [f32],
}

fn tensor(len: usize) -> Tensor<()> {
    Tensor::new((), Element::F16, len)
}

fn plan(target: &Target, [m, n, k]: [usize; 3]) -> Result<Plan> {
    Matmul::new::<Linear>(target, [n, k])?.plan(&tensor(m * k), &Fused::none(), &tensor(m * n))
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T>, message: &str) {
    let error = result.unwrap_err().to_string();
    assert!(error.contains(message), "{error}");
}

#[test]
fn a_missing_back_end_is_named() {
    assert_refused(Linear::pack(&[0; 18], [1, 32]), "`Linear` has no cpu kernels; add `cpu`");
    assert_refused(
        Matmul::new::<OnlyCuda>(&Target::wgsl(), [1, 32]),
        "`OnlyCuda` has no wgsl kernels",
    );
}

#[test]
fn wrong_sizes_are_refused_with_their_numbers() {
    for target in [Target::cuda(), Target::wgsl()] {
        assert_refused(Matmul::new::<Linear>(&target, [4, 48]), "k = 48 is not a multiple");
        assert_refused(
            Matmul::new::<Linear>(&target, [usize::MAX, 32]),
            "GPU kernels take at most",
        );
        let matmul = Matmul::new::<Linear>(&target, [4, 64]).unwrap();
        let none = &Fused::none();
        assert_refused(matmul.pack(&[0; 143]), "takes 144 bytes, but 143 were given");
        assert_refused(matmul.plan(&tensor(65), none, &tensor(4)), "x has 65 values");
        assert_refused(matmul.plan(&tensor(128), none, &tensor(7)), "y has 7 values");
        assert_refused(matmul.plan(&tensor(128).strided(2, 65), none, &tensor(8)), "need 129");
        assert_refused(matmul.plan_dequantize(&tensor(255)), "n = 4 rows of k = 64 are 256");
        let short = Bias::on_gpu(1.0, tensor(3));
        assert_refused(matmul.plan(&tensor(64), &short, &tensor(4)), "`bias` has 3 values");
        let strided = Bias::on_gpu(1.0, tensor(4).strided(1, 4));
        assert_refused(matmul.plan(&tensor(64), &strided, &tensor(4)), "`bias` has a stride");
    }
}

#[test]
fn scalars_and_sizes_do_not_change_the_source() {
    for target in [Target::cuda(), Target::wgsl()] {
        let plan = |scale, n, output| {
            let (matmul, bias) =
                (Matmul::new::<Linear>(&target, [n, 64]).unwrap(), Bias::on_gpu(scale, tensor(n)));
            matmul.plan(&tensor(64), &bias, &Tensor::new((), output, n)).unwrap()
        };
        let (first, second) = (plan(0.5, 40, Element::F16), plan(3.0, 48, Element::F16));
        assert_eq!((first.name(), first.source()), (second.name(), second.source()));
        assert!(second.dispatches.last().unwrap().parameters.contains(&3f32.to_bits()));
        assert_ne!(first.name(), plan(0.5, 40, Element::F32).name());
    }
}

#[test]
fn many_rows_take_bounded_scratch() {
    let plan = plan(&Target::cuda(), [100_000, 4096, 4096]).unwrap();
    assert!(plan.scratch_bytes <= 64 << 20 && plan.dispatches.len() > 2);
    let batches = plan.dispatches.iter().filter(|dispatch| dispatch.entry == "multiply");
    assert_eq!(batches.map(|dispatch| dispatch.parameters[0]).sum::<u32>(), 100_000);
    let mut bindings = plan.dispatches.iter().flat_map(|dispatch| &dispatch.bindings);
    assert!(bindings.all(
        |binding| binding.resource != Resource::Scratch || binding.bytes <= plan.scratch_bytes
    ));
}

#[test]
fn packed_weights_are_little_larger_than_the_file() {
    for format in formats::FORMATS {
        let layout = Layout::new(&format!("{} activations=f32", format.numerics).parse().unwrap());
        let limit = match format.name {
            "tq1_0" => 1.26, // Two bits for a digit that the file keeps in 1.6.
            "q4_0" | "q8_0" | "q4_k" | "q6_k" | "iq4_nl" => 1.05,
            _ => 1.1,
        };
        for k in [576, 4096, 14336].into_iter().filter(|k: &usize| k.is_multiple_of(format.block)) {
            let file = 16 * k / format.block * format.block_bytes;
            let ratio = layout.panel_bytes(k) as f64 / file as f64;
            assert!(
                ratio <= limit + if k < 1024 { 0.06 } else { 0.0 },
                "{}, k = {k}: {ratio}",
                format.name
            );
        }
    }
}

#[test]
fn every_default_is_legal_and_every_name_reads_back() {
    let targets = [Target::cuda(), Target::cuda().shared_bytes(0), Target::wgsl()];
    for (target, input) in targets.iter().flat_map(|target| ELEMENTS.map(|input| (target, input))) {
        let matmul = Matmul::new::<Linear>(target, [1000, 4096]).unwrap();
        for m in [0, 1, 2, 3, 5, 16, 17, 64, 1000] {
            let problem = nibblesmith::internal::gpu::problem(&matmul, m, input);
            for variant in problem.candidates() {
                assert!(problem.allows(variant), "{variant}");
                assert_eq!(variant.to_string().parse::<Variant>(), Ok(variant));
            }
        }
    }
}

#[test]
fn a_lock_file_picks_legal_variants_of_this_device_type_and_size() {
    let (folder, fingerprint) =
        (tempfile::tempdir().unwrap(), Linear::spec().signature().fingerprint());
    let entries = [
        "1x512x512 threads=1 cuda-f16_matvec_m1_p2_w8",
        "12x512x512 threads=1 cuda-f16_mma_m16_p2_w8_s2_k2",
        "16x512x512 threads=1 cuda-f16_mma_m16_p2_w8_s3_k2",
        "32x512x512 threads=1 cuda-f16_mma_m32_p0_w4_s2_k1",
        "32x512x512 threads=1 cuda-f16_mma_m32_p1_w4_s2_k0",
        "64x512x512 threads=1 cuda-f16_mma_m64_p2_w8_s6_k1",
    ];
    let entries: String = entries.iter().map(|entry| format!("{fingerprint} {entry}\n")).collect();
    let path = folder.path().join("tuned.lock");
    std::fs::write(&path, format!("version 1\ndevice sm_90 Some GPU\n{entries}")).unwrap();
    let ours = Target::cuda().named("sm_90", "Another GPU");
    let untuned = Matmul::new::<Linear>(&ours, [512, 512]).unwrap();
    use_lock(&path).unwrap();

    let variant =
        |target: &Target, n, m, x| Matmul::new::<Linear>(target, [n, 512]).unwrap().variant(m, x);
    assert_eq!(variant(&ours, 600, 1, Element::F16), "cuda-f16_matvec_m1_p2_w8");
    assert_eq!(variant(&ours, 512, 9, Element::F16), "cuda-f16_mma_m16_p2_w8_s2_k2");
    assert_eq!(variant(&ours, 512, 16, Element::F16), "cuda-f16_mma_m16_p2_w8_s3_k2");
    // Nonsense, too much shared memory, and another M.
    for m in [32, 64, 2] {
        assert_eq!(variant(&ours, 512, m, Element::F16), untuned.variant(m, Element::F16));
    }
    assert_eq!(variant(&ours, 512, 1, Element::F32), untuned.variant(1, Element::F32));
    let foreign = Target::cuda().named("sm_80", "Some GPU");
    for other in [variant(&ours, 5000, 1, Element::F16), variant(&foreign, 512, 1, Element::F16)] {
        assert_ne!(other, "cuda-f16_matvec_m1_p2_w8");
    }
}
