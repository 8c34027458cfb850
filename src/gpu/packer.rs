//! From any scheme's records to the GPU layout.

use std::ops::Range;
use std::sync::Mutex;

use nibblesmith_dsl::gpu::layout::{BitRange, FieldEncoding, Layout, SEGMENT, VECTOR_BYTES};
use nibblesmith_dsl::ir::numerics::{FloatFormat, QUAD};
use nibblesmith_dsl::ir::record::{PANEL, Words};

use crate::sys::memory;
use crate::sys::pool::Pool;
use crate::{Result, f16};

/// Writes records of one block into `words`. It is either `read(row, block, lane, words)` for one
/// row, or `read(first_row, rows, block, words)` for the first lanes.
pub type Read<'a> = &'a (dyn Fn(usize, usize, usize, &mut [Words]) + Sync);

/// Turns a [`Read`] of one row into one of several.
pub fn by_panel(read: Read<'_>) -> impl Fn(usize, usize, usize, &mut [Words]) + Sync {
    move |first, rows, block, words| {
        (0..rows).for_each(|lane| read(first + lane, block, lane, words))
    }
}

/// Packs `rows`, which start a panel and have `k` places each, into `header` and panels of
/// `panel_bytes`. `read(first_row, rows, block, words)` fills the first lanes.
pub fn pack(
    layout: &Layout,
    header: &[u8],
    rows: Range<usize>,
    k: usize,
    panel_bytes: usize,
    read: Read,
) -> Result<Vec<u8>> {
    // WebGPU binds nothing empty.
    let len = (header.len() + rows.len().div_ceil(PANEL) * panel_bytes).max(VECTOR_BYTES);
    let mut shard = memory::reserved(len, "packed weights")?;
    shard.extend(header);
    shard.resize(len, 0);
    let panels = shard[header.len()..].chunks_mut(panel_bytes.max(VECTOR_BYTES));
    let panels: Vec<_> = panels.map(Mutex::new).collect();
    Pool::global().for_each(panels.len(), &|_, index| {
        let mut panel = panels[index].lock().expect("each panel is taken once");
        let (first, mut words) = (rows.start + index * PANEL, layout.record.storage());
        let lanes = PANEL.min(rows.end - first);
        for block in 0..k / layout.numerics().block {
            read(first, lanes, block, &mut words);
            if layout.plain().is_some() {
                write_floats(layout, block, &words, &mut panel);
            } else if layout.decoding().is_stored() {
                write_codes(layout, block, &words, &mut panel);
            }
            write_fields(layout, block, &words, &mut panel);
        }
    });
    drop(panels);
    Ok(shard)
}

/// The shard that holds a table.
pub fn table(entries: &[u32]) -> Vec<u8> {
    entries.iter().flat_map(|entry| entry.to_le_bytes()).collect()
}

fn write_codes(layout: &Layout, block: usize, words: &[Words], panel: &mut [u8]) {
    let length = layout.numerics().block;
    let flip = u32::from(layout.levels.flip) * 0x0101_0101;
    for (quad, codes) in words[..length / QUAD].iter().enumerate() {
        let k = block * length + quad * QUAD;
        let vectors = k / layout.chunk * layout.chunk_bytes() + layout.field_bytes();
        for BitRange { vector, stored_bit, code_bit, width } in
            layout.bit_ranges(k % layout.chunk / SEGMENT)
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

/// Without fields, a panel is nothing but the vectors of its segments.
fn write_floats(layout: &Layout, block: usize, words: &[Words], panel: &mut [u8]) {
    let (length, bits) = (layout.numerics().block, layout.numerics().code_bits as usize);
    for (k, floats) in (block * length..).zip(&words[..length]) {
        let (vector, shift) = if bits == 32 { (k % QUAD, 0) } else { (k % 2, k % QUAD / 2 * 16) };
        let rows = &mut panel[(k / SEGMENT * bits / 8 + vector) * PANEL * VECTOR_BYTES..];
        for (row, float) in rows.as_chunks_mut::<VECTOR_BYTES>().0.iter_mut().zip(floats) {
            merge(&mut row.as_chunks_mut().0[k / QUAD % 4], float << shift);
        }
    }
}

/// Blocks that repeat a value write the same bits again.
fn write_fields(layout: &Layout, block: usize, words: &[Words], panel: &mut [u8]) {
    let length = layout.numerics().block;
    for field in layout.fields.iter().chain(&layout.indices) {
        let (group, mask) = (field.part.group, u32::MAX >> (32 - field.width));
        for (index, values) in words[field.part.first..][..length / group].iter().enumerate() {
            let stored = values.map(|value| u64::from(encode(field.encoding, value) & mask));
            let start = block * length + index * group;
            for chunk in start / layout.chunk..(start + group).div_ceil(layout.chunk) {
                let bit = layout.field_bit(field, start.max(chunk * layout.chunk));
                for half in 0..(bit % 32 + field.width).div_ceil(32) {
                    let first = chunk * layout.chunk_bytes() + (bit / 32 + half) * PANEL * 4;
                    for (word, value) in panel[first..].as_chunks_mut().0.iter_mut().zip(stored) {
                        merge(word, (value << (bit % 32) >> (32 * half)) as u32);
                    }
                }
            }
        }
    }
}

fn encode(encoding: FieldEncoding, value: u32) -> u32 {
    match encoding {
        FieldEncoding::Narrowed(FloatFormat::F16) => {
            f16::from_f32(f32::from_bits(value)).to_bits().into()
        }
        FieldEncoding::Narrowed(FloatFormat::Bf16) => value >> 16,
        FieldEncoding::Narrowed(_) | FieldEncoding::Float(_) => value,
        FieldEncoding::Steps { least, step: 1 } => value.wrapping_sub(least as u32),
        FieldEncoding::Steps { least, step } => value.wrapping_sub(least as u32) / step as u32,
    }
}

fn merge(word: &mut [u8; 4], bits: u32) {
    *word = (u32::from_le_bytes(*word) | bits).to_le_bytes();
}
