//! Products on candle's own CUDA buffers and stream.

use std::cell::RefCell;
use std::collections::HashMap;
use std::collections::hash_map::Entry;

use candle_core::backend::BackendStorage;
use candle_core::cuda::cudarc::driver::DeviceRepr;
use candle_core::cuda::{CudaDType, DeviceId, WrapErr};
use candle_core::{
    CpuStorage, CudaDevice, CudaStorage, CustomOp1, DType, Error, Layout, Result, Shape, Tensor,
    bail,
};
use nibblesmith::cuda::{Context, Input, Output, Packed};
use nibblesmith::gpu::{self, Element};
use nibblesmith::{bf16, f16};

use crate::{NAME, result_shape};

thread_local! {
    /// candle's usual stream is another one on each thread, so threads cannot share scratch memory.
    static CONTEXTS: RefCell<HashMap<DeviceId, Context>> = RefCell::default();
}

/// Packed weights, and the device that has them.
#[derive(Debug)]
pub struct Weights {
    packed: Packed,
    pub device: CudaDevice,
}

impl Weights {
    pub fn new(
        device: &CudaDevice,
        pack: impl FnOnce(&Context) -> nibblesmith::Result<Packed>,
    ) -> Result<Self> {
        let stream = device.cuda_stream();
        let packed =
            Context::new(stream.clone()).and_then(|gpu| pack(&gpu)).map_err(Error::wrap)?;
        // The streams of other threads would not wait for the copy.
        stream.synchronize().w()?;
        Ok(Self { packed, device: device.clone() })
    }

    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        match row_stride(x.layout()) {
            Some(_) => x.apply_op1_no_bwd(self),
            None => x.contiguous()?.apply_op1_no_bwd(self),
        }
    }

    fn multiply<T: CudaDType + DeviceRepr>(
        &self,
        x: &CudaStorage,
        element: Element,
        layout: &Layout,
    ) -> Result<(CudaStorage, Shape)> {
        let [n, k] = self.packed.as_matmul().shape();
        let (m, shape) = result_shape(layout, [n, k])?;
        if m.saturating_mul(n) > isize::MAX as usize / size_of::<T>() {
            bail!("there is no memory for a result of the shape {:?}", shape.dims());
        }
        #[expect(unsafe_code, reason = "zeroing would add a launch to each product")]
        // SAFETY: the product writes every value, and after an error nobody gets `y`.
        let mut y = unsafe { self.device.alloc::<T>(m * n) }?;

        let stride = row_stride(layout).expect("`forward` copies other layouts");
        let len = m.checked_sub(1).map_or(0, |before| before * stride + k);
        // An empty view may start past the end.
        let start = if len == 0 { 0 } else { layout.start_offset() };
        let x = x.as_cuda_slice::<T>()?.slice(start..start + len);
        let x = gpu::Tensor::new(Input::from(&x), element, len).strided(m, stride);
        let output = gpu::Tensor::new(Output::from(&mut y), element, m * n);
        let queued = CONTEXTS.with_borrow_mut(|contexts| {
            let gpu = match contexts.entry(self.device.id()) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => new.insert(Context::new(self.device.cuda_stream())?),
            };
            gpu.matmul(&self.packed, x, output)
        });
        queued.map_err(Error::wrap)?;
        Ok((CudaStorage::wrap_cuda_slice(y, self.device.clone()), shape))
    }
}

impl CustomOp1 for Weights {
    fn name(&self) -> &'static str {
        NAME
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        unreachable!("`QMatMul::forward` compares the devices")
    }

    fn cuda_fwd(&self, x: &CudaStorage, layout: &Layout) -> Result<(CudaStorage, Shape)> {
        match x.dtype() {
            DType::F32 => self.multiply::<f32>(x, Element::F32, layout),
            DType::F16 => self.multiply::<f16>(x, Element::F16, layout),
            DType::BF16 => self.multiply::<bf16>(x, Element::Bf16, layout),
            other => Err(Error::UnsupportedDTypeForOp(other, NAME)),
        }
    }
}

/// The distance from each row to the next, if rows are dense, evenly spaced, and do not overlap.
fn row_stride(layout: &Layout) -> Option<usize> {
    let Some((&k, batch)) = layout.dims().split_last() else { return Some(1) };
    if layout.dims().contains(&0) {
        return Some(k);
    }
    // The stride of an axis of one element means nothing.
    let mut axes =
        batch.iter().zip(layout.stride()).rev().filter(|(size, _)| **size > 1).peekable();
    let stride = axes.peek().map_or(k, |(_, stride)| **stride);
    axes.try_fold(stride, |even, (size, stride)| (*stride == even).then_some(size * stride))?;
    (stride >= k && (k == 1 || layout.stride().last() == Some(&1))).then_some(stride)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn evenly_spaced_rows_are_read_in_place() -> Result<()> {
        let whole = Layout::contiguous((3, 4, 10));
        for (layout, stride) in [
            (whole.clone(), Some(10)),
            (whole.narrow(0, 1, 2)?, Some(10)),
            (whole.narrow(2, 1, 6)?, Some(10)),
            (whole.narrow(1, 3, 1)?, Some(40)),
            (whole.narrow(0, 1, 1)?.transpose(0, 1)?, Some(10)),
            (whole.narrow(1, 1, 2)?, None),
            (whole.transpose(0, 1)?, None),
            (Layout::contiguous((10, 1, 4)).transpose(0, 2)?, None),
            (Layout::contiguous((1, 10)).broadcast_as((5, 10))?, None),
        ] {
            assert_eq!(row_stride(&layout), stride, "{layout:?}");
        }
        Ok(())
    }
}
