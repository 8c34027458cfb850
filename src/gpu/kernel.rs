//! What all matrices of one kernel share.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use nibblesmith_dsl::gpu::layout::Layout;
use nibblesmith_dsl::gpu::wgsl::Features;
use nibblesmith_dsl::gpu::{Backend, Element, Variant};
use nibblesmith_dsl::lock::Lock;
use nibblesmith_dsl::record::Words;
use nibblesmith_dsl::signature::Signature;

use super::epilogue::Splice;
use super::plan::Program;
use crate::{Error, Result, Scheme};

/// A scheme as a value.
#[derive(Clone, Copy)]
pub struct Reader {
    pub(super) name: &'static str,
    pub(super) block_bytes: usize,
    pub(super) read: fn(&[u8], usize, &mut [Words]),
}

impl Reader {
    /// That of `S`.
    pub const fn of<S: Scheme>() -> Self {
        Self { name: S::NAME, block_bytes: S::BLOCK_BYTES, read: S::read }
    }
}

/// The GPU side of a kernel.
pub struct GpuKernel {
    pub(super) layout: Layout,
    pub(super) fingerprint: String,
    pub(super) lock: Lock,
    pub(super) reader: Option<Reader>,
    bodies: Bodies,
    /// Writing a source out takes longer than a small kernel runs.
    programs: Mutex<HashMap<ProgramKey, Arc<Program>>>,
}

enum Bodies {
    Derived(&'static [(&'static str, &'static str)]),
    Rendered(fn(&Layout, &str) -> Option<String>),
}

/// All that a source depends on, besides the kernel.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum ProgramKey {
    Matmul { variant: Variant, output: Element, splice: Splice, features: Features },
    Dequantize { backend: Backend, output: Element, features: Features },
}

impl GpuKernel {
    pub(crate) fn derived(
        signature: &Signature,
        lock: &Lock,
        reader: Reader,
        bodies: &'static [(&'static str, &'static str)],
    ) -> Self {
        Self::new(signature, lock.clone(), Some(reader), Bodies::Derived(bodies))
    }

    /// A kernel that renders its templates as it needs them.
    ///
    /// # Safety
    /// `render` is `nibblesmith_templates::gpu_body`, or what it gives runs only in a process
    /// that may crash.
    pub unsafe fn rendered(
        signature: &Signature,
        lock: Lock,
        render: fn(&Layout, &str) -> Option<String>,
    ) -> Arc<Self> {
        Arc::new(Self::new(signature, lock, None, Bodies::Rendered(render)))
    }

    fn new(signature: &Signature, lock: Lock, reader: Option<Reader>, bodies: Bodies) -> Self {
        let (layout, fingerprint) = (Layout::new(signature), signature.fingerprint());
        Self { layout, fingerprint, lock, reader, bodies, programs: Mutex::default() }
    }

    pub(crate) fn has_backend(&self, backend: Backend) -> bool {
        backend.menu(&self.layout).first().is_some_and(|name| self.has_body(name))
    }

    pub(super) fn has_body(&self, name: &str) -> bool {
        matches!(self.bodies, Bodies::Rendered(_)) || self.body(name).is_ok()
    }

    pub(super) fn body(&self, name: &str) -> Result<Cow<'static, str>> {
        let body = match self.bodies {
            Bodies::Derived(bodies) => {
                bodies.iter().find(|body| body.0 == name).map(|body| body.1.into())
            }
            Bodies::Rendered(render) => render(&self.layout, name).map(Cow::Owned),
        };
        body.ok_or_else(|| Error::new(format!("this kernel was built without `{name}`")))
    }

    /// The program of `key`. Only the first call writes it.
    pub(super) fn program(
        &self,
        key: &ProgramKey,
        write: impl FnOnce() -> Result<Arc<Program>>,
    ) -> Result<Arc<Program>> {
        let mut programs = self.programs.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(program) = programs.get(key) {
            return Ok(program.clone());
        }
        let program = write()?;
        programs.insert(key.clone(), program.clone());
        Ok(program)
    }
}
