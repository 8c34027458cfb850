//! Products on the CPU.

use candle_core::backend::BackendStorage;
use candle_core::{CpuStorage, CustomOp1, Error, Layout, Result, Shape, WithDType, bail};
use nibblesmith::{Float, Packed};

use crate::{NAME, result_shape};

/// Takes a contiguous tensor.
pub struct Product<'a>(pub &'a Packed);

impl CustomOp1 for Product<'_> {
    fn name(&self) -> &'static str {
        NAME
    }

    fn cpu_fwd(&self, x: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        match x {
            CpuStorage::F32(x) => self.multiply(x, layout),
            CpuStorage::F16(x) => self.multiply(x, layout),
            CpuStorage::BF16(x) => self.multiply(x, layout),
            _ => Err(Error::UnsupportedDTypeForOp(x.dtype(), NAME)),
        }
    }
}

impl Product<'_> {
    fn multiply<T: Float + WithDType>(
        &self,
        x: &[T],
        layout: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        let [n, k] = self.0.shape();
        let (m, shape) = result_shape(layout, [n, k])?;
        // An empty view may start past the end.
        let x = &x.get(layout.start_offset()..).unwrap_or_default()[..m * k];
        // With k = 0, an empty `x` can have any number of rows.
        let mut y = Vec::new();
        if y.try_reserve_exact(m.saturating_mul(n)).is_err() {
            bail!("there is no memory for a result of the shape {:?}", shape.dims());
        }
        y.resize(m * n, T::from_f64(0.0));
        self.0.matmul(x, &mut y).map_err(Error::wrap)?;
        Ok((T::to_cpu_storage_owned(y), shape))
    }
}
