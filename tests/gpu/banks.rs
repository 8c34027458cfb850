//! The copies of codebooks in shared memory, and the banks that a warp reads them from.

use fastrand::Rng;
use nibblesmith::cuda::cudarc::driver::{LaunchConfig, PushKernelArg};
use nibblesmith::gpu::{Element, Fused, Matmul, Plan, Target, Tensor};
use nibblesmith::internal::gpu::{forced, matmul_of, problem};
use nibblesmith_check::gpu::cuda::Cuda;
use nibblesmith_check::gpu::{Device, kernel};
use nibblesmith_check::skip;
use nibblesmith_dsl::gpu::Config;
use nibblesmith_dsl::gpu::cuda::{SharedBook, Tile};
use nibblesmith_dsl::ir::matrix::Matrix;

use crate::formats::FORMATS;
use crate::suite::{check_numerics, signature};

const SIDE: usize = 4096;

/// Writes down the word of shared memory that each lane reads, for a random index into each codebook.
const PROBE: &str = r#"
extern "C" __global__ void probe(const u32* random, u32* places) {
    constexpr Book books[] = { BOOKS };
    u32 at = blockIdx.x * 32 + threadIdx.x;
    for (Book book : books) {
        places[at] = book.find_own(random[at] % book.words) - (const u32*)dynamic_shared();
        at += gridDim.x * 32;
    }
}"#;

fn numerics(format: &str) -> &'static str {
    FORMATS.iter().find(|it| it.name == format).unwrap().numerics
}

fn target(capability: u32, kib: usize) -> Target {
    Target::cuda().compute_capability(capability).processors(132).shared_bytes(kib << 10)
}

/// The matrices share one kernel, and so its programs.
fn matmuls<const N: usize>(numerics: &str, targets: [Target; N]) -> [Matmul; N] {
    let kernel = kernel(&signature(numerics, "i8/256"), Default::default());
    targets.map(|target| matmul_of(kernel.clone(), &target, &Matrix::new([SIDE; 2])).unwrap())
}

fn plan(matmul: &Matmul, config: &str) -> Plan {
    let rows = Tensor::new((), Element::Bf16, SIDE);
    let matmul = forced(matmul, format!("cuda-bf16_{config}").parse().unwrap());
    matmul.plan(&rows, &Fused::none(), &rows).unwrap()
}

/// For each of two codebooks, the mean passes of a warp's load: the most words that it wants of one bank.
fn passes(device: &mut Cuda, plan: &Plan) -> Vec<f32> {
    const LOADS: usize = 200;
    let module = device.context.compile(&format!("{}{PROBE}", plan.source())).unwrap();
    let (probe, stream) = (module.load_function("probe").unwrap(), &device.stream);
    let mut rng = Rng::with_seed(0);
    let random = Vec::from_iter((0..2 * LOADS * 32).map(|_| rng.u32(..)));
    let mut places = stream.alloc_zeros::<u32>(random.len()).unwrap();
    let random = stream.clone_htod(&random).unwrap();
    let warps =
        LaunchConfig { grid_dim: (LOADS as u32, 1, 1), block_dim: (32, 1, 1), shared_mem_bytes: 0 };
    // SAFETY: both buffers have a word for each lane, load and codebook.
    unsafe { stream.launch_builder(&probe).arg(&random).arg(&mut places).launch(warps) }.unwrap();

    let mut places = stream.clone_dtoh(&places).unwrap();
    let shared_bytes = plan.dispatches.last().unwrap().shared_bytes;
    assert!(places.iter().all(|word| 4 * word < shared_bytes));
    let of_load = |words: &mut [u32]| {
        words.sort_unstable();
        let mut banks = [0; 32];
        words.chunk_by(|a, b| a == b).for_each(|same| banks[same[0] as usize % 32] += 1);
        banks.into_iter().max().unwrap()
    };
    let of_book = |loads: &mut [u32]| loads.chunks_mut(32).map(of_load).sum::<u32>() as f32;
    places.chunks_mut(LOADS * 32).map(|loads| of_book(loads) / LOADS as f32).collect()
}

#[test]
fn a_look_up_takes_one_pass_where_there_is_room_for_32_copies() {
    let Some(mut device) = crate::cuda::open() else { return };
    // Its codebooks have 512 and 128 words.
    let [large, small] = matmuls(numerics("iq2_xs"), [target(90, 227), target(86, 99)]);
    for (matmul, config, expected) in [
        (&large, "matvec_direct_m1_p2_w8", [1.0, 1.0]),
        (&large, "mma_scaled_m16_p2_w4_s2_k1", [2.9, 1.0]),
        (&small, "mma_scaled_m16_p2_w4_s2_k1", [3.4, 2.0]),
    ] {
        let passes = passes(&mut device, &plan(matmul, config));
        for (found, expected) in passes.into_iter().zip(expected) {
            assert!((found - expected).abs() <= 0.1 * (expected - 1.0), "{config}: {found}");
        }
    }
}

#[test]
fn copies_leave_room_for_a_second_block_and_for_all_persistent_ones() {
    for format in ["iq1_s", "iq2_xs", "iq3_xxs"] {
        let limits = [(80, 163), (86, 99), (90, 227)];
        let matmuls = matmuls(numerics(format), limits.map(|(it, kib)| target(it, kib)));
        for (matmul, m) in matmuls.iter().flat_map(|it| [1, 16, 128].map(|m| (it, m))) {
            let problem = problem(matmul, m, Element::Bf16);
            for variant in problem.candidates() {
                let Config::Cuda(config) = variant.config else { unreachable!() };
                let books = config.tile.shared_books(&problem);
                let added = |it: &SharedBook| it.bytes() - SharedBook { copies: 1, ..*it }.bytes();
                let own = config.tile.family().shared_bytes(problem.layout, problem.input);
                let bytes = own + books.iter().map(added).sum::<usize>();
                // The driver takes 1 KiB for each block.
                let blocks = |bytes| (problem.target.shared_bytes + 1024) / (bytes + 1024);
                let least = match config.tile {
                    Tile::Wgmma(tile) => tile.blocks(problem.layout),
                    _ => blocks(own).min(2),
                };
                assert!(blocks(bytes) >= least, "{format} {variant}");
            }
        }
    }
}

/// On Hopper and on the emulator they have 1, 8, 16 and 32 copies, of rows of 4 and of 8 weights.
#[test]
fn any_number_of_copies_gives_the_right_sums() {
    let Some(mut device) = crate::cuda::open() else { return };
    for (format, config) in [
        ("iq1_s", "matvec_direct_m1_p2_w8"),
        ("iq3_xxs", "mma_scaled_m16_p2_w4_s2_k2"),
        ("iq1_s", "mma_scaled_direct_m8_p2_w4_s2"),
        ("iq2_s", "wgmma_m8_p2_g2_s3_c1_k1"),
        ("iq3_xxs", "wgmma_m8_p1_g1_s2_c2_k2"),
    ] {
        if config.starts_with("wgmma") && device.target().get_compute_capability() != Some(90) {
            return skip("wgmma needs compute capability 9.0");
        }
        let variant = format!("cuda-f16_{config}").parse().unwrap();
        let signature = signature(numerics(format), "i8/256");
        check_numerics(&mut device, &signature, variant, &mut Rng::with_seed(0));
    }
}
