//! Matmul and dequantizing, on one matrix of one kernel on one device.

use std::fmt;
use std::sync::Arc;

use nibblesmith_dsl::gpu::{ELEMENTS, Problem, Variant};
use nibblesmith_dsl::ir::matrix::Matrix;
use nibblesmith_dsl::ir::signature::Mode;

use super::call::{Call, Operation};
use super::chooser::Chooser;
use super::matrix::{DeviceMatrix, check_sizes};
use super::packer::Read;
use super::{Backend, Element, Fused, GpuKernel, Plan, Target, Tensor, cuda, wgsl};
use crate::cpu::row_terms::RowTerms;
use crate::scheme::packing::{ReadRows, by_panel};
use crate::scheme::records::Records;
use crate::spec::{KernelSpec, Weights, choice};
use crate::sys::error::ensure;
use crate::values::rows::{Geometry, checked_stride};
use crate::{Error, Format, Kernel, Result};

/// Packs one matrix of weights for a GPU, and plans the operations on it.
#[derive(Clone)]
pub struct Matmul {
    pub(super) matrix: DeviceMatrix,
    pub(super) chooser: Chooser,
    /// The derived kernel, whose scheme `pack` reads. A kernel that the tuner renders has none.
    spec: Option<&'static KernelSpec>,
}

impl Matmul {
    /// For `n` rows of `k` weights of the kernel `K`.
    ///
    /// # Errors
    /// If the kernel lacks the target's back end, if `k` is not a multiple of the block, if a
    /// size exceeds a limit, or if the kernel has several schemes or a tensor scheme.
    pub fn new<K: Kernel>(target: &Target, shape: [usize; 2]) -> Result<Self> {
        Self::of(choice::only(K::specs(), "new_as")?, target, shape)
    }

    /// Like [`new`](Self::new), for the scheme that `format` picks, as in [`Kernel::pack_as`].
    pub fn new_as<'a, K: Kernel>(
        format: impl Into<Format<'a>>,
        target: &Target,
        shape: [usize; 2],
    ) -> Result<Self> {
        format.into().with(K::specs(), |spec| Self::of(spec, target, shape))
    }

    /// [`new`](Self::new) and [`pack`](Self::pack) at once. It also takes a
    /// [tensor scheme](crate::TensorScheme), whose plans depend on its tensors.
    ///
    /// # Errors
    /// As `new` and `pack`, and as [`Kernel::pack`].
    pub fn with_weights<K: Kernel>(
        target: &Target,
        weights: K::Weights<'_>,
        shape: [usize; 2],
    ) -> Result<(Self, Vec<Vec<u8>>)> {
        let (spec, records) = weights.open(K::specs(), shape)?;
        Self::with_records(spec, target, &records)
    }

    /// [`with_weights`](Self::with_weights) for a matrix that is open already.
    pub(crate) fn with_records(
        spec: &'static KernelSpec,
        target: &Target,
        records: &Records,
    ) -> Result<(Self, Vec<Vec<u8>>)> {
        let matmul = matmul_of(spec.gpu(target.backend())?, target, &records.matrix)?;
        let shards = pack_opened(&matmul, records)?;
        Ok((Self { spec: Some(spec), ..matmul }, shards))
    }

    fn of(spec: &'static KernelSpec, target: &Target, shape @ [n, k]: [usize; 2]) -> Result<Self> {
        let kernel = spec.gpu(target.backend())?;
        check_sizes([("n", n), ("k", k)])?;
        spec.check_shape(shape)?;
        Ok(Self { spec: Some(spec), ..matmul_of(kernel, target, &Matrix::new(shape))? })
    }

    /// `[n, k]`.
    pub fn shape(&self) -> [usize; 2] {
        [self.matrix.n, self.matrix.k]
    }

    /// The device memory that the packed weights take.
    pub fn size_in_bytes(&self) -> usize {
        self.matrix.size_in_bytes()
    }

    /// Repacks the scheme's blocks, which `bytes` holds row after row. Each shard is to become a
    /// buffer on the device. The layout may change in any release, and is not meant to be stored.
    ///
    /// # Errors
    /// As [`Kernel::pack`].
    pub fn pack(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        let spec = self.spec.ok_or_else(|| Error::new("this kernel has no scheme"))?;
        pack_opened(self, &spec.open(bytes, self.shape())?)
    }

    /// Plans `y[m, n] = epilogue(x[m, k] * w[n, k]^T)`, where `m` follows from the lengths.
    ///
    /// # Errors
    /// If a length does not fit the shape, or a size exceeds a limit.
    pub fn plan<B, C>(&self, x: &Tensor<B>, epilogue: &Fused<B>, y: &Tensor<C>) -> Result<Plan> {
        Call::new(&self.matrix, self.operation(x, y)?, x, epilogue, y)?.product(&self.chooser)
    }

    /// Checks the lengths of `x` and `y`.
    pub(super) fn operation<B, C>(&self, x: &Tensor<B>, y: &Tensor<C>) -> Result<Operation> {
        let geometry = Geometry::of((x.len, x.strides), (y.len, y.strides), self.shape())?;
        let Geometry { m, x_stride, y_stride } = geometry;
        check_sizes([("m", m), ("the stride of x", x_stride), ("the stride of y", y_stride)])?;
        Ok(Operation::Matmul(geometry))
    }

    /// Plans writing all weights to `y[n, k]`, with a transform [unfolded](crate::Transform::unfold).
    ///
    /// # Errors
    /// If the length does not fit the shape, or a size exceeds a limit.
    pub fn plan_dequantize<C>(&self, y: &Tensor<C>) -> Result<Plan> {
        let matrix = &self.matrix;
        y.check_uncoded("y")?;
        ensure!(ELEMENTS.contains(&y.element), "y holds {}, not f32, f16 or bf16", y.element);
        let stride = checked_stride(("y", y.len), y.strides, ("n", matrix.n), ("k", matrix.k))?;
        check_sizes([("the stride of y", stride)])?;
        match matrix.target.backend {
            Backend::Cuda => cuda::dequantize(matrix, &y.without_buffer(), stride),
            _ => wgsl::dequantize(matrix, &y.without_buffer(), stride),
        }
    }

    /// The variant that runs for `m` rows of `x`.
    pub fn variant(&self, m: usize, x: Element) -> super::Variant {
        let (variant, tuned) = variant(self, m, x);
        super::Variant { inner: Some(variant), tuned }
    }
}

impl fmt::Debug for Matmul {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut fields = f.debug_struct("Matmul");
        fields
            .field("kernel", &self.matrix.kernel.fingerprint)
            .field("backend", &self.matrix.target.backend);
        fields.field("shape", &self.shape()).finish()
    }
}

/// [`Matmul::new`] for a kernel that need not be derived.
pub fn matmul_for(kernel: Arc<GpuKernel>, target: &Target, [n, k]: [usize; 2]) -> Result<Matmul> {
    let block = kernel.layout.numerics().block;
    ensure!(k.is_multiple_of(block), "k = {k} is not a multiple of the block length {block}");
    matmul_of(kernel, target, &Matrix::new([n, k]))
}

/// Like [`matmul_for`], for any matrix.
pub fn matmul_of(kernel: Arc<GpuKernel>, target: &Target, matrix: &Matrix) -> Result<Matmul> {
    let matrix = DeviceMatrix::new(kernel, target, matrix)?;
    Ok(Matmul { chooser: Chooser::new(&matrix, &matrix.kernel.fingerprint)?, matrix, spec: None })
}

/// [`Matmul::pack`] from records: `read(row, block, lane, words)` writes one into a lane.
pub fn pack_records(matmul: &Matmul, read: Read) -> Result<Vec<Vec<u8>>> {
    pack_rows(matmul, &by_panel(read))
}

/// [`Matmul::pack`] from a matrix that has been checked.
pub fn pack_opened(matmul: &Matmul, records: &Records) -> Result<Vec<Vec<u8>>> {
    pack_rows(matmul, &|first, rows, block, panel| records.read_rows(first, rows, block, panel))
}

fn pack_rows(matmul: &Matmul, read: ReadRows) -> Result<Vec<Vec<u8>>> {
    let DeviceMatrix { kernel, n, places, gain, .. } = &matmul.matrix;
    let signature = &kernel.layout.signature;
    if signature.mode() == Mode::Quantized {
        // These kernels could take more, but a model must not run only on a GPU.
        let matrix = Matrix { gain: gain.unwrap_or(1.0), ..Matrix::new([*n, *places]) };
        RowTerms::new(signature, &matrix, read)?;
    }
    matmul.matrix.pack(read)
}

/// The same matrix, always with `variant`. Planning fails if that is not legal.
pub fn forced(matmul: &Matmul, variant: Variant) -> Matmul {
    Matmul { chooser: Chooser::Forced(variant), ..matmul.clone() }
}

/// What a variant for `m` rows of `input` is chosen for.
pub fn problem(matmul: &Matmul, m: usize, input: Element) -> Problem<'_> {
    matmul.matrix.problem(m, input)
}

/// The variant that runs, and whether it was chosen rather than the default.
pub fn variant(matmul: &Matmul, m: usize, input: Element) -> (Variant, bool) {
    matmul.chooser.choose(&problem(matmul, m, input))
}
