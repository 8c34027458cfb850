//! Which elements share a scale and a zero point.

use std::ops::Range;

use crate::sys::error::ensure;
use crate::{Error, ErrorKind, Result};

/// Which elements of a tensor share a scale and a zero point. A negative axis counts from the
/// last. Along any axis, the last block may be short.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Granularity {
    /// All of them.
    Tensor,
    /// The elements with the same index along an axis.
    Channel {
        /// The axis that has a parameter for each index.
        axis: isize,
    },
    /// The elements whose indices differ only along the last axis.
    Token,
    /// Consecutive ones along an axis: PyTorch's channel groups and ONNX's blocks.
    Group {
        /// The axis that groups lie along.
        axis: isize,
        /// The elements of a group.
        size: usize,
    },
    /// The elements in a block, which has this size along each axis.
    Block(Vec<usize>),
}

impl Granularity {
    /// The blocks along each axis of a tensor. Scales and zero points are row-major in this shape.
    pub fn parameter_shape(&self, shape: &[usize]) -> Result<Vec<usize>> {
        let blocks = self.blocks(shape)?.into_iter().zip(shape);
        Ok(blocks.map(|(block, len)| block.map_or(1, |block| len.div_ceil(block))).collect())
    }

    /// The block size along each axis; `None` for all of it, even if it is empty.
    fn blocks(&self, shape: &[usize]) -> Result<Vec<Option<usize>>> {
        let rank = shape.len();
        let along = |axis: isize, block, others| {
            let index = if axis < 0 { rank.checked_add_signed(axis) } else { Some(axis as usize) };
            let index = index.filter(|index| *index < rank).ok_or_else(|| {
                Error::new(format!("axis {axis} is out of range for the shape {shape:?}"))
            })?;
            Ok((0..rank).map(|at| if at == index { block } else { others }).collect())
        };
        match self {
            Self::Tensor => Ok(vec![None; rank]),
            Self::Channel { axis } => along(*axis, Some(1), None),
            Self::Token => along(-1, None, Some(1)),
            Self::Group { axis, size } => {
                ensure!(*size > 0, "the group size is 0");
                along(*axis, Some(*size), Some(1))
            }
            Self::Block(sizes) => {
                ensure!(
                    sizes.len() == rank && !sizes.contains(&0),
                    "the block {sizes:?} needs a size of 1 or more for each axis of {shape:?}"
                );
                Ok(sizes.iter().copied().map(Some).collect())
            }
        }
    }
}

/// An axis of a [`Tiling`]. Index `i` along it adds `i / block * stride` to the parameter's index.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Axis {
    pub len: usize,
    /// From 1 to `len`.
    pub block: usize,
    pub stride: usize,
}

/// A tensor cut into blocks, with as few axes as describe that.
#[derive(Clone, Debug)]
pub(crate) struct Tiling {
    pub elements: usize,
    pub parameters: usize,
    /// The innermost first. There is at least one.
    pub axes: Vec<Axis>,
}

impl Tiling {
    pub fn new(granularity: &Granularity, shape: &[usize]) -> Result<Self> {
        let product = |lens: &[usize]| {
            let product = lens.iter().try_fold(1usize, |product, len| product.checked_mul(*len));
            // With room to count bits.
            let product = product.filter(|product| *product as u64 <= u64::MAX / 64);
            product.or(lens.contains(&0).then_some(0)).ok_or_else(|| {
                ErrorKind::TooLarge
                    .error(format!("the shape {shape:?} has too many elements to address"))
            })
        };
        let (elements, parameters) =
            (product(shape)?, product(&granularity.parameter_shape(shape)?)?);

        let mut axes = vec![Axis { len: 1, block: 1, stride: 1 }];
        let blocks = granularity.blocks(shape)?.into_iter().zip(shape);
        for (block, &len) in blocks.rev().filter(|(_, len)| elements > 0 && **len > 1) {
            let block = block.unwrap_or(len).min(len);
            let last = axes.len() - 1;
            let inner = &mut axes[last];
            if inner.block == inner.len {
                (inner.block, inner.len) = (inner.len * block, inner.len * len);
            } else if block == 1 && inner.len.is_multiple_of(inner.block) {
                inner.len *= len;
            } else {
                let stride = inner.stride * inner.len.div_ceil(inner.block);
                axes.push(Axis { len, block, stride });
            }
        }
        Ok(Self { elements, parameters, axes })
    }

    /// The index of the first parameter of a row, which is a run of the innermost axis.
    #[inline]
    pub fn row_start(&self, mut row: usize) -> usize {
        let mut start = 0;
        for axis in &self.axes[1..] {
            start += row % axis.len / axis.block * axis.stride;
            row /= axis.len;
        }
        start
    }

    /// The blocks that lie, along the outermost axis, where `elements` do. Those are not empty.
    pub fn blocks_near(&self, elements: &Range<usize>) -> Range<usize> {
        let outer = self.axes[self.axes.len() - 1];
        let block_of = |element: usize| element / (self.elements / outer.len) / outer.block;
        block_of(elements.start) * outer.stride..(block_of(elements.end - 1) + 1) * outer.stride
    }

    /// Visits the segments of the `count` elements from `first` on.
    #[inline]
    pub fn segments(&self, first: usize, count: usize, mut visit: impl FnMut(Segment)) {
        let Axis { len: row_len, block, .. } = self.axes[0];
        let (mut row, mut column, mut offset) = (first / row_len, first % row_len, 0);
        while offset < count {
            let end = count.min(offset + row_len - column);
            let mut parameter = self.row_start(row) + column / block;
            let mut len = if block == 1 { row_len } else { block - column % block };
            while offset < end {
                len = len.min(end - offset);
                visit(Segment { offset, len, parameter, shared: block > 1 });
                (offset, parameter, len) = (offset + len, parameter + 1, block);
            }
            (row, column) = (row + 1, 0);
        }
    }
}

/// Consecutive elements that share a parameter, or else have consecutive ones.
pub(crate) struct Segment {
    /// From the first element asked for.
    pub offset: usize,
    pub len: usize,
    pub parameter: usize,
    pub shared: bool,
}
