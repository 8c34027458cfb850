//! A block scheme, compiled into this program or read from source.

use anyhow::Result;
use nibblesmith::internal::{BlockReader, Quantizer, Sizes, Words};
use nibblesmith_dsl::front::block::Scheme;
use nibblesmith_dsl::ir::numerics::Numerics;
use rayon::prelude::*;

use super::builtin::Format;
use super::{Weights, memory};

const TASK_ROWS: usize = 64;

pub enum Blocks {
    Compiled(&'static Format),
    Interpreted(Box<Scheme>),
}

impl Blocks {
    pub fn numerics(&self) -> Numerics {
        match self {
            Self::Compiled(format) => format.numerics(),
            Self::Interpreted(scheme) => scheme.numerics().clone(),
        }
    }

    pub fn sizes(&self) -> Sizes {
        match self {
            Self::Compiled(format) => format.blocks.sizes,
            Self::Interpreted(scheme) => Sizes {
                block: scheme.block(),
                block_bytes: scheme.block_bytes(),
                header_bytes: scheme.header_bytes(),
            },
        }
    }

    fn with_reader<T>(&self, action: impl FnOnce(&str, &BlockReader) -> Result<T>) -> Result<T> {
        match self {
            Self::Compiled(format) => action(format.name, (format.blocks.reader)()),
            Self::Interpreted(scheme) => {
                let reader =
                    BlockReader::new(scheme.reader(), scheme.numerics(), scheme.header_bytes());
                action(scheme.name(), &reader)
            }
        }
    }

    pub fn read(&self, bytes: &[u8], shape: [usize; 2]) -> Result<Weights> {
        self.with_reader(|name, reader| {
            let blocks = self.sizes().open(name, bytes, shape, reader)?;
            let read = |row, block, lane, words: &mut [Words]| blocks.read(row, block, lane, words);
            Weights::new(reader.numerics(), blocks.matrix.clone(), &read)
        })
    }

    /// Row by row, on all threads.
    pub fn dequantize(&self, bytes: &[u8], shape @ [n, k]: [usize; 2]) -> Result<Vec<f32>> {
        let sizes = self.sizes();
        self.with_reader(|name, reader| {
            sizes.open(name, bytes, shape, reader)?;
            let (mut values, row) = (memory::zeros(n * k)?, bytes.len() / n.max(1));
            let tasks = values.par_chunks_mut(TASK_ROWS * k.max(1));
            tasks.zip(bytes.par_chunks(TASK_ROWS * row.max(1))).try_for_each(
                |(values, bytes)| {
                    let blocks = sizes.open(name, bytes, [values.len() / k, k], reader)?;
                    blocks.records().dequantize().map(|decoded| values.copy_from_slice(&decoded))
                },
            )?;
            Ok(values)
        })
    }

    /// A hash that is the same for schemes that read the same bytes as the same weights.
    pub fn layout(&self) -> Result<u64> {
        self.with_reader(|_, reader| Ok(self.sizes().layout(reader)?))
    }

    pub fn quantizer(&self) -> Result<Quantizer<'_>> {
        Ok(match self {
            Self::Compiled(format) => (format.quantizer)()?,
            // Derived fields stay blank, since no reader looks at them.
            Self::Interpreted(scheme) => Quantizer::of(scheme.name(), scheme.encoding().clone())?,
        })
    }

    pub fn quantize(&self, values: &[f32], shape: [usize; 2]) -> Result<Weights> {
        self.read(&self.quantizer()?.saturate(values, shape, None)?, shape)
    }
}
