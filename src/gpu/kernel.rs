//! What all matrices of one kernel share.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use nibblesmith_dsl::gpu::cuda::{Imma, Tile};
use nibblesmith_dsl::gpu::layout::Layout;
use nibblesmith_dsl::gpu::levels::Table;
use nibblesmith_dsl::gpu::wgsl::Features;
use nibblesmith_dsl::gpu::{Backend, Body, Config, Element};
use nibblesmith_dsl::ir::matrix::Matrix;
use nibblesmith_dsl::ir::numerics::{FloatFormat, Map};
use nibblesmith_dsl::ir::signature::Signature;
use nibblesmith_dsl::lock::Lock;

use super::call::CallKey;
use super::plan::Program;
use super::table::TableForm;
use crate::spec::KernelSpec;
use crate::{ErrorKind, Result};

/// The GPU side of a kernel.
pub struct GpuKernel {
    pub(super) layout: Layout,
    pub(super) fingerprint: String,
    pub(super) lock: Lock,
    bodies: Bodies,
    /// This kernel with the layout of some matrices, for each [`Form`] that has been met.
    forms: Mutex<Vec<(Form, Arc<Self>)>>,
    /// The sources so far. Writing one out takes longer than a small kernel runs.
    programs: Mutex<HashMap<ProgramKey, Arc<Program>>>,
}

/// What a matrix changes in the layout and the source: its repeat, formats and levels.
type Form = (usize, [FloatFormat; 3], Vec<u32>);

#[derive(Clone, Copy)]
enum Bodies {
    Derived(&'static [(&'static str, &'static str)]),
    Rendered(fn(&Layout, &str) -> Option<String>),
}

/// All that a source depends on, besides the kernel.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum ProgramKey {
    /// In WGSL. The split-K of the configuration is 1, since no source depends on it.
    Product(Config, CallKey),
    /// The same, if `multiply` reads `x` itself.
    Fused(Config, CallKey),
    /// Devices differ in the shared memory that they have for copies of codebooks.
    Cuda {
        tile: Tile,
        shared_bytes: usize,
        call: CallKey,
    },
    /// A transposed convolution with a stride `divides` positions by it.
    Imma {
        tile: Imma,
        divides: bool,
        call: CallKey,
    },
    Depthwise(Backend, CallKey),
    /// For each of the products that share their launches: its program's name, and which of them
    /// prepares its activations.
    Joint(Vec<(String, usize)>),
    Dequantize {
        backend: Backend,
        output: Element,
        features: Features,
        form: TableForm,
    },
}

impl KernelSpec {
    /// The kernel's GPU side, if it has `backend`.
    pub(crate) fn gpu(&self, backend: Backend) -> Result<Arc<GpuKernel>> {
        let bodies = Bodies::Derived(self.code.gpu_bodies);
        let derive = || Arc::new(GpuKernel::new(self.signature(), self.lock.clone(), bodies)) as _;
        let kernel = self.gpu.get_or_init(derive).clone().downcast::<GpuKernel>();
        let kernel = kernel.expect("nothing else is stored there");
        self.require(kernel.has_backend(backend), backend.name())?;
        Ok(kernel)
    }
}

impl GpuKernel {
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
        Arc::new(Self::new(signature, lock, Bodies::Rendered(render)))
    }

    fn new(signature: &Signature, lock: Lock, bodies: Bodies) -> Self {
        let (layout, fingerprint) = (Layout::new(signature), signature.fingerprint());
        let (forms, programs) = Default::default();
        Self { layout, fingerprint, lock, bodies, forms, programs }
    }

    /// This kernel, with the layout of `matrix`. Matrices that are alike share their programs.
    pub(super) fn for_matrix(self: Arc<Self>, matrix: &Matrix) -> Arc<Self> {
        let (signature, numerics) = (&self.layout.signature, self.layout.numerics());
        if !numerics.repeats && numerics.map != Map::Given {
            return self;
        }
        let levels = matrix.levels.iter().map(|level| level.to_bits()).collect();
        let form = (matrix.repeat, matrix.formats, levels);
        let mut forms = self.forms.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, kernel)) = forms.iter().find(|known| known.0 == form) {
            return kernel.clone();
        }
        let unbound = Self::new(signature, self.lock.clone(), self.bodies);
        let kernel = Arc::new(Self { layout: Layout::of(signature, matrix), ..unbound });
        forms.push((form, kernel.clone()));
        kernel
    }

    /// The bit patterns of the levels that a matrix gave, as a list of literals.
    pub(super) fn given_levels(&self) -> Option<String> {
        let (Map::Given, Table::Floats(levels)) =
            (&self.layout.numerics().map, &self.layout.levels.table)
        else {
            return None;
        };
        Some(
            Vec::from_iter(levels.iter().map(|level| format!("{:#010x}u", level.to_bits())))
                .join(", "),
        )
    }

    /// Whether the programs of this kernel can read what `other` packed.
    pub(super) fn reads(&self, other: &Self) -> bool {
        std::ptr::eq(self, other) || self.layout == other.layout
    }

    pub(crate) fn has_backend(&self, backend: Backend) -> bool {
        self.has_body(&Body::Weights.name(backend))
    }

    pub(super) fn has_body(&self, name: &str) -> bool {
        matches!(self.bodies, Bodies::Rendered(_)) || self.body(name).is_ok()
    }

    /// A program of `head`, and then the bodies of these names. `label` ends the program's name.
    pub(super) fn join(
        &self,
        backend: Backend,
        label: &str,
        head: &str,
        bodies: impl IntoIterator<Item = String>,
    ) -> Result<Arc<Program>> {
        let mut text = head.trim_start().to_owned();
        for name in bodies {
            text.extend(["\n", &self.body(&name)?]);
        }
        Ok(Program::new(&format!("{}_{backend}{label}", self.fingerprint), text))
    }

    pub(super) fn body(&self, name: &str) -> Result<Cow<'static, str>> {
        let body = match self.bodies {
            Bodies::Derived(bodies) => {
                bodies.iter().find(|body| body.0 == name).map(|body| body.1.into())
            }
            Bodies::Rendered(render) => {
                render(&Layout::new(&self.layout.signature), name).map(Cow::Owned)
            }
        };
        body.ok_or_else(|| {
            ErrorKind::Unsupported.error(format!("this kernel was built without `{name}`"))
        })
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
