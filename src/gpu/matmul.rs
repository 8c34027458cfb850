//! One matrix of one kernel on one device.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use nibblesmith_dsl::gpu::{self, Config, ELEMENTS, Problem, Variant, codebooks};
use nibblesmith_dsl::ir::matrix::{Matrix, PADDING};
use nibblesmith_dsl::ir::numerics::Gain;
use nibblesmith_dsl::ir::record::PANEL;
use nibblesmith_dsl::ir::signature::Mode;

use super::call::{Call, Reading};
use super::packer::{self, Read};
use super::winners::Winners;
use super::{
    Backend, Binding, Element, Fused, GpuKernel, Plan, Resource, Target, Tensor, cuda, wgsl,
};
use crate::cpu::row_terms::RowTerms;
use crate::scheme::records::Records;
use crate::spec::{KernelSpec, Weights, choice};
use crate::sys::error::ensure;
use crate::values::rows::{Geometry, checked_stride};
use crate::{Error, Format, Kernel, Result};

/// Kernels count rows, columns and strides in 32 bits, and round them up to tiles.
const MAX_SIZE: usize = 1 << 30;

/// Packs one matrix of weights for a GPU, and plans the operations on it.
#[derive(Clone)]
pub struct Matmul {
    pub(super) kernel: Arc<GpuKernel>,
    pub(super) target: gpu::Target,
    pub(super) n: usize,
    pub(super) k: usize,
    /// What kernels count in place of `k`: whole blocks, padding included.
    pub(super) places: usize,
    /// The column in each place, unless that is the place itself. It is the last shard.
    pub(super) columns: Option<Arc<[u32]>>,
    /// A gain that is given. It is the last parameter of a launch.
    pub(super) gain: Option<f32>,
    /// A convolution has this many matrices of that shape, one after another in one shard.
    pub(super) groups: usize,
    /// What each shard of panels starts with.
    pub(super) header: Arc<[u8]>,
    pub(super) panel_bytes: usize,
    /// Rows in every shard but the last: whole panels.
    shard_rows: usize,
    pub(super) winners: Winners,
    forced: Option<Variant>,
    /// Unless the kernel is not derived.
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
    /// As those two, and as [`Kernel::pack`].
    pub fn with_weights<K: Kernel>(
        target: &Target,
        weights: K::Weights<'_>,
        shape: [usize; 2],
    ) -> Result<(Self, Vec<Vec<u8>>)> {
        let (spec, records) = weights.open(K::specs(), shape)?;
        let matmul = matmul_of(spec.gpu(target.backend())?, target, &records.matrix)?;
        let shards = matmul.pack_opened(&records)?;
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
        [self.n, self.k]
    }

    /// The device memory that the packed weights take.
    pub fn size_in_bytes(&self) -> usize {
        let table = self.columns.as_ref().map_or(0, |columns| 4 * columns.len());
        self.bytes_of(self.n) + self.shards().count() * self.header.len() + table
    }

    /// Repacks the scheme's blocks, which `bytes` holds row after row. Each shard is to become a
    /// buffer on the device. The layout may change in any release, and is not meant to be stored.
    ///
    /// # Errors
    /// As [`Kernel::pack`].
    pub fn pack(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        let spec = self.spec.ok_or_else(|| Error::new("this kernel has no scheme"))?;
        self.pack_opened(&spec.open(bytes, self.shape())?)
    }

    fn pack_opened(&self, records: &Records) -> Result<Vec<Vec<u8>>> {
        pack_rows(self, &|first, rows, block, words| records.read_rows(first, rows, block, words))
    }

    /// Plans `y[m, n] = epilogue(x[m, k] * w[n, k]^T)`, where `m` follows from the lengths.
    ///
    /// # Errors
    /// If a length does not fit the shape, or a size exceeds a limit.
    pub fn plan<B, C>(&self, x: &Tensor<B>, epilogue: &Fused<B>, y: &Tensor<C>) -> Result<Plan> {
        let geometry = Geometry::of((x.len, x.strides), (y.len, y.strides), self.shape())?;
        let Geometry { m, x_stride, y_stride } = geometry;
        check_sizes([("m", m), ("the stride of x", x_stride), ("the stride of y", y_stride)])?;
        self.plan_call(&Call::new(self, (geometry, None, self.n), x, epilogue, y)?)
    }

    pub(super) fn plan_call(&self, call: &Call) -> Result<Plan> {
        let (m, x) = (call.geometry.m, &call.x);
        let variant = variant(self, m, x.element).0;
        ensure!(
            problem(self, m, x.element).allows(variant),
            Unsupported,
            "{variant} is beyond this device's limits"
        );
        match variant.config {
            Config::Cuda(config) => cuda::product(self, config, call),
            Config::Wgsl(config) => wgsl::product(self, config, call),
        }
    }

    /// Plans writing all weights to `y[n, k]`.
    ///
    /// # Errors
    /// If the length does not fit the shape, or a size exceeds a limit.
    pub fn plan_dequantize<C>(&self, y: &Tensor<C>) -> Result<Plan> {
        y.check_uncoded("y")?;
        ensure!(ELEMENTS.contains(&y.element), "y holds {}, not f32, f16 or bf16", y.element);
        let stride = checked_stride(("y", y.len), y.strides, ("n", self.n), ("k", self.k))?;
        check_sizes([("the stride of y", stride)])?;
        match self.target.backend {
            Backend::Cuda => cuda::dequantize(self, &y.without_buffer(), stride),
            _ => wgsl::dequantize(self, &y.without_buffer(), stride),
        }
    }

    /// The variant that runs for `m` rows of `x`.
    pub fn variant(&self, m: usize, x: Element) -> super::Variant {
        let (variant, tuned) = variant(self, m, x);
        super::Variant { inner: Some(variant), tuned }
    }

    /// The size of the panels of that many rows, of each group.
    pub(super) fn bytes_of(&self, rows: usize) -> usize {
        self.groups * rows.div_ceil(PANEL) * self.panel_bytes
    }

    pub(super) fn reading(&self) -> Reading {
        if self.columns.is_some() { Reading::Gathered } else { Reading::InOrder }
    }

    /// The table of columns, if there is one.
    pub(super) fn table(&self) -> Option<Binding> {
        let shard = Resource::Weights(self.n.div_ceil(self.shard_rows));
        self.columns.as_ref().map(|columns| Binding::read(shard, 4 * columns.len() as u64))
    }

    /// The rows of each shard of panels.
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
    let block = kernel.layout.numerics().block;
    ensure!(k.is_multiple_of(block), "k = {k} is not a multiple of the block length {block}");
    matmul_of(kernel, target, &Matrix::new([n, k]))
}

/// Like [`matmul_for`], for any matrix.
pub fn matmul_of(kernel: Arc<GpuKernel>, target: &Target, matrix: &Matrix) -> Result<Matmul> {
    let (target, &Matrix { n, k, .. }) = (target.0.clone(), matrix);
    check_sizes([("n", n), ("k", k)])?;
    matrix.validate(kernel.layout.numerics()).map_err(Error::new)?;
    let places = if k == 0 { 0 } else { matrix.places(kernel.layout.numerics()) };
    check_sizes([("k with its padding", places)])?;
    let kernel = kernel.for_matrix(matrix);
    let gathers = places != k || matrix.columns.iter().flatten().zip(0..).any(|(&at, to)| at != to);
    let column = |place| matrix.column(place).map_or(PADDING, |column| column as u32);
    let columns = gathers.then(|| (0..places).map(column).collect());
    let gain = (kernel.layout.numerics().gain == Gain::Given).then_some(matrix.gain);
    let header =
        if target.backend == Backend::Wgsl { codebooks::header(&kernel.layout) } else { vec![] };

    let panel_bytes = kernel.layout.panel_bytes(places);
    let least =
        (header.len() as u64 + panel_bytes).max(if gathers { 4 * places as u64 } else { 0 });
    ensure!(
        least <= target.binding_bytes as u64,
        TooLarge,
        "{PANEL} rows of k = {k} take {least} bytes, but the device binds at most {}",
        target.binding_bytes
    );
    let panel_bytes = panel_bytes as usize;
    ensure!(
        n.div_ceil(PANEL).checked_mul(panel_bytes).is_some(),
        TooLarge,
        "{n} x {k} weights are too many to address"
    );
    let shard_panels = (target.binding_bytes - header.len()) / panel_bytes.max(1);
    let shard_rows = shard_panels.clamp(1, MAX_SIZE / PANEL) * PANEL;
    let winners = Winners::of(&kernel, &target, &kernel.fingerprint, [n, k])?;
    let (header, forced) = (header.into(), None);
    Ok(Matmul {
        kernel,
        target,
        n,
        k,
        places,
        columns,
        gain,
        groups: 1,
        header,
        panel_bytes,
        shard_rows,
        winners,
        forced,
        spec: None,
    })
}

/// [`Matmul::pack`] from records: `read(row, block, lane, words)` writes one into a lane.
pub fn pack_records(matmul: &Matmul, read: Read) -> Result<Vec<Vec<u8>>> {
    pack_rows(matmul, &|first, rows, block, words| {
        (0..rows).for_each(|lane| read(first + lane, block, lane, words));
    })
}

/// Likewise, with `read(first_row, rows, block, words)` filling the first lanes.
fn pack_rows(matmul: &Matmul, read: Read) -> Result<Vec<Vec<u8>>> {
    let Matmul { kernel, header, n, places, gain, panel_bytes, columns, .. } = matmul;
    let signature = &kernel.layout.signature;
    if signature.mode() == Mode::Quantized {
        // These kernels could take more, but a model must not run only on a GPU.
        let matrix = Matrix { gain: gain.unwrap_or(1.0), ..Matrix::new([*n, *places]) };
        RowTerms::new(signature, &matrix, read)?;
    }
    let pack = |rows| packer::pack(&kernel.layout, header, rows, *places, *panel_bytes, read);
    let table = columns.iter().map(|columns| Ok(packer::table(columns)));
    matmul.shards().map(pack).chain(table).collect()
}

/// The same matrix, always with `variant`. Planning fails if that is not legal.
pub fn forced(matmul: &Matmul, variant: Variant) -> Matmul {
    Matmul { forced: Some(variant), ..matmul.clone() }
}

/// What a variant for `m` rows of `input` is chosen for.
pub fn problem(matmul: &Matmul, m: usize, input: Element) -> Problem<'_> {
    let shape = [m, matmul.n, matmul.places];
    let input = if matches!(input, Element::U8 | Element::I8) { Element::F16 } else { input };
    Problem { layout: &matmul.kernel.layout, target: &matmul.target, input, shape }
}

/// The variant that runs, and whether it was chosen rather than the default.
pub fn variant(matmul: &Matmul, m: usize, input: Element) -> (Variant, bool) {
    let problem = problem(matmul, m.min(MAX_SIZE), input);
    let chosen = matmul.forced.or_else(|| matmul.winners.nearest(&problem));
    (chosen.unwrap_or_else(|| problem.default()), chosen.is_some())
}

pub(super) fn check_sizes<const N: usize>(sizes: [(&str, usize); N]) -> Result<()> {
    for (name, size) in sizes {
        ensure!(
            size <= MAX_SIZE,
            TooLarge,
            "{name} is {size}, but GPU kernels take at most {MAX_SIZE}"
        );
    }
    Ok(())
}
