use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use cudarc::driver::sys::CUstreamCaptureStatus;
use cudarc::driver::{CudaSlice, CudaStream};
use cudarc::nvrtc::Ptx;

use super::buffers::{Argument, Located};
use super::device::{self, failed};
use super::launch::Module;
use super::programs::Programs;
use super::{Input, Output};
use crate::gpu::{Binding, Fused, Matmul, Plan, Resource, Target, Tensor};
use crate::sys::error::ensure;
use crate::{ErrorKind, Format, Kernel, Result};

/// Compiled kernels and scratch memory for one stream.
pub struct Context {
    pub(super) stream: Arc<CudaStream>,
    target: Target,
    pub(super) programs: Programs,
    pub(super) modules: HashMap<String, Loaded>,
    /// The last buffer is in use. A captured graph may still refer to the smaller ones before it.
    scratch: Vec<CudaSlice<u8>>,
}

pub(super) struct Loaded {
    pub module: Module,
    /// Whether its kernels wait for earlier ones themselves, and so may be started early.
    pub overlaps: bool,
}

/// A matrix of weights on a device, from [`Context::pack`]. Any context of that device takes it.
pub struct Packed {
    pub(super) matmul: Matmul,
    pub(super) shards: Vec<CudaSlice<u8>>,
}

impl Context {
    /// # Errors
    /// If the device is older than compute capability 8.0, or `NIBBLESMITH_CACHE` has a bad value.
    pub fn new(stream: Arc<CudaStream>) -> Result<Self> {
        let target = device::describe(stream.context())?;
        let programs = Programs::new(&target)?;
        Ok(Self { stream, target, programs, modules: HashMap::new(), scratch: Vec::new() })
    }

    /// The device, for plans of your own.
    pub fn target(&self) -> &Target {
        &self.target
    }

    /// Repacks `n` rows of `k` weights on the host, and copies them to the device.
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

    /// Queues `y[m, n] = x[m, k] * w[n, k]^T`, where `m` follows from the lengths.
    ///
    /// # Errors
    /// If a length does not fit the shape, if NVRTC is missing, or if the device fails.
    pub fn matmul<'a>(
        &mut self,
        w: &Packed,
        x: impl Into<Tensor<Input<'a>>>,
        y: impl Into<Tensor<Output<'a>>>,
    ) -> Result<()> {
        self.matmul_with(w, x, Fused::none(), y)
    }

    /// Like [`matmul`](Self::matmul), passing each sum through `epilogue` on its way to `y`.
    pub fn matmul_with<'a>(
        &mut self,
        w: &Packed,
        x: impl Into<Tensor<Input<'a>>>,
        epilogue: Fused<Input<'a>>,
        y: impl Into<Tensor<Output<'a>>>,
    ) -> Result<()> {
        let (x, y) = (x.into(), y.into());
        let plan = w.matmul.plan(&x, &epilogue, &y)?;
        self.launch_fused(&plan, &w.shards, x, &epilogue, y)
    }

    pub(super) fn launch_fused<'a>(
        &mut self,
        plan: &Plan,
        weights: &[CudaSlice<u8>],
        x: Tensor<Input<'a>>,
        epilogue: &Fused<Input<'a>>,
        y: Tensor<Output>,
    ) -> Result<()> {
        self.launch(plan, weights, &inputs(x, [epilogue]), &mut [Argument::of("y", y)])
    }

    /// Queues writing all weights to `y[n, k]`.
    pub fn dequantize<'a>(&mut self, w: &Packed, y: impl Into<Tensor<Output<'a>>>) -> Result<()> {
        let y = y.into();
        self.launch(&w.matmul.plan_dequantize(&y)?, &w.shards, &[], &mut [Argument::of("y", y)])
    }

    /// Runs `ptx` for the plans with this [name](Plan::name), in place of compiling their source.
    ///
    /// # Errors
    /// If code of that name is loaded already, or the driver refuses this.
    ///
    /// # Safety
    /// `ptx` is what [`ptx`](super::ptx), or `nibblesmith emit`, made under that name.
    pub unsafe fn use_ptx(&mut self, name: &str, ptx: &str) -> Result<()> {
        ensure!(!ptx.contains('\0'), "the PTX for {name} is not text");
        ensure!(!self.modules.contains_key(name), "{name} is loaded already");
        // PTX for sm_80 runs on later devices too, but does not wait for earlier kernels.
        self.load_module(name, Ptx::from_src(ptx), ptx.contains("griddepcontrol.wait"))
    }

    pub(super) fn load_module(&mut self, name: &str, code: Ptx, waits: bool) -> Result<()> {
        if !self.modules.contains_key(name) {
            let module = self
                .stream
                .context()
                .load_module(code)
                .map_err(failed(&format!("loading {name}")))?;
            let overlaps = waits && self.target.0.has_capability(90);
            self.modules.insert(name.into(), Loaded { module: Module::new(module), overlaps });
        }
        Ok(())
    }

    pub(super) fn load_program(&mut self, plan: &Plan) -> Result<()> {
        if self.modules.contains_key(plan.name()) {
            return Ok(());
        }
        let code = self.programs.code(plan)?;
        self.load_module(plan.name(), code, true)
    }

    /// Every kernel of `plan` must call `await_earlier_kernels`.
    pub(super) fn launch<'a>(
        &mut self,
        plan: &Plan,
        weights: &[CudaSlice<u8>],
        inputs: &[Argument<'a, Input<'a>>],
        outputs: &mut [Argument<Output>],
    ) -> Result<()> {
        self.launch_all(std::slice::from_ref(plan), weights, inputs, outputs)
    }

    /// Launches the `plans` of one call in order. The choices of experts are the last of `inputs`.
    pub(super) fn launch_all<'a, 'w>(
        &mut self,
        plans: &[Plan],
        weights: impl IntoIterator<Item = &'w CudaSlice<u8>>,
        inputs: &[Argument<'a, Input<'a>>],
        outputs: &mut [Argument<Output>],
    ) -> Result<()> {
        let is_due = |plan: &&Plan| !plan.dispatches.is_empty() && !self.programs.defers(plan);
        let plans = Vec::from_iter(plans.iter().filter(is_due));
        let Some(scratch_bytes) = plans.iter().map(|plan| plan.scratch_bytes).max() else {
            return Ok(());
        };
        plans.iter().try_for_each(|plan| self.load_program(plan))?;
        self.reserve(scratch_bytes)?;

        let stream = &*self.stream;
        let own = |name, slice| {
            Located::input(&Argument { name, buffer: Input(slice), alignment: 16 }, stream)
        };
        let weights = weights
            .into_iter()
            .map(|shard| own("the weights", shard))
            .collect::<Result<Vec<_>>>()?;
        let inputs =
            inputs.iter().map(|input| Located::input(input, stream)).collect::<Result<Vec<_>>>()?;
        let outputs = outputs
            .iter_mut()
            .map(|output| Located::output(output, stream))
            .collect::<Result<Vec<_>>>()?;
        // Only this stream ever touches the scratch.
        let scratch = self.scratch.last().map(|scratch| own("scratch", scratch)).transpose()?;
        let address = |binding: &Binding| {
            let located = match binding.resource {
                Resource::Input(index) => inputs.get(index),
                Resource::Output(index) => outputs.get(index),
                Resource::Weights(index) => weights.get(index),
                Resource::Choices => inputs.last(),
                Resource::Scratch => scratch.as_ref(),
            };
            let Located { name, address, bytes, .. } =
                located.expect("a plan binds what it was made from");
            let needed = binding.offset.saturating_add(binding.bytes);
            ensure!(needed <= *bytes, "{name} needs {needed} bytes, but its buffer has {bytes}");
            Ok(address + binding.offset)
        };
        // All bindings are checked before anything is written.
        let launches = plans
            .iter()
            .flat_map(|plan| plan.dispatches.iter().map(move |dispatch| (plan, dispatch)));
        let addresses =
            launches.clone().map(|(_, dispatch)| dispatch.bindings.iter().map(address).collect());
        let addresses = addresses.collect::<Result<Vec<Vec<_>>>>()?;

        stream.context().bind_to_thread().map_err(failed("selecting the device"))?;
        for ((plan, dispatch), addresses) in launches.zip(&addresses) {
            let Loaded { module, overlaps } =
                self.modules.get_mut(plan.name()).expect("loaded above");
            // SAFETY: the module has the plan's name, which hashes its source; `address` checked
            // each range; and cudarc frees memory only after the work that the guards record.
            unsafe { module.launch(stream.cu_stream(), dispatch, addresses, *overlaps) }
                .map_err(|error| failed(&format!("launching {}", plan.name()))(error))?;
        }
        Ok(())
    }

    pub(super) fn reserve(&mut self, bytes: u64) -> Result<()> {
        if bytes > self.scratch.last().map_or(0, |scratch| scratch.len() as u64) {
            // What a capture allocates belongs to the graph, and does not exist for other calls.
            let capture =
                self.stream.capture_status().map_err(failed("asking about the stream"))?;
            ensure!(
                capture == CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE,
                "this call needs more scratch, which cannot be allocated while a graph is \
                 captured; make the call once before the capture, or in `compile_ahead`"
            );
            let size = usize::try_from(bytes.max(1 << 20).next_power_of_two());
            let size = size.map_err(|_| {
                ErrorKind::TooLarge.error(format!("{bytes} bytes of scratch cannot be addressed"))
            })?;
            // SAFETY: kernels write scratch before they read it.
            let scratch = unsafe { self.stream.alloc(size) };
            self.scratch
                .push(scratch.map_err(failed(&format!("allocating {size} bytes of scratch")))?);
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
    x: Tensor<Input<'a>>,
    epilogues: impl IntoIterator<Item = &'e Fused<Input<'a>>>,
) -> Vec<Argument<'a, Input<'a>>> {
    let operands = epilogues.into_iter().flat_map(Fused::named_tensors);
    [Argument::of("x", x)]
        .into_iter()
        .chain(operands.map(|(name, tensor)| Argument::of(name, *tensor)))
        .collect()
}

/// Copies what `matmul` packed to the device.
pub fn upload(context: &Context, matmul: Matmul, shards: &[Vec<u8>]) -> Result<Packed> {
    Ok(Packed { matmul, shards: copy_shards(context, shards)? })
}

pub(super) fn copy_shards(context: &Context, shards: &[Vec<u8>]) -> Result<Vec<CudaSlice<u8>>> {
    let copy = |shard: &Vec<u8>| {
        // The driver does not allocate nothing.
        let bytes = if shard.is_empty() { &[0; 16] } else { &shard[..] };
        let action = format!("copying {} bytes of weights to the device", shard.len());
        context.stream.clone_htod(bytes).map_err(failed(&action))
    };
    shards.iter().map(copy).collect()
}

/// Queues a matmul's `plan`, which may have another variant than `w` would choose.
///
/// # Safety
/// The plan is unchanged, has no epilogue, and is for the kernel and the shape of `w`.
pub unsafe fn run(
    context: &mut Context,
    plan: &Plan,
    w: &Packed,
    x: Tensor<Input>,
    y: Tensor<Output>,
) -> Result<()> {
    context.launch(plan, &w.shards, &[Argument::of("x", x)], &mut [Argument::of("y", y)])
}

/// Takes machine code that was compiled ahead, perhaps on another thread.
///
/// # Safety
/// `cubin` is what [`Cubins`](super::cubins::Cubins) made of `plan` for this device.
pub unsafe fn load_cubin(context: &mut Context, plan: &Plan, cubin: Vec<u8>) -> Result<()> {
    context.load_module(plan.name(), Ptx::from_binary(cubin), true)
}
