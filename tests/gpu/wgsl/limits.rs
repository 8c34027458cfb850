//! What is larger than a binding, or than one dimension of a grid.

use fastrand::Rng;
use nibblesmith::Epilogue;
use nibblesmith::gpu::{Element, Fused, Matmul, Plan, Resource, Target, Tensor};
use nibblesmith_check::gpu::matmul::Packed;
use nibblesmith_check::gpu::wgsl::Wgsl;
use nibblesmith_check::gpu::{Device, Host};
use nibblesmith_dsl::gpu::ELEMENTS;
use wgpu::{Features, Limits};

use super::{open, open_with};
use crate::suite::{Floats, unwritten};

const OUTPUT_LAYER: [usize; 2] = [128256, 4096];

/// wgpu itself refuses more than a panel of these tests, or than two rows of their `x`.
fn open_small() -> Option<Wgsl> {
    let limits = Limits { max_storage_buffer_binding_size: 6144, ..Limits::defaults() };
    open_with(Features::SUBGROUP | Features::SHADER_F16, limits)
}

suite!(open_small: gaps_between_rows_are_neither_read_nor_written, epilogues_agree_with_the_cpu);

fn tensor(len: usize) -> Tensor<()> {
    Tensor::new((), Element::F32, len)
}

/// Checks WebGPU's default limits, and that the bound ranges of `y` leave none of its bytes out.
fn check_limits(plan: &Plan, y_bytes: u64) {
    let mut ranges = Vec::new();
    for dispatch in &plan.dispatches {
        assert!(dispatch.grid.iter().all(|size| (1..=65535).contains(size)), "{dispatch:?}");
        assert!(dispatch.threads <= 256 && dispatch.bindings.len() <= 8);
        for binding in &dispatch.bindings {
            assert!((4..=128 << 20).contains(&binding.bytes), "{binding:?}");
            assert!(binding.offset % 256 == 0 && binding.bytes % 4 == 0, "{binding:?}");
            if binding.resource == Resource::Output(0) {
                ranges.push((binding.offset, binding.offset + binding.bytes));
            }
        }
    }
    ranges.sort();
    let extend = |end: u64, (start, next): (u64, u64)| (start <= end).then_some(end.max(next));
    assert_eq!(ranges.into_iter().try_fold(0, extend), Some(y_bytes));
    assert!(plan.scratch_bytes <= 256 << 20);
}

#[test]
fn plans_for_an_output_layer_stay_within_the_default_limits() {
    let [n, k] = OUTPUT_LAYER;
    let matmul = Matmul::new::<Floats>(&Target::wgsl(), OUTPUT_LAYER).unwrap();
    for m in [1, 7, 300, 20000] {
        let plan = matmul.plan(&tensor(m * k), &Fused::none(), &tensor(m * n)).unwrap();
        check_limits(&plan, 4 * (m * n) as u64);
        assert_eq!(plan.dispatches.last().unwrap().bindings[0].resource, Resource::Weights(2));
    }
    check_limits(&matmul.plan_dequantize(&tensor(n * k)).unwrap(), 4 * (n * k) as u64);
}

#[test]
fn no_binding_exceeds_the_limit_or_its_buffer() {
    let mut rng = Rng::with_seed(1);
    for _ in 0..500 {
        let (limit, [m, n]) = (rng.u64(4096..9000), [rng.usize(1..90), rng.usize(1..900)]);
        let (k, target) = (32 * rng.usize(1..9), Target::wgsl().binding_bytes(limit as usize));
        let mut strided = |rows: usize, width: usize| {
            let (stride, element) = (width + rng.usize(..700), rng.choice(ELEMENTS).unwrap());
            let len = (rows - 1) * stride + width;
            Tensor::new((len * element.bytes()) as u64, element, len).strided(rows, stride)
        };
        let (x, y, all) = (strided(m, k), strided(m, n), strided(n, k));
        let matmul = Matmul::new::<Floats>(&target, [n, k]).unwrap();
        let product = matmul.plan(&x, &Fused::none(), &y).unwrap();
        for (plan, y) in [(product, y), (matmul.plan_dequantize(&all).unwrap(), all)] {
            for binding in plan.dispatches.iter().flat_map(|dispatch| &dispatch.bindings) {
                let bytes = match binding.resource {
                    Resource::Input(_) => x.buffer().next_multiple_of(4),
                    Resource::Output(_) => y.buffer().next_multiple_of(4),
                    Resource::Scratch => plan.scratch_bytes,
                    _ => limit,
                };
                let fits = binding.bytes <= limit && binding.offset + binding.bytes <= bytes;
                assert!(fits, "{binding:?} for {m}x{n}x{k} within {limit} bytes");
            }
        }
    }
}

#[derive(Epilogue)]
#[epilogue(acc + a[n] + b[n] + c[n] + d[n] + e[n])]
struct Five<'a> {
    a: &'a [f32],
    b: &'a [f32],
    c: &'a [f32],
    d: &'a [f32],
    e: &'a [f32],
}

#[test]
fn what_cannot_be_cut_to_fit_is_refused() {
    let plan = |target: Target, epilogue: &Fused<()>| {
        let matmul = Matmul::new::<Floats>(&target, [3, 32])?;
        matmul.plan(&tensor(32), epilogue, &tensor(3)).map(drop)
    };
    let five = Five::on_gpu(tensor(3), tensor(3), tensor(3), tensor(3), tensor(3));
    plan(Target::wgsl().bindings(9), &five).unwrap();
    for (target, epilogue, message) in [
        (Target::wgsl(), five, "5 tensors needs 9 storage buffers, but the device binds at most 8"),
        (Target::wgsl().binding_bytes(256), Fused::none(), "the device binds at most 256"),
        (Target::wgsl().shared_bytes(64), Fused::none(), "beyond this device's limits"),
    ] {
        let error = plan(target, &epilogue).unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
}

/// Multiplies by three panels that repeat, so that neither packing nor checking takes long.
fn check_repeating(gpu: &mut Wgsl, [n, k]: [usize; 2]) {
    const ROWS: usize = 48;
    let mut rng = Rng::with_seed(1);
    let block = |_| [0x00, 0x3c].into_iter().chain([(); 16].map(|()| rng.u8(..)));
    let blocks: Vec<u8> = (0..ROWS * k / 32).flat_map(block).collect();
    // Small integers, whose sums are exact in any order.
    let x = Host::new(&Vec::from_iter((0..k).map(|_| f32::from(rng.i8(-9..9)))), Element::F32);
    let matmul = Matmul::new::<Floats>(gpu.target(), [ROWS, k]).unwrap();
    let few = Packed { shards: matmul.pack(&blocks).unwrap(), matmul };
    let expected = few
        .multiply(gpu, std::slice::from_ref(&x), &(), Host::new(&[0.5; ROWS], Element::F32))
        .unwrap();

    let (matmul, panel) =
        (Matmul::new::<Floats>(gpu.target(), [n, k]).unwrap(), few.shards[0].len() / 3);
    let packed = few.shards[0].repeat(n / ROWS);
    let shards = packed.chunks((128 << 20) / panel * panel).map(Vec::from).collect();
    let y = Packed { matmul, shards }.multiply(gpu, &[x], &(), unwritten(n)).unwrap();
    assert!(y.buffer == expected.buffer.repeat(n / ROWS));
}

#[test]
fn a_grid_folds_into_two_dimensions() {
    let Some(mut gpu) = open() else { return };
    check_repeating(&mut gpu, [16 * 65541, 32]);
}

#[test]
#[ignore = "takes over a gigabyte, so even `.ci/long` skips it"]
fn an_output_layer_runs_within_the_default_limits() {
    let Some(mut gpu) = open() else { return };
    check_repeating(&mut gpu, OUTPUT_LAYER);
}
