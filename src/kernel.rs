//! What `#[derive(Kernel)]` implements.

use std::io::{Read, Seek};
use std::sync::{Arc, Once, OnceLock};

use nibblesmith_dsl::cpu::space::{Space, Tiling};
use nibblesmith_dsl::cpu::variant::{Isa, Tile, Variant};
use nibblesmith_dsl::gpu::Backend;
use nibblesmith_dsl::ir::numerics::Numerics;
use nibblesmith_dsl::ir::record::{PANEL, Words};
use nibblesmith_dsl::ir::signature::Signature;
use nibblesmith_dsl::lock::Lock;

use crate::blocks::BlockFormat;
use crate::driver::Routines;
use crate::error::ensure;
use crate::gguf::{self, Gguf};
use crate::gpu::GpuKernel;
use crate::memory::{self, prefetch};
use crate::panels::Panels;
use crate::records::{Records, Weights};
use crate::{Error, ErrorKind, Format, Packed, Result, Scheme, choice, settings};

/// Bounds the memory that a shape without weights can ask for.
const MAX_EXPERTS: usize = 1 << 16;

/// Matmul kernels for a scheme, or a list of them. Derive it.
///
/// ```
/// use nibblesmith::{Kernel, formats::Q4K};
///
/// #[derive(Kernel)]
/// #[kernel(weights = Q4K, activations = i8)]
/// #[tiling(m = [1, 4, 6], n = [16, 32], k = [256, 1024])]
/// struct Linear;
///
/// let w = Linear::pack(&[0; 8 * 144], [8, 256])?;
/// let mut y = [f32::NAN; 3 * 8];
/// w.matmul(&[1.0; 3 * 256], &mut y)?;
/// assert_eq!(y, [0.0; 24]);
/// println!("that was {}", w.variant(3));
/// # Ok::<(), nibblesmith::Error>(())
/// ```
///
/// | key | value |
/// |---|---|
/// | `weights` | a [`Scheme`] or a [`TensorScheme`](crate::TensorScheme) from any module or crate; a `use` may rename it, a `type` may not. Or a list of block schemes, in which `ggml` stands for all of ggml's [`formats`](crate::formats) |
/// | `activations` | `f32` (the default), `i16`, `i8`, `i8(group = 32)`, `quantized`, or a list, of which the first that the scheme allows is taken |
/// | `op` | `matmul` (the default), or `conv`, which implements [`ConvKernel`](crate::conv::ConvKernel) instead |
/// | `packing` | `compact` (the default), or `wide`, which expands codebooks to plain codes: the same results, from more memory and in less time |
/// | `backends` | any of `cpu`, `wgsl` and `cuda`; the default is `[cpu]`, and [`gpu`](crate::gpu) runs the others |
///
/// `i16` and `i8` quantize activations on the fly, in groups of the scheme's block length unless one
/// is given. That is faster, and costs accuracy. `quantized` takes [codes](crate::affine::Affine::view).
///
/// `#[tiling]` is optional. It keeps the CPU tiles with the listed rows of activations (`m`), rows of
/// weights (`n`) and depths (`k`). An instruction set that it leaves with none keeps them all. A
/// value that no instruction set allows is a compile error.
///
/// A kernel is compiled for each case of a tensor scheme. `#[only(width = 4)]` keeps fewer.
pub trait Kernel {
    /// What [`pack`](Self::pack) takes: `&[u8]` for block schemes, and a tensor scheme's struct.
    type Weights<'a>: Weights<'a>;

    /// One for each block scheme, or for each numerics of a tensor scheme, and never none.
    #[doc(hidden)]
    fn specs() -> &'static [KernelSpec];

    /// That of a kernel with one scheme. Panics for any other.
    #[doc(hidden)]
    fn spec() -> &'static KernelSpec {
        choice::only(Self::specs(), "specs").unwrap()
    }

    /// Repacks `n` rows of `k` weights for these kernels. `weights` is not needed afterwards. For a
    /// block scheme it holds the blocks, row after row, at any alignment. On Linux, weights in a
    /// mapped file leave the resident set once they are packed, and stay readable.
    ///
    /// # Errors
    /// If `k` is not a multiple of a block scheme's block, if the bytes or a tensor have another
    /// length than the shape needs, if a tensor scheme's fields are out of range, if a
    /// `NIBBLESMITH_*` environment variable is invalid, or if the kernel has several schemes.
    fn pack(weights: Self::Weights<'_>, shape: [usize; 2]) -> Result<Packed> {
        let (spec, records) = weights.open(Self::specs(), shape)?;
        spec.pack(&records)
    }

    /// Like [`pack`](Self::pack), for the scheme that a name, a GGUF type id or a GGUF tensor picks.
    ///
    /// ```
    /// use nibblesmith::Kernel;
    /// use nibblesmith::formats::{Q4K, Q8_0};
    ///
    /// #[derive(Kernel)]
    /// #[kernel(weights = [Q4K, Q8_0], activations = i8)]
    /// struct Linear;
    ///
    /// let by_name = Linear::pack_as("q4_k", &[0; 144], [1, 256])?;
    /// let by_id = Linear::pack_as(8, &[0; 34], [1, 32])?;
    /// assert!(!Linear::supports("q6_k"));
    /// # Ok::<(), nibblesmith::Error>(())
    /// ```
    ///
    /// # Errors
    /// If the kernel has no such scheme, and as `pack` does for a kernel with one.
    fn pack_as<'a>(
        format: impl Into<Format<'a>>,
        bytes: &[u8],
        shape: [usize; 2],
    ) -> Result<Packed> {
        format.into().with(Self::specs(), |spec| spec.pack(&spec.open(bytes, shape)?))
    }

    /// Reads the tensor `name` of a GGUF file, and packs it. Its last dimension is `k`, and all others
    /// count rows.
    ///
    /// # Errors
    /// If the file has no such tensor or cannot be read, and as [`pack_as`](Self::pack_as) does.
    fn load(file: &Gguf<impl Read + Seek>, name: &str) -> Result<Packed> {
        let missing = || Error::new(format!("the file has no tensor {}", gguf::quoted(name)));
        let tensor = file.tensor(name).ok_or_else(missing)?;
        let (k, rows) = tensor.shape().split_last().unwrap_or((&1, &[]));
        let n = rows.iter().fold(1, |n: usize, count| n.saturating_mul(*count));
        Self::pack_as(tensor, &file.read_tensor(tensor)?, [n, *k])
    }

    /// Like [`pack_as`](Self::pack_as), for the matrices of a tensor of the shape `[experts, n, k]`.
    /// [`Context::matmul_experts`](crate::Context::matmul_experts) takes them, and each is a matrix
    /// like any other. They may share memory, which is freed with the last of them.
    ///
    /// # Errors
    /// As `pack_as` does for `experts * n` rows, and if there are no experts or over 65536.
    fn pack_experts<'a>(
        format: impl Into<Format<'a>>,
        bytes: &[u8],
        shape: [usize; 3],
    ) -> Result<Vec<Packed>> {
        format.into().with(Self::specs(), |spec| spec.pack_experts(bytes, shape))
    }

    /// Whether `format` picks one of this kernel's schemes.
    fn supports<'a>(format: impl Into<Format<'a>>) -> bool {
        format.into().find(Self::specs()).is_some()
    }
}

/// Checks the bytes of a block scheme.
type Open = for<'a> fn(&'a Numerics, &'a [u8], [usize; 2]) -> Result<Records<'a>>;

fn open<'a, S: Scheme + 'static>(
    numerics: &'a Numerics,
    bytes: &'a [u8],
    shape: [usize; 2],
) -> Result<Records<'a>> {
    let blocks = BlockFormat::of::<S>().sizes.open(S::NAME, bytes, shape, S::read)?;
    let matrix = blocks.matrix.clone();
    let read = move |row, block, lane, words: &mut [Words]| {
        // A panel's rows are more streams than the hardware's own prefetcher follows.
        prefetch(blocks.stored(row + PANEL, block));
        blocks.read(row, block, lane, words);
    };
    Ok(Records::new(numerics, matrix, read).in_rows(bytes))
}

/// What the derive knows of a kernel, as it writes it down.
pub struct KernelSource {
    /// The struct's name.
    pub name: &'static str,
    /// The deriving crate's package.
    pub package: &'static str,
    /// Whether that crate is being optimized.
    pub optimized: bool,
    /// The lists `m`, `n` and `k` of `#[tiling]`.
    pub tiling: [&'static [usize]; 3],
}

/// What the derive generates for one signature. Schemes with equal numerics share it.
pub struct KernelCode {
    /// The text of the signature.
    pub signature: &'static str,
    /// Its part of the lock file.
    pub lock: &'static str,
    /// Each compiled tile's name and code.
    pub tiles: &'static [(&'static str, Routines)],
    /// The name and text of each rendered GPU template.
    pub gpu_bodies: &'static [(&'static str, &'static str)],
}

impl KernelCode {
    fn parse(&self) -> (Signature, Lock, Vec<(Tile, Routines)>) {
        let written = "the derive writes what the runtime reads";
        let tile = |&(name, routines): &(&str, _)| (name.parse().expect(written), routines);
        let tiles = self.tiles.iter().map(tile).collect();
        (self.signature.parse().expect(written), self.lock.parse().expect(written), tiles)
    }
}

/// One scheme of a derived kernel.
pub struct KernelSpec {
    source: &'static KernelSource,
    code: &'static KernelCode,
    pub(crate) scheme: &'static str,
    /// A tensor scheme has neither.
    open: Option<Open>,
    format: Option<BlockFormat>,
    signature: Signature,
    pub(crate) lock: Lock,
    tiles: Vec<(Tile, Routines)>,
    gpu: OnceLock<Arc<GpuKernel>>,
}

impl KernelSpec {
    /// # Safety
    /// Each tile's routines were generated for that tile and for the signature, as were the GPU
    /// bodies, and the signature has the numerics of `S`.
    pub unsafe fn new<S: Scheme + 'static>(
        source: &'static KernelSource,
        code: &'static KernelCode,
    ) -> Self {
        // SAFETY: the caller's promise is the same.
        let spec = unsafe { Self::of_tensors(S::NAME, source, code) };
        Self { open: Some(open::<S>), format: Some(BlockFormat::of::<S>()), ..spec }
    }

    /// For one numerics of the tensor scheme named `scheme`.
    ///
    /// # Safety
    /// Each tile's routines were generated for that tile and for the signature, as were the GPU
    /// bodies.
    pub unsafe fn of_tensors(
        scheme: &'static str,
        source: &'static KernelSource,
        code: &'static KernelCode,
    ) -> Self {
        let ((signature, lock, tiles), gpu) = (code.parse(), OnceLock::new());
        Self { source, code, scheme, open: None, format: None, signature, lock, tiles, gpu }
    }

    /// The name of the kernel's struct.
    pub(crate) fn kernel(&self) -> &'static str {
        self.source.name
    }

    /// Its numerics and mode.
    pub fn signature(&self) -> &Signature {
        &self.signature
    }

    /// The code of `tile`, if it was compiled.
    pub fn routines(&self, tile: Tile) -> Option<Routines> {
        self.tiles.iter().find(|(compiled, _)| *compiled == tile).map(|(_, routines)| *routines)
    }

    /// The variants that it may have on `isa`.
    pub fn space(&self, isa: Isa) -> Space {
        let [m, n, k] = self.source.tiling.map(Vec::from);
        Space::new(&self.signature, isa, &Tiling { m, n, k })
    }

    pub(crate) fn can_run(&self, space: &Space, variant: Variant) -> bool {
        space.allows(variant) && self.routines(variant.tile).is_some()
    }

    pub(crate) fn gpu(&self, backend: Backend) -> Result<Arc<GpuKernel>> {
        let gpu_bodies = self.code.gpu_bodies;
        let derive = || Arc::new(GpuKernel::derived(&self.signature, &self.lock, gpu_bodies));
        let kernel = self.gpu.get_or_init(derive);
        self.require(kernel.has_backend(backend), backend.name())?;
        Ok(kernel.clone())
    }

    /// Checks the shape of a block scheme's matrix.
    pub(crate) fn check_shape(&self, shape: [usize; 2]) -> Result<()> {
        let scheme = self.scheme;
        let tensors = || Error::new(format!("{scheme} is a tensor scheme; use `with_weights`"));
        self.format.ok_or_else(tensors)?.bytes(shape).map(drop)
    }

    fn require(&self, present: bool, backend: &str) -> Result<()> {
        let name = self.kernel();
        ensure!(
            present,
            Unsupported,
            "`{name}` has no {backend} kernels; add `{backend}` to the `backends` of its `#[kernel]`"
        );
        Ok(())
    }

    /// Checks that `bytes` is a matrix of this block scheme.
    pub(crate) fn open<'a>(&'a self, bytes: &'a [u8], shape: [usize; 2]) -> Result<Records<'a>> {
        let scheme = self.scheme;
        let tensors =
            || Error::new(format!("{scheme} is a tensor scheme; give its struct to `pack`"));
        self.open.ok_or_else(tensors)?(self.signature.numerics(), bytes, shape)
    }

    /// The instruction set to pack for.
    pub(crate) fn cpu(&self) -> Result<Isa> {
        self.require(!self.tiles.is_empty(), "cpu")?;
        settings::default_threads()?;
        self.warn_if_unoptimized();
        settings::active_isa()
    }

    fn pack(&'static self, records: &Records) -> Result<Packed> {
        let isa = self.cpu()?;
        let read = |first, rows, block, words: &mut [Words]| {
            if block == 0 {
                records.release_before(first);
            }
            records.read_rows(first, rows, block, words);
        };
        let panels = Panels::pack_rows(&self.signature, records.matrix.clone(), &read)?;
        Packed::new(self, isa, panels)
    }

    fn pack_experts(&'static self, bytes: &[u8], [count, n, k]: [usize; 3]) -> Result<Vec<Packed>> {
        ensure!(
            (1..=MAX_EXPERTS).contains(&count),
            TooLarge,
            "a layer has 1 to {MAX_EXPERTS} experts, not {count}"
        );
        let too_many = || {
            ErrorKind::TooLarge
                .error(format!("{count} experts of {n} rows are too many to address"))
        };
        let all = self.open(bytes, [count.checked_mul(n).ok_or_else(too_many)?, k])?;
        if !n.is_multiple_of(PANEL) {
            let len = bytes.len() / count;
            let one = |index: usize| self.pack(&self.open(&bytes[index * len..][..len], [n, k])?);
            return memory::try_collect((0..count).map(one), "the experts");
        }
        // One is often too small for huge pages, and to keep every thread busy.
        let (all, isa) = (self.pack(&all)?.panels, self.cpu()?);
        let menu = Packed::new(self, isa, all.part(0..n))?.menu;
        let one =
            |index| Packed { panels: all.part(index * n..(index + 1) * n), menu: menu.clone() };
        memory::collect((0..count).map(one), "the experts")
    }

    fn warn_if_unoptimized(&self) {
        static WARNING: Once = Once::new();
        if !self.source.optimized {
            WARNING.call_once(|| {
                eprintln!(
                    "nibblesmith: the kernels of `{0}` were built without optimization, and run about 200 times \
                     slower. Use --release, or set `opt-level = 3` under `[profile.dev.package.{0}]` and \
                     `[profile.dev.package.nibblesmith]` in Cargo.toml.",
                    self.source.package
                );
            });
        }
    }
}
