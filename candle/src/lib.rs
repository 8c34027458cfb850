#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

use std::sync::Arc;

use candle_core::backend::BackendStorage;
use candle_core::quantized::QTensor;
use candle_core::{
    CpuStorage, CustomOp1, DType, Error, Layout, Module, Result, Shape, Tensor, WithDType, bail,
};
use nibblesmith::{Float, Kernel, Packed};

/// Packed weights `w[n, k]` as a [`Module`] that maps `x[.., k]` to `x * w^T`. Clones share them.
#[derive(Clone, Debug)]
pub struct QMatMul(Arc<Packed>);

impl From<Packed> for QMatMul {
    fn from(weights: Packed) -> Self {
        Self(Arc::new(weights))
    }
}

impl QMatMul {
    /// Packs one of candle's quantized matrices for the kernel `K`.
    ///
    /// # Errors
    /// If it is no matrix, or `K` lacks its format.
    pub fn from_qtensor<K: Kernel>(weights: &QTensor) -> Result<Self> {
        let (format, (n, k)) = (format!("{:?}", weights.dtype()), weights.shape().dims2()?);
        K::pack_as(&format, &weights.data()?, [n, k]).map(Self::from).map_err(Error::wrap)
    }

    /// The rows that `ids` name, as an `f32` tensor of the shape `[..ids, k]`.
    ///
    /// # Errors
    /// Unless `ids` are integers from 0 to `n - 1`.
    pub fn embedding(&self, ids: &Tensor) -> Result<Tensor> {
        if !ids.dtype().is_int() {
            bail!("the ids of an embedding are integers, not {:?}", ids.dtype());
        }
        let [_, k] = self.0.shape();
        let mut rows = vec![0.0f32; ids.elem_count() * k];
        for (at, id) in
            ids.flatten_all()?.to_dtype(DType::I64)?.to_vec1::<i64>()?.iter().enumerate()
        {
            let Ok(id) = usize::try_from(*id) else { bail!("there is no row {id}") };
            self.0.dequantize_row(id, &mut rows[at * k..][..k]).map_err(Error::wrap)?;
        }
        Tensor::from_vec(rows, [ids.dims(), &[k]].concat(), ids.device())
    }

    /// The weights, for nibblesmith's own calls.
    pub fn packed(&self) -> &Packed {
        &self.0
    }
}

impl Module for QMatMul {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        x.contiguous()?.apply_op1_no_bwd(&Product(&self.0))
    }
}

/// Takes a contiguous tensor.
struct Product<'a>(&'a Packed);

impl CustomOp1 for Product<'_> {
    fn name(&self) -> &'static str {
        "nibblesmith's matmul"
    }

    fn cpu_fwd(&self, x: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        match x {
            CpuStorage::F32(x) => self.multiply(x, layout),
            CpuStorage::F16(x) => self.multiply(x, layout),
            CpuStorage::BF16(x) => self.multiply(x, layout),
            _ => Err(Error::UnsupportedDTypeForOp(x.dtype(), self.name())),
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
        let Some(batch) = layout.dims().strip_suffix(&[k]) else {
            bail!("x has the shape {:?}, which does not end in k = {k}", layout.dims());
        };
        let (m, shape) = (batch.iter().product::<usize>(), Shape::from([batch, &[n]].concat()));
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
