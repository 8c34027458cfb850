//! The bytes of a block scheme's matrix: the one place that knows where its blocks lie.

use std::ops::Range;

use nibblesmith_dsl::ir::encoding::PLAIN_RECORD;
use nibblesmith_dsl::ir::matrix::Matrix;
use nibblesmith_dsl::ir::record::{PANEL, Words};

use super::packing::{PanelRecords, ReaderId};
use super::reader::BlockReader;
use super::records::{Read, Records};
use crate::sys::error::ensure;
use crate::sys::memory::{self, prefetch};
use crate::{ErrorKind, Result, Scheme};

/// The sizes in a file.
#[derive(Clone, Copy, Debug, PartialEq)]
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
    /// The GGUF type id that it claims.
    pub gguf_type: Option<u32>,
    /// Its reader.
    pub reader: fn() -> &'static BlockReader,
}

/// Bytes that are known to be a whole matrix.
pub struct Blocks<'a> {
    /// Its shape.
    pub matrix: Matrix,
    bytes: &'a [u8],
    rows: RowReader<'a>,
}

/// `fetch(rows, out)` fills `out` with those whole rows.
pub type Fetch<'a> = &'a (dyn Fn(Range<usize>, &mut [u8]) + Sync);

/// A matrix whose rows are fetched as they are needed.
struct Stream<'a> {
    id: ReaderId,
    n: usize,
    fetch: Fetch<'a>,
    rows: RowReader<'a>,
}

/// Reads blocks from whole rows. A row is its header, then its blocks. Plain floats may end within
/// their last record.
struct RowReader<'a> {
    header_bytes: usize,
    row_bytes: usize,
    record_bytes: usize,
    reader: &'a BlockReader,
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
    pub fn open<'a>(
        &self,
        name: &str,
        bytes: &'a [u8],
        [n, k]: [usize; 2],
        reader: &'a BlockReader,
    ) -> Result<Blocks<'a>> {
        let (needed, given) = (self.bytes(name, [n, k])?, bytes.len());
        ensure!(
            given == needed,
            "a {n} x {k} matrix of {name} takes {needed} bytes, but {given} were given"
        );
        Ok(Blocks {
            matrix: Matrix::new([n, k]),
            bytes,
            rows: self.rows(needed / n.max(1), reader),
        })
    }

    fn rows<'a>(&self, row_bytes: usize, reader: &'a BlockReader) -> RowReader<'a> {
        let record_bytes = self.block_bytes * if self.block == 1 { PLAIN_RECORD } else { 1 };
        RowReader { header_bytes: self.header_bytes, row_bytes, record_bytes, reader }
    }
}

impl BlockFormat {
    /// The format of the scheme `S`.
    pub const fn of<S: Scheme + ?Sized>() -> Self {
        let sizes =
            Sizes { block: S::BLOCK, block_bytes: S::BLOCK_BYTES, header_bytes: S::HEADER_BYTES };
        Self {
            name: S::NAME,
            sizes,
            numerics: S::NUMERICS,
            gguf_type: S::GGUF_TYPE,
            reader: S::reader,
        }
    }

    /// The length of an `[n, k]` matrix.
    pub fn bytes(&self, shape: [usize; 2]) -> Result<usize> {
        self.sizes.bytes(self.name, shape)
    }

    /// Checks that `bytes` is exactly a matrix of this shape.
    pub fn open<'a>(&self, bytes: &'a [u8], shape: [usize; 2]) -> Result<Blocks<'a>> {
        self.sizes.open(self.name, bytes, shape, (self.reader)())
    }

    /// Like [`open`](Self::open), for packing: if `bytes` lie in a mapped file, they leave the
    /// resident set as they are read.
    pub fn records<'a>(&self, bytes: &'a [u8], shape: [usize; 2]) -> Result<Records<'a>> {
        Ok(self.open(bytes, shape)?.records().in_rows(bytes))
    }

    /// The records of a matrix that need not be in memory. Each thread of a packer fetches the rows
    /// that it is about to pack. [`Records::read`] fetches a row for each record, and is slow.
    pub fn stream<'a>(&self, shape @ [n, _]: [usize; 2], fetch: Fetch<'a>) -> Result<Records<'a>> {
        let (reader, id) = ((self.reader)(), ReaderId::new());
        let rows = self.sizes.rows(self.bytes(shape)? / n.max(1), reader);
        Ok(Records::new(reader.numerics(), Matrix::new(shape), Stream { id, n, fetch, rows }))
    }
}

impl<'a> Blocks<'a> {
    /// Its records.
    pub fn records(self) -> Records<'a> {
        Records::new(self.rows.reader.numerics(), self.matrix.clone(), self)
    }

    /// Writes the record of the `block`th places of `row` into a lane.
    pub fn read(&self, row: usize, block: usize, lane: usize, words: &mut [Words]) {
        self.rows.read(&self.bytes[row * self.rows.row_bytes..], block, lane, words);
    }
}

impl Read for Blocks<'_> {
    fn read(&self, row: usize, block: usize, lane: usize, words: &mut [Words]) {
        self.read(row, block, lane, words);
    }

    fn read_rows(
        &self,
        first: usize,
        rows: usize,
        block: usize,
        records: &mut PanelRecords,
    ) -> Result<()> {
        let (bytes, share) =
            (&self.bytes[first * self.rows.row_bytes..], PANEL * self.rows.record_bytes);
        // A panel's rows are more streams than the hardware's own prefetcher follows. So each block
        // asks for its share of the next panel, in the order of the file.
        let ahead = bytes.get(rows * self.rows.row_bytes + block * share..).unwrap_or_default();
        prefetch(&ahead[..share.min(ahead.len())]);
        self.rows.read_rows(bytes, rows, block, records)
    }
}

impl Read for Stream<'_> {
    fn read(&self, row: usize, block: usize, lane: usize, words: &mut [Words]) {
        let mut bytes = vec![0; self.rows.row_bytes];
        (self.fetch)(row..row + 1, &mut bytes);
        self.rows.read(&bytes, block, lane, words);
    }

    fn read_rows(
        &self,
        first: usize,
        rows: usize,
        block: usize,
        records: &mut PanelRecords,
    ) -> Result<()> {
        let (held, bytes) = match records.fetched.take() {
            Some((id, held, bytes))
                if id == self.id && held.start <= first && first + rows <= held.end =>
            {
                (held, bytes)
            }
            other => {
                let held = first..self.n.min(first + records.rows_ahead);
                let mut bytes = other.map(|(.., bytes)| bytes).unwrap_or_default();
                memory::resize(&mut bytes, held.len() * self.rows.row_bytes, 0, "rows of weights")?;
                (self.fetch)(held.clone(), &mut bytes);
                (held, bytes)
            }
        };
        self.rows.read_rows(
            &bytes[(first - held.start) * self.rows.row_bytes..],
            rows,
            block,
            records,
        )?;
        records.fetched = Some((self.id, held, bytes));
        Ok(())
    }
}

impl RowReader<'_> {
    /// `bytes` starts with the row.
    fn read(&self, bytes: &[u8], block: usize, lane: usize, words: &mut [Words]) {
        let row = &bytes[..self.row_bytes];
        self.reader.read(&row[self.header_bytes + block * self.record_bytes..], row, lane, words);
    }

    /// `bytes` starts with the first of `rows`.
    fn read_rows(
        &self,
        bytes: &[u8],
        rows: usize,
        block: usize,
        records: &mut PanelRecords,
    ) -> Result<()> {
        let is_wide = records.stores_codes && !self.reader.numerics().decoding.is_stored();
        if is_wide {
            records.lengthen(self.reader.layout.words)?;
        }
        records.loaded = None;
        let (words, scratch) = records.with_scratch(self.reader.scratch_words())?;
        let start = self.header_bytes + block * self.record_bytes;
        for lane in 0..rows.min(PANEL) {
            let row = &bytes[lane * self.row_bytes..][..self.row_bytes];
            self.reader.load(&row[start..], row, lane, scratch);
        }
        self.reader.run(scratch, words);
        if is_wide {
            records.end_at(rows);
            records.look_up(&self.reader.codes)?;
        }
        Ok(())
    }
}
