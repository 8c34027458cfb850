//! Several matrices at once, gated products and experts: the seeded cases of `nibblesmith verify`,
//! and the launchers' public calls.

use std::ops::Range;

use fastrand::Rng;
use nibblesmith::cuda::cudarc::driver::CudaSlice;
use nibblesmith::formats::{Gptq, Q4K, Q6K, Q8_0};
use nibblesmith::gpu::{Element, Experts, Fused, Matmul, Plan, Resource, Target, Tensor};
use nibblesmith::{Epilogue, ErrorKind, Kernel, Result, TensorScheme, f16};
use nibblesmith_check::gpu::cuda::Cuda;
use nibblesmith_check::gpu::engines::{self, KINDS};
use nibblesmith_check::gpu::{Device, Form, Host};
use nibblesmith_check::seeds;

use crate::{browser, cuda, wgsl};

/// Seeds of gated calls: with a gain on each side, with experts of two formats, and with experts that have gains.
const GATED_SEEDS: [usize; 3] = [10, 22, 30];

fn check_seeded(device: &mut impl Device, usual: Range<usize>) {
    for seed in seeds(usual.start as u64..usual.end as u64) {
        engines::check(device, seed as usize).unwrap_or_else(|error| panic!("{error:#}"));
    }
}

#[test]
fn seeded_cases_on_cuda() {
    let Some(mut gpu) = cuda::open() else { return };
    check_seeded(&mut gpu, 0..KINDS);
    GATED_SEEDS.into_iter().try_for_each(|seed| engines::check(&mut gpu, seed)).unwrap();
}

#[test]
fn seeded_cases_in_wgsl() {
    let Some(mut gpu) = wgsl::open() else { return };
    check_seeded(&mut gpu, KINDS..2 * KINDS);
    GATED_SEEDS.into_iter().try_for_each(|seed| engines::check(&mut gpu, seed)).unwrap();
}

#[test]
#[ignore = "long"]
fn seeded_cases_in_a_browser() {
    let Some(mut browser) = browser::open() else { return };
    check_seeded(&mut browser, 0..KINDS);
}

/// Experts, N, K, rows of `x` and choices of each: empty, or more than a step of the sort takes.
const ODD_SIZES: [[usize; 5]; 7] = [
    [3, 5, 0, 2, 1],
    [3, 5, 0, 7, 1],
    [3, 0, 32, 2, 1],
    [3, 5, 32, 0, 1],
    [1, 5, 32, 1, 2],
    [30, 5, 32, 1, 70],
    [300, 2, 32, 110, 10],
];

#[test]
fn odd_sizes_on_cuda() {
    let Some(mut gpu) = cuda::open() else { return };
    ODD_SIZES.into_iter().try_for_each(|sizes| engines::check_experts(&mut gpu, sizes)).unwrap();
}

#[test]
fn odd_sizes_in_wgsl() {
    let Some(mut gpu) = wgsl::open_plain() else { return };
    ODD_SIZES.into_iter().try_for_each(|sizes| engines::check_experts(&mut gpu, sizes)).unwrap();
}

#[test]
#[ignore = "long"]
fn more_choices_than_one_batch_on_cuda() {
    let Some(mut gpu) = cuda::open() else { return };
    let (rows, each) = (1100, 60);
    let (experts, _) =
        Experts::with_weights_as::<Linear>("q8_0", gpu.target(), &numbered(3, 1), [3, 1, 32])
            .unwrap();
    let plan = experts.plan(
        &choices(rows * each),
        &tensor(rows * 32),
        &Fused::none(),
        &tensor(rows * each),
    );
    assert_eq!(entries(&[plan.unwrap()]), "route prepare multiply route prepare multiply");
    engines::check_experts(&mut gpu, [3, 1, 32, rows, each]).unwrap();
}

#[derive(Kernel)]
#[kernel(weights = [Q4K, Q6K, Q8_0], activations = i8, backends = [cuda, wgsl])]
struct Linear;

#[derive(Kernel)]
#[kernel(weights = Gptq, backends = [cuda, wgsl])]
#[only(width = 4, zero_bias = 1, block = 32)]
struct Checkpoint;

#[derive(Epilogue)]
#[epilogue(acc + bias[n])]
struct Bias<'a> {
    bias: &'a [f32],
}

#[derive(Epilogue)]
#[epilogue(acc + y[m][n])]
struct Accumulate;

/// Experts of `n` rows of one block of Q8_0, in which every weight is the expert's number.
fn numbered(count: u8, n: usize) -> Vec<u8> {
    (0..count).flat_map(|expert| [&[0x00, 0x3c][..], &[expert; 32]].concat().repeat(n)).collect()
}

#[test]
fn a_captured_graph_follows_other_choices() {
    let Some(mut device) = cuda::open() else { return };
    // SAFETY: this test has one stream.
    unsafe { device.stream.context().disable_event_tracking() };
    let (stream, n) = (device.stream.clone(), 3);
    let experts =
        device.context.pack_experts::<Linear>("q8_0", &numbered(5, n), [5, n, 32]).unwrap();
    let mut rng = Rng::with_seed(1);
    // Blocks read the choices of two tokens themselves, and those of nine are sorted.
    for tokens in [2, 9] {
        let x = Vec::from_iter((0..tokens * 32).map(|at| 127.0 * (1 + at / 32) as f32));
        let x = stream.clone_htod(&x).unwrap();
        let mut choices: CudaSlice<i32> = stream.alloc_zeros(2 * tokens).unwrap();
        let mut y = stream.alloc_zeros::<f32>(2 * tokens * n).unwrap();
        let mut call = |device: &mut Cuda| {
            Ok(device.context.matmul_experts(&experts, &choices, &x, &mut y)?)
        };
        call(&mut device).unwrap();
        let graph = device.capture(call).unwrap();
        let mut expected = vec![0.0; 2 * tokens * n];
        for _ in 0..3 {
            let routing = Vec::from_iter((0..2 * tokens).map(|_| rng.i32(-1..=5)));
            stream.memcpy_htod(&routing, &mut choices).unwrap();
            graph.launch().unwrap();
            for (row, &expert) in
                routing.iter().enumerate().filter(|(_, expert)| (0..5).contains(*expert))
            {
                expected[row * n..][..n].fill(expert as f32 * 32.0 * 127.0 * (1 + row / 2) as f32);
            }
            assert_eq!(stream.clone_dtoh(&y).unwrap(), expected, "{routing:?}");
        }
    }
}

/// The tensors of one GPTQ expert of `SHAPE`, with its own order of columns.
struct ActOrder {
    words: Vec<u32>,
    scales: Vec<f32>,
    g_idx: Vec<i32>,
}

const SHAPE: [usize; 2] = [8, 128];

impl ActOrder {
    fn new(group: usize, rng: &mut Rng) -> Self {
        let [n, k] = SHAPE;
        let mut g_idx = Vec::from_iter((0..k).map(|column| (column / group) as i32));
        rng.shuffle(&mut g_idx);
        let scales = (0..k / group * n).map(|_| f16::from_f32(rng.f32()).to_f32()).collect();
        Self { words: (0..n * k / 8).map(|_| rng.u32(..)).collect(), scales, g_idx }
    }

    fn weights(&self) -> Gptq<'_> {
        let Self { words, scales, g_idx } = self;
        let (qzeros, scales) = (&words[..scales.len() / 8], scales[..].into());
        Gptq { width: 4, zero_bias: 1, qweight: words, qzeros, scales, g_idx }
    }
}

#[test]
fn experts_of_a_tensor_scheme_each_keep_their_order_of_columns() {
    let Some(mut gpu) = wgsl::open() else { return };
    let (rng, [n, k]) = (&mut Rng::with_seed(2), SHAPE);
    let tensors = [(); 3].map(|()| ActOrder::new(64, rng));
    let experts = gpu
        .context
        .pack_experts_from::<Checkpoint>(tensors.iter().map(ActOrder::weights), SHAPE)
        .unwrap();
    let (chosen, x) = ([2u32, 0, 1], Host::random(Form::dense(Element::F32, 1, k), 0));
    let choices = Host::from_bytes(chosen.map(u32::to_le_bytes).concat(), Element::U32, None);
    let y = Host::poisoned(Form::dense(Element::F32, 3, n));
    let y = gpu.with_copies(&[choices, x.clone()], y, |gpu, inputs, y| {
        let [choices, x, y] = [&inputs[0], &inputs[1], y].map(nibblesmith_check::gpu::wgsl::tensor);
        Ok(gpu.context.matmul_experts(gpu.commands.encoder(), &experts, choices, x, y)?)
    });
    let weights =
        chosen.map(|expert| tensors[expert as usize].weights().dequantize(SHAPE).unwrap());
    for (got, row) in y.unwrap().values().into_iter().zip(weights.concat().chunks(k)) {
        let expected: f32 = row.iter().zip(x.values()).map(|(weight, x)| weight * x).sum();
        assert!((got - expected).abs() < 1e-3, "{got} is not {expected}");
    }
}

fn tensor(len: usize) -> Tensor<()> {
    Tensor::new((), Element::F32, len)
}

fn choices(len: usize) -> Tensor<()> {
    Tensor::new((), Element::U32, len)
}

/// The entry points of each plan.
fn entries(plans: &[Plan]) -> String {
    let of_plan = |plan: &Plan| Vec::from_iter(plan.dispatches.iter().map(|it| it.entry)).join(" ");
    Vec::from_iter(plans.iter().map(of_plan)).join(", ")
}

#[test]
fn products_share_their_launches_and_their_activations() {
    let (k, none) = (256, &Fused::none());
    for target in [Target::cuda(), Target::wgsl()] {
        let [q, v] = ["q4_k", "q6_k"]
            .map(|name| Matmul::new_as::<Linear>(name, &target, [4096, k]).unwrap());
        let (x, y) = (&tensor(k), &tensor(4096));
        let each = |w: &[&Matmul]| {
            Matmul::plan_each(x, &Vec::from_iter(w.iter().map(|w| (*w, none, y)))).unwrap()
        };
        let qkv = each(&[&q, &q, &v]);
        assert_eq!(entries(&qkv), "prepare multiply");
        // Q and K take x in one form, and V in another.
        let [prepare, _] = &qkv[0].dispatches[..] else { unreachable!() };
        assert_eq!(prepare.grid.iter().product::<u32>(), 2);
        assert_eq!(entries(&each(&[&q; 6])), "prepare multiply, prepare multiply");
        assert!(each(&[]).is_empty());

        let gated = |up| entries(&Matmul::plan_gated(x, (&q, none), (up, none), y).unwrap());
        assert_eq!(gated(&q), "prepare multiply");
        assert_eq!(gated(&v), "prepare multiply, prepare multiply");
    }
    let q = &Matmul::new_as::<Linear>("q4_k", &Target::wgsl(), [64, k]).unwrap();
    let tall = Matmul::plan_each(&tensor(20 * k), &[(q, none, &tensor(20 * 64)); 2]).unwrap();
    assert_eq!(entries(&tall), "prepare multiply, multiply");

    let q = &Matmul::new_as::<Linear>("q4_k", &Target::wgsl().bindings(6), [64, k]).unwrap();
    let side = (q, &Bias::on_gpu(tensor(64)));
    assert_eq!(Matmul::plan_gated(&tensor(k), side, side, &tensor(64)).unwrap().len(), 2);
}

#[test]
fn a_stack_is_cut_into_shards_and_its_choices_into_batches() {
    let limit = 4096;
    let packed = Experts::with_weights_as::<Linear>(
        "q8_0",
        &Target::wgsl().binding_bytes(limit),
        &numbered(9, 20),
        [9, 20, 32],
    );
    let (experts, shards) = packed.unwrap();
    assert_eq!((shards.len(), experts.size_in_bytes()), (3, shards.concat().len()));
    for (tokens, each) in [(1, 2), (1, 300), (70, 3), (200, 1)] {
        let m = tokens * each;
        let plan = experts
            .plan(&choices(m), &tensor(tokens * 32), &Fused::none(), &tensor(m * 20))
            .unwrap();
        for binding in plan.dispatches.iter().flat_map(|dispatch| &dispatch.bindings) {
            let bytes = match binding.resource {
                Resource::Weights(shard) => shards[shard].len(),
                Resource::Choices => 4 * m,
                Resource::Input(_) => 4 * tokens * 32,
                Resource::Output(_) => 4 * m * 20,
                _ => plan.scratch_bytes as usize,
            };
            let fits =
                binding.bytes <= limit as u64 && binding.offset + binding.bytes <= bytes as u64;
            assert!(fits, "{binding:?} for {tokens} x {each} choices");
        }
    }
}

#[test]
fn faults_are_named() {
    #[track_caller]
    fn refused<T>(result: Result<T>, kind: ErrorKind, message: &str) {
        let error = result.err().expect("it was not refused");
        assert!(
            error.kind() == kind && error.to_string().contains(message),
            "{:?}: {error}",
            error.kind()
        );
    }
    use ErrorKind::{InvalidInput, TooLarge, Unsupported};

    let (target, none) = (&Target::wgsl(), &Fused::none());
    let pack = |target: &Target, bytes: &[u8], shape| {
        Experts::with_weights_as::<Linear>("q8_0", target, bytes, shape)
    };
    refused(pack(target, &[], [0, 3, 32]), TooLarge, "1 to 2048 experts, not 0");
    refused(pack(target, &[], [2049, 0, 32]), TooLarge, "not 2049");
    refused(pack(target, &numbered(2, 3), [3, 3, 32]), InvalidInput, "204");
    refused(
        pack(&target.clone().binding_bytes(1024), &numbered(2, 40), [2, 40, 32]),
        TooLarge,
        "an expert takes",
    );
    let unlike = [64, 32].map(|group| ActOrder::new(group, &mut Rng::with_seed(3)));
    let stack =
        Experts::with_weights::<Checkpoint>(target, unlike.iter().map(ActOrder::weights), SHAPE);
    refused(stack, Unsupported, "expert 1: it differs from the first in the length of its groups");

    let (experts, _) = &pack(target, &numbered(4, 3), [4, 3, 32]).unwrap();
    let (x, y) = (&tensor(2 * 32), &tensor(4 * 3));
    refused(experts.plan(&tensor(4), x, none, y), InvalidInput, "choices holds f32");
    refused(
        experts.plan(&choices(3), x, none, y),
        InvalidInput,
        "the 2 rows of x cannot share 3 choices",
    );
    refused(experts.plan(&choices(2), x, none, y), InvalidInput, "y has 12 values");
    refused(
        experts.plan(&choices(4), x, &Bias::on_gpu(tensor(6)), y),
        InvalidInput,
        "for each of 4 experts",
    );
    let (fewer, _) = &pack(target, &numbered(3, 3), [3, 3, 32]).unwrap();
    refused(
        Experts::plan_gated(&choices(4), x, (experts, none), (fewer, none), y),
        InvalidInput,
        "has [3, 3, 32]",
    );

    let matrix = |target, k| Matmul::new_as::<Linear>("q8_0", target, [6, k]).unwrap();
    let cuda = &Target::cuda();
    let (w, deeper, foreign) = (&matrix(target, 32), &matrix(target, 64), &matrix(cuda, 32));
    refused(
        Matmul::plan_each(x, &[(w, none, y), (deeper, none, y)]),
        InvalidInput,
        "product 1: its weights have k = 64",
    );
    refused(
        Matmul::plan_each(x, &[(w, none, y), (w, none, x)]),
        InvalidInput,
        "product 1: y has 64 values",
    );
    refused(Matmul::plan_gated(x, (w, none), (foreign, none), y), InvalidInput, "another for cuda");
    refused(
        Matmul::plan_gated(x, (w, none), (w, &Accumulate::on_gpu()), y),
        InvalidInput,
        "cannot read `y[m][n]`",
    );
}
