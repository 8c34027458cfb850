//! A block scheme, compiled into this program or read from source.

use anyhow::Result;
use nibblesmith::internal::{BlockReader, Quantizer, Sizes, Words};
use nibblesmith_dsl::front::block::Scheme;
use nibblesmith_dsl::ir::numerics::Numerics;

use super::Weights;
use super::builtin::Format;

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

    pub fn read(&self, bytes: &[u8], shape: [usize; 2]) -> Result<Weights> {
        let with = |name, reader: &BlockReader| {
            let blocks = self.sizes().open(name, bytes, shape, reader)?;
            let read = |row, block, lane, words: &mut [Words]| blocks.read(row, block, lane, words);
            Weights::new(&self.numerics(), blocks.matrix.clone(), &read)
        };
        match self {
            Self::Compiled(format) => with(format.name, (format.blocks.reader)()),
            Self::Interpreted(scheme) => {
                let reader =
                    BlockReader::new(scheme.reader(), scheme.numerics(), scheme.header_bytes());
                with(scheme.name(), &reader)
            }
        }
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
