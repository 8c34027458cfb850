//! Recording into an engine's pass and buffers, and misuse of that.

use nibblesmith::gpu::{Element, Target, Tensor};
use nibblesmith::wgpu::{Context, Packed};
use nibblesmith::{Epilogue, Result};
use nibblesmith_check::gpu::wgsl::Wgsl;
use nibblesmith_check::gpu::{Device, Host};
use wgpu::{Buffer, BufferSlice, BufferUsages, Features, Limits};

use super::{adapter, open, open_with};
use crate::suite::Floats;

/// Three rows of 32 weights, all 2.
fn twos(gpu: &Wgsl) -> Packed {
    let block = [&[0x00, 0x3c][..], &[0xaa; 16]].concat();
    gpu.context.pack::<Floats>(&block.repeat(3), [3, 32]).unwrap()
}

fn floats(gpu: &Wgsl, values: &[f32]) -> Buffer {
    gpu.upload(&Host::new(values, Element::F32).buffer).unwrap()
}

fn multiply(gpu: &mut Wgsl, w: &Packed, x: BufferSlice, y: BufferSlice) -> Result<()> {
    let (x, y) = (Tensor::new(x, Element::F32, 32), Tensor::new(y, Element::F32, 3));
    let mut commands = gpu.device.create_command_encoder(&Default::default());
    let result = gpu.context.matmul(&mut commands, w, x, y);
    // Even after an error, the engine's encoder is still good.
    gpu.queue.submit([commands.finish()]);
    result
}

#[derive(Epilogue)]
#[epilogue(acc * factor)]
struct Scale {
    factor: f32,
}

#[test]
fn calls_in_one_pass_keep_their_own_parameters_and_offsets() {
    // More than one page of parameters holds.
    const CALLS: usize = 1100;
    let Some(mut gpu) = open() else { return };
    let (w, x) = (twos(&gpu), floats(&gpu, &[[1.0; 64], [2.0; 64]].concat()));
    let (y, mut commands) = (
        floats(&gpu, &vec![-1.0; 64 * CALLS]),
        gpu.device.create_command_encoder(&Default::default()),
    );
    let mut expected = vec![-1.0; 64 * CALLS];
    let mut pass = commands.begin_compute_pass(&Default::default());
    for call in 0..CALLS {
        let x = Tensor::new(x.slice(256 * (call as u64 % 2)..), Element::F32, 32);
        let y = Tensor::new(y.slice(256 * call as u64..), Element::F32, 3);
        gpu.context.matmul_with(&mut pass, &w, x, Scale::on_gpu(call as f32), y).unwrap();
        expected[64 * call..][..3].fill((64 * (1 + call % 2) * call) as f32);
    }
    drop(pass);
    gpu.queue.submit([commands.finish()]);
    assert!(gpu.download(&y).unwrap() == Host::new(&expected, Element::F32).buffer);
}

#[test]
fn buffers_that_cannot_be_bound_are_refused() {
    let (Some(mut gpu), Some(other)) = (open(), open()) else { return };
    let (w, [x, y, destroyed]) = (twos(&gpu), [(); 3].map(|()| floats(&gpu, &[0.0; 128])));
    destroyed.destroy();
    let (usage, foreign) = (BufferUsages::UNIFORM, floats(&other, &[0.0; 32]));
    let descriptor =
        wgpu::BufferDescriptor { label: None, size: 128, usage, mapped_at_creation: false };
    let uniform = gpu.device.create_buffer(&descriptor);
    for (x, y, message) in [
        (x.slice(..124), y.slice(..), "x needs 128 bytes, but its buffer has 124"),
        (x.slice(..), y.slice(..8), "y needs 12 bytes, but its buffer has 8"),
        (x.slice(4..), y.slice(..), "x starts at byte 4 of its buffer, which is not a multiple of"),
        (x.slice(..), uniform.slice(..), "the buffer of y lacks the usage STORAGE"),
        (x.slice(..256), x.slice(256..), "x and y are in one buffer"),
        (destroyed.slice(..), y.slice(..), "destroyed"),
        (foreign.slice(..), y.slice(..), "binding the buffers failed"),
    ] {
        let error = multiply(&mut gpu, &w, x, y).unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
    multiply(&mut gpu, &w, x.slice(..), y.slice(..)).unwrap();
}

#[test]
fn what_the_device_lacks_is_named() {
    let Some(adapter) = adapter() else { return };
    let limits = Limits { max_compute_invocations_per_workgroup: 128, ..Limits::defaults() };
    let descriptor = wgpu::DeviceDescriptor { required_limits: limits, ..Default::default() };
    let (device, queue) = pollster::block_on(adapter.request_device(&descriptor)).unwrap();
    let error = Context::new(&device, &queue).unwrap_err().to_string();
    assert!(error.contains("at most 128 threads"), "{error}");

    let mut gpu = open_with(Features::empty(), Limits::defaults()).unwrap();
    assert!(gpu.context.set_target(Target::cuda()).is_err());
    gpu.context.set_target(Target::wgsl().f16(true)).unwrap();
    let (w, y, mut commands) = (
        twos(&gpu),
        floats(&gpu, &[0.0; 48]),
        gpu.device.create_command_encoder(&Default::default()),
    );
    let y = Tensor::new(y.slice(..), Element::F16, 96);
    let error = gpu.context.dequantize(&mut commands, &w, y).unwrap_err().to_string();
    assert!(error.starts_with("compiling") && error.contains("enable f16"), "{error}");
}

#[test]
fn a_lost_device_is_an_error() {
    let Some(mut gpu) = open() else { return };
    let (w, [x, y]) = (twos(&gpu), [(); 2].map(|()| floats(&gpu, &[0.0; 32])));
    multiply(&mut gpu, &w, x.slice(..), y.slice(..)).unwrap();
    gpu.device.destroy();
    let packing = gpu.context.pack::<Floats>(&[0; 18], [1, 32]).map(drop);
    for result in [packing, multiply(&mut gpu, &w, x.slice(..), y.slice(..))] {
        let error = result.unwrap_err().to_string();
        assert!(error.contains("is lost or destroyed"), "{error}");
    }
}
