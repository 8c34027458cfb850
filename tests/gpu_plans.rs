//! Plans, with no device.

#[path = "common/formats.rs"]
mod formats;

use nibblesmith::affine::{Affine, Convention};
use nibblesmith::conv::{Conv, Nchw, Nhwc};
use nibblesmith::formats::{Int8, Q4_0, Q8_0};
use nibblesmith::gpu::{Convolution, Element, Fused, Matmul, Plan, Resource, Target, Tensor};
use nibblesmith::{Epilogue, Kernel, Result, use_lock};
use nibblesmith_dsl::gpu::layout::Layout;
use nibblesmith_dsl::gpu::{ELEMENTS, Variant};
use nibblesmith_dsl::ir::matrix::Matrix;
use nibblesmith_dsl::ir::numerics::FloatFormat;

#[derive(Kernel)]
#[kernel(weights = Q4_0, activations = i8, backends = [wgsl, cuda])]
struct Linear;

#[derive(Kernel)]
#[kernel(weights = Q8_0, backends = [cuda])]
struct OnlyCuda;

#[derive(Kernel)]
#[kernel(op = conv, weights = Int8, activations = quantized, backends = [wgsl, cuda])]
struct Convolve;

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

/// A convolution of 3 x 3 taps, which keeps an image's size.
fn convolution(target: &Target, [outputs, inputs, groups]: [usize; 3]) -> Result<Convolution> {
    let weights = Int8 { codes: &vec![0; outputs * inputs * 9], scales: &[1.0] };
    let conv = Conv::new([outputs, inputs, 3, 3]).padding([1, 1]).groups(groups);
    Ok(Convolution::with_weights::<Convolve>(target, weights, conv)?.0)
}

fn codes(len: usize) -> Tensor<()> {
    Tensor::new((), Element::U8, len).quantized(&Affine::<u8>::per_tensor(0.5, 3)).unwrap()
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
fn nothing_about_a_tensor_is_ignored() {
    let (affine, none) = (Affine::<u8>::per_tensor(0.5, 3), &Fused::none());
    assert_refused(tensor(1).quantized(&affine), "holds f16, but its `Affine` is for u8");
    let bytes = |len| Tensor::new((), Element::U8, len);
    assert_refused(bytes(1).quantized(&Affine::<u8>::per_tensor(0.0, 0)), "scale 0 is 0");
    let matmul = Matmul::new::<Linear>(&Target::cuda(), [4, 64]).unwrap();
    assert_refused(matmul.plan(&bytes(64), none, &tensor(4)), "x holds u8, but must");
    assert_refused(matmul.plan(&tensor(64), none, &bytes(4)), "y holds u8, but must");
    assert_refused(
        matmul.plan(&codes(64), none, &tensor(4)),
        "`activations = quantized`, not `i8`",
    );
    let old = Bias::on_gpu(1.0, codes(4).previously(&affine).unwrap());
    assert_refused(matmul.plan(&tensor(64), &old, &tensor(4)), "`bias` has a previous `Affine`");
    let unread = codes(4).previously(&affine).unwrap();
    assert_refused(matmul.plan(&tensor(64), none, &unread), "no epilogue reads it");
    assert_refused(matmul.plan_dequantize(&codes(256)), "y cannot have an `Affine`");
    let strided = affine.plan_quantize(&Target::cuda(), &tensor(4).strided(2, 2), &[4], None);
    assert_refused(strided, "the tensor of values has a stride");
}

#[test]
fn quantized_kernels_refuse_the_weights_that_the_cpu_refuses_in_its_words() {
    use nibblesmith::conv::ConvKernel;

    #[derive(Kernel)]
    #[kernel(weights = Q8_0, activations = quantized, backends = [cpu, cuda])]
    struct Blocks;

    #[derive(Kernel)]
    #[kernel(weights = Int8, activations = quantized, backends = [cpu, cuda])]
    struct Rows;

    #[derive(Kernel)]
    #[kernel(op = conv, weights = Q8_0, activations = quantized, backends = [cpu, cuda])]
    struct Filters;

    fn error<T>(result: Result<T>) -> Option<String> {
        result.err().map(|error| error.to_string())
    }
    let target = &Target::cuda();
    let block = |scale| [&nibblesmith::f16::from_f32(scale).to_le_bytes()[..], &[127; 32]].concat();
    for (scales, is_valid) in [
        (vec![-0.5; 2], true),
        (vec![0.0; 2], true),
        (vec![0.5, 0.25], false),
        (vec![f32::NAN; 2], false),
        (vec![f32::INFINITY; 2], false),
        (vec![1.0; 2100], false),
    ] {
        let bytes = &Vec::from_iter(scales.iter().copied().flat_map(block))[..];
        let shape @ [_, k] = [1, 32 * scales.len()];
        let refusal = error(Blocks::pack(bytes, shape));
        assert_eq!(refusal.is_none(), is_valid, "{refusal:?}");
        assert_eq!(error(Matmul::with_weights::<Blocks>(target, bytes, shape)), refusal);
        assert_eq!(error(Matmul::new::<Blocks>(target, shape).unwrap().pack(bytes)), refusal);

        let conv = || Conv::new([1, k, 1]);
        let refusal = error(Filters::pack(bytes, conv()));
        assert_eq!(refusal.is_none(), is_valid, "{refusal:?}");
        assert_eq!(error(Convolution::with_weights::<Filters>(target, bytes, conv())), refusal);
    }
    let weights = || Int8 { codes: &[1; 6], scales: &[1.0, f32::NAN] };
    assert_refused(Rows::pack(weights(), [2, 3]), "the scale of row 1 is NaN");
    let packed = Matmul::with_weights::<Rows>(target, weights(), [2, 3]);
    assert_refused(packed, "the scale of row 1 is NaN");
}

#[test]
fn a_scale_that_results_cannot_be_quantized_with_is_refused_only_for_y() {
    let affine = Affine::<u8>::per_tensor(1e-40, 0).convention(Convention::TORCH);
    assert_refused(affine.quantize(&[0f32], &[1], &mut [0]), "reciprocal");
    let tiny = |len| Tensor::new((), Element::U8, len).quantized(&affine).unwrap();
    let conv = convolution(&Target::cuda(), [1, 1, 1]).unwrap();
    let plan = |x, y| conv.plan(&x, Nchw([1, 1, 2, 2]), &Fused::none(), &y);
    plan(tiny(4), codes(4)).unwrap();
    assert_refused(plan(codes(4), tiny(4)), "`Affine` of y: the scale 1e-40 has no reciprocal");
}

#[test]
fn a_wrong_convolution_is_refused_with_its_numbers() {
    for target in [Target::cuda(), Target::wgsl()] {
        let (conv, none) = (convolution(&target, [4, 2, 1]).unwrap(), &Fused::none());
        let plan =
            |x: Tensor<()>, shape: [usize; 4], y| conv.plan(&x, Nchw(shape), none, &codes(y));
        assert_refused(
            plan(codes(49), [1, 2, 5, 5], 100),
            "x has 49 values, but its shape [1, 2, 5, 5] has 50",
        );
        assert_refused(
            plan(codes(50), [1, 2, 5, 5], 99),
            "the output's shape [1, 4, 5, 5] has 100",
        );
        assert_refused(
            plan(codes(75), [1, 3, 5, 5], 100),
            "has 3 channels, but the weights need 2",
        );
        assert_refused(plan(codes(50).strided(1, 50), [1, 2, 5, 5], 100), "x has a stride");
        assert_refused(
            plan(codes(1 << 30), [1, 2, 1, 1 << 29], 1 << 31),
            "an output image is 2147483648",
        );
        assert!(plan(codes(0), [0, 2, 5, 5], 0).unwrap().dispatches.is_empty());
    }
    let small = Target::wgsl().binding_bytes(4096);
    assert_refused(
        convolution(&small, [128, 2, 1]),
        "take 4608 bytes, but the device binds at most 4096",
    );
    let conv = convolution(&small, [4, 2, 1]).unwrap();
    let plan = conv.plan(&codes(2 << 10), Nhwc([1, 32, 32, 2]), &Fused::none(), &tensor(4 << 10));
    assert_refused(plan, "an image of y needs a binding of 8448 bytes");
}

#[test]
fn a_convolution_of_large_images_takes_bounded_scratch_and_bindings() {
    let (shape, len) = (Nhwc([5, 1080, 1920, 32]), 5 * 1080 * 1920 * 32);
    for target in [Target::cuda(), Target::wgsl()] {
        for sizes in [[32, 32, 1], [32, 4, 8], [32, 1, 32]] {
            let conv = convolution(&target, sizes).unwrap();
            let plan = conv.plan(&codes(len), shape, &Fused::none(), &codes(len)).unwrap();
            assert!(plan.scratch_bytes <= 17 << 20, "{}", plan.scratch_bytes);
            assert_eq!(
                conv.variant(shape, Element::U8).unwrap().to_string() == "depthwise",
                sizes[1] == 1
            );
            for dispatch in plan.dispatches.iter().filter(|_| target == Target::wgsl()) {
                assert!(dispatch.grid.iter().all(|size| (1..=65535).contains(size)));
                assert!(dispatch.bindings.iter().all(|binding| binding.bytes <= 128 << 20));
            }
        }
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
fn run_time_groups_are_little_larger_than_their_tensors() {
    use FloatFormat::{F16, F32};
    for (bits, format) in [2, 3, 4, 8].into_iter().flat_map(|bits| [(bits, F16), (bits, F32)]) {
        let float = 8 * format.bytes();
        // What each group has beside its scale, and the bits that a file spends on it.
        let integer = format!("zero=0..{}/32", (1 << bits) - 1);
        for (zero, zero_bits) in [(&integer[..], bits), ("float_zero=given/32", float)] {
            let numerics =
                format!("block=32 bits={bits} map=linear:0 {zero} scale=given/32 repeats");
            let signature = format!("{numerics} activations=f32").parse().unwrap();
            for group in [32, 64, 128, 256, 4096] {
                let repeat = group.min(1024) / 32;
                let matrix = Matrix { repeat, formats: [format; 3], ..Matrix::new([16, 4096]) };
                let file = 16 * (4096 * bits + 4096 / group * (float + zero_bits)) / 8;
                let ratio = Layout::of(&signature, &matrix).panel_bytes(4096) as f64 / file as f64;
                let limit = if format == F32 && group > 128 { 1.125 } else { 1.1 };
                assert!(ratio <= limit, "{numerics}, {format:?} for {group}: {ratio}");
            }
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
fn a_target_runs_only_the_families_that_its_compute_capability_allows() {
    use nibblesmith::internal::gpu::{description, problem};

    assert_eq!(Target::cuda().get_compute_capability(), Some(80));
    assert_eq!(Target::cuda().compute_capability(90).get_compute_capability(), Some(90));
    assert_eq!(Target::wgsl().compute_capability(90).get_compute_capability(), None);

    let turing = Target::cuda().compute_capability(75);
    let message = "compute capability 7.5, and these kernels need 8.0";
    assert_refused(plan(&turing, [1, 16, 32]), message);
    assert_refused(convolution(&turing, [4, 1, 4]), message);
    let affine = Affine::<u8>::per_tensor(0.5, 3);
    assert_refused(affine.plan_quantize(&turing, &tensor(4), &[4], None), message);

    let targets = [Target::cuda().compute_capability(120), Target::wgsl(), turing];
    for own in &targets[..2] {
        let matmul = Matmul::new::<Linear>(own, [64, 64]).unwrap();
        for variant in problem(&matmul, 4, Element::F16).candidates() {
            for target in &targets {
                let runs = variant.config.family().runs_on(description(target));
                assert_eq!(runs, target == own, "{variant} on {target:?}");
            }
        }
    }
}

/// A struct and its words come from one table, whose alignments must be the language's own.
#[test]
fn wgsl_lays_parameters_out_as_plans_do() {
    let (target, bias) = (&Target::wgsl(), Bias::on_gpu(0.125, codes(4)));
    let convolve = |sizes| {
        convolution(target, sizes).unwrap().plan(
            &codes(100),
            Nchw([1, 4, 5, 5]),
            &bias,
            &codes(100),
        )
    };
    let matmul =
        Matmul::new::<Linear>(target, [4, 64]).unwrap().plan(&tensor(64), &bias, &tensor(4));
    let affine = Affine::<u8>::per_tensor(0.5, 3).plan_quantize(target, &tensor(7), &[7], None);
    let scale = ("scalar0", 0.125f32.to_bits());
    for (plan, (name, value)) in [
        (matmul, scale),
        (convolve([4, 4, 1]), scale),
        (convolve([4, 1, 4]), scale),
        (affine, ("axes", 7)),
    ] {
        let plan = plan.unwrap();
        let module = wgpu::naga::front::wgsl::parse_str(plan.source()).unwrap();
        let found = module.types.iter().find(|(_, it)| it.name.as_deref() == Some("Parameters"));
        let wgpu::naga::TypeInner::Struct { members, span } = &found.unwrap().1.inner else {
            panic!("`Parameters` is no struct");
        };
        let member = members.iter().find(|member| member.name.as_deref() == Some(name)).unwrap();
        let words = &plan.dispatches.last().unwrap().parameters;
        assert_eq!(words[member.offset as usize / 4], value, "{}", plan.name());
        assert_eq!(4 * words.len(), span.next_multiple_of(16) as usize, "{}", plan.name());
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
    let conv = nibblesmith_dsl::ir::conv::fingerprint(
        <Convolve as nibblesmith::conv::ConvKernel>::specs()[0].signature(),
    );
    let entries = format!("{entries}{conv} 25x4x18 threads=1 cuda-u8_imma_m64_n64_s3\n");
    let path = folder.path().join("tuned.lock");
    std::fs::write(&path, format!("version 1\ndevice sm_90 Some GPU\n{entries}")).unwrap();
    let ours = Target::cuda().named("sm_90", "Another GPU");
    let untuned = Matmul::new::<Linear>(&ours, [512, 512]).unwrap();
    use_lock(&path).unwrap();

    let variant =
        |target: &Target, n, m, x| Matmul::new::<Linear>(target, [n, 512]).unwrap().variant(m, x);
    assert!(variant(&ours, 600, 1, Element::F16).is_tuned());
    assert_eq!(variant(&ours, 600, 1, Element::F16).to_string(), "cuda-f16_matvec_m1_p2_w8");
    assert_eq!(variant(&ours, 512, 9, Element::F16).to_string(), "cuda-f16_mma_m16_p2_w8_s2_k2");
    assert_eq!(variant(&ours, 512, 16, Element::F16).to_string(), "cuda-f16_mma_m16_p2_w8_s3_k2");
    let tuned = convolution(&ours, [8, 2, 2]).unwrap().variant(Nchw([1, 4, 5, 5]), Element::I8);
    assert_eq!(tuned.unwrap().to_string(), "cuda-u8_imma_m64_n64_s3");
    // Nonsense, too much shared memory, and another M.
    for m in [32, 64, 2] {
        assert_eq!(variant(&ours, 512, m, Element::F16), untuned.variant(m, Element::F16));
    }
    assert_eq!(variant(&ours, 512, 1, Element::F32), untuned.variant(1, Element::F32));
    let foreign = Target::cuda().named("sm_80", "Some GPU");
    for other in [variant(&ours, 5000, 1, Element::F16), variant(&foreign, 512, 1, Element::F16)] {
        assert!(!other.is_tuned(), "{other}");
    }
}
