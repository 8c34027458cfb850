//! wgpu's devices. Work is timed as one compute pass, with a timestamp at each end.

use std::fmt::Display;
use std::sync::mpsc;

use anyhow::{Error, Result, anyhow};
use nibblesmith::gpu::{Matmul, Plan, Target, Tensor};
use nibblesmith::internal::wgpu::{compile, run, upload};
use nibblesmith::wgpu::{Context, Packed};
use wgpu::{Buffer, BufferSlice, BufferUsages, CommandEncoder, ComputePass, ErrorFilter};

use super::adapters;
use super::array::Array;
use super::device::{Device, Repeats};
use super::epilogues::Finish;
use super::operations::Launcher;
use super::warmer::Warmer;
use crate::target::candidate::FailureKind;

/// A transfer command cannot stand between a pass's timestamps.
const COPY_SOURCE: &str = "
@group(0) @binding(0) var<storage, read> source: array<vec4<u32>>;
@group(0) @binding(1) var<storage, read_write> destination: array<vec4<u32>>;

@compute @workgroup_size(256)
fn copy(@builtin(global_invocation_id) id: vec3<u32>) {
    destination[id.x] = source[id.x];
}";
const COPY_WORKGROUP_BYTES: u64 = 256 * 16;
/// Within the default limits on a binding and on a grid.
const COPY_DISPATCH_BYTES: u64 = 128 << 20;

pub struct Wgsl {
    context: Context,
    commands: Commands,
    device: wgpu::Device,
    queue: wgpu::Queue,
    /// `None` for a software adapter.
    warmer: Option<Warmer>,
}

/// What is not yet submitted.
struct Commands {
    pass: Option<ComputePass<'static>>,
    encoder: CommandEncoder,
}

impl Commands {
    fn new(device: &wgpu::Device) -> Self {
        Self { pass: None, encoder: device.create_command_encoder(&Default::default()) }
    }

    fn pass(&mut self) -> &mut ComputePass<'static> {
        self.pass.get_or_insert_with(|| {
            self.encoder.begin_compute_pass(&Default::default()).forget_lifetime()
        })
    }

    /// Ends the pass.
    fn encoder(&mut self) -> &mut CommandEncoder {
        self.pass = None;
        &mut self.encoder
    }
}

impl Wgsl {
    pub fn open(index: usize) -> Result<Self> {
        let adapter = adapters::adapter(index)?;
        let (device, queue) = adapters::open(&adapter)?;
        let is_hardware = adapter.get_info().device_type != wgpu::DeviceType::Cpu;
        Ok(Self {
            warmer: is_hardware.then(|| Warmer::new(&device, &queue)),
            context: Context::new(&device, &queue)?,
            commands: Commands::new(&device),
            device,
            queue,
        })
    }

    fn allocate(&self, size: u64, usage: BufferUsages) -> Result<Buffer> {
        let descriptor =
            wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false };
        self.checked(&format!("allocating {size} bytes on the device"), || {
            self.device.create_buffer(&descriptor)
        })
    }

    /// wgpu would panic instead.
    fn checked<T>(&self, action: &str, work: impl FnOnce() -> T) -> Result<T> {
        let scopes = [ErrorFilter::Validation, ErrorFilter::OutOfMemory]
            .map(|filter| self.device.push_error_scope(filter));
        let value = work();
        let errors: Vec<_> =
            scopes.into_iter().rev().filter_map(|scope| pollster::block_on(scope.pop())).collect();
        errors.first().map_or(Ok(value), |error| Err(anyhow!("{action} failed: {error}")))
    }

    fn compile(&mut self, plan: &Plan) -> Result<()> {
        Ok(compile(&mut self.context, plan).map_err(|error| FailureKind::Compile.because(error))?)
    }

    fn finish(&mut self) -> Result<wgpu::CommandBuffer> {
        let Commands { pass, encoder } =
            std::mem::replace(&mut self.commands, Commands::new(&self.device));
        drop(pass);
        self.checked("recording", || encoder.finish()).map_err(refused)
    }

    fn submit(&self, commands: wgpu::CommandBuffer) -> Result<()> {
        self.checked("submitting", || self.queue.submit([commands])).map(drop).map_err(refused)
    }

    fn wait(&self) -> Result<()> {
        self.device.poll(wgpu::PollType::wait_indefinitely()).map(drop).map_err(lost)
    }
}

/// For a source with one entry point.
pub(super) fn pipeline(device: &wgpu::Device, source: &str) -> wgpu::ComputePipeline {
    let source = wgpu::ShaderSource::Wgsl(source.into());
    device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label: None,
        layout: None,
        module: &device.create_shader_module(wgpu::ShaderModuleDescriptor { label: None, source }),
        entry_point: None,
        compilation_options: Default::default(),
        cache: None,
    })
}

impl Device for Wgsl {
    type Buffer = Buffer;
    type Weights = Packed;
    /// A command buffer runs only once. It is submitted whole, so the host's time stays out.
    type Recording = ();

    fn target(&self) -> &Target {
        self.context.target()
    }

    fn launcher(&mut self) -> Launcher<'_> {
        Launcher::Wgsl(&mut self.context, &self.device, &self.queue)
    }

    fn upload(&mut self, bytes: &[u8]) -> Result<Buffer> {
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        let buffer = self.allocate(bytes.len() as u64, usage)?;
        let action = format!("copying {} bytes to the device", bytes.len());
        self.checked(&action, || self.queue.write_buffer(&buffer, 0, bytes))?;
        Ok(buffer)
    }

    fn download(&mut self, buffer: &Buffer) -> Result<Vec<u8>> {
        let staging =
            self.allocate(buffer.size(), BufferUsages::MAP_READ | BufferUsages::COPY_DST)?;
        self.commands.encoder().copy_buffer_to_buffer(buffer, 0, &staging, 0, buffer.size());
        let commands = self.finish()?;
        self.submit(commands)?;
        let (sender, mapped) = mpsc::channel();
        staging.map_async(wgpu::MapMode::Read, .., move |result| drop(sender.send(result)));
        self.wait()?;
        mapped.try_recv().map_err(lost)?.map_err(lost)?;
        Ok(staging.get_mapped_range(..).map_err(lost)?.to_vec())
    }

    fn upload_weights(&mut self, matmul: &Matmul, shards: &[Vec<u8>]) -> Result<Packed> {
        let packed = upload(&self.context, matmul.clone(), shards)?;
        // This frees the staging memory before the next copy takes more.
        self.queue.submit([]);
        self.wait()?;
        Ok(packed)
    }

    fn multiply(
        &mut self,
        w: &Packed,
        x: &Array<Buffer>,
        finish: Option<&Finish<Buffer>>,
        y: &mut Array<Buffer>,
    ) -> Result<()> {
        let (x, epilogue, y) =
            (tensor(x), Finish::fused(finish, |buffer| buffer.slice(..)), tensor(y));
        self.compile(&w.as_matmul().plan(&x, &epilogue, &y)?)?;
        self.context.matmul_with(self.commands.pass(), w, x, epilogue, y).map_err(refused)
    }

    fn dequantize(&mut self, w: &Packed, y: &mut Array<Buffer>) -> Result<()> {
        self.compile(&w.as_matmul().plan_dequantize(&tensor(y))?)?;
        self.context.dequantize(self.commands.pass(), w, tensor(y)).map_err(refused)
    }

    unsafe fn run(
        &mut self,
        plan: &Plan,
        w: &Packed,
        x: &Array<Buffer>,
        y: &mut Array<Buffer>,
    ) -> Result<()> {
        run(&mut self.context, self.commands.pass(), plan, w, tensor(x), tensor(y)).map_err(refused)
    }

    /// In a pass of its own. All work goes without gaps.
    fn at_once(&mut self, mut work: impl FnMut(&mut Self) -> Result<()>) -> Result<()> {
        self.commands.encoder();
        work(self)
    }

    fn time(
        &mut self,
        _: &mut Option<()>,
        repeats: Repeats,
        mut work: impl FnMut(&mut Self) -> Result<()>,
    ) -> Result<f64> {
        (0..repeats.untimed).try_for_each(|_| work(self))?;
        let queries =
            wgpu::QuerySetDescriptor { label: None, ty: wgpu::QueryType::Timestamp, count: 2 };
        let query_set = &self.device.create_query_set(&queries);
        let timestamp_writes = Some(wgpu::ComputePassTimestampWrites {
            query_set,
            beginning_of_pass_write_index: Some(0),
            end_of_pass_write_index: Some(1),
        });
        let pass = self
            .commands
            .encoder()
            .begin_compute_pass(&wgpu::ComputePassDescriptor { label: None, timestamp_writes });
        self.commands.pass = Some(pass.forget_lifetime());
        (0..repeats.timed).try_for_each(|_| work(self))?;

        // Metal may resolve a timestamp before the pass has written it, so that comes after a wait.
        let (commands, mut warmer) = (self.finish()?, self.warmer.take());
        let run = || self.submit(commands).and_then(|()| self.wait());
        match &mut warmer {
            Some(warmer) => warmer.interrupt(run)?,
            None => run()?,
        }
        self.warmer = warmer;
        let stamps = self.allocate(16, BufferUsages::QUERY_RESOLVE | BufferUsages::COPY_SRC)?;
        self.commands.encoder().resolve_query_set(query_set, 0..2, &stamps, 0);
        let bytes = self.download(&stamps)?;
        let [start, end] = [0, 1].map(|index| u64::from_le_bytes(bytes.as_chunks().0[index]));
        Ok(end.saturating_sub(start) as f64 * f64::from(self.queue.get_timestamp_period()) / 1e3)
    }

    fn time_copy(&mut self, from: &Buffer, to: &mut Buffer, repeats: Repeats) -> Result<f64> {
        let pipeline = pipeline(&self.device, COPY_SOURCE);
        let layout = &pipeline.get_bind_group_layout(0);
        self.time(&mut None, repeats, |gpu| {
            for start in (0..from.size()).step_by(COPY_DISPATCH_BYTES as usize) {
                let bytes = COPY_DISPATCH_BYTES.min(from.size() - start);
                let entries = &[(0, from), (1, to)].map(|(binding, buffer)| {
                    let range =
                        wgpu::BufferBinding { buffer, offset: start, size: bytes.try_into().ok() };
                    wgpu::BindGroupEntry { binding, resource: wgpu::BindingResource::Buffer(range) }
                });
                let group = gpu.device.create_bind_group(&wgpu::BindGroupDescriptor {
                    label: None,
                    layout,
                    entries,
                });
                let pass = gpu.commands.pass();
                pass.set_pipeline(&pipeline);
                pass.set_bind_group(0, &group, &[]);
                pass.dispatch_workgroups((bytes / COPY_WORKGROUP_BYTES) as u32, 1, 1);
            }
            Ok(())
        })
    }
}

fn tensor(array: &Array<Buffer>) -> Tensor<BufferSlice<'_>> {
    array.form.tensor(array.buffer.slice(..))
}

fn lost(error: impl Display) -> Error {
    refused(format!("the device was lost: {error}"))
}

fn refused(error: impl Display) -> Error {
    FailureKind::Crash.because(error).into()
}
