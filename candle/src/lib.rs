#![doc = include_str!("../README.md")]
#![deny(unsafe_code)]

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;

use std::sync::Arc;

use candle_core::quantized::QTensor;
use candle_core::{DType, Device, Error, Layout, Module, Result, Shape, Tensor, bail};
use nibblesmith::model::Source;
use nibblesmith::{Kernel, Packed};

/// What errors call the operation.
const NAME: &str = "nibblesmith's matmul";

/// Packed weights `w[n, k]` as a [`Module`] that maps `x[.., k]` to `x * w^T`. Clones share them.
#[derive(Clone, Debug)]
pub struct QMatMul(Weights);

#[derive(Clone, Debug)]
enum Weights {
    Cpu(Arc<Packed>),
    #[cfg(feature = "cuda")]
    Cuda(Arc<cuda::Weights>),
}

impl From<Packed> for QMatMul {
    fn from(weights: Packed) -> Self {
        Self(Weights::Cpu(Arc::new(weights)))
    }
}

impl QMatMul {
    /// Loads the matrix `name` of a model onto `device`, for the kernel `K`.
    ///
    /// # Errors
    /// As [`Kernel::load`], and unless `device` is the CPU or, with the feature `cuda`, a CUDA device.
    pub fn load<K: Kernel>(model: &impl Source, name: &str, device: &Device) -> Result<Self> {
        match device {
            Device::Cpu => K::load(model, name).map(Self::from).map_err(Error::wrap),
            #[cfg(feature = "cuda")]
            Device::Cuda(_) => Self::on_cuda(device, |gpu| gpu.load::<K>(model, name)),
            _ => bail!(
                "nibblesmith-candle takes the CPU, and CUDA with its feature `cuda`, not {device:?}"
            ),
        }
    }

    /// Packs one of candle's quantized matrices for the kernel `K`. With the feature `cuda`, one that
    /// is on a CUDA device stays there. Any other goes to the CPU.
    ///
    /// # Errors
    /// If it is no matrix, or `K` lacks its format or that back end.
    pub fn from_qtensor<K: Kernel>(weights: &QTensor) -> Result<Self> {
        let (format, (n, k)) = (format!("{:?}", weights.dtype()), weights.shape().dims2()?);
        let bytes = weights.data()?;
        match weights.device() {
            #[cfg(feature = "cuda")]
            device @ Device::Cuda(_) => {
                Self::on_cuda(&device, |gpu| gpu.pack_as::<K>(&format, &bytes, [n, k]))
            }
            _ => K::pack_as(&format, &bytes, [n, k]).map(Self::from).map_err(Error::wrap),
        }
    }

    /// The weights that `pack` puts on `device`, such as with `|gpu| gpu.pack::<K>(bytes, shape)`.
    ///
    /// # Errors
    /// That of `pack`, and unless `device` is a CUDA device of compute capability 8.0 or later.
    #[cfg(feature = "cuda")]
    pub fn on_cuda(
        device: &Device,
        pack: impl FnOnce(&nibblesmith::cuda::Context) -> nibblesmith::Result<nibblesmith::cuda::Packed>,
    ) -> Result<Self> {
        Ok(Self(Weights::Cuda(Arc::new(cuda::Weights::new(device.as_cuda_device()?, pack)?))))
    }

    /// Where the weights are, and so where activations must be.
    pub fn device(&self) -> Device {
        match &self.0 {
            Weights::Cpu(_) => Device::Cpu,
            #[cfg(feature = "cuda")]
            Weights::Cuda(weights) => Device::Cuda(weights.device.clone()),
        }
    }

    /// The rows that `ids` name, as an `f32` tensor of the shape `[..ids, k]` on their device.
    ///
    /// # Errors
    /// Unless `ids` are integers from 0 to `n - 1`, and the weights are on the CPU.
    pub fn embedding(&self, ids: &Tensor) -> Result<Tensor> {
        if !ids.dtype().is_int() {
            bail!("the ids of an embedding are integers, not {:?}", ids.dtype());
        }
        let Some(weights) = self.on_cpu() else {
            bail!("an embedding is looked up on the CPU, so load these weights there");
        };
        let [_, k] = weights.shape();
        let mut rows = vec![0.0f32; ids.elem_count() * k];
        let flat = ids.to_device(&Device::Cpu)?.flatten_all()?.to_dtype(DType::I64)?;
        for (at, id) in flat.to_vec1::<i64>()?.iter().enumerate() {
            let Ok(id) = usize::try_from(*id) else { bail!("there is no row {id}") };
            weights.dequantize_row(id, &mut rows[at * k..][..k]).map_err(Error::wrap)?;
        }
        Tensor::from_vec(rows, [ids.dims(), &[k]].concat(), ids.device())
    }

    /// The weights, for nibblesmith's own calls.
    ///
    /// # Panics
    /// Unless their [`device`](Self::device) is the CPU.
    pub fn packed(&self) -> &Packed {
        self.on_cpu().expect("`packed` is for weights on the CPU")
    }

    fn on_cpu(&self) -> Option<&Packed> {
        match &self.0 {
            Weights::Cpu(weights) => Some(weights),
            #[cfg(feature = "cuda")]
            Weights::Cuda(_) => None,
        }
    }
}

impl Module for QMatMul {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let (theirs, ours) = (x.device(), self.device());
        if !theirs.same_device(&ours) {
            bail!("x is on the device {theirs:?}, but the weights are on {ours:?}");
        }
        match &self.0 {
            Weights::Cpu(weights) => x.contiguous()?.apply_op1_no_bwd(&cpu::Product(weights)),
            #[cfg(feature = "cuda")]
            Weights::Cuda(weights) => weights.forward(x),
        }
    }
}

/// The number of rows of `x`, and the shape of its product with `w[n, k]`.
fn result_shape(x: &Layout, [n, k]: [usize; 2]) -> Result<(usize, Shape)> {
    let Some(batch) = x.dims().strip_suffix(&[k]) else {
        bail!("x has the shape {:?}, which does not end in k = {k}", x.dims());
    };
    Ok((batch.iter().product(), Shape::from([batch, &[n]].concat())))
}
