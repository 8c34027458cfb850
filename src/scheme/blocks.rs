//! The bytes of a block scheme's matrix: the one place that knows where its blocks lie.

use std::borrow::Cow;

use nibblesmith_dsl::ir::encoding::PLAIN_RECORD;
use nibblesmith_dsl::ir::matrix::Matrix;
use nibblesmith_dsl::ir::numerics::Numerics;
use nibblesmith_dsl::ir::record::{RecordLayout, Words};

use crate::sys::error::ensure;
use crate::sys::memory;
use crate::{ErrorKind, Result, Scheme};

/// The sizes in a file.
#[derive(Clone, Copy)]
pub struct Sizes {
    /// Weights in a block.
    pub block: usize,
    /// Bytes in a block.
    pub block_bytes: usize,
    /// Bytes before each row.
    pub header_bytes: usize,
}

/// A block scheme as a value.
#[derive(Clone, Copy)]
pub struct BlockFormat {
    /// The struct's name.
    pub name: &'static str,
    /// Its sizes.
    pub sizes: Sizes,
    /// The text of its numerics.
    pub numerics: &'static str,
    read: fn(&[u8], usize, &mut [Words]),
}

/// Bytes that are known to be a whole matrix. `R` writes the record of what
/// [`source`](Self::source) gives into a lane.
pub struct Blocks<'a, R = fn(&[u8], usize, &mut [Words])> {
    /// Its shape.
    pub matrix: Matrix,
    bytes: &'a [u8],
    header_bytes: usize,
    row_bytes: usize,
    record_bytes: usize,
    read: R,
}

impl Sizes {
    /// The bytes of an `[n, k]` matrix of the scheme `name`, if it is whole blocks and `n * k`
    /// values of `f32` can be addressed.
    pub fn bytes(&self, name: &str, [n, k]: [usize; 2]) -> Result<usize> {
        let Self { block, block_bytes, header_bytes } = *self;
        ensure!(
            k.is_multiple_of(block),
            "k = {k} is not a multiple of {name}'s block length {block}"
        );
        let weights = n.checked_mul(k).filter(|&all| all <= isize::MAX as usize / size_of::<f32>());
        let bytes = weights.and_then(|weights| {
            (weights / block).checked_mul(block_bytes)?.checked_add(n.checked_mul(header_bytes)?)
        });
        bytes.filter(|&bytes| bytes <= isize::MAX as usize).ok_or_else(|| {
            ErrorKind::TooLarge
                .error(format!("a {n} x {k} matrix of {name} is too large to address"))
        })
    }

    /// Checks that `bytes` is exactly an `[n, k]` matrix.
    pub fn open<'a, R>(
        &self,
        name: &str,
        bytes: &'a [u8],
        [n, k]: [usize; 2],
        read: R,
    ) -> Result<Blocks<'a, R>> {
        let (needed, given) = (self.bytes(name, [n, k])?, bytes.len());
        ensure!(
            given == needed,
            "a {n} x {k} matrix of {name} takes {needed} bytes, but {given} were given"
        );
        Ok(Blocks {
            matrix: Matrix::new([n, k]),
            bytes,
            header_bytes: self.header_bytes,
            row_bytes: needed / n.max(1),
            record_bytes: self.block_bytes * if self.block == 1 { PLAIN_RECORD } else { 1 },
            read,
        })
    }
}

impl BlockFormat {
    /// The format of the scheme `S`.
    pub const fn of<S: Scheme + ?Sized>() -> Self {
        let sizes =
            Sizes { block: S::BLOCK, block_bytes: S::BLOCK_BYTES, header_bytes: S::HEADER_BYTES };
        Self { name: S::NAME, sizes, numerics: S::NUMERICS, read: S::read }
    }

    /// The length of an `[n, k]` matrix.
    pub fn bytes(&self, shape: [usize; 2]) -> Result<usize> {
        self.sizes.bytes(self.name, shape)
    }

    /// Checks that `bytes` is exactly a matrix of this shape.
    pub fn open<'a>(&self, bytes: &'a [u8], shape: [usize; 2]) -> Result<Blocks<'a>> {
        self.sizes.open(self.name, bytes, shape, self.read)
    }
}

impl<'a, R: Fn(&[u8], usize, &mut [Words])> Blocks<'a, R> {
    /// Writes the record of the `block`th places of `row` into a lane.
    #[inline]
    pub fn read(&self, row: usize, block: usize, lane: usize, words: &mut [Words]) {
        (self.read)(&self.source(row, block), lane, words);
    }

    /// What a record is made from: a block with the header of its row after it, or plain floats
    /// with zeros after the end of their row.
    #[inline]
    pub fn source(&self, row: usize, block: usize) -> Cow<'a, [u8]> {
        let stored = self.stored(row, block);
        if self.header_bytes == 0 && stored.len() == self.record_bytes {
            return Cow::Borrowed(stored);
        }
        let mut whole = [stored, &self.bytes[row * self.row_bytes..][..self.header_bytes]].concat();
        whole.resize(self.record_bytes + self.header_bytes, 0);
        Cow::Owned(whole)
    }

    /// The bytes of a record in the file. Past the last row there are none.
    #[inline]
    pub fn stored(&self, row: usize, block: usize) -> &'a [u8] {
        let first = row * self.row_bytes + self.header_bytes + block * self.record_bytes;
        let end = (first + self.record_bytes).min((row + 1) * self.row_bytes);
        self.bytes.get(first..end).unwrap_or_default()
    }

    /// All weights, row by row.
    pub fn decode(&self, numerics: &Numerics) -> Result<Vec<f32>> {
        let (layout, &Matrix { n, k, .. }) = (RecordLayout::new(&numerics.wide()), &self.matrix);
        let (mut words, mut record) = (layout.storage(), vec![0.0; numerics.block]);
        let mut weights = memory::reserved(n * k, "the decoded weights")?;
        for row in 0..if k == 0 { 0 } else { n } {
            for (block, first) in (0..k).step_by(record.len()).enumerate() {
                self.read(row, block, 0, &mut words);
                layout.record(&words, 0).decode(&mut record);
                weights.extend(&record[..record.len().min(k - first)]);
            }
        }
        Ok(weights)
    }
}
