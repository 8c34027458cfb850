//! The sizes of problem that a command's flags give each kernel.

use std::fmt::{self, Display};

use anyhow::{Result, ensure};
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
#[expect(clippy::large_enum_variant, reason = "there are few, and they are copied")]
pub enum Size {
    Matmul(Shape),
    Conv(Convolution),
}

impl Size {
    /// Those of `--shape` and `--conv` that each kernel can have. A size must fit every scheme
    /// that was named, and otherwise at least one.
    pub fn asked(kernels: &[Kernel], selection: &Selection) -> Result<Vec<Vec<Self>>> {
        let shapes = selection.shapes.iter().copied().map(Self::Matmul);
        let sizes = distinct(shapes.chain(selection.convs.iter().copied().map(Self::Conv)));
        for size in &sizes {
            let alike = || kernels.iter().filter(|kernel| kernel.is_conv == size.conv().is_some());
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
        let mut sizes = match kernel.is_conv {
            true => Vec::from(Convolution::usual().map(Self::Conv)),
            false => default_shapes(kernel).into_iter().map(Self::Matmul).collect(),
        };
        sizes.retain(|size| size.fits(kernel));
        sizes
    }

    pub fn shape(self) -> Shape {
        match self {
            Self::Matmul(shape) => shape,
            Self::Conv(conv) => conv.shape(),
        }
    }

    pub fn conv(self) -> Option<Convolution> {
        if let Self::Conv(conv) = self { Some(conv) } else { None }
    }

    /// The shape by which a lock file has its winner.
    pub fn key(self) -> Shape {
        self.conv().map_or(self.shape(), |conv| conv.key())
    }

    fn fits(self, kernel: &Kernel) -> bool {
        kernel.is_conv == self.conv().is_some() && self.shape().k.is_multiple_of(kernel.granule)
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
        let whole = |key: Shape| Shape { k: key.k.next_multiple_of(kernel.block()), ..key };
        sizes.into_iter().map(|size| whole(size.key())).collect()
    };
    Ok(kernels.iter().zip(Size::asked(kernels, selection)?).map(shapes).collect())
}
