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
use crate::{Packed, Result, Scheme, settings};

/// Matmul kernels for one scheme and one mode of activations. Derive it.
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
/// | `weights` | a [`Scheme`] from any module or crate; a `use` may rename it, a `type` may not |
/// | `activations` | `f32` (the default), `i8`, `i8(group = 32)`, or a list, of which the first that the scheme allows is taken |
/// | `backends` | any of `cpu`, `wgsl` and `cuda`; the default is `[cpu]`, and [`gpu`](crate::gpu) runs the others |
///
/// `i8` quantizes activations on the fly, in groups of the scheme's block length unless one is
/// given. It is faster, and costs accuracy.
///
/// `#[tiling]` is optional. It keeps the CPU tiles with the listed rows of activations (`m`), rows of
/// weights (`n`) and depths (`k`). An instruction set that it leaves with none keeps them all.
pub trait Kernel {
    #[doc(hidden)]
    fn spec() -> &'static KernelSpec;

    /// Repacks `n` rows of `k` weights for these kernels. `bytes` holds the scheme's blocks, row
    /// after row, at any alignment, and is not needed afterwards.
    ///
    /// # Errors
    /// If `k` is not a multiple of the block, if `bytes` has another length than the shape needs,
    /// or if a `NIBBLESMITH_*` environment variable is invalid.
    fn pack(bytes: &[u8], shape: [usize; 2]) -> Result<Packed> {
        Self::spec().pack(bytes, shape)
    }
}

/// Packs the blocks of a block scheme.
pub fn pack<S: Scheme>(signature: &Signature, bytes: &[u8], [n, k]: [usize; 2]) -> Result<Panels> {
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
    /// The text of the signature.
    pub signature: &'static str,
    /// The lists `m`, `n` and `k` of `#[tiling]`.
    pub tiling: [&'static [usize]; 3],
    /// This kernel's part of the lock file.
    pub lock: &'static str,
    /// [`pack`] for its scheme.
    pub pack: fn(&Signature, &[u8], [usize; 2]) -> Result<Panels>,
    /// Each compiled tile's name and code.
    pub tiles: &'static [(&'static str, Routines)],
    /// Its scheme, for the GPU packer.
    pub reader: Reader,
    /// The name and text of each rendered GPU template.
    pub gpu_bodies: &'static [(&'static str, &'static str)],
}

/// A derived kernel.
pub struct KernelSpec {
    source: KernelSource,
    signature: Signature,
    pub(crate) lock: Lock,
    tiles: Vec<(Tile, Routines)>,
    gpu: OnceLock<Arc<GpuKernel>>,
}

impl KernelSpec {
    /// # Safety
    /// Each tile's routines were generated for that tile and for the signature, as were the GPU
    /// bodies, and `pack` packs with the signature that it is given.
    pub unsafe fn new(source: KernelSource) -> Self {
        let written = "the derive writes what the runtime reads";
        Self {
            signature: source.signature.parse().expect(written),
            lock: source.lock.parse().expect(written),
            tiles: source
                .tiles
                .iter()
                .map(|(name, routines)| (name.parse().expect(written), *routines))
                .collect(),
            source,
            gpu: OnceLock::new(),
        }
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
        let KernelSource { reader, gpu_bodies, .. } = self.source;
        let derive =
            || Arc::new(GpuKernel::derived(&self.signature, &self.lock, reader, gpu_bodies));
        let kernel = self.gpu.get_or_init(derive);
        self.require(kernel.has_backend(backend), backend.name())?;
        Ok(kernel.clone())
    }

    fn require(&self, present: bool, backend: &str) -> Result<()> {
        let name = self.source.name;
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
        let panels = (self.source.pack)(&self.signature, bytes, shape)?;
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
