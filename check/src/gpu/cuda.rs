//! A CUDA device, or the emulator of one.

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::{Context as _, Error, Result, anyhow};
use nibblesmith::affine::Storage;
use nibblesmith::cuda::cudarc::driver::sys::{CUgraphInstantiate_flags, CUstreamCaptureMode};
use nibblesmith::cuda::cudarc::driver::{CudaGraph, CudaSlice, CudaStream, DriverError};
use nibblesmith::cuda::{self, Context, Input, Output};
use nibblesmith::gpu::{Plan, Target, Tensor};
use nibblesmith::internal::cuda::{load_cubin, upload, upload_conv};

use super::affine::{Conversion, Layout, scales};
use super::array::POISON;
use super::engines::Call;
use super::layers::ConvLayer;
use super::matmul::Packed;
use super::{Array, Device, Fuse, refused};
use crate::FailureKind;

type Buffer = CudaSlice<u8>;
type Cubins = Box<dyn Fn(&Plan) -> Result<Vec<u8>>>;

pub struct Cuda {
    pub context: Context,
    pub stream: Arc<CudaStream>,
    /// Without this cache, the context compiles each program itself.
    cubins: Option<Cubins>,
    loaded: HashSet<String>,
}

impl Cuda {
    pub fn new(stream: Arc<CudaStream>) -> Result<Self> {
        let context = Context::new(stream.clone())?;
        Ok(Self { context, stream, cubins: None, loaded: HashSet::new() })
    }

    /// Takes the machine code of matmuls and of dequantizing from `cubins`.
    ///
    /// # Safety
    /// It gives a plan's source as compiled for this device.
    pub unsafe fn with_cubins(self, cubins: impl Fn(&Plan) -> Result<Vec<u8>> + 'static) -> Self {
        Self { cubins: Some(Box::new(cubins)), ..self }
    }

    /// Loads a plan's program from the cubins, if there are any.
    pub fn load(&mut self, plan: &Plan) -> Result<()> {
        if let Some(cubins) = self.cubins.as_ref().filter(|_| !self.loaded.contains(plan.name())) {
            let cubin = cubins(plan)?;
            // SAFETY: the promise made to `with_cubins`.
            unsafe { load_cubin(&mut self.context, plan, cubin) }
                .map_err(|error| FailureKind::Load.because(error))?;
            self.loaded.insert(plan.name().into());
        }
        Ok(())
    }

    /// Records what `work` queues, which has run before. cudarc must not be tracking events.
    pub fn capture(&mut self, mut work: impl FnMut(&mut Self) -> Result<()>) -> Result<CudaGraph> {
        let mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        self.stream.begin_capture(mode).map_err(failed("capturing a graph"))?;
        let queued = work(self);
        let graph = self.stream.end_capture(CUgraphInstantiate_flags(0));
        queued?;
        let graph = graph.map_err(failed("capturing a graph"))?.context("the graph is empty")?;
        graph.upload().map_err(failed("uploading a graph"))?;
        Ok(graph)
    }
}

impl Device for Cuda {
    type Buffer = Buffer;
    type Weights = cuda::Packed;

    fn target(&self) -> &Target {
        self.context.target()
    }

    fn upload(&self, bytes: &[u8]) -> Result<Buffer> {
        // The driver does not allocate nothing.
        let copied = self.stream.clone_htod(if bytes.is_empty() { &[POISON][..] } else { bytes });
        copied.map_err(failed(&format!("copying {} bytes to the device", bytes.len())))
    }

    fn download(&mut self, buffer: &Buffer) -> Result<Vec<u8>> {
        let bytes = self.stream.clone_dtoh(buffer).map_err(faulted)?;
        self.stream.synchronize().map_err(faulted)?;
        Ok(bytes)
    }

    fn upload_weights(&mut self, packed: &Packed) -> Result<cuda::Packed> {
        Ok(upload(&self.context, packed.matmul.clone(), &packed.shards)?)
    }

    fn multiply(
        &mut self,
        w: &cuda::Packed,
        x: &Array<Buffer>,
        epilogue: &impl Fuse,
        operands: &[Array<Buffer>],
        y: &mut Array<Buffer>,
    ) -> Result<()> {
        let (x, epilogue, y) = (input(x), epilogue.fuse(&inputs(operands)), output(y));
        self.load(&w.as_matmul().plan(&x, &epilogue, &y)?)?;
        self.context.matmul_with(w, x, epilogue, y).map_err(refused)
    }

    fn dequantize(&mut self, w: &cuda::Packed, y: &mut Array<Buffer>) -> Result<()> {
        self.load(&w.as_matmul().plan_dequantize(&output(y))?)?;
        self.context.dequantize(w, output(y)).map_err(refused)
    }

    fn convolve(
        &mut self,
        layer: &ConvLayer,
        x: &Array<Buffer>,
        epilogue: &impl Fuse,
        operands: &[Array<Buffer>],
        y: &mut Array<Buffer>,
    ) -> Result<()> {
        let w = upload_conv(&self.context, layer.convolution.clone(), &layer.shards)?;
        let (shape, epilogue) = (layer.input.clone(), epilogue.fuse(&inputs(operands)));
        self.context.conv_with(&w, input(x), shape, epilogue, output(y)).map_err(refused)
    }

    fn engine_call(&mut self, call: &Call<Buffer>, ys: &mut [Array<Buffer>]) -> Result<()> {
        let (x, mut epilogues) = (input(call.x), call.epilogues(input).into_iter());
        let mut epilogue = || epilogues.next().expect("each side has one");
        if let Some(choices) = call.choices.map(input) {
            let (w, y) = (call.stacks(&self.context)?, output(&mut ys[0]));
            let gpu = &mut self.context;
            return match &w[..] {
                [gate, up] => {
                    gpu.matmul_experts_gated(choices, x, (gate, epilogue()), (up, epilogue()), y)
                }
                _ => gpu.matmul_experts_with(&w[0], choices, x, epilogue(), y),
            }
            .map_err(refused);
        }
        let w = call
            .matrices()
            .map(|packed| self.upload_weights(packed))
            .collect::<Result<Vec<_>>>()?;
        let gpu = &mut self.context;
        match call.is_gated {
            true => {
                gpu.matmul_gated(x, (&w[0], epilogue()), (&w[1], epilogue()), output(&mut ys[0]))
            }
            false => {
                gpu.matmul_each_with(x, w.iter().zip(ys).map(|(w, y)| (w, epilogue(), output(y))))
            }
        }
        .map_err(refused)
    }

    fn convert<Q: Storage>(
        &mut self,
        conversion: &Conversion<Q>,
        x: &Array<Buffer>,
        parameters: &[Array<Buffer>],
        y: &mut Array<Buffer>,
    ) -> Result<()> {
        let (gpu, scales) = (&mut self.context, scales(inputs(parameters)));
        match *conversion {
            Conversion::Quantize(Layout::Affine(affine, shape)) => {
                gpu.quantize_affine(affine, input(x), shape, scales, &mut y.buffer)
            }
            Conversion::Dequantize(Layout::Affine(affine, shape)) => {
                gpu.dequantize_affine(affine, &x.buffer, shape, scales, output(y))
            }
            Conversion::Quantize(Layout::Burn(burn)) => {
                gpu.quantize_burn(burn, input(x), scales.context("no scale")?, &mut y.buffer)
            }
            Conversion::Dequantize(Layout::Burn(burn)) => {
                gpu.dequantize_burn(burn, &x.buffer, output(y))
            }
        }
        .map_err(refused)
    }

    fn at_once(&mut self, work: impl FnMut(&mut Self) -> Result<()>) -> Result<()> {
        let graph = self.capture(work)?;
        graph.launch().and_then(|()| self.stream.synchronize()).map_err(faulted)
    }
}

pub fn input(array: &Array<Buffer>) -> Tensor<Input<'_>> {
    array.form.tensor(Input::from(&array.buffer))
}

fn inputs(arrays: &[Array<Buffer>]) -> Vec<Tensor<Input<'_>>> {
    arrays.iter().map(input).collect()
}

pub fn output(array: &mut Array<Buffer>) -> Tensor<Output<'_>> {
    array.form.tensor(Output::from(&mut array.buffer))
}

fn reason(error: DriverError) -> String {
    let text = error.error_string().map(|text| text.to_string_lossy()).unwrap_or_default();
    format!("{text} ({:?})", error.0)
}

/// An error for which no kernel is to blame.
pub fn failed(action: &str) -> impl FnOnce(DriverError) -> Error {
    move |error| anyhow!("{action} failed: {}", reason(error))
}

/// A kernel's fault, which shows at the next wait.
pub fn faulted(error: DriverError) -> Error {
    refused(format!("the device was lost: {}", reason(error)))
}
