//! A product or a convolution on a GPU, with tensors of floats or codes on the host.

use nibblesmith::affine::{Affine, Code, Convention};
use nibblesmith::conv::Shape;
use nibblesmith::gpu::{Convolution, Element, Fused, Matmul, Target, Tensor};
use nibblesmith::internal::{cuda, wgpu};
use nibblesmith::{bf16, f16};

use crate::target::gpu::hosted::{Cuda, Result, Wgpu};

pub struct Layer {
    pub operation: Operation,
    pub shards: Vec<Vec<u8>>,
}

#[expect(clippy::large_enum_variant, reason = "there is one at a time")]
pub enum Operation {
    Linear(Matmul),
    /// With the shape of `x`.
    Conv(Convolution, Shape<Vec<usize>>),
}

/// An epilogue that is waiting for the device's copies of its operands.
pub trait Fuse {
    fn fuse<B: Clone>(&self, operands: &[Tensor<B>]) -> Fused<B>;
}

impl Fuse for () {
    fn fuse<B: Clone>(&self, _: &[Tensor<B>]) -> Fused<B> {
        Fused::none()
    }
}

#[derive(Clone)]
pub struct Values {
    pub bytes: Vec<u8>,
    pub element: Element,
    /// Floats have none.
    pub codes: Option<Codes>,
    /// What an output's codes stand for before the call, if that differs.
    pub previous: Option<Codes>,
}

#[derive(Clone, Copy, Debug)]
pub struct Codes {
    pub scale: f32,
    pub zero_point: i32,
    pub range: [i32; 2],
    pub convention: Convention,
}

pub trait Device {
    fn target(&self) -> Target;

    /// `inputs` are `x`, then the operands of `epilogue`.
    fn run(
        &mut self,
        layer: &Layer,
        inputs: &[Values],
        epilogue: &impl Fuse,
        y: &mut Values,
    ) -> Result<()>;
}

impl Codes {
    pub fn affine<Q: Code>(self) -> Affine<Q> {
        let [low, high] = self.range.map(i64::from);
        Affine::per_tensor(self.scale, self.zero_point)
            .convention(self.convention)
            .range(low..=high)
    }
}

impl Values {
    /// Floats, or codes, as they are stored.
    pub fn numbers(&self) -> Vec<f32> {
        let number = |at: &[u8]| match self.element {
            Element::U8 => at[0].into(),
            Element::I8 => at[0].cast_signed().into(),
            Element::F16 => f16::from_le_bytes([at[0], at[1]]).into(),
            Element::Bf16 => bf16::from_le_bytes([at[0], at[1]]).into(),
            _ => f32::from_le_bytes([at[0], at[1], at[2], at[3]]),
        };
        self.bytes.chunks(self.element.bytes()).map(number).collect()
    }

    /// Describes the copy in `buffer`.
    pub fn tensor<B>(&self, buffer: B) -> Result<Tensor<B>> {
        let tensor = Tensor::new(buffer, self.element, self.bytes.len() / self.element.bytes());
        if self.element == Element::I8 {
            self.coded::<i8, B>(tensor)
        } else {
            self.coded::<u8, B>(tensor)
        }
    }

    fn coded<Q: Code, B>(&self, mut tensor: Tensor<B>) -> Result<Tensor<B>> {
        if let Some(codes) = self.codes {
            tensor = tensor.quantized(&codes.affine::<Q>())?;
        }
        if let Some(codes) = self.previous {
            tensor = tensor.previously(&codes.affine::<Q>())?;
        }
        Ok(tensor)
    }
}

/// `x` and the epilogue, from a buffer for each of `inputs`.
pub fn arguments<B: Clone>(
    inputs: &[Values],
    buffers: &[B],
    epilogue: &impl Fuse,
) -> Result<(Tensor<B>, Fused<B>)> {
    let tensors = inputs.iter().zip(buffers).map(|(values, buffer)| values.tensor(buffer.clone()));
    let tensors = tensors.collect::<Result<Vec<_>>>()?;
    Ok((tensors[0].clone(), epilogue.fuse(&tensors[1..])))
}

impl Device for Cuda<'_> {
    fn target(&self) -> Target {
        self.1.target().clone()
    }

    fn run(
        &mut self,
        layer: &Layer,
        inputs: &[Values],
        epilogue: &impl Fuse,
        y: &mut Values,
    ) -> Result<()> {
        let (bytes, before) = (inputs.iter().map(|values| &values.bytes[..]), y.clone());
        self.with_copies(bytes, &mut y.bytes, |gpu, buffers, output| {
            let ((x, epilogue), y) =
                (arguments(inputs, buffers, epilogue)?, before.tensor(output)?);
            Ok(match &layer.operation {
                Operation::Linear(matmul) => {
                    let w = cuda::upload(gpu, matmul.clone(), &layer.shards)?;
                    gpu.matmul_with(&w, x, epilogue, y)
                }
                Operation::Conv(convolution, shape) => {
                    let w = cuda::upload_conv(gpu, convolution.clone(), &layer.shards)?;
                    gpu.conv_with(&w, x, shape.clone(), epilogue, y)
                }
            }?)
        })
    }
}

impl Device for Wgpu<'_> {
    fn target(&self) -> Target {
        self.2.target().clone()
    }

    fn run(
        &mut self,
        layer: &Layer,
        inputs: &[Values],
        epilogue: &impl Fuse,
        y: &mut Values,
    ) -> Result<()> {
        let (bytes, before) = (inputs.iter().map(|values| &values.bytes[..]), y.clone());
        self.with_copies(bytes, &mut y.bytes, |gpu, commands, buffers, output| {
            let ((x, epilogue), y) =
                (arguments(inputs, buffers, epilogue)?, before.tensor(output)?);
            Ok(match &layer.operation {
                Operation::Linear(matmul) => {
                    let w = wgpu::upload(gpu, matmul.clone(), &layer.shards)?;
                    gpu.matmul_with(commands, &w, x, epilogue, y)
                }
                Operation::Conv(convolution, shape) => {
                    let w = wgpu::upload_conv(gpu, convolution.clone(), &layer.shards)?;
                    gpu.conv_with(commands, &w, x, shape.clone(), epilogue, y)
                }
            }?)
        })
    }
}
