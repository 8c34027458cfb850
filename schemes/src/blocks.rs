//! A block scheme, compiled into this program or read from source.

use anyhow::Result;
use nibblesmith::internal::{BlockReader, Quantizer, Records, Sizes, Words, read_words};
use nibblesmith::{bf16, f16};
use nibblesmith_dsl::front::block::{Derived, Scheme};
use nibblesmith_dsl::ir::encoding::Encoding;
use nibblesmith_dsl::ir::formula::Table;
use nibblesmith_dsl::ir::numerics::{FloatFormat, Numerics};
use rayon::prelude::*;

use super::builtin::Format;
use super::{Weights, memory};

const TASK_ROWS: usize = 64;

pub enum Blocks {
    Compiled(&'static Format),
    Interpreted(Box<Lowered>),
}

/// What is kept of a declaration. Unlike its syntax, any thread may use this.
pub struct Lowered {
    name: String,
    sizes: Sizes,
    reader: BlockReader,
    encoding: Encoding,
    pub(crate) tables: Vec<Table>,
    derived: Vec<Derived>,
}

impl From<Scheme> for Box<Lowered> {
    fn from(scheme: Scheme) -> Self {
        let (block, block_bytes) = (scheme.block(), scheme.block_bytes());
        let header_bytes = scheme.header_bytes();
        Self::new(Lowered {
            name: scheme.name().into(),
            sizes: Sizes { block, block_bytes, header_bytes },
            reader: BlockReader::new(scheme.reader(), scheme.numerics(), header_bytes),
            encoding: scheme.encoding().clone(),
            tables: scheme.tables().into(),
            derived: scheme.into_derived(),
        })
    }
}

impl Blocks {
    pub fn name(&self) -> &str {
        match self {
            Self::Compiled(format) => format.name,
            Self::Interpreted(scheme) => &scheme.name,
        }
    }

    pub fn numerics(&self) -> Numerics {
        match self {
            Self::Compiled(format) => format.numerics(),
            Self::Interpreted(scheme) => scheme.reader.numerics().clone(),
        }
    }

    pub fn sizes(&self) -> Sizes {
        match self {
            Self::Compiled(format) => format.blocks.sizes,
            Self::Interpreted(scheme) => scheme.sizes,
        }
    }

    fn reader(&self) -> &BlockReader {
        match self {
            Self::Compiled(format) => (format.blocks.reader)(),
            Self::Interpreted(scheme) => &scheme.reader,
        }
    }

    /// Checks that `bytes` is exactly a matrix of this shape.
    pub fn records<'a>(&'a self, bytes: &'a [u8], shape: [usize; 2]) -> Result<Records<'a>> {
        Ok(self.sizes().open(self.name(), bytes, shape, self.reader())?.records())
    }

    /// Row by row, on all threads.
    pub fn dequantize(&self, bytes: &[u8], shape @ [n, k]: [usize; 2]) -> Result<Vec<f32>> {
        self.records(bytes, shape)?;
        let (mut values, row) = (memory::zeros(n * k)?, bytes.len() / n.max(1));
        let tasks = values.par_chunks_mut(TASK_ROWS * k.max(1));
        tasks.zip(bytes.par_chunks(TASK_ROWS * row.max(1))).try_for_each(|(values, bytes)| {
            values.copy_from_slice(&self.records(bytes, [values.len() / k, k])?.dequantize()?);
            anyhow::Ok(())
        })?;
        Ok(values)
    }

    /// A hash that is the same for schemes that read the same bytes as the same weights.
    pub fn layout(&self) -> Result<u64> {
        Ok(self.sizes().layout(self.reader())?)
    }

    pub fn read(&self, bytes: &[u8], shape: [usize; 2]) -> Result<Weights> {
        let records = self.records(bytes, shape)?;
        let read = |row, block, lane, words: &mut [Words]| records.read(row, block, lane, words);
        Weights::new(records.numerics(), records.matrix.clone(), &read)
    }

    /// No reader looks at derived fields, so it may leave them to [`Self::fill_derived`].
    pub fn quantizer(&self) -> Result<Quantizer<'_>> {
        Ok(match self {
            Self::Compiled(format) => (format.quantizer)()?,
            Self::Interpreted(scheme) => Quantizer::of(&scheme.name, scheme.encoding.clone())?,
        })
    }

    /// Completes what the quantizer made of rows of `k` weights.
    pub fn fill_derived(&self, bytes: &mut [u8], k: usize) {
        let Self::Interpreted(scheme) = self else { return };
        let Sizes { block, block_bytes, header_bytes } = scheme.sizes;
        if scheme.derived.is_empty() || k == 0 {
            return;
        }
        for row in bytes.chunks_exact_mut(header_bytes + k / block * block_bytes) {
            let (header, blocks) = row.split_at_mut(header_bytes);
            for block in blocks.chunks_exact_mut(block_bytes) {
                let source = [&*block, &*header].concat();
                for Derived { offset, bytes, format, reader } in &scheme.derived {
                    let words = read_words(reader, &source);
                    for (stored, word) in block[*offset..].chunks_exact_mut(*bytes).zip(words) {
                        stored.copy_from_slice(&narrow(word, *format).to_le_bytes()[..*bytes]);
                    }
                }
            }
        }
    }

    pub fn quantize(&self, values: &[f32], shape: [usize; 2]) -> Result<Weights> {
        self.read(&self.quantizer()?.saturate(values, shape, None)?, shape)
    }
}

/// The bits that a field stores for a reader's word. Floats saturate.
fn narrow(word: u32, format: Option<FloatFormat>) -> u32 {
    let within = |max: f32| f32::from_bits(word).clamp(-max, max);
    match format {
        None => word,
        Some(FloatFormat::F16) => f16::from_f32(within(f16::MAX.into())).to_bits().into(),
        Some(FloatFormat::Bf16) => bf16::from_f32(within(bf16::MAX.into())).to_bits().into(),
        Some(_) => within(f32::MAX).to_bits(),
    }
}
