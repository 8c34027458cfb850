//! From any scheme's records to the GPU layout.

use std::ops::Range;
use std::sync::Mutex;

use nibblesmith_dsl::gpu::layout::{Encoding, Layout, Piece, SLOT, VECTOR_BYTES};
use nibblesmith_dsl::numerics::QUAD;
use nibblesmith_dsl::panel::PANEL;
use nibblesmith_dsl::record::Words;

use crate::pool::Pool;
use crate::{Error, Result};

/// Writes the record of one block into a lane: `(row, block, lane, words)`.
pub type Read<'a> = &'a (dyn Fn(usize, usize, usize, &mut [Words]) + Sync);

/// Packs `rows`, which start a panel and have `k` weights each, into panels of `panel_bytes`.
pub fn pack(
    layout: &Layout,
    rows: Range<usize>,
    k: usize,
    panel_bytes: usize,
    read: Read,
) -> Result<Vec<u8>> {
    // WebGPU binds nothing empty.
    let len = (rows.len().div_ceil(PANEL) * panel_bytes).max(VECTOR_BYTES);
    let mut shard = Vec::new();
    shard
        .try_reserve_exact(len)
        .map_err(|_| Error::new(format!("there is no memory to pack {len} bytes of weights")))?;
    shard.resize(len, 0);
    let panels: Vec<_> = shard.chunks_mut(panel_bytes.max(VECTOR_BYTES)).map(Mutex::new).collect();
    Pool::global().for_each(panels.len(), &|_, index| {
        let mut panel = panels[index].lock().expect("each panel is taken once");
        let (first, mut words) = (rows.start + index * PANEL, layout.record.storage());
        let lanes = PANEL.min(rows.end - first);
        for block in 0..k / layout.numerics().block {
            (0..lanes).for_each(|lane| read(first + lane, block, lane, &mut words));
            write_codes(layout, block, &words, &mut panel);
            write_fields(layout, block, &words, &mut panel);
        }
    });
    drop(panels);
    Ok(shard)
}

fn write_codes(layout: &Layout, block: usize, words: &[Words], panel: &mut [u8]) {
    let length = layout.numerics().block;
    let flip = u32::from(layout.levels.flip) * 0x0101_0101;
    for (quad, codes) in words[..length / QUAD].iter().enumerate() {
        let k = block * length + quad * QUAD;
        let vectors = k / layout.chunk * layout.chunk_bytes() + layout.field_bytes();
        for Piece { vector, stored_bit, code_bit, width } in layout.pieces(k % layout.chunk / SLOT)
        {
            let mask = ((1 << width) - 1) * 0x0101_0101;
            let rows =
                &mut panel[vectors + vector * PANEL * VECTOR_BYTES..][..PANEL * VECTOR_BYTES];
            for (row, codes) in rows.as_chunks_mut::<VECTOR_BYTES>().0.iter_mut().zip(codes) {
                let word = &mut row.as_chunks_mut().0[k / QUAD % 4];
                merge(word, ((codes ^ flip) >> code_bit & mask) << stored_bit);
            }
        }
    }
}

fn write_fields(layout: &Layout, block: usize, words: &[Words], panel: &mut [u8]) {
    let length = layout.numerics().block;
    for field in &layout.fields {
        let (group, mask) = (field.part.group, u32::MAX >> (32 - field.width));
        let least = if let Encoding::Above(least) = field.encoding { least } else { 0 };
        for (index, values) in words[field.part.first..][..length / group].iter().enumerate() {
            let start = block * length + index * group;
            for chunk in start / layout.chunk..(start + group).div_ceil(layout.chunk) {
                let bit = layout.field_bit(field, start.max(chunk * layout.chunk));
                let rows = &mut panel[chunk * layout.chunk_bytes() + bit / 32 * PANEL * 4..];
                for (word, value) in rows.as_chunks_mut().0.iter_mut().zip(values) {
                    merge(word, (value.wrapping_sub(least as u32) & mask) << (bit % 32));
                }
            }
        }
    }
}

fn merge(word: &mut [u8; 4], bits: u32) {
    *word = (u32::from_le_bytes(*word) | bits).to_le_bytes();
}
