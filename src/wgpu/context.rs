use std::fmt;

use wgpu::{
    BindGroup, BindGroupDescriptor, BindGroupEntry, BindingResource, Buffer, BufferBinding,
    BufferSlice, BufferUsages, Device, Queue,
};

use super::Recorder;
use super::buffers::{Argument, check_apart};
use super::device::{self, allocate, checked};
use super::parameters::{Parameters, Uniform};
use super::pipelines::{Pipeline, Pipelines};
use crate::gpu::{Backend, Binding, Fused, Matmul, Plan, Resource, Target, Tensor};
use crate::sys::error::ensure;
use crate::{Format, Kernel, Result};

/// Compiled kernels and scratch memory for one device.
pub struct Context {
    pub(super) device: Device,
    pub(super) queue: Queue,
    target: Target,
    /// What the offset of a storage binding must be a multiple of.
    alignment: u32,
    pipelines: Pipelines,
    parameters: Parameters,
    /// Calls share the scratch, since a queue runs them one after another.
    scratch: Option<Buffer>,
}

/// A matrix of weights on a device, from [`Context::pack`]. Any context of that device takes it.
pub struct Packed {
    pub(super) matmul: Matmul,
    pub(super) shards: Vec<Buffer>,
}

impl Context {
    /// Uses the limits and the features that `device` was opened with.
    ///
    /// # Errors
    /// If its workgroups are smaller than WebGPU's default.
    pub fn new(device: &Device, queue: &Queue) -> Result<Self> {
        Ok(Self {
            target: device::describe(device)?,
            alignment: device.limits().min_storage_buffer_offset_alignment,
            device: device.clone(),
            queue: queue.clone(),
            pipelines: Pipelines::default(),
            parameters: Parameters::default(),
            scratch: None,
        })
    }

    /// The device, for plans of your own.
    pub fn target(&self) -> &Target {
        &self.target
    }

    /// Packs for `target` from now on: usually [`target`](Self::target), with something changed.
    /// Whatever `target` claims and the device lacks is an error in the call that needs it.
    ///
    /// # Errors
    /// If `target` is not a WGSL target.
    pub fn set_target(&mut self, target: Target) -> Result<()> {
        let backend = target.backend();
        ensure!(backend == Backend::Wgsl, "wgpu runs wgsl, but this target is for {backend}");
        self.target = target;
        Ok(())
    }

    /// Repacks `n` rows of `k` weights on the host, and queues their copy to the device. The copy
    /// holds staging memory until the next submit.
    ///
    /// # Errors
    /// As [`Matmul::with_weights`], and if the device lacks the memory.
    pub fn pack<K: Kernel>(&self, weights: K::Weights<'_>, shape: [usize; 2]) -> Result<Packed> {
        let (matmul, shards) = Matmul::with_weights::<K>(&self.target, weights, shape)?;
        upload(self, matmul, &shards)
    }

    /// Like [`pack`](Self::pack), for the scheme that `format` picks, as in [`Kernel::pack_as`].
    pub fn pack_as<'a, K: Kernel>(
        &self,
        format: impl Into<Format<'a>>,
        bytes: &[u8],
        shape: [usize; 2],
    ) -> Result<Packed> {
        let matmul = Matmul::new_as::<K>(format, &self.target, shape)?;
        let shards = matmul.pack(bytes)?;
        upload(self, matmul, &shards)
    }

    /// Records `y[m, n] = x[m, k] * w[n, k]^T`, where `m` follows from the lengths.
    ///
    /// # Errors
    /// If a length does not fit the shape, if a buffer cannot be bound, or if the device fails.
    /// Nothing is recorded then.
    pub fn matmul(
        &mut self,
        commands: &mut impl Recorder,
        w: &Packed,
        x: Tensor<BufferSlice>,
        y: Tensor<BufferSlice>,
    ) -> Result<()> {
        self.matmul_with(commands, w, x, Fused::none(), y)
    }

    /// Like [`matmul`](Self::matmul), passing each sum through `epilogue` on its way to `y`.
    pub fn matmul_with<'a>(
        &mut self,
        commands: &mut impl Recorder,
        w: &Packed,
        x: Tensor<BufferSlice<'a>>,
        epilogue: Fused<BufferSlice<'a>>,
        y: Tensor<BufferSlice>,
    ) -> Result<()> {
        let plan = w.matmul.plan(&x, &epilogue, &y)?;
        self.launch(commands, &plan, &w.shards, &inputs(&x, [&epilogue]), &[argument("y", &y)])
    }

    /// Records writing all weights to `y[n, k]`.
    pub fn dequantize(
        &mut self,
        commands: &mut impl Recorder,
        w: &Packed,
        y: Tensor<BufferSlice>,
    ) -> Result<()> {
        self.launch(commands, &w.matmul.plan_dequantize(&y)?, &w.shards, &[], &[argument("y", &y)])
    }

    /// No kernel of `plan` may rely on zeroed workgroup memory.
    pub(super) fn launch(
        &mut self,
        commands: &mut dyn Recorder,
        plan: &Plan,
        weights: &[Buffer],
        inputs: &[Argument],
        outputs: &[Argument],
    ) -> Result<()> {
        self.launch_all(commands, std::slice::from_ref(plan), weights, inputs, outputs)
    }

    /// Records the `plans` of one call in order. The choices of experts are the last of `inputs`.
    pub(super) fn launch_all<'w>(
        &mut self,
        commands: &mut dyn Recorder,
        plans: &[Plan],
        weights: impl IntoIterator<Item = &'w Buffer>,
        inputs: &[Argument],
        outputs: &[Argument],
    ) -> Result<()> {
        let Some(first) = plans.iter().find(|plan| !plan.dispatches.is_empty()) else {
            return Ok(());
        };
        check_apart(inputs, outputs)?;
        self.reserve(plans.iter().map(|plan| plan.scratch_bytes).max().unwrap_or(0))?;
        let weights = Vec::from_iter(weights);
        let (device, scratch, alignment) = (&self.device, &self.scratch, self.alignment);
        let bind = |binding: &Binding| {
            let argument = match binding.resource {
                Resource::Input(index) => inputs.get(index).copied(),
                Resource::Output(index) => outputs.get(index).copied(),
                Resource::Weights(index) => weights.get(index).copied().map(whole("the weights")),
                Resource::Choices => inputs.last().copied(),
                Resource::Scratch => scratch.as_ref().map(whole("scratch")),
            };
            argument.expect("a plan binds what it was made from").bind(binding, alignment)
        };
        // All bindings are checked before anything is recorded.
        let launches = plans
            .iter()
            .flat_map(|plan| plan.dispatches.iter().map(move |dispatch| (plan, dispatch)));
        let mut steps = Vec::new();
        for (plan, dispatch) in launches {
            let buffers = dispatch.bindings.iter().map(bind).collect::<Result<Vec<_>>>()?;
            let pipeline = self.pipelines.get(device, plan, dispatch)?;
            let parameters = self.parameters.place(device, &self.queue, &dispatch.parameters)?;
            let group = bind_group(device, &pipeline, buffers, &parameters)?;
            steps.push((pipeline.pipeline, group, dispatch.grid));
        }
        commands.in_pass(first.name(), &|pass| {
            for (pipeline, group, [x, y, z]) in &steps {
                pass.set_pipeline(pipeline);
                pass.set_bind_group(0, group, &[]);
                pass.dispatch_workgroups(*x, *y, *z);
            }
        });
        Ok(())
    }

    fn reserve(&mut self, bytes: u64) -> Result<()> {
        if bytes > self.scratch.as_ref().map_or(0, Buffer::size) {
            let roomy = bytes.max(1 << 20).next_power_of_two();
            let size = roomy.min(self.device.limits().max_buffer_size).max(bytes);
            self.scratch = Some(allocate(&self.device, "scratch", size, BufferUsages::STORAGE)?);
        }
        Ok(())
    }
}

impl Packed {
    /// The matrix's shape, size and variants.
    pub fn as_matmul(&self) -> &Matmul {
        &self.matmul
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Context").field("target", &self.target).finish_non_exhaustive()
    }
}

impl fmt::Debug for Packed {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_tuple("Packed").field(&self.matmul).finish()
    }
}

/// `x`, then the tensors of each epilogue.
pub(super) fn inputs<'a: 'e, 'e>(
    x: &Tensor<BufferSlice<'a>>,
    epilogues: impl IntoIterator<Item = &'e Fused<BufferSlice<'a>>>,
) -> Vec<Argument<'a>> {
    let operands = epilogues.into_iter().flat_map(Fused::named_tensors);
    [argument("x", x)]
        .into_iter()
        .chain(operands.map(|(name, tensor)| argument(name, tensor)))
        .collect()
}

pub(super) fn argument<'a>(name: &'a str, tensor: &Tensor<BufferSlice<'a>>) -> Argument<'a> {
    Argument { name, buffer: tensor.buffer }
}

fn whole<'a>(name: &'a str) -> impl Fn(&'a Buffer) -> Argument<'a> {
    move |buffer| Argument { name, buffer: buffer.slice(..) }
}

fn bind_group(
    device: &Device,
    pipeline: &Pipeline,
    storage: Vec<BufferBinding>,
    Uniform { buffer, offset, size }: &Uniform,
) -> Result<BindGroup> {
    let uniform = BufferBinding { buffer, offset: *offset, size: Some(*size) };
    let entry =
        |(buffer, binding)| BindGroupEntry { binding, resource: BindingResource::Buffer(buffer) };
    let entries: Vec<_> = storage.into_iter().chain([uniform]).zip(0..).map(entry).collect();
    let descriptor =
        BindGroupDescriptor { label: None, layout: &pipeline.layout, entries: &entries };
    checked(device, "binding the buffers", || device.create_bind_group(&descriptor))
}

/// Queues copying what `matmul` packed to the device.
pub fn upload(context: &Context, matmul: Matmul, shards: &[Vec<u8>]) -> Result<Packed> {
    Ok(Packed { matmul, shards: copy_shards(context, shards)? })
}

pub(super) fn copy_shards(context: &Context, shards: &[Vec<u8>]) -> Result<Vec<Buffer>> {
    let Context { device, queue, .. } = context;
    let copy = |shard: &Vec<u8>| {
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_DST;
        let buffer = allocate(device, "weights", shard.len() as u64, usage)?;
        let action = format!("copying {} bytes of weights to the device", shard.len());
        checked(device, &action, || queue.write_buffer(&buffer, 0, shard))?;
        Ok(buffer)
    };
    shards.iter().map(copy).collect()
}

/// Records a matmul's `plan`, which may have another variant than `w` would choose. It has no
/// epilogue, and is for the kernel, the shape and the binding size of `w`.
pub fn run(
    context: &mut Context,
    commands: &mut impl Recorder,
    plan: &Plan,
    w: &Packed,
    x: Tensor<BufferSlice>,
    y: Tensor<BufferSlice>,
) -> Result<()> {
    context.launch(commands, plan, &w.shards, &[argument("x", &x)], &[argument("y", &y)])
}

/// Compiles all that `plan` needs.
pub fn compile(context: &mut Context, plan: &Plan) -> Result<()> {
    let Context { device, pipelines, .. } = context;
    plan.dispatches.iter().try_for_each(|dispatch| pipelines.get(device, plan, dispatch).map(drop))
}
