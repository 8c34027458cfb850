//! The packer: from any scheme's records to the layout that kernels read.

use std::sync::{Arc, Mutex};

use nibblesmith_dsl::numerics::QUAD;
use nibblesmith_dsl::panel::{Field, LINE, PANEL, PanelLayout, Piece};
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
    pub(crate) layout: Arc<PanelLayout>,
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
            let (writer, task_blocks) = (Writer::new(&layout), TASK_BYTES.div_ceil(layout.bytes));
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
                    writer.write(&words, out);
                    (first, index) =
                        if index + 1 == blocks { (first + PANEL, 0) } else { (first, index + 1) };
                }
            });
        }
        Ok(Self { data, n, k, block, block_bytes: layout.bytes, layout: Arc::new(layout) })
    }
}

/// What writing a block needs of the layout, worked out once: blocks can be tiny.
struct Writer {
    /// Each field and the number of its values.
    fields: Vec<(Field, usize)>,
    /// For each line of codes, the pieces in it and the word of the record that each comes from.
    lines: Vec<Vec<(usize, Piece)>>,
    codes_at: usize,
}

impl Writer {
    fn new(layout: &PanelLayout) -> Self {
        let block = layout.record.numerics().block;
        let mut lines = vec![Vec::new(); block / layout.step * layout.step_lines];
        for quad in 0..block / QUAD {
            let (step, in_step) = (quad / layout.quads.len(), quad % layout.quads.len());
            for piece in &layout.quads[in_step] {
                lines[step * layout.step_lines + piece.line].push((quad, *piece));
            }
        }
        let fields = layout.fields().map(|field| (field, block / field.part.group)).collect();
        Self { fields, lines, codes_at: layout.codes_at }
    }

    fn write(&self, words: &[Words], out: &mut [u8]) {
        for &(field, count) in &self.fields {
            write_field(field, &words[field.part.first..][..count], &mut out[field.at..]);
        }
        for (out, pieces) in
            out[self.codes_at..].as_chunks_mut::<LINE>().0.iter_mut().zip(&self.lines)
        {
            let mut line = [0; PANEL];
            for &(quad, piece @ Piece { code_bit, stored_bit, .. }) in pieces {
                let mask = piece.mask();
                for (lane, codes) in line.iter_mut().zip(&words[quad]) {
                    *lane |= (codes >> code_bit & mask) << stored_bit;
                }
            }
            out.copy_from_slice(line.map(u32::to_ne_bytes).as_flattened());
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
    let nibbles = |[first, second]: &[Words; 2]| {
        std::array::from_fn(|lane| [(first[lane] | second[lane] << 4) as u8])
    };
    match (field.bits, field.bundle) {
        (4, _) => write(out, values.as_chunks().0.iter().map(nibbles)),
        (8, 2) => write(out, values.as_chunks().0.iter().map(pair)),
        (8, _) => write(out, values.iter().map(|words| words.map(|word| [word as u8]))),
        (16, _) => {
            write(out, values.iter().map(|words| words.map(|word| (word as u16).to_ne_bytes())))
        }
        _ => write(out, values.iter().map(|words| words.map(u32::to_ne_bytes))),
    }
}
