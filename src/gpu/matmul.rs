//! One matrix of one kernel on one device.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use nibblesmith_dsl::gpu::{self, Config, Problem, Variant};
use nibblesmith_dsl::panel::PANEL;

use super::epilogue::Splice;
use super::packer::{self, Read};
use super::winners::Winners;
use super::{Backend, Element, Fused, GpuKernel, Plan, Target, Tensor, cuda, wgsl};
use crate::error::ensure;
use crate::kernel::KernelSpec;
use crate::rows::{Geometry, checked_stride};
use crate::scheme::check_matrix;
use crate::{Error, Format, Kernel, Result, choice, settings};

/// Kernels count rows, columns and strides in 32 bits, and round them up to tiles.
const MAX_SIZE: usize = 1 << 30;

/// Packs one matrix of weights for a GPU, and plans the operations on it.
#[derive(Clone)]
pub struct Matmul {
    pub(super) kernel: Arc<GpuKernel>,
    pub(super) target: gpu::Target,
    pub(super) n: usize,
    pub(super) k: usize,
    pub(super) panel_bytes: usize,
    /// Rows in every shard but the last: whole panels.
    shard_rows: usize,
    winners: Winners,
    forced: Option<Variant>,
}

/// The checked arguments of a product.
pub(super) struct Call {
    pub geometry: Geometry,
    pub x: Tensor<()>,
    pub y: Tensor<()>,
    pub splice: Splice,
    /// The epilogue's tensors that are present.
    pub tensors: Vec<Tensor<()>>,
    /// The bits of its scalars that are present.
    pub scalars: Vec<u32>,
}

impl Matmul {
    /// For `n` rows of `k` weights of the kernel `K`.
    ///
    /// # Errors
    /// If the kernel lacks the target's back end, if `k` is not a multiple of the block, if a
    /// size exceeds a limit, or if the kernel has several schemes.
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

    pub(crate) fn of(spec: &KernelSpec, target: &Target, shape: [usize; 2]) -> Result<Self> {
        matmul_for(spec.gpu(target.backend())?, target, shape)
    }

    /// `[n, k]`.
    pub fn shape(&self) -> [usize; 2] {
        [self.n, self.k]
    }

    /// The device memory that the packed weights take.
    pub fn size_in_bytes(&self) -> usize {
        self.n.div_ceil(PANEL) * self.panel_bytes
    }

    /// Repacks the scheme's blocks, which `bytes` holds row after row. Each shard is to become a
    /// buffer on the device. The layout may change in any release, and is not meant to be stored.
    pub fn pack(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        let reader = self.kernel.reader.ok_or_else(|| Error::new("this kernel has no scheme"))?;
        let block = self.kernel.layout.numerics().block;
        check_matrix(reader.name, block, reader.block_bytes, bytes.len(), self.shape())?;
        pack_records(self, &|row, index, lane, words| {
            let start = (row * (self.k / block) + index) * reader.block_bytes;
            (reader.read)(&bytes[start..][..reader.block_bytes], lane, words);
        })
    }

    /// Plans `y[m, n] = epilogue(x[m, k] * w[n, k]^T)`, where `m` follows from the lengths.
    ///
    /// # Errors
    /// If a length does not fit the shape, or a size exceeds a limit.
    pub fn plan<B, C>(&self, x: &Tensor<B>, epilogue: &Fused<B>, y: &Tensor<C>) -> Result<Plan> {
        let geometry = Geometry::of((x.len, x.strides), (y.len, y.strides), self.shape())?;
        let Geometry { m, x_stride, y_stride } = geometry;
        check_sizes([("m", m), ("the stride of x", x_stride), ("the stride of y", y_stride)])?;
        epilogue.check(m, self.n)?;
        let call = Call {
            geometry,
            x: x.without_buffer(),
            y: y.without_buffer(),
            splice: epilogue.splice(),
            tensors: epilogue.tensors().map(Tensor::without_buffer).collect(),
            scalars: epilogue.scalars().collect(),
        };
        let variant = variant(self, m, x.element).0;
        ensure!(
            problem(self, m, x.element).allows(variant),
            "{variant} is beyond this device's limits"
        );
        match variant.config {
            Config::Cuda(config) => cuda::matmul(self, config, &call),
            Config::Wgsl(config) => wgsl::matmul(self, config, &call),
        }
    }

    /// Plans writing all weights to `y[n, k]`.
    ///
    /// # Errors
    /// If the length does not fit the shape, or a size exceeds a limit.
    pub fn plan_dequantize<C>(&self, y: &Tensor<C>) -> Result<Plan> {
        let stride = checked_stride(("y", y.len), y.strides, ("n", self.n), ("k", self.k))?;
        check_sizes([("the stride of y", stride)])?;
        match self.target.backend {
            Backend::Cuda => cuda::dequantize(self, &y.without_buffer(), stride),
            _ => wgsl::dequantize(self, &y.without_buffer(), stride),
        }
    }

    /// The name of the variant that runs for `m` rows of `x`, as a lock file has it.
    pub fn variant(&self, m: usize, x: Element) -> String {
        variant(self, m, x).0.to_string()
    }

    /// The rows of each shard.
    pub(super) fn shards(&self) -> impl Iterator<Item = Range<usize>> {
        let starts = (0..self.n).step_by(self.shard_rows);
        starts.map(|first| first..self.n.min(first + self.shard_rows))
    }
}

impl fmt::Debug for Matmul {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let mut fields = f.debug_struct("Matmul");
        fields.field("kernel", &self.kernel.fingerprint).field("backend", &self.target.backend);
        fields.field("shape", &self.shape()).finish()
    }
}

/// [`Matmul::new`] for a kernel that need not be derived.
pub fn matmul_for(kernel: Arc<GpuKernel>, target: &Target, [n, k]: [usize; 2]) -> Result<Matmul> {
    let (target, block) = (target.0.clone(), kernel.layout.numerics().block);
    ensure!(k.is_multiple_of(block), "k = {k} is not a multiple of the block length {block}");
    check_sizes([("n", n), ("k", k)])?;
    let panel_bytes = kernel.layout.panel_bytes(k);
    ensure!(
        panel_bytes <= target.binding_bytes as u64,
        "{PANEL} rows of k = {k} take {panel_bytes} bytes, but the device binds at most {}",
        target.binding_bytes
    );
    let panel_bytes = panel_bytes as usize;
    ensure!(
        n.div_ceil(PANEL).checked_mul(panel_bytes).is_some(),
        "{n} x {k} weights are too many to address"
    );
    let shard_rows = (target.binding_bytes / panel_bytes.max(1)).clamp(1, MAX_SIZE / PANEL) * PANEL;
    let chosen = settings::run_time_lock()?;
    let locks: Vec<_> = chosen.as_deref().into_iter().chain([&kernel.lock]).collect();
    let usable = |variant: Variant| kernel.has_body(&variant.config.body());
    let winners = Winners::new(&locks, &target, &kernel.fingerprint, [n, k], usable);
    Ok(Matmul { kernel, target, n, k, panel_bytes, shard_rows, winners, forced: None })
}

/// [`Matmul::pack`] from records: `read(row, block, lane, words)` writes one into a lane.
pub fn pack_records(matmul: &Matmul, read: Read) -> Result<Vec<Vec<u8>>> {
    let pack = |rows| packer::pack(&matmul.kernel.layout, rows, matmul.k, matmul.panel_bytes, read);
    matmul.shards().map(pack).collect()
}

/// The same matrix, always with `variant`. Planning fails if that is not legal.
pub fn forced(matmul: &Matmul, variant: Variant) -> Matmul {
    Matmul { forced: Some(variant), ..matmul.clone() }
}

/// What a variant for `m` rows of `input` is chosen for.
pub fn problem(matmul: &Matmul, m: usize, input: Element) -> Problem<'_> {
    let shape = [m, matmul.n, matmul.k];
    Problem { layout: &matmul.kernel.layout, target: &matmul.target, input, shape }
}

/// The variant that runs, and whether it was chosen rather than the default.
pub fn variant(matmul: &Matmul, m: usize, input: Element) -> (Variant, bool) {
    let problem = problem(matmul, m.min(MAX_SIZE), input);
    let chosen = matmul.forced.or_else(|| matmul.winners.nearest(&problem));
    (chosen.unwrap_or_else(|| problem.default()), chosen.is_some())
}

fn check_sizes<const N: usize>(sizes: [(&str, usize); N]) -> Result<()> {
    for (name, size) in sizes {
        ensure!(size <= MAX_SIZE, "{name} is {size}, but GPU kernels take at most {MAX_SIZE}");
    }
    Ok(())
}
