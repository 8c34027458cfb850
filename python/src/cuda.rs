//! Products on CUDA. The caller owns all memory and the stream, and NVRTC compiles any numerics.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context as _, bail, ensure};
use nibblesmith::cuda::{self, Context};
use nibblesmith::gpu::{self, Element, Fused, Matmul, Resource, Tensor};
use nibblesmith::internal::cuda::launch_on;
use nibblesmith::internal::gpu::{GpuKernel, matmul_of, pack_opened};
use nibblesmith_dsl::ir::matrix;
use nibblesmith_dsl::lock::Lock;
use pyo3::prelude::*;

use crate::cpu::Bias;
use crate::error::Result;
use crate::kernels;
use crate::matrix::Matrix;
use crate::values::Bytes;

/// Of the shards within a matrix's one buffer, and of that buffer and the scratch.
const ALIGNMENT: usize = 256;

/// Making one, and launching on it, makes it the thread's current device.
#[pyclass(frozen)]
pub struct Device(Arc<Mutex<State>>);

struct State {
    context: Context,
    /// By the text of the signature.
    kernels: HashMap<String, Arc<GpuKernel>>,
    layouts: Vec<Layout>,
}

/// All of a packed matrix but its bytes. Layers that are alike share one, and so a compiled graph.
struct Layout {
    signature: String,
    matrix: matrix::Matrix,
    matmul: Matmul,
    /// Where each shard starts, and the last ends.
    offsets: Arc<[usize]>,
}

// A thread that holds the lock never waits for the interpreter.
fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}

fn element(dtype: u8) -> anyhow::Result<Element> {
    let all = [Element::F32, Element::F16, Element::Bf16];
    all.get(usize::from(dtype)).copied().with_context(|| format!("{dtype} is no type of float"))
}

#[pymethods]
impl Device {
    #[new]
    fn new(ordinal: usize) -> Result<Self> {
        let context = Context::new(cuda::open(ordinal)?.default_stream())?;
        let state = State { context, kernels: HashMap::new(), layouts: Vec::new() };
        Ok(Self(Arc::new(Mutex::new(state))))
    }

    /// The number of its layout, and the bytes to copy to the device.
    fn pack(&self, py: Python, matrix: &Matrix, activations: &str) -> Result<(usize, Bytes)> {
        py.detach(|| {
            let records = matrix.records()?;
            let signature = kernels::signature(records.numerics(), activations)?;
            let (text, state) = (signature.to_string(), &mut *lock(&self.0));
            // SAFETY: the renderer is the templates'.
            let render = || unsafe {
                GpuKernel::rendered(&signature, Lock::default(), nibblesmith_templates::gpu_body)
            };
            let kernel = state.kernels.entry(text.clone()).or_insert_with(render).clone();
            let matmul = matmul_of(kernel, state.context.target(), &records.matrix)?;
            let (mut bytes, mut offsets) = (Vec::new(), vec![0]);
            for shard in pack_opened(&matmul, &records)? {
                bytes.extend(shard);
                bytes.resize(bytes.len().next_multiple_of(ALIGNMENT), 0);
                offsets.push(bytes.len());
            }
            let is_alike = |it: &Layout| it.matrix == records.matrix && it.signature == text;
            let number = state.layouts.iter().position(is_alike).unwrap_or_else(|| {
                let (matrix, offsets) = (records.matrix.clone(), offsets.into());
                state.layouts.push(Layout { signature: text, matrix, matmul, offsets });
                state.layouts.len() - 1
            });
            Ok((number, Bytes(bytes)))
        })
    }

    /// `shape` is `[m, n, k]`.
    fn plan(
        &self,
        py: Python,
        layout: usize,
        shape: [usize; 3],
        dtype: u8,
        has_bias: bool,
    ) -> Result<Plan> {
        let ([m, n, k], element) = (shape, element(dtype)?);
        let tensor = |len| Tensor::new((), element, len);
        self.planned(py, layout, [n, k], element, &|matmul| {
            let epilogue = if has_bias { Bias::on_gpu(tensor(n)) } else { Fused::none() };
            matmul.plan(&tensor(m * k), &epilogue, &tensor(m * n))
        })
    }

    fn plan_dequantize(
        &self,
        py: Python,
        layout: usize,
        shape: [usize; 2],
        dtype: u8,
    ) -> Result<Plan> {
        let ([n, k], element) = (shape, element(dtype)?);
        let y = Tensor::new((), element, n * k);
        self.planned(py, layout, shape, element, &|matmul| matmul.plan_dequantize(&y))
    }
}

impl Device {
    fn planned(
        &self,
        py: Python,
        layout: usize,
        [n, k]: [usize; 2],
        element: Element,
        plan: &(dyn Fn(&Matmul) -> nibblesmith::Result<gpu::Plan> + Sync),
    ) -> Result<Plan> {
        let planned = py.detach(|| {
            let state = lock(&self.0);
            let Some(Layout { matmul, offsets, .. }) = state.layouts.get(layout) else {
                bail!("this process has packed no such weights for this device");
            };
            let shape @ [own_n, own_k] = matmul.shape();
            ensure!(shape == [n, k], "the weights are {own_n} x {own_k}, not {n} x {k}");
            Ok(Plan {
                state: self.0.clone(),
                plan: plan(matmul)?,
                offsets: offsets.clone(),
                element,
            })
        });
        Ok(planned?)
    }
}

#[pyclass(frozen)]
pub struct Plan {
    state: Arc<Mutex<State>>,
    plan: gpu::Plan,
    offsets: Arc<[usize]>,
    element: Element,
}

#[pymethods]
impl Plan {
    #[getter]
    fn scratch_bytes(&self) -> u64 {
        self.plan.scratch_bytes
    }

    /// Queues it on `stream`. The addresses are the device's, and have what it was planned for;
    /// one that it does not use may be 0. The first launch of a program compiles it.
    #[allow(clippy::too_many_arguments, reason = "a tuple would cost time in every call")]
    fn launch(
        &self,
        py: Python,
        stream: usize,
        weights: u64,
        weight_bytes: usize,
        x: u64,
        bias: u64,
        y: u64,
        scratch: u64,
    ) -> Result<()> {
        self.check([weights, scratch], [x, bias, y], weight_bytes)?;
        let offset = |shard: usize| self.offsets[shard] as u64;
        let known = |address| (address, if address == 0 { 0 } else { u64::MAX });
        let locate = |resource| match resource {
            Resource::Input(0) => known(x),
            Resource::Input(_) => known(bias),
            Resource::Output(_) => known(y),
            Resource::Scratch => known(scratch),
            Resource::Weights(at) => (weights + offset(at), offset(at + 1) - offset(at)),
            _ => known(0),
        };
        py.detach(|| {
            let context = &mut lock(&self.state).context;
            // SAFETY: the caller's promise, and `check`.
            Ok(unsafe { launch_on(context, stream as _, &self.plan, locate) }?)
        })
    }
}

impl Plan {
    fn check(&self, ours: [u64; 2], tensors: [u64; 3], weight_bytes: usize) -> anyhow::Result<()> {
        let is_whole = self.offsets.last() == Some(&weight_bytes);
        ensure!(is_whole, "these are not the weights that were packed for this layout");
        let size = self.element.bytes() as u64;
        let is_aligned = ours.iter().all(|address| address.is_multiple_of(16))
            && tensors.iter().all(|address| address.is_multiple_of(size));
        ensure!(is_aligned, "a tensor does not start at a multiple of its elements' size");
        Ok(())
    }
}
