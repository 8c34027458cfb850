//! The part of a tensor that one dispatch binds.

use std::ops::Range;

use crate::Result;
use crate::gpu::{Binding, Resource, Tensor};
use crate::sys::error::ensure;

/// What a binding's offset is a multiple of.
pub const ALIGNMENT: u64 = 256;

/// What a binding's size is a multiple of.
const WORD: u64 = 4;

/// A tensor with a value for each row and column. A stride of zero repeats values.
#[derive(Clone, Copy)]
pub struct View {
    name: &'static str,
    /// What errors call a row.
    unit: &'static str,
    resource: Resource,
    element_bytes: u64,
    bytes: u64,
    strides: [u64; 2],
}

impl View {
    pub fn new(
        name: &'static str,
        resource: Resource,
        tensor: &Tensor<()>,
        strides: [usize; 2],
    ) -> Self {
        let (element_bytes, bytes) = (tensor.element.bytes() as u64, tensor.bytes());
        let strides = strides.map(|stride| stride as u64);
        Self { name, unit: "a row", resource, element_bytes, bytes, strides }
    }

    /// The same view, in which a row stands for an image.
    pub fn of_images(self) -> Self {
        Self { unit: "an image", ..self }
    }

    /// The most rows of `columns` values whose binding has at most `limit` bytes, wherever it lies.
    pub fn rows_within(&self, limit: u64, columns: usize) -> Result<usize> {
        let [down, across] = self.strides.map(|stride| stride * self.element_bytes);
        if self.bytes <= limit - limit % WORD || columns == 0 {
            return Ok(usize::MAX);
        }
        let row = (columns as u64 - 1) * across + self.element_bytes + ALIGNMENT;
        ensure!(
            row <= limit,
            TooLarge,
            "{} of {} needs a binding of {row} bytes, but the device binds at most {limit}",
            self.unit,
            self.name
        );
        Ok((limit - row).checked_div(down).map_or(usize::MAX, |more| more as usize + 1))
    }

    /// The binding that holds these rows and columns, and the index of their first value in it.
    pub fn bind(&self, rows: &Range<usize>, columns: &Range<usize>) -> (Binding, usize) {
        let byte = |row: usize, column: usize| {
            (row as u64 * self.strides[0] + column as u64 * self.strides[1]) * self.element_bytes
        };
        let first = byte(rows.start, columns.start);
        let end = byte(rows.end - 1, columns.end - 1) + self.element_bytes;
        let offset = first - first % ALIGNMENT;
        let binding = Binding {
            resource: self.resource,
            offset,
            bytes: end.next_multiple_of(WORD) - offset,
            writable: matches!(self.resource, Resource::Output(_)),
        };
        (binding, ((first - offset) / self.element_bytes) as usize)
    }
}
