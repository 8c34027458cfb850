//! A device of wgpu's.

use std::borrow::Cow;
use std::fmt::Display;
use std::sync::mpsc;

use anyhow::{Context as _, Error, Result, anyhow};
use nibblesmith::affine::Storage;
use nibblesmith::gpu::{Plan, Target, Tensor};
use nibblesmith::internal::wgpu::{compile, upload, upload_conv};
use nibblesmith::wgpu::{self as launcher, Context, wgpu};
use wgpu::{Buffer, BufferSlice, BufferUsages, CommandEncoder, ComputePass, ErrorFilter};

use super::affine::{Conversion, Layout, scales};
use super::array::POISON;
use super::engines::Call;
use super::layers::ConvLayer;
use super::matmul::Packed;
use super::{Array, Device, Fuse, refused};
use crate::FailureKind;

pub struct Wgsl {
    pub context: Context,
    pub commands: Commands,
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
}

/// What is not yet submitted.
pub struct Commands {
    pub pass: Option<ComputePass<'static>>,
    encoder: CommandEncoder,
}

impl Commands {
    fn new(device: &wgpu::Device) -> Self {
        Self { pass: None, encoder: device.create_command_encoder(&Default::default()) }
    }

    /// The open compute pass, or a new one.
    pub fn pass(&mut self) -> &mut ComputePass<'static> {
        self.pass.get_or_insert_with(|| {
            self.encoder.begin_compute_pass(&Default::default()).forget_lifetime()
        })
    }

    /// Ends the pass.
    pub fn encoder(&mut self) -> &mut CommandEncoder {
        self.pass = None;
        &mut self.encoder
    }
}

impl Wgsl {
    pub fn new(device: wgpu::Device, queue: wgpu::Queue) -> Result<Self> {
        let (context, commands) = (Context::new(&device, &queue)?, Commands::new(&device));
        Ok(Self { context, commands, device, queue })
    }

    pub fn allocate(&self, size: u64, usage: BufferUsages) -> Result<Buffer> {
        let descriptor =
            wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false };
        self.checked(&format!("allocating {size} bytes on the device"), || {
            self.device.create_buffer(&descriptor)
        })
    }

    /// Catches the errors of `work`, for which wgpu would panic.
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

    pub fn finish(&mut self) -> Result<wgpu::CommandBuffer> {
        let Commands { pass, encoder } =
            std::mem::replace(&mut self.commands, Commands::new(&self.device));
        drop(pass);
        self.checked("recording", || encoder.finish()).map_err(refused)
    }

    pub fn submit(&self, commands: wgpu::CommandBuffer) -> Result<()> {
        self.checked("submitting", || self.queue.submit([commands])).map(drop).map_err(refused)
    }

    pub fn wait(&self) -> Result<()> {
        self.device.poll(wgpu::PollType::wait_indefinitely()).map(drop).map_err(lost)
    }
}

impl Device for Wgsl {
    type Buffer = Buffer;
    type Weights = launcher::Packed;

    fn target(&self) -> &Target {
        self.context.target()
    }

    fn upload(&self, bytes: &[u8]) -> Result<Buffer> {
        let (mut words, len) = (Cow::from(bytes), bytes.len().max(1).next_multiple_of(4));
        if len > bytes.len() {
            words.to_mut().resize(len, POISON);
        }
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        let buffer = self.allocate(len as u64, usage)?;
        let action = format!("copying {len} bytes to the device");
        self.checked(&action, || self.queue.write_buffer(&buffer, 0, &words))?;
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

    fn upload_weights(&mut self, packed: &Packed) -> Result<launcher::Packed> {
        let packed = upload(&self.context, packed.matmul.clone(), &packed.shards)?;
        // This frees the staging memory before the next copy takes more.
        self.queue.submit([]);
        self.wait()?;
        Ok(packed)
    }

    fn multiply(
        &mut self,
        w: &launcher::Packed,
        x: &Array<Buffer>,
        epilogue: &impl Fuse,
        operands: &[Array<Buffer>],
        y: &mut Array<Buffer>,
    ) -> Result<()> {
        let (x, epilogue, y) = (tensor(x), epilogue.fuse(&tensors(operands)), tensor(y));
        self.compile(&w.as_matmul().plan(&x, &epilogue, &y)?)?;
        self.context.matmul_with(self.commands.pass(), w, x, epilogue, y).map_err(refused)
    }

    fn dequantize(&mut self, w: &launcher::Packed, y: &mut Array<Buffer>) -> Result<()> {
        self.compile(&w.as_matmul().plan_dequantize(&tensor(y))?)?;
        self.context.dequantize(self.commands.pass(), w, tensor(y)).map_err(refused)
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
        let (shape, epilogue) = (layer.input.clone(), epilogue.fuse(&tensors(operands)));
        let encoder = self.commands.encoder();
        self.context.conv_with(encoder, &w, tensor(x), shape, epilogue, tensor(y)).map_err(refused)
    }

    fn engine_call(&mut self, call: &Call<Buffer>, ys: &mut [Array<Buffer>]) -> Result<()> {
        let (x, mut epilogues) = (tensor(call.x), call.epilogues(tensor).into_iter());
        let mut epilogue = || epilogues.next().expect("each side has one");
        if let Some(choices) = call.choices.map(tensor) {
            let (w, y) = (call.stacks(&self.context)?, tensor(&ys[0]));
            let (gpu, pass) = (&mut self.context, self.commands.pass());
            return match &w[..] {
                [gate, up] => gpu.matmul_experts_gated(
                    pass,
                    choices,
                    x,
                    (gate, epilogue()),
                    (up, epilogue()),
                    y,
                ),
                _ => gpu.matmul_experts_with(pass, &w[0], choices, x, epilogue(), y),
            }
            .map_err(refused);
        }
        let w = call
            .matrices()
            .map(|packed| self.upload_weights(packed))
            .collect::<Result<Vec<_>>>()?;
        let (gpu, pass) = (&mut self.context, self.commands.pass());
        match call.is_gated {
            true => {
                gpu.matmul_gated(pass, x, (&w[0], epilogue()), (&w[1], epilogue()), tensor(&ys[0]))
            }
            false => gpu.matmul_each_with(
                pass,
                x,
                w.iter().zip(ys).map(|(w, y)| (w, epilogue(), tensor(y))),
            ),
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
        let (gpu, encoder) = (&mut self.context, self.commands.encoder());
        let (x, scales, y) = (tensor(x), scales(tensors(parameters)), tensor(y));
        match *conversion {
            Conversion::Quantize(Layout::Affine(affine, shape)) => {
                gpu.quantize_affine(encoder, affine, x, shape, scales, *y.buffer())
            }
            Conversion::Dequantize(Layout::Affine(affine, shape)) => {
                gpu.dequantize_affine(encoder, affine, *x.buffer(), shape, scales, y)
            }
            Conversion::Quantize(Layout::Burn(burn)) => {
                gpu.quantize_burn(encoder, burn, x, scales.context("no scale")?, *y.buffer())
            }
            Conversion::Dequantize(Layout::Burn(burn)) => {
                gpu.dequantize_burn(encoder, burn, *x.buffer(), y)
            }
        }
        .map_err(refused)
    }

    /// In a pass of its own. Nothing is submitted before a download, so no work has gaps.
    fn at_once(&mut self, mut work: impl FnMut(&mut Self) -> Result<()>) -> Result<()> {
        self.commands.encoder();
        work(self)
    }
}

pub fn tensor(array: &Array<Buffer>) -> Tensor<BufferSlice<'_>> {
    array.form.tensor(array.buffer.slice(..))
}

fn tensors(arrays: &[Array<Buffer>]) -> Vec<Tensor<BufferSlice<'_>>> {
    arrays.iter().map(tensor).collect()
}

fn lost(error: impl Display) -> Error {
    refused(format!("the device was lost: {error}"))
}
