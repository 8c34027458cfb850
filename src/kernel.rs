//! What `#[derive(Kernel)]` implements.

use std::sync::{Arc, Once, OnceLock};

use nibblesmith_dsl::gpu::Backend;
use nibblesmith_dsl::lock::Lock;
use nibblesmith_dsl::panel::PANEL;
use nibblesmith_dsl::signature::Signature;
use nibblesmith_dsl::space::{Space, Tiling};
use nibblesmith_dsl::variant::{Isa, Tile, Variant};

use crate::driver::Routines;
use crate::error::ensure;
use crate::gpu::GpuKernel;
use crate::gpu::internal::Reader;
use crate::memory::prefetch;
use crate::panels::Panels;
use crate::scheme::check_matrix;
use crate::{Format, Packed, Result, Scheme, choice, settings};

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
/// | `weights` | a [`Scheme`] from any module or crate; a `use` may rename it, a `type` may not. Or a list of them, in which `ggml` stands for all of ggml's [`formats`](crate::formats) |
/// | `activations` | `f32` (the default), `i8`, `i8(group = 32)`, or a list, of which the first that the scheme allows is taken |
/// | `backends` | any of `cpu`, `wgsl` and `cuda`; the default is `[cpu]`, and [`gpu`](crate::gpu) runs the others |
///
/// `i8` quantizes activations on the fly, in groups of the scheme's block length unless one is
/// given. It is faster, and costs accuracy.
///
/// `#[tiling]` is optional. It keeps the CPU tiles with the listed rows of activations (`m`), rows of
/// weights (`n`) and depths (`k`). An instruction set that it leaves with none keeps them all.
pub trait Kernel {
    /// One for each scheme, and never none.
    #[doc(hidden)]
    fn specs() -> &'static [KernelSpec];

    /// That of a kernel with one scheme. Panics for any other.
    #[doc(hidden)]
    fn spec() -> &'static KernelSpec {
        choice::only(Self::specs(), "specs").unwrap()
    }

    /// Repacks `n` rows of `k` weights for these kernels. `bytes` holds the scheme's blocks, row
    /// after row, at any alignment, and is not needed afterwards.
    ///
    /// # Errors
    /// If `k` is not a multiple of the block, if `bytes` has another length than the shape needs,
    /// if a `NIBBLESMITH_*` environment variable is invalid, or if the kernel has several schemes.
    fn pack(bytes: &[u8], shape: [usize; 2]) -> Result<Packed> {
        choice::only(Self::specs(), "pack_as")?.pack(bytes, shape)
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
        format.into().with(Self::specs(), |spec| spec.pack(bytes, shape))
    }

    /// Whether `format` picks one of this kernel's schemes.
    fn supports<'a>(format: impl Into<Format<'a>>) -> bool {
        format.into().find(Self::specs()).is_some()
    }
}

/// Packs the blocks of a block scheme.
fn pack<S: Scheme>(signature: &Signature, bytes: &[u8], [n, k]: [usize; 2]) -> Result<Panels> {
    check_matrix(S::NAME, S::BLOCK, S::BLOCK_BYTES, bytes.len(), [n, k])?;
    let blocks = k / S::BLOCK;
    Panels::pack(signature, [n, k], |row, block, lane, words| {
        let start = |row: usize| (row * blocks + block) * S::BLOCK_BYTES;
        // A panel's rows are more streams than the hardware's own prefetcher follows.
        prefetch(
            bytes.get(start(row + PANEL)..start(row + PANEL) + S::BLOCK_BYTES).unwrap_or_default(),
        );
        S::read(&bytes[start(row)..][..S::BLOCK_BYTES], lane, words);
    })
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
    pack: fn(&Signature, &[u8], [usize; 2]) -> Result<Panels>,
    reader: Reader,
    signature: Signature,
    pub(crate) lock: Lock,
    tiles: Vec<(Tile, Routines)>,
    gpu: OnceLock<Arc<GpuKernel>>,
}

impl KernelSpec {
    /// # Safety
    /// Each tile's routines were generated for that tile and for the signature, as were the GPU
    /// bodies, and the signature has the numerics of `S`.
    pub unsafe fn new<S: Scheme>(source: &'static KernelSource, code: &'static KernelCode) -> Self {
        let (signature, lock, tiles) = code.parse();
        let (scheme, reader, gpu) = (S::NAME, Reader::of::<S>(), OnceLock::new());
        Self { source, code, scheme, pack: pack::<S>, reader, signature, lock, tiles, gpu }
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
        let (reader, gpu_bodies) = (self.reader, self.code.gpu_bodies);
        let derive =
            || Arc::new(GpuKernel::derived(&self.signature, &self.lock, reader, gpu_bodies));
        let kernel = self.gpu.get_or_init(derive);
        self.require(kernel.has_backend(backend), backend.name())?;
        Ok(kernel.clone())
    }

    fn require(&self, present: bool, backend: &str) -> Result<()> {
        let name = self.kernel();
        ensure!(
            present,
            "`{name}` has no {backend} kernels; add `{backend}` to the `backends` of its `#[kernel]`"
        );
        Ok(())
    }

    fn pack(&'static self, bytes: &[u8], shape: [usize; 2]) -> Result<Packed> {
        self.require(!self.tiles.is_empty(), "cpu")?;
        settings::default_threads()?;
        let isa = settings::active_isa()?;
        let panels = (self.pack)(&self.signature, bytes, shape)?;
        self.warn_if_unoptimized();
        Packed::new(self, isa, panels)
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
