//! cudarc's slices and views as tensors.

use cudarc::driver::sys::CUdeviceptr;
use cudarc::driver::{
    CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DeviceSlice, SyncOnDrop,
};

use crate::gpu::{Element, Tensor};
use crate::sys::error::ensure;
use crate::{Result, bf16, f16};

/// Device memory to read: a reference to any `CudaSlice`, `CudaView` or `CudaViewMut`.
///
/// A buffer of numbers converts straight into a [`Tensor`] of their type. For another type, write
/// `Tensor::new(Input::from(&bytes), Element::F16, len)`.
#[derive(Clone, Copy)]
pub struct Input<'a>(pub(super) &'a dyn Readable);

/// Device memory to write: a mutable reference to a `CudaSlice` or `CudaViewMut`, like [`Input`].
pub struct Output<'a>(pub(super) &'a mut dyn Writable);

/// Memory without its element type.
pub(super) trait Readable {
    fn bytes(&self) -> u64;
    fn owner(&self) -> &CudaStream;
    /// The guard tells cudarc when the memory is free for other streams.
    fn read<'a>(&'a self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>);
}

pub(super) trait Writable: Readable {
    fn write<'a>(&'a mut self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>);
}

/// The types that have an [`Element`]. Not nameable outside, so nobody adds one.
pub trait Numeric {
    const ELEMENT: Element;
}

macro_rules! numeric {
    ($($type:ty => $element:ident),*) => {
        $(impl Numeric for $type { const ELEMENT: Element = Element::$element; })*
    };
}

numeric!(f64 => F64, f32 => F32, f16 => F16, bf16 => Bf16, bool => U8, u8 => U8, i8 => I8);
numeric!(u16 => U16, i16 => I16, u32 => U32, i32 => I32, u64 => U64, i64 => I64);

// Not for every type that has `DevicePtr`: that is a safe trait, and could give any address.
macro_rules! readable {
    ($($type:ty),*) => {$(
        impl<T> Readable for $type {
            fn bytes(&self) -> u64 {
                DeviceSlice::num_bytes(self) as u64
            }

            fn owner(&self) -> &CudaStream {
                DeviceSlice::stream(self)
            }

            fn read<'a>(&'a self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
                self.device_ptr(stream)
            }
        }

        impl<'a, T> From<&'a $type> for Input<'a> {
            fn from(memory: &'a $type) -> Self {
                Self(memory)
            }
        }

        impl<'a, T: Numeric> From<&'a $type> for Tensor<Input<'a>> {
            fn from(memory: &'a $type) -> Self {
                Self::new(Input(memory), T::ELEMENT, memory.len())
            }
        }
    )*};
}

macro_rules! writable {
    ($($type:ty),*) => {$(
        impl<T> Writable for $type {
            fn write<'a>(&'a mut self, stream: &'a CudaStream) -> (CUdeviceptr, SyncOnDrop<'a>) {
                self.device_ptr_mut(stream)
            }
        }

        impl<'a, T> From<&'a mut $type> for Output<'a> {
            fn from(memory: &'a mut $type) -> Self {
                Self(memory)
            }
        }

        impl<'a, T: Numeric> From<&'a mut $type> for Tensor<Output<'a>> {
            fn from(memory: &'a mut $type) -> Self {
                let len = memory.len();
                Self::new(Output(memory), T::ELEMENT, len)
            }
        }
    )*};
}

readable!(CudaSlice<T>, CudaView<'_, T>, CudaViewMut<'_, T>);
writable!(CudaSlice<T>, CudaViewMut<'_, T>);

/// A buffer in a call, with what the kernels assume of it.
pub struct Argument<'a, B> {
    /// What errors call the buffer.
    pub name: &'a str,
    pub buffer: B,
    /// What the buffer's address must be a multiple of.
    pub alignment: u64,
}

impl<'a, B> Argument<'a, B> {
    pub(super) fn of(name: &'a str, tensor: Tensor<B>) -> Self {
        Self { name, alignment: tensor.element.bytes() as u64, buffer: tensor.buffer }
    }
}

/// A buffer's place, checked to be on the stream's device.
pub(super) struct Located<'a> {
    pub name: &'a str,
    pub address: CUdeviceptr,
    pub bytes: u64,
    _in_use: SyncOnDrop<'a>,
}

impl<'a> Located<'a> {
    pub fn input(argument: &Argument<'a, Input<'a>>, stream: &'a CudaStream) -> Result<Self> {
        let memory = argument.buffer.0;
        check_device(argument.name, memory, stream)?;
        Self::new(argument.name, argument.alignment, memory.bytes(), memory.read(stream))
    }

    pub fn output(argument: &'a mut Argument<Output>, stream: &'a CudaStream) -> Result<Self> {
        let memory = &mut *argument.buffer.0;
        check_device(argument.name, memory, stream)?;
        Self::new(argument.name, argument.alignment, memory.bytes(), memory.write(stream))
    }

    fn new(
        name: &'a str,
        alignment: u64,
        bytes: u64,
        (address, in_use): (CUdeviceptr, SyncOnDrop<'a>),
    ) -> Result<Self> {
        ensure!(
            address.is_multiple_of(alignment),
            "{name} starts at {address:#x}, which is not a multiple of {alignment} bytes"
        );
        Ok(Self { name, address, bytes, _in_use: in_use })
    }
}

fn check_device(name: &str, memory: &dyn Readable, stream: &CudaStream) -> Result<()> {
    let (theirs, ours) = (memory.owner().context(), stream.context());
    ensure!(
        theirs.cu_ctx() == ours.cu_ctx(),
        "{name} belongs to another CUDA context (on device {}) than the stream (on device {})",
        theirs.ordinal(),
        ours.ordinal()
    );
    Ok(())
}
