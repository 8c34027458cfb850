//! What `#[derive(Kernel)]` implements.

use std::path::Path;

use crate::cpu::conv::PackedConv;
use crate::model::{Model, Source};
use crate::scheme::formats::list::BuiltIn;
use crate::spec::load::{self, Load};
use crate::spec::{KernelSpec, Weights, choice};
use crate::values::conv::Conv;
use crate::{Format, Packed, Result, TensorScheme, Transform};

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
/// | `weights` | a [`Scheme`](trait@crate::Scheme) or a [`TensorScheme`](crate::TensorScheme) from any module or crate; a `use` may rename it, a `type` may not. Or a list of them, in which `ggml`, `ik` and `bonsai` stand for the [`formats`](crate::formats) of ggml, ik_llama.cpp and Bonsai 2, and `checkpoints` for all built-in tensor schemes |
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
    /// What [`pack`](Self::pack) takes: `&[u8]` for a block scheme or a list, and a tensor scheme's struct.
    type Weights<'a>: Weights<'a>;

    /// One for each block scheme, or for each numerics of a tensor scheme, and never none.
    #[doc(hidden)]
    fn specs() -> &'static [KernelSpec];

    /// The spec of a kernel with one scheme. Panics for any other.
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

    /// What [`pack_as`](Self::pack_as) is for bytes: it packs any tensor scheme of a list, which
    /// the struct's type picks.
    ///
    /// # Errors
    /// If the kernel has no such scheme, and as [`pack`](Self::pack) does for a kernel with one.
    fn pack_tensors<'a>(weights: impl TensorScheme<'a>, shape: [usize; 2]) -> Result<Packed> {
        let (spec, records) = weights.open(Self::specs(), shape)?;
        spec.pack(&records)
    }

    /// Like [`pack`](Self::pack), with `transform` around the weights. They are the bytes of a block
    /// scheme, a tensor scheme's struct, or for a list a pair such as `(Format::from("q4_k"), &bytes)`.
    ///
    /// # Errors
    /// If the transform does not fit the shape, if it has a part for the input and the mode is
    /// `quantized`, and as `pack` does.
    fn pack_transformed<'a>(
        weights: impl Weights<'a>,
        transform: &Transform,
        shape: [usize; 2],
    ) -> Result<Packed> {
        let (spec, records) = (weights, transform).open(Self::specs(), shape)?;
        spec.pack(&records)
    }

    /// Reads the matrix `name` of a [`Model`] or of a [part](crate::model::Part) of one, and packs it.
    ///
    /// It also takes any tensor of a [`Gguf`](crate::gguf::Gguf) file. Its last dimension is then
    /// `k`, and all others count rows.
    ///
    /// # Errors
    /// If there is no such matrix, if it is [left out](Model::skipped), if it is a model's stack of
    /// several experts, if a file cannot be read, and as [`pack_as`](Self::pack_as) does.
    fn load(source: &impl Source, name: &str) -> Result<Packed> {
        Load::matrix(Self::specs(), source, name)?.pack()
    }

    /// Like [`load`](Self::load), for a stack of experts. Where each has a matrix of its own, a `*`
    /// in `name` stands for its number.
    fn load_experts(source: &impl Source, name: &str) -> Result<Vec<Packed>> {
        Load::experts(Self::specs(), source, name)?.pack_experts()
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

impl Model {
    /// Like [`open`](Self::open), where the schemes of `K` come first: those that claim a GGUF type
    /// id or a checkpoint's tensors, and those that the file declares alike.
    /// Their matrices are then listed, and can be dequantized.
    pub fn open_for<K: Kernel>(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_with(path.as_ref(), BuiltIn::new(), load::claims(K::specs()))
    }
}

/// Convolution kernels for a scheme, or a list of them. `#[derive(Kernel)]` implements it in place
/// of [`Kernel`](trait@crate::Kernel) when it has `op = conv`; the other keys are the same.
pub trait ConvKernel {
    /// What [`pack`](Self::pack) takes: `&[u8]` for block schemes, and a tensor scheme's struct.
    type Weights<'a>: Weights<'a>;

    /// One for each block scheme, or for each numerics of a tensor scheme, and never none.
    #[doc(hidden)]
    fn specs() -> &'static [KernelSpec];

    /// Repacks the weights of `conv`. The scheme sees them as a matrix with a row for each output
    /// channel. They are not needed afterwards.
    ///
    /// # Errors
    /// If `conv` is invalid, if quantized activations could make a sum overflow 32 bits, and as
    /// [`Kernel::pack`](crate::Kernel::pack) does.
    fn pack(weights: Self::Weights<'_>, conv: Conv) -> Result<PackedConv> {
        let filter = conv.filter()?;
        let (spec, records) = weights.open(Self::specs(), filter.matrix())?;
        PackedConv::new(spec, filter, &records)
    }

    /// Like [`pack`](Self::pack), for the scheme that a name, a GGUF type id or a GGUF tensor picks.
    fn pack_as<'a>(format: impl Into<Format<'a>>, bytes: &[u8], conv: Conv) -> Result<PackedConv> {
        let filter = conv.filter()?;
        let pack = |spec| PackedConv::new(spec, filter, &spec.open(bytes, filter.matrix())?);
        format.into().with(Self::specs(), pack)
    }

    /// Like [`pack`](Self::pack), for any tensor scheme of a list.
    fn pack_tensors<'a>(weights: impl TensorScheme<'a>, conv: Conv) -> Result<PackedConv> {
        let filter = conv.filter()?;
        let (spec, records) = weights.open(Self::specs(), filter.matrix())?;
        PackedConv::new(spec, filter, &records)
    }
}
