//! wgpu's devices. Work is timed as one compute pass, with a timestamp at each end.

use anyhow::Result;
use nibblesmith::gpu::Plan;
use nibblesmith::internal::wgpu::run;
use nibblesmith::wgpu::Packed;
use nibblesmith_check::gpu::wgsl::{Wgsl, tensor};
use nibblesmith_check::gpu::{Array, Device, refused};
use wgpu::{Buffer, BufferUsages};

use super::adapters;
use super::timer::{Repeats, Timed};
use super::warmer::Warmer;

/// Copying is a shader, since a transfer command cannot stand between a pass's timestamps.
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

pub struct TimedWgsl {
    gpu: Wgsl,
    /// `None` for a software adapter.
    warmer: Option<Warmer>,
}

pub fn open(index: usize) -> Result<TimedWgsl> {
    let adapter = adapters::adapter(index)?;
    let (device, queue) = adapters::open(&adapter)?;
    let is_hardware = adapter.get_info().device_type != wgpu::DeviceType::Cpu;
    let warmer = is_hardware.then(|| Warmer::new(&device, &queue));
    Ok(TimedWgsl { gpu: Wgsl::new(device, queue)?, warmer })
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

impl Timed for TimedWgsl {
    type Device = Wgsl;
    /// A command buffer runs only once. It is submitted whole, so the host's time stays out.
    type Recording = ();

    fn device(&mut self) -> &mut Wgsl {
        &mut self.gpu
    }

    unsafe fn run(
        &mut self,
        plan: &Plan,
        w: &Packed,
        x: &Array<Buffer>,
        y: &mut Array<Buffer>,
    ) -> Result<()> {
        run(&mut self.gpu.context, self.gpu.commands.pass(), plan, w, tensor(x), tensor(y))
            .map_err(refused)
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
        let query_set = &self.gpu.device.create_query_set(&queries);
        let timestamp_writes = Some(wgpu::ComputePassTimestampWrites {
            query_set,
            beginning_of_pass_write_index: Some(0),
            end_of_pass_write_index: Some(1),
        });
        let pass = self
            .gpu
            .commands
            .encoder()
            .begin_compute_pass(&wgpu::ComputePassDescriptor { label: None, timestamp_writes });
        self.gpu.commands.pass = Some(pass.forget_lifetime());
        (0..repeats.timed).try_for_each(|_| work(self))?;

        // Metal may resolve a timestamp before the pass has written it, so that comes after a wait.
        let commands = self.gpu.finish()?;
        let run = || self.gpu.submit(commands).and_then(|()| self.gpu.wait());
        match &mut self.warmer {
            Some(warmer) => warmer.interrupt(run)?,
            None => run()?,
        }
        let stamps = self.gpu.allocate(16, BufferUsages::QUERY_RESOLVE | BufferUsages::COPY_SRC)?;
        self.gpu.commands.encoder().resolve_query_set(query_set, 0..2, &stamps, 0);
        let bytes = self.gpu.download(&stamps)?;
        let [start, end] = [0, 1].map(|index| u64::from_le_bytes(bytes.as_chunks().0[index]));
        Ok(end.saturating_sub(start) as f64 * f64::from(self.gpu.queue.get_timestamp_period())
            / 1e3)
    }

    fn time_copy(&mut self, from: &Buffer, to: &mut Buffer, repeats: Repeats) -> Result<f64> {
        let pipeline = pipeline(&self.gpu.device, COPY_SOURCE);
        let layout = &pipeline.get_bind_group_layout(0);
        self.time(&mut None, repeats, |Self { gpu, .. }| {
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
