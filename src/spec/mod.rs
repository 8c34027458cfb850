//! What `#[derive(Kernel)]` hands to the runtime.

pub(crate) mod choice;
pub(crate) mod load;
pub(crate) mod lookup;
mod weights;

use std::any::Any;
use std::sync::{Arc, Once, OnceLock};

use nibblesmith_dsl::cpu::space::{Space, Tiling};
use nibblesmith_dsl::cpu::variant::{Isa, Tile, Variant};
use nibblesmith_dsl::ir::signature::Signature;
use nibblesmith_dsl::lock::Lock;

use crate::scheme::blocks::BlockFormat;
use crate::scheme::formats::list::Declare;
use crate::scheme::records::Records;
use crate::sys::error::ensure;
use crate::sys::settings;
use crate::{Error, Result, Scheme};
pub use weights::{AnyScheme, Weights};

/// The entry points of one generated tile. `templates/simd` states their contracts.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Routines {
    /// `(x, blocks, out, rows)`, where `x` is `f32`, or unsigned bytes in the mode `quantized`.
    pub prepare: unsafe extern "C" fn(*const u8, usize, *mut u8, usize),
    /// The size of a prepared block of one row.
    pub prepared_bytes: usize,
    /// `(panel, blocks, out, given)`, if the tile reads expanded panels.
    pub expand: Option<unsafe extern "C" fn(*const u8, usize, *mut u8, *const u8)>,
    /// The size of an expanded block of one panel.
    pub expanded_bytes: usize,
    /// `(x, panels, blocks, y, stride, skip, given)`
    pub multiply:
        unsafe extern "C" fn(*const u8, *const *const u8, usize, *mut f32, usize, isize, *const u8),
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
    pub(crate) code: &'static KernelCode,
    pub(crate) scheme: &'static str,
    /// A tensor scheme has none.
    format: Option<BlockFormat>,
    /// A tensor scheme's declaration.
    claim: Option<Declare>,
    signature: Signature,
    pub(crate) lock: Lock,
    tiles: Vec<(Tile, Routines)>,
    /// What the GPU back ends make of it on first use. Its type belongs to a floor above.
    pub(crate) gpu: OnceLock<Arc<dyn Any + Send + Sync>>,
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
        let spec = unsafe { Self::of_tensors(S::NAME, None, source, code) };
        Self { format: Some(BlockFormat::of::<S>()), ..spec }
    }

    /// For one numerics of the tensor scheme named `scheme`.
    ///
    /// # Safety
    /// Each tile's routines were generated for that tile and for the signature, as were the GPU
    /// bodies.
    pub unsafe fn of_tensors(
        scheme: &'static str,
        claim: Option<Declare>,
        source: &'static KernelSource,
        code: &'static KernelCode,
    ) -> Self {
        let ((signature, lock, tiles), gpu) = (code.parse(), OnceLock::new());
        Self { source, code, scheme, format: None, claim, signature, lock, tiles, gpu }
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

    /// Checks the shape of a block scheme's matrix.
    pub(crate) fn check_shape(&self, shape: [usize; 2]) -> Result<()> {
        let scheme = self.scheme;
        let tensors = || Error::new(format!("{scheme} is a tensor scheme; use `with_weights`"));
        self.format.ok_or_else(tensors)?.bytes(shape).map(drop)
    }

    pub(crate) fn require(&self, present: bool, backend: &str) -> Result<()> {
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
        self.block_format()?.records(bytes, shape)
    }

    fn block_format(&self) -> Result<BlockFormat> {
        let scheme = self.scheme;
        let message = || format!("{scheme} is a tensor scheme; give its struct to `pack_tensors`");
        self.format.ok_or_else(|| Error::new(message()))
    }

    /// The instruction set to pack for.
    pub(crate) fn cpu(&self) -> Result<Isa> {
        self.require(!self.tiles.is_empty(), "cpu")?;
        settings::default_threads()?;
        self.warn_if_unoptimized();
        settings::active_isa()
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
