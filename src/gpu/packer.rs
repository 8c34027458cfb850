//! From any scheme's records to the GPU layout.

use std::collections::BTreeMap;
use std::ops::Range;

use nibblesmith_dsl::gcd;
use nibblesmith_dsl::gpu::layout::{
    BitRange, FieldEncoding, Layout, PackedField, SEGMENT, VECTOR_BYTES,
};
use nibblesmith_dsl::ir::numerics::{FloatFormat, QUAD};
use nibblesmith_dsl::ir::record::{PANEL, Words};

use crate::Result;
use crate::scheme::codebooks::CodeLookups;
use crate::scheme::moves::{Moves, for_lanes, vectors};
use crate::scheme::packing::{ReadRows, count_steps, for_each_panel, narrow_to_f16};
use crate::scheme::states::StateLines;
use crate::sys::memory;

/// `read(row, block, lane, words)` writes the record of one block into a lane.
pub type Read<'a> = &'a (dyn Fn(usize, usize, usize, &mut [Words]) + Sync);

/// The words of one row's vector.
const VECTOR_WORDS: usize = VECTOR_BYTES / 4;

/// Packs `rows`, which start a panel and have `k` places each, into `header` and panels of
/// `panel_bytes`.
pub fn pack(
    layout: &Layout,
    header: &[u8],
    rows: Range<usize>,
    k: usize,
    panel_bytes: usize,
    read: ReadRows,
) -> Result<Vec<u8>> {
    let end = header.len() + rows.len().div_ceil(PANEL) * panel_bytes;
    // WebGPU binds nothing empty.
    let mut shard = memory::zeroed_to_fill(end.max(VECTOR_BYTES), "packed weights")?;
    shard[..header.len()].copy_from_slice(header);
    pack_into(layout, rows, k, read, &mut shard[header.len()..end])?;
    Ok(shard)
}

/// Writes every byte of `out`, which is the panels of `rows`.
pub fn pack_into(
    layout: &Layout,
    rows: Range<usize>,
    k: usize,
    read: ReadRows,
    out: &mut [u8],
) -> Result<()> {
    let (length, chunk_lines) =
        (layout.numerics().block, layout.chunk_bytes() / size_of::<Words>());
    // Blocks, groups and chunks all start together after a *period*.
    let groups = layout.fields.iter().map(|field| field.group).chain([length]);
    let period =
        groups.fold(layout.chunk, |period, group| period / gcd(period, group) * group).min(k);
    let writers = memory::collect(
        (0..period / length).map(|block| BlockWriter::new(layout, block)),
        "packing",
    )?;
    let wanted = if layout.decoding().is_stored() { u32::MAX } else { 0 };
    let lookups = CodeLookups::new(&layout.record, wanted);

    let states = StateLines::new(&layout.record);

    let room = (&layout.record, period.div_ceil(layout.chunk) * chunk_lines);
    let period_bytes = room.1 * size_of::<Words>();
    for_each_panel(out, layout.panel_bytes(k) as usize, room, &|index, panel, records, lines| {
        let (first, mut blocks) = (rows.start + index * PANEL, 0..k / length);
        let (chunks, tables) = panel.split_at_mut(panel.len() - layout.row_table_bytes());
        for out in chunks.chunks_mut(period_bytes) {
            for (writer, block) in writers.iter().zip(&mut blocks) {
                read(first, PANEL.min(rows.end - first), block, records)?;
                records.look_up(&lookups)?;
                writer.run(records.words(), lines);
                if let Some(states) = &states {
                    let k = block * length % period;
                    let first = chunk_line(layout, k) + layout.field_words - layout.state_words;
                    let own = &mut lines[first + k % layout.chunk / length * states.lines..];
                    states.write(records.words(), own)?;
                }
            }
            vectors().run(
                #[inline(always)]
                || drain(lines, chunk_lines, layout.field_words, out),
            );
        }
        let levels = records.words()[layout.record.levels.clone()].as_flattened();
        tables
            .as_chunks_mut()
            .0
            .iter_mut()
            .zip(levels)
            .for_each(|(out, level)| *out = level.to_le_bytes());
        Ok(())
    })
}

/// The shard that holds a table.
pub fn table(entries: &[u32]) -> Vec<u8> {
    entries.iter().flat_map(|entry| entry.to_le_bytes()).collect()
}

/// Adds one block of a period to the period's *lines*: each chunk's field words, then the four words
/// of each of its vectors, with a row in each lane.
struct BlockWriter {
    /// The words of a record that are stored in another form, and that form.
    encoded: Vec<(Range<usize>, FieldEncoding)>,
    moves: Moves,
}

/// For each line, the bits that are flipped, and the arguments of [`Moves::add`].
type Targets = BTreeMap<usize, (u32, Vec<(usize, u32, u32, u32)>)>;

impl BlockWriter {
    fn new(layout: &Layout, block: usize) -> Self {
        let (mut targets, mut encoded) = (Targets::new(), Vec::new());
        if layout.plain().is_some() {
            add_floats(layout, block, &mut targets);
        } else if layout.decoding().is_stored() {
            add_codes(layout, block, &mut targets);
        }
        for field in layout.fields.iter().chain(&layout.indices) {
            let (first, count) = (field.part.first, layout.numerics().block / field.part.group);
            let is_kept = matches!(
                field.encoding,
                FieldEncoding::Float(_) | FieldEncoding::Steps { least: 0, step: 1 }
            );
            if add_field(layout, field, block, &mut targets) && !is_kept {
                encoded.push((first..first + count, field.encoding));
            }
        }
        let mut moves = Moves::default();
        for (line, (flip, own)) in targets {
            moves.target(line, flip);
            own.into_iter().for_each(|(word, from, to, mask)| moves.add(word, from, to, mask));
        }
        Self { encoded, moves }
    }

    #[inline]
    fn run(&self, words: &mut [Words], lines: &mut [Words]) {
        for (own, encoding) in &self.encoded {
            let values = &mut words[own.clone()];
            match *encoding {
                FieldEncoding::Narrowed(FloatFormat::F16) => narrow_to_f16(values),
                FieldEncoding::Narrowed(FloatFormat::Bf16) => {
                    values.as_flattened_mut().iter_mut().for_each(|word| *word >>= 16);
                }
                FieldEncoding::Narrowed(_) | FieldEncoding::Float(_) => {}
                FieldEncoding::Steps { least, step } => {
                    count_steps(values, step, |word| word.wrapping_sub(least as u32));
                }
            }
        }
        self.moves.merge(words, lines);
    }
}

/// The first line of the chunk that has weight `k`.
fn chunk_line(layout: &Layout, k: usize) -> usize {
    k / layout.chunk * layout.chunk_bytes() / size_of::<Words>()
}

fn add_codes(layout: &Layout, block: usize, targets: &mut Targets) {
    let length = layout.numerics().block;
    let flip = u32::from(layout.levels.flip) * 0x0101_0101;
    for (quad, k) in (block * length..).take(length).step_by(QUAD).enumerate() {
        let first = chunk_line(layout, k) + layout.field_words + k / QUAD % VECTOR_WORDS;
        for BitRange { vector, stored_bit, code_bit, width } in
            layout.bit_ranges(k % layout.chunk / SEGMENT)
        {
            let (flipped, moves) = targets.entry(first + vector * VECTOR_WORDS).or_default();
            let mask = ((1 << width) - 1) * 0x0101_0101;
            *flipped |= (flip >> code_bit & mask) << stored_bit;
            moves.push((quad, code_bit as u32, stored_bit as u32, mask << stored_bit));
        }
    }
}

/// Without fields, a panel is nothing but the vectors of its segments.
fn add_floats(layout: &Layout, block: usize, targets: &mut Targets) {
    let (length, bits) = (layout.numerics().block, layout.numerics().code_bits as usize);
    for (word, k) in (block * length..).take(length).enumerate() {
        let (vector, to) = if bits == 32 { (k % QUAD, 0) } else { (k % 2, k % QUAD / 2 * 16) };
        let line = (k / SEGMENT * bits / 8 + vector) * VECTOR_WORDS + k / QUAD % VECTOR_WORDS;
        targets.entry(line).or_default().1.push((
            word,
            0,
            to as u32,
            u32::MAX >> (32 - bits) << to,
        ));
    }
}

/// Whether the block writes any of the field's values. Of the blocks that repeat a value, only the
/// first in each chunk does.
fn add_field(layout: &Layout, field: &PackedField, block: usize, targets: &mut Targets) -> bool {
    let (length, group, mut writes) = (layout.numerics().block, field.part.group, false);
    let mask = u64::MAX >> (64 - field.width);
    for (word, start) in (field.part.first..).zip((block * length..).take(length).step_by(group)) {
        let chunks = (start.next_multiple_of(layout.chunk)..start + group).step_by(layout.chunk);
        let starts_group = start.is_multiple_of(field.group) && !start.is_multiple_of(layout.chunk);
        for k in chunks.chain(starts_group.then_some(start)) {
            let bit = layout.field_bit(field, k);
            // An index may straddle two words.
            let halves = [(mask << (bit % 32)) as u32, (mask << (bit % 32) >> 32) as u32];
            for (line, mask) in
                (chunk_line(layout, k) + bit / 32..).zip(halves).filter(|half| half.1 != 0)
            {
                targets.entry(line).or_default().1.push((word, 0, bit as u32 % 32, mask));
            }
            writes = true;
        }
    }
    writes
}

/// Writes as many of a period's lines as `out` has room for, and zeroes them all.
#[inline(always)]
fn drain(lines: &mut [Words], chunk_lines: usize, field_words: usize, out: &mut [u8]) {
    let out = out.as_chunks_mut::<4>().0;
    for (lines, out) in lines.chunks(chunk_lines).zip(out.chunks_mut(chunk_lines * PANEL)) {
        let ((fields, vectors), (out_fields, out_vectors)) =
            (lines.split_at(field_words), out.split_at_mut(field_words * PANEL));
        for (out, words) in out_fields.as_chunks_mut().0.iter_mut().zip(fields) {
            *out = words.map(u32::to_le_bytes);
        }
        let out_vectors = out_vectors.as_chunks_mut().0.as_chunks_mut::<PANEL>().0;
        for (rows, [a, b, c, d]) in out_vectors.iter_mut().zip(vectors.as_chunks().0) {
            for_lanes!(row in PANEL => rows[row] = [a[row], b[row], c[row], d[row]].map(u32::to_le_bytes));
        }
    }
    lines.fill([0; PANEL]);
}
