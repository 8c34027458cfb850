//! NVIDIA's own compiler on the default CUDA kernels, and on their contenders. It needs NVRTC, but no GPU.

#[path = "nvrtc/engines.rs"]
mod engines;
#[path = "common/formats.rs"]
mod formats;

use std::collections::BTreeSet;

use nibblesmith::Epilogue;
use nibblesmith::affine::{Affine, Burn, Convention, E4M3, Granularity, I4x2, Precision, Storage};
use nibblesmith::conv::{Conv, Nhwc};
use nibblesmith::cuda::ptx;
use nibblesmith::formats::Int8;
use nibblesmith::gpu::{Convolution, Element, Fused, Matmul, Plan, Scales, Target, Tensor};
use nibblesmith::internal::cuda::{cubin, nvrtc_version};
use nibblesmith::internal::gpu::{GpuKernel, forced, matmul_of, problem};
use nibblesmith_check::gpu::Form;
use nibblesmith_dsl::gpu::Contender;
use nibblesmith_dsl::gpu::ELEMENTS;
use nibblesmith_dsl::gpu::layout::Layout;
use nibblesmith_dsl::ir::matrix::Matrix;
use nibblesmith_dsl::ir::numerics::FloatFormat;

const N: usize = 14336;
const K: usize = 4096;

/// The rows of each default tile.
const ROWS: [usize; 6] = [1, 2, 8, 16, 32, 64];

#[derive(Epilogue)]
#[epilogue(gelu(acc * scale + bias[n]) + silu(y[m][n]))]
struct Heavy<'a> {
    scale: Option<f32>,
    bias: &'a [f32],
}

#[test]
fn defaults_for_sm_80_do_not_spill() {
    check_defaults(80, Target::cuda().processors(108).shared_bytes(163 << 10));
}

#[test]
fn defaults_for_sm_90_do_not_spill() {
    check_defaults(90, hopper());
}

/// Every format meets one seeded tile. With `NIBBLESMITH_TEST_ALL=1`, it meets one for each M and type.
#[test]
fn wgmma_neither_spills_nor_is_serialized() {
    let Ok(_) = nvrtc_version().map_err(nibblesmith_check::skip) else { return };
    let all = std::env::var_os("NIBBLESMITH_TEST_ALL").is_some();
    let distinct: BTreeSet<_> = formats::FORMATS.iter().map(|format| format.numerics).collect();
    let given = [
        "block=32 bits=4 map=linear:0 zero=0..16/32 scale=given/32 repeats",
        "block=16 bits=4 map=given float_zero=given/16 scale=given/16 repeats",
        "block=32 bits=4 map=rows scale=given/32 offset=given/32 repeats",
    ];
    let matrix = Matrix {
        repeat: 4,
        formats: [FloatFormat::F16; 3],
        levels: (0..16).map(|code| code as f32 / 7.0).collect(),
        ..Matrix::new([N, K])
    };
    let heavy = Heavy::on_gpu(None, Tensor::new((), Element::F16, N));
    let (mut faults, mut rng) = (Vec::new(), fastrand::Rng::with_seed(0));
    for (turn, numerics) in distinct.into_iter().chain(given).enumerate() {
        let matmul = matmul_with(&format!("{numerics} activations=f32"), &hopper(), &matrix);
        for round in turn..turn + if all { 14 } else { 1 } {
            let (m, input) = ([4096, 8, 128, 32, 64, 16, 256][round % 7], ELEMENTS[1 + round % 2]);
            let mut variants = problem(&matmul, m, input).candidates();
            variants.retain(|variant| variant.contender() == Some(Contender::Wgmma));
            let variant = *rng.choice(&variants).unwrap();
            let epilogue = if turn % 4 == 0 { &heavy } else { &Fused::none() };
            faults.extend(fault(&plan(&forced(&matmul, variant), m, input, epilogue), 90));
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

/// Every format meets one kind, and the modes, types and architectures take turns. With
/// `NIBBLESMITH_TEST_ALL=1`, it meets a seeded tile of each kind, in each type.
#[test]
fn direct_and_scaled_tiles_do_not_spill() {
    let Ok(_) = nvrtc_version().map_err(nibblesmith_check::skip) else { return };
    let all = std::env::var_os("NIBBLESMITH_TEST_ALL").is_some();
    let distinct: BTreeSet<_> = formats::FORMATS.iter().map(|it| (it.numerics, it.block)).collect();
    let kinds = [
        (Contender::DirectGemv, 1),
        (Contender::ScaledMma, 128),
        (Contender::DirectMma, 16),
        (Contender::ScaledDirectMma, 16),
        (Contender::ScaledMma, 64),
    ];
    let (mut faults, mut rng) = (Vec::new(), fastrand::Rng::with_seed(0));
    for (turn, (numerics, block)) in distinct.into_iter().enumerate() {
        let mode = if numerics.contains("plain") || turn % 3 == 2 {
            "f32".into()
        } else {
            format!("i8/{block}")
        };
        let matmul = matmul(&format!("{numerics} activations={mode}"), &hopper());
        for round in turn..turn + if all { 15 } else { 1 } {
            let (kind, m) = kinds[round % 5];
            let is_exact = matches!(kind, Contender::DirectGemv | Contender::DirectMma);
            let input = ELEMENTS[if is_exact { round % 3 } else { 1 + round % 2 }];
            let mut variants = problem(&matmul, m, input).candidates();
            variants.retain(|variant| variant.contender() == Some(kind));
            let variant = if all { *rng.choice(&variants).unwrap() } else { variants[0] };
            let plan = plan(&forced(&matmul, variant), m, input, &Fused::none());
            faults.extend(fault(&plan, [80, 90][round / 5 % 2]));
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
fn the_largest_wgmma_tile_compiles_only_for_90a() {
    let Ok(_) = nvrtc_version().map_err(nibblesmith_check::skip) else { return };
    let plan = largest_wgmma(nibblesmith_templates::gpu_body);
    assert_eq!(fault(&plan, 90), None);
    assert!(ptx(&plan, 90).unwrap().contains(".target sm_90a"));
    let error = ptx(&plan, 80).unwrap_err().to_string();
    assert!(error.contains("wgmma needs the target sm_90a"), "{error}");
}

#[test]
fn a_wgmma_that_ptxas_must_serialize_or_wait_for_is_a_fault() {
    let Ok(_) = nvrtc_version().map_err(nibblesmith_check::skip) else { return };
    fn body(layout: &Layout, name: &str) -> String {
        nibblesmith_templates::gpu_body(layout, name).unwrap()
    }
    // The sums are rescaled while wgmmas are in flight on them.
    let hasty =
        largest_wgmma(|layout, name| Some(body(layout, name).replacen("await_wgmma<0>();", "", 1)));
    let log = fault(&hasty, 90).unwrap();
    assert!(log.contains("is injected"), "{log}");
    // Registers of A are written between the wgmmas of a batch.
    let meddling = largest_wgmma(|layout, name| {
        let write = "fragments[at / PANELS][at % PANELS][0] += acc[0][0]; wgmma<OPERAND == F16>(";
        Some(body(layout, name).replace("wgmma<OPERAND == F16>(", write))
    });
    let log = fault(&meddling, 90).unwrap();
    assert!(log.contains("wgmma.mma_async instructions are serialized"), "{log}");
}

fn largest_wgmma(render: fn(&Layout, &str) -> Option<String>) -> Plan {
    let signature = "block=32 bits=4 map=linear:-8 scale=f16/32 activations=f32".parse().unwrap();
    // SAFETY: the source is only compiled.
    let kernel = unsafe { GpuKernel::rendered(&signature, Default::default(), render) };
    let matmul = matmul_of(kernel, &hopper(), &Matrix::new([N, K])).unwrap();
    let variant = "cuda-f16_wgmma_m128_p2_g2_s4_c2_k1".parse().unwrap();
    plan(&forced(&matmul, variant), 128, Element::F16, &Fused::none())
}

fn hopper() -> Target {
    Target::cuda().compute_capability(90).processors(132).shared_bytes(227 << 10)
}

#[test]
fn affine_kernels_do_not_spill() {
    let Ok(_) = nvrtc_version().map_err(nibblesmith_check::skip) else { return };
    fn plans<Q: Storage>(
        real: Element,
        arithmetic: Precision,
        shape: &[usize],
        block: &[usize],
    ) -> [Plan; 2] {
        let granularity = Granularity::Block(block.into());
        let count = granularity.parameter_shape(shape).unwrap().iter().product();
        let mut convention = Convention::BURN;
        convention.arithmetic = arithmetic;
        let affine = Affine::<Q>::new(granularity).convention(convention);
        let [scales, zeros] = [real, Element::I64].map(|number| Tensor::new((), number, count));
        let scales = Scales::new(scales).with_zero_points(zeros);
        let values = Tensor::new((), real, shape.iter().product());
        [
            affine.plan_quantize(&Target::cuda(), &values, shape, Some(&scales)).unwrap(),
            affine.plan_dequantize(&Target::cuda(), shape, Some(&scales), &values).unwrap(),
        ]
    }
    let (x, scale) =
        (Tensor::new((), Element::F32, K), Scales::new(Tensor::new((), Element::F32, 1)));
    let own = Affine::<u8>::per_tensor(0.018, 114).convention(Convention::TORCH);
    let plans = [
        plans::<I4x2>(Element::F16, Precision::F32, &[N, K], &[1, 32]),
        plans::<E4M3>(Element::Bf16, Precision::Bf16, &[N, K], &[128, 128]),
        plans::<u32>(Element::F64, Precision::F64, &[N, 99, K], &[3, 1, 7]),
        [
            own.plan_quantize(&Target::cuda(), &x, &[K], None).unwrap(),
            Burn::Affine.plan_quantize(&Target::cuda(), &x, &scale).unwrap(),
        ],
    ];
    let turns = plans.as_flattened().iter().zip([80, 90, 90].into_iter().cycle());
    let faults = Vec::from_iter(turns.filter_map(|(plan, architecture)| fault(plan, architecture)));
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

/// What a matrix can add to its numerics, each on one kernel; with `NIBBLESMITH_TEST_ALL=1`, on all.
#[test]
fn run_time_groups_levels_and_columns_do_not_spill() {
    let Ok(_) = nvrtc_version().map_err(nibblesmith_check::skip) else { return };
    let matrix = Matrix {
        columns: Some((0..K as u32).rev().collect()),
        repeat: 4,
        formats: [FloatFormat::F16, FloatFormat::Bf16, FloatFormat::F32],
        levels: (0..16).map(|code| code as f32 / 7.0).collect(),
        ..Matrix::new([N, K])
    };
    let cases = [
        ("32 bits=4 map=linear:0 zero=0..16/32 scale=given/32 repeats activations=i8/32", 1),
        ("32 bits=3 map=linear:0 float_zero=given/32 scale=given/32 repeats activations=f32", 32),
        ("16 bits=4 map=given scale=e4m3/16 gain=given repeats activations=f32", 64),
    ];
    let (all, mut faults) = (std::env::var_os("NIBBLESMITH_TEST_ALL").is_some(), Vec::new());
    for (signature, sample) in cases {
        let matmul = matmul_with(&format!("block={signature}"), &Target::cuda(), &matrix);
        for m in ROWS.into_iter().filter(|m| all || *m == sample) {
            faults.extend(fault(&plan(&matmul, m, Element::F16, &Fused::none()), 80));
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
fn convolutions_of_codes_do_not_spill() {
    #[derive(nibblesmith::Kernel)]
    #[kernel(op = conv, weights = Int8, activations = quantized, backends = cuda)]
    struct Convolve;

    let Ok(_) = nvrtc_version().map_err(nibblesmith_check::skip) else { return };
    let affine = Affine::<u8>::per_tensor(0.5, 3);
    let codes = |len| Tensor::new((), Element::U8, len).quantized(&affine).unwrap();
    // Depthwise, large and small tiles, and one pixel.
    let cases = [(128, 1, 56, 80), (128, 128, 112, 90), (64, 64, 56, 80), (128, 128, 1, 90)];
    let faults = cases.into_iter().filter_map(|(channels, inputs, side, architecture)| {
        let conv = Conv::new([channels, inputs, 3, 3]).padding([1, 1]).groups(channels / inputs);
        let weights = Int8 { codes: &vec![0; channels * inputs * 9], scales: &[1.0] };
        let packed = Convolution::with_weights::<Convolve>(&Target::cuda(), weights, conv);
        let (image, shape) = (codes(channels * side * side), Nhwc([1, side, side, channels]));
        let heavy = Heavy::on_gpu(None, Tensor::new((), Element::F32, channels));
        fault(&packed.unwrap().0.plan(&image, shape, &heavy, &image).unwrap(), architecture)
    });
    let faults = Vec::from_iter(faults);
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

/// Each size of tile meets one way to store levels, and one type of output.
#[test]
fn integer_tiles_do_not_spill() {
    let Ok(_) = nvrtc_version().map_err(nibblesmith_check::skip) else { return };
    let cases = [
        ("bits=8 map=linear:-128", "m128_n128_s3", Element::U8, 90),
        ("bits=8 map=linear:-128", "m128_n64_s4", Element::F32, 80),
        ("bits=4 map=linear:-8", "m64_n128_s3", Element::Bf16, 90),
        ("bits=2 map=integers:-9,0,1,9", "m64_n64_s2", Element::U8, 80),
        ("bits=5 map=linear:-16", "m32_n64_s4", Element::F16, 90),
        ("bits=8 map=linear:-128", "m16_n32_s8", Element::F32, 80),
    ];
    let faults = cases.into_iter().filter_map(|(codes, tile, output, architecture)| {
        let matmul =
            matmul(&format!("block=32 {codes} scale=f32/32 activations=quantized"), &hopper());
        let matmul = forced(&matmul, format!("cuda-u8_imma_{tile}").parse().unwrap());
        let [x, y] = [(Element::U8, K), (output, N)]
            .map(|(element, width)| Form::dense(element, 64, width).tensor(()));
        fault(&matmul.plan(&x, &Fused::none(), &y).unwrap(), architecture)
    });
    let faults = Vec::from_iter(faults);
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

/// A kernel may read weights before it waits, so the one ahead must not let it start before that
/// one's own wait is over.
#[test]
fn in_ptx_every_kernel_waits_before_it_admits_the_next() {
    let Ok(_) = nvrtc_version().map_err(nibblesmith_check::skip) else { return };
    let numerics = "block=32 bits=4 map=linear:-8 scale=f16/32";
    let matmul = matmul(&format!("{numerics} activations=i8/32"), &Target::cuda());
    for m in [1, 8] {
        let ptx = ptx(&plan(&matmul, m, Element::F16, &Fused::none()), 90).unwrap();
        let kernels = Vec::from_iter(ptx.split(".entry ").skip(1));
        assert_eq!(kernels.len(), 2);
        for kernel in kernels {
            let steps = kernel.split("griddepcontrol.").skip(1);
            let steps = Vec::from_iter(steps.filter_map(|rest| rest.split(';').next()));
            assert_eq!(steps, ["wait", "launch_dependents"], "{}", &kernel[..8]);
        }
    }
}

/// With no `prepare` ahead of it, a kernel may fetch weights before it waits only if they are constant.
#[test]
fn a_direct_kernel_fetches_only_constant_weights_before_it_waits() {
    let Ok(_) = nvrtc_version().map_err(nibblesmith_check::skip) else { return };
    let matmul = matmul("block=32 bits=4 map=linear:-8 scale=f16/32 activations=i8/32", &hopper());
    for m in [1, 8] {
        let direct = forced(&matmul, problem(&matmul, m, Element::F16).contenders()[0]);
        let ptx = ptx(&plan(&direct, m, Element::F16, &Fused::none()), 90).unwrap();
        let parts = Vec::from_iter(ptx.split("griddepcontrol.wait"));
        let reads = |part: &&str| part.contains("ld.global") || part.contains("cp.async.cg");
        // `CONSTANT_WEIGHTS` takes the first wait away.
        assert_eq!(Vec::from_iter(parts.iter().map(reads)), [false, true, true]);
        assert!(parts[2].contains("griddepcontrol.launch_dependents"));
    }
}

/// Every format and mode meets the largest tile on one architecture, and a smaller one on the
/// other. `NIBBLESMITH_TEST_ALL=1` crosses them all, and with every element type.
fn check_defaults(architecture: u32, target: Target) {
    let Ok(_) = nvrtc_version().map_err(nibblesmith_check::skip) else { return };
    let all = std::env::var_os("NIBBLESMITH_TEST_ALL").is_some();
    let distinct: BTreeSet<_> =
        formats::FORMATS.iter().map(|format| (format.numerics, format.block)).collect();
    let mut faults = Vec::new();
    for (index, (numerics, block)) in distinct.into_iter().enumerate() {
        for (turn, mode) in
            (index + architecture as usize / 10..).zip([format!("i8/{block}"), "f32".into()])
        {
            if numerics.contains("plain") && mode != "f32" {
                continue;
            }
            let matmul = matmul(&format!("{numerics} activations={mode}"), &target);
            let sample = (if turn % 2 == 0 { 64 } else { ROWS[turn / 2 % 5] }, ELEMENTS[turn % 3]);
            let cases = ROWS.into_iter().flat_map(|m| ELEMENTS.map(|element| (m, element)));
            for (m, element) in cases.filter(|case| all || *case == sample) {
                faults.extend(fault(&plan(&matmul, m, element, &Fused::none()), architecture));
            }
        }
    }
    let matmul = matmul("block=32 bits=4 map=linear:-8 scale=f16/32 activations=i8/32", &target);
    // On its own, ptxas spills here on both architectures.
    let q5_k = "block=256 bits=5 map=linear:0 scale=f16/256*0..63/32 offset=f16/256*0..63/32";
    let tight = self::matmul(&format!("{q5_k} activations=f32"), &target);
    faults.extend(fault(&plan(&tight, 16, Element::F32, &Fused::none()), architecture));

    let heavy = Heavy::on_gpu(None, Tensor::new((), Element::F16, N));
    let dequantize = matmul.plan_dequantize(&Tensor::new((), Element::F16, N * K)).unwrap();
    for plan in [
        plan(&matmul, 1, Element::F16, &heavy),
        plan(&matmul, 64, Element::F16, &heavy),
        dequantize,
    ] {
        faults.extend(fault(&plan, architecture));
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

fn matmul(signature: &str, target: &Target) -> Matmul {
    matmul_with(signature, target, &Matrix::new([N, K]))
}

fn matmul_with(signature: &str, target: &Target, matrix: &Matrix) -> Matmul {
    let render = nibblesmith_templates::gpu_body;
    // SAFETY: these are the real templates.
    let kernel =
        unsafe { GpuKernel::rendered(&signature.parse().unwrap(), Default::default(), render) };
    matmul_of(kernel, target, matrix).unwrap()
}

fn plan(matmul: &Matmul, m: usize, element: Element, epilogue: &Fused<()>) -> Plan {
    let [x, y] = [K, N].map(|width| Tensor::new((), element, m * width));
    matmul.plan(&x, epilogue, &y).unwrap()
}

/// The log, if there is a warning, if anything lives in local memory, or if ptxas notes that it
/// serialized `wgmma`, added a wait to it, or dropped `setmaxnreg`. Those notes are C7500 to C7599.
fn fault(plan: &Plan, architecture: u32) -> Option<String> {
    let log = cubin(plan, architecture).unwrap().log;
    let reports: Vec<&str> = log.lines().filter(|line| line.contains("spill")).collect();
    assert!(!reports.is_empty(), "the log has no report on spills:\n{log}");
    // `setmaxnreg` waits for ever unless the launch has the registers that it hands out.
    let trades =
        plan.name().contains("wgmma") && plan.dispatches.iter().any(|it| it.threads == 384);
    assert!(!trades || log.contains("Used 168 registers"), "{log}");
    let clean = |line: &&str| {
        line.contains(" 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads")
    };
    (log.contains("warning") || log.contains("(C75") || !reports.iter().all(clean))
        .then(|| format!("{}:\n{log}", plan.name()))
}
