//! The packer: from any scheme's records to the layout that kernels read.

use std::sync::Mutex;

use nibblesmith_dsl::numerics::QUAD;
use nibblesmith_dsl::panel::{Field, LINE, PANEL, PanelLayout};
use nibblesmith_dsl::record::Words;
use nibblesmith_dsl::signature::Signature;

use crate::error::ensure;
use crate::memory::Buffer;
use crate::pool::Pool;
use crate::{Error, Result};

/// The least that is worth handing to another thread.
const TASK_BYTES: usize = 256 << 10;

/// Writes the records of one block of some consecutive rows: `(first row, rows, block, words)`.
type ReadRows<'a> = &'a (dyn Fn(usize, usize, usize, &mut [Words]) + Sync);

/// A matrix as whole panels, one after another. Rows past its end are zero.
#[derive(Clone)]
pub struct Panels {
    pub(crate) data: Buffer,
    pub(crate) n: usize,
    pub(crate) k: usize,
    /// Weights in a block of a row.
    pub(crate) block: usize,
    /// Bytes in a block of a panel.
    pub(crate) block_bytes: usize,
}

impl Panels {
    /// Packs `n` rows of `k` weights. `read(row, block, lane, words)` writes the record of one
    /// block into a lane.
    pub fn pack(
        signature: &Signature,
        shape: [usize; 2],
        read: impl Fn(usize, usize, usize, &mut [Words]) + Sync,
    ) -> Result<Self> {
        // Only this loop is compiled for each scheme, so that its reader is inlined.
        Self::pack_rows(signature, shape, &|first, rows, block, words| {
            (0..rows.min(PANEL)).for_each(|lane| read(first + lane, block, lane, words));
        })
    }

    /// The size of the packed weights.
    pub fn bytes(&self) -> usize {
        self.data.len()
    }

    fn pack_rows(signature: &Signature, [n, k]: [usize; 2], read: ReadRows) -> Result<Self> {
        let (layout, block) = (PanelLayout::new(signature), signature.numerics().block);
        ensure!(k.is_multiple_of(block), "k = {k} is not a multiple of the block length {block}");
        let blocks = k / block;
        let len =
            n.div_ceil(PANEL).checked_mul(blocks).and_then(|all| all.checked_mul(layout.bytes));
        let mut data =
            Buffer::new(len.ok_or_else(|| {
                Error::new(format!("{n} x {k} weights are too many to address"))
            })?)?;
        if !data.is_empty() {
            let task_blocks = TASK_BYTES.div_ceil(layout.bytes);
            let chunks: Vec<_> =
                data.chunks_mut(task_blocks * layout.bytes).map(Mutex::new).collect();
            Pool::global().for_each(chunks.len(), &|_, task| {
                let mut chunk = chunks[task].lock().expect("each chunk is taken once");
                let mut words = layout.record.storage();
                let (mut first, mut index) =
                    (task * task_blocks / blocks * PANEL, task * task_blocks % blocks);
                for out in chunk.chunks_exact_mut(layout.bytes) {
                    if n - first < PANEL {
                        words.fill([0; PANEL]);
                    }
                    read(first, n - first, index, &mut words);
                    write_block(&layout, &words, out);
                    (first, index) =
                        if index + 1 == blocks { (first + PANEL, 0) } else { (first, index + 1) };
                }
            });
        }
        Ok(Self { data, n, k, block, block_bytes: layout.bytes })
    }
}

/// Fills `out`, which is zeroed.
fn write_block(layout: &PanelLayout, words: &[Words], out: &mut [u8]) {
    let block = layout.record.numerics().block;
    for field in layout.fields() {
        write_field(
            field,
            &words[field.part.first..][..block / field.part.group],
            &mut out[field.at..],
        );
    }
    let lines = out[layout.codes_at..].as_chunks_mut::<LINE>().0;
    for (quads, lines) in
        words.chunks_exact(layout.step / QUAD).zip(lines.chunks_exact_mut(layout.step_lines))
    {
        for (quad, pieces) in quads.iter().zip(&layout.quads) {
            for piece in pieces {
                let mask = ((1 << piece.width) - 1) * 0x0101_0101;
                for (lane, codes) in lines[piece.line].as_chunks_mut().0.iter_mut().zip(quad) {
                    *lane = (u32::from_ne_bytes(*lane)
                        | (codes >> piece.code_bit & mask) << piece.stored_bit)
                        .to_ne_bytes();
                }
            }
        }
    }
}

fn write_field(field: Field, values: &[Words], out: &mut [u8]) {
    fn write<const BYTES: usize>(out: &mut [u8], rows: impl Iterator<Item = [[u8; BYTES]; PANEL]>) {
        out.as_chunks_mut()
            .0
            .as_chunks_mut()
            .0
            .iter_mut()
            .zip(rows)
            .for_each(|(out, row)| *out = row);
    }
    let pair = |[first, second]: &[Words; 2]| {
        std::array::from_fn(|lane| {
            u16::from_le_bytes([first[lane] as u8, second[lane] as u8]).to_ne_bytes()
        })
    };
    match (field.bytes, field.bundle) {
        (1, 2) => write(out, values.as_chunks().0.iter().map(pair)),
        (1, _) => write(out, values.iter().map(|words| words.map(|word| [word as u8]))),
        (2, _) => {
            write(out, values.iter().map(|words| words.map(|word| (word as u16).to_ne_bytes())))
        }
        _ => write(out, values.iter().map(|words| words.map(u32::to_ne_bytes))),
    }
}
