//! What a back end must do to run one operation.

use std::fmt;
use std::sync::Arc;

use nibblesmith_dsl::stable_hash;

/// One operation, as a program and the launches of it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Plan {
    pub(crate) program: Arc<Program>,
    /// The launches, to be run in order, each after the end of the one before. Empty if there
    /// is nothing to do.
    pub dispatches: Vec<Dispatch>,
    /// The size of [`Resource::Scratch`], whose contents matter neither before nor after.
    pub scratch_bytes: u64,
}

/// One launch.
///
/// In CUDA the arguments are a pointer for each binding, then the parameters as one struct. In
/// WGSL the bindings of group 0 are storage buffers, numbered from 0, then the parameters as a
/// uniform buffer.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Dispatch {
    /// The entry point.
    pub entry: &'static str,
    /// Blocks, or workgroups.
    pub grid: [u32; 3],
    /// Threads in a block, all along x. WGSL source states this itself.
    pub threads: u32,
    /// CUDA's dynamic shared memory. More than 48 KiB needs the function attribute for it.
    pub shared_bytes: u32,
    /// The buffers.
    pub bindings: Vec<Binding>,
    /// Sizes and scalars.
    pub parameters: Vec<u32>,
}

/// A range of a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Binding {
    /// The buffer.
    pub resource: Resource,
    /// The range's first byte. It is a multiple of 256.
    pub offset: u64,
    /// The range's length.
    pub bytes: u64,
    /// Whether the source declares it writable.
    pub writable: bool,
}

/// A buffer that the caller provides.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Resource {
    /// For a product or a convolution, `x` and then the epilogue's tensors, of which absent ones
    /// are not counted. The tensors of several epilogues follow one another.
    Input(usize),
    /// For a product or a convolution, `y`. Several products have one each.
    Output(usize),
    /// A shard of the packed weights, aligned to 16 bytes. The shards of several matrices follow
    /// one another.
    Weights(usize),
    /// The expert that each row of `y` chose.
    Choices,
    /// [`Plan::scratch_bytes`] bytes, aligned to 16.
    Scratch,
}

/// What the earlier products of a call take of its resources, besides `x`.
#[derive(Clone, Copy, Default)]
pub(super) struct Earlier {
    pub tensors: usize,
    pub outputs: usize,
    pub shards: usize,
}

/// A whole source file.
pub(crate) struct Program {
    pub name: String,
    pub text: String,
}

impl Plan {
    /// The program, as CUDA C++17 that includes nothing, or as WGSL.
    pub fn source(&self) -> &str {
        &self.program.text
    }

    /// A name for the source, fit for a file or as the key of a cache. It ends in a hash of the source.
    pub fn name(&self) -> &str {
        &self.program.name
    }

    /// The same plan, with its resources counted after the `earlier` ones.
    pub(super) fn after(mut self, earlier: Earlier) -> Self {
        for binding in self.dispatches.iter_mut().flat_map(|dispatch| &mut dispatch.bindings) {
            match &mut binding.resource {
                Resource::Input(0) | Resource::Choices | Resource::Scratch => {}
                Resource::Input(index) => *index += earlier.tensors,
                Resource::Output(index) => *index += earlier.outputs,
                Resource::Weights(index) => *index += earlier.shards,
            }
        }
        self
    }
}

impl Binding {
    pub(crate) fn read(resource: Resource, bytes: u64) -> Self {
        Self { resource, offset: 0, bytes, writable: false }
    }

    pub(crate) fn write(resource: Resource, bytes: u64) -> Self {
        Self { writable: true, ..Self::read(resource, bytes) }
    }
}

impl Program {
    pub fn new(label: &str, text: String) -> Arc<Self> {
        Arc::new(Self { name: format!("{label}_{:016x}", stable_hash(&text)), text })
    }
}

impl fmt::Debug for Program {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.name)
    }
}
