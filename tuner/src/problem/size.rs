//! The size of a problem, with a case for each operation, and the sizes that flags give each kernel.

use std::fmt::{self, Display};

use anyhow::{Result, ensure};
use nibblesmith_dsl::ir::signature::Op;
use serde::{Deserialize, Serialize};

use super::convolution::Convolution;
use super::kernel::Kernel;
use super::selection::Selection;
use super::shape::Shape;
use crate::base::console;
use crate::base::lists::distinct;
use crate::base::usage::WrongUsage;

/// From one token at a time to a whole prompt.
const DEFAULT_ROWS: [usize; 5] = [1, 4, 16, 64, 512];
const DEFAULT_SIDE: usize = 4096;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(from = "Columns", into = "Columns")]
#[expect(clippy::large_enum_variant, reason = "there are few, and they are copied")]
pub enum Size {
    Matmul(Shape),
    Conv(Convolution),
}

/// A size as JSON and the database spell it.
#[derive(Serialize, Deserialize)]
struct Columns {
    #[serde(flatten)]
    shape: Shape,
    #[serde(skip_serializing_if = "Option::is_none")]
    conv: Option<Convolution>,
}

impl From<Size> for Columns {
    fn from(size: Size) -> Self {
        Self { shape: size.shape(), conv: size.conv() }
    }
}

impl From<Columns> for Size {
    fn from(Columns { shape, conv }: Columns) -> Self {
        conv.map_or(Self::Matmul(shape), Self::Conv)
    }
}

impl Size {
    /// The sizes that `--shape` and `--conv` give.
    pub fn given(selection: &Selection) -> Vec<Self> {
        let shapes = selection.shapes.iter().copied().map(Self::Matmul);
        distinct(shapes.chain(selection.convs.iter().copied().map(Self::Conv)))
    }

    /// The given sizes that each kernel can have. A size must fit every scheme
    /// that was named, and otherwise at least one.
    pub fn asked(kernels: &[Kernel], selection: &Selection) -> Result<Vec<Vec<Self>>> {
        let sizes = Self::given(selection);
        for size in &sizes {
            let alike = || kernels.iter().filter(|kernel| kernel.op == size.op());
            ensure!(
                alike().count() > 0,
                WrongUsage(format!("no kernel is of the kind that runs {size}"))
            );
            let may_skip = selection.schemes.is_empty() && alike().any(|kernel| size.fits(kernel));
            for misfit in alike().filter(|kernel| !size.fits(kernel)) {
                let (k, block, scheme) = (size.shape().k, misfit.granule, &misfit.scheme);
                let reason = format!("K = {k} is not a multiple of {scheme}'s block of {block}");
                ensure!(may_skip, WrongUsage(reason));
                console::note(format_args!("note: {reason}, so it skips {size}"));
            }
        }
        let fitting = |kernel| sizes.iter().copied().filter(|size| size.fits(kernel)).collect();
        Ok(kernels.iter().map(fitting).collect())
    }

    /// What a kernel gets if no flag gives a size.
    pub fn usual(kernel: &Kernel) -> Vec<Self> {
        let mut sizes = match kernel.op {
            Op::Conv => Vec::from(Convolution::usual().map(Self::Conv)),
            Op::Matmul => default_shapes(kernel).into_iter().map(Self::Matmul).collect(),
        };
        sizes.retain(|size| size.fits(kernel));
        sizes
    }

    /// A small size that every candidate of `kernel` is checked at, besides the usual matmuls.
    pub fn ragged(kernel: &Kernel) -> Option<Self> {
        match kernel.op {
            Op::Matmul => None,
            Op::Conv => Some(Self::Conv(Convolution::ragged(kernel.block()))),
        }
    }

    pub fn op(self) -> Op {
        match self {
            Self::Matmul(_) => Op::Matmul,
            Self::Conv(_) => Op::Conv,
        }
    }

    /// The number of activations that a call reads.
    pub fn input_len(self) -> usize {
        match self {
            Self::Matmul(Shape { m, k, .. }) => m.saturating_mul(k),
            Self::Conv(conv) => conv.0.input_len(),
        }
    }

    /// Whether the same packed weights serve both sizes.
    pub fn shares_weights_with(self, other: Self) -> bool {
        match (self, other) {
            (Self::Matmul(a), Self::Matmul(b)) => (a.n, a.k) == (b.n, b.k),
            _ => self == other,
        }
    }

    /// The shape of the matmul with as many products.
    pub fn shape(self) -> Shape {
        match self {
            Self::Matmul(shape) => shape,
            Self::Conv(conv) => conv.shape(),
        }
    }

    /// The database's column `conv`.
    pub fn conv(self) -> Option<Convolution> {
        if let Self::Conv(conv) = self { Some(conv) } else { None }
    }

    /// The shape by which a lock file has its winner.
    pub fn key(self) -> Shape {
        match self {
            Self::Matmul(shape) => shape,
            Self::Conv(conv) => conv.key(),
        }
    }

    /// The [key](Self::key), with a K of whole blocks.
    pub fn in_whole_blocks(self, kernel: &Kernel) -> Shape {
        Shape { k: self.key().k.next_multiple_of(kernel.block()), ..self.key() }
    }

    fn fits(self, kernel: &Kernel) -> bool {
        kernel.op == self.op() && self.shape().k.is_multiple_of(kernel.granule)
    }
}

impl Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Matmul(shape) => shape.fmt(f),
            Self::Conv(conv) => conv.fmt(f),
        }
    }
}

pub fn default_shapes(kernel: &Kernel) -> Vec<Shape> {
    let k = DEFAULT_SIDE.next_multiple_of(kernel.block());
    DEFAULT_ROWS.map(|m| Shape { m, n: DEFAULT_SIDE, k }).into()
}

/// [`Size::asked`] as matmuls of whole blocks.
pub fn fitting_shapes(kernels: &[Kernel], selection: &Selection) -> Result<Vec<Vec<Shape>>> {
    let shapes = |(kernel, sizes): (&Kernel, Vec<Size>)| {
        sizes.into_iter().map(|size| size.in_whole_blocks(kernel)).collect()
    };
    Ok(kernels.iter().zip(Size::asked(kernels, selection)?).map(shapes).collect())
}
