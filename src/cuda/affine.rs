//! Affine quantization on device buffers.

use cudarc::driver::{CudaSlice, CudaView, CudaViewMut, DeviceSlice};

use super::buffers::Argument;
use super::{Context, Input, Output};
use crate::affine::{Affine, Burn, Storage};
use crate::gpu::{Array, Number, Scales};
use crate::{Result, bf16, f16};

impl Context {
    /// Queues [`Affine::quantize`]. Without `scales`, it takes the only one that `affine` has.
    ///
    /// # Errors
    /// As [`Affine::plan_quantize`], if a buffer is too short, or if the device fails.
    pub fn quantize_affine<'a, Q: Storage>(
        &mut self,
        affine: &Affine<Q>,
        x: impl Into<Array<Input<'a>>>,
        shape: &[usize],
        scales: Option<Scales<Input<'a>>>,
        q: impl Into<Output<'a>>,
    ) -> Result<()> {
        let x = x.into();
        let plan = affine.plan_quantize(self.target(), &x, shape, scales.as_ref())?;
        let q = codes(q.into(), size_of::<Q::Element>());
        self.launch(&plan, &[], &inputs(numbers("x", x), scales), &mut [q])
    }

    /// Queues [`Affine::dequantize`], like [`quantize_affine`](Self::quantize_affine).
    pub fn dequantize_affine<'a, Q: Storage>(
        &mut self,
        affine: &Affine<Q>,
        q: impl Into<Input<'a>>,
        shape: &[usize],
        scales: Option<Scales<Input<'a>>>,
        y: impl Into<Array<Output<'a>>>,
    ) -> Result<()> {
        let y = y.into();
        let plan = affine.plan_dequantize(self.target(), shape, scales.as_ref(), &y)?;
        let q = codes(q.into(), size_of::<Q::Element>());
        self.launch(&plan, &[], &inputs(q, scales), &mut [numbers("y", y)])
    }

    /// Queues [`Burn::quantize`].
    pub fn quantize_burn<'a>(
        &mut self,
        burn: Burn,
        x: impl Into<Array<Input<'a>>>,
        scale: Scales<Input<'a>>,
        packed: impl Into<Output<'a>>,
    ) -> Result<()> {
        let x = x.into();
        let plan = burn.plan_quantize(self.target(), &x, &scale)?;
        self.launch(
            &plan,
            &[],
            &inputs(numbers("x", x), Some(scale)),
            &mut [codes(packed.into(), 4)],
        )
    }

    /// Queues [`Burn::dequantize`].
    pub fn dequantize_burn<'a>(
        &mut self,
        burn: Burn,
        packed: impl Into<Input<'a>>,
        y: impl Into<Array<Output<'a>>>,
    ) -> Result<()> {
        let y = y.into();
        let plan = burn.plan_dequantize(self.target(), &y)?;
        self.launch(&plan, &[], &[codes(packed.into(), 4)], &mut [numbers("y", y)])
    }
}

fn codes<B>(buffer: B, alignment: usize) -> Argument<'static, B> {
    Argument { name: "the tensor of codes", buffer, alignment: alignment as u64 }
}

fn numbers<B>(name: &'static str, array: Array<B>) -> Argument<'static, B> {
    Argument { name, buffer: array.buffer, alignment: array.number.bits() as u64 / 8 }
}

fn inputs<B: Copy>(
    first: Argument<'static, B>,
    scales: Option<Scales<B>>,
) -> Vec<Argument<'static, B>> {
    let parameters = scales.iter().flat_map(Scales::named);
    [first].into_iter().chain(parameters.map(|(name, array)| numbers(name, *array))).collect()
}

/// The types that have a [`Number`]. Not nameable outside, so nobody adds one.
pub trait Numeric {
    const NUMBER: Number;
}

macro_rules! numeric {
    ($($type:ty => $number:ident),*) => {
        $(impl Numeric for $type { const NUMBER: Number = Number::$number; })*
    };
}

numeric!(f64 => F64, f32 => F32, f16 => F16, bf16 => Bf16, bool => U8, u8 => U8, i8 => I8);
numeric!(u16 => U16, i16 => I16, u32 => U32, i32 => I32, u64 => U64, i64 => I64);

macro_rules! arrays {
    ($side:ident: $($memory:ty),*) => {$(
        impl<'a, T: Numeric> From<$memory> for Array<$side<'a>> {
            fn from(memory: $memory) -> Self {
                let len = DeviceSlice::len(&*memory);
                Self::new(memory.into(), T::NUMBER, len)
            }
        }
    )*};
}

arrays!(Input: &'a CudaSlice<T>, &'a CudaView<'_, T>, &'a CudaViewMut<'_, T>);
arrays!(Output: &'a mut CudaSlice<T>, &'a mut CudaViewMut<'_, T>);
