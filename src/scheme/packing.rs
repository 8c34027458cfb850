//! What the packers of the CPU and of GPUs share: a panel's records, and the loop over panels.

use std::hint::select_unpredictable;
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, OnceLock};

use nibblesmith_dsl::ir::record::{PANEL, RecordLayout, Words};

use super::codebooks::CodeLookups;
use super::moves::{for_lanes, vectors};
use crate::Result;
use crate::sys::memory;
use crate::sys::pool::Pool;

/// The fewest bytes that are worth handing to another thread.
const TASK_BYTES: usize = 256 << 10;

/// `read(first row, rows, block, records)` writes the records of one block of some rows, as
/// [`Records::read_rows`](super::records::Records::read_rows) does.
pub type ReadRows<'a> = &'a (dyn Fn(usize, usize, usize, &mut PanelRecords) -> Result<()> + Sync);

/// Turns `read(row, block, lane, words)`, which writes one record into a lane, into [`ReadRows`].
pub fn by_panel(
    read: impl Fn(usize, usize, usize, &mut [Words]) + Sync,
) -> impl Fn(usize, usize, usize, &mut PanelRecords) -> Result<()> + Sync {
    move |first, rows, block, records| {
        (0..rows).for_each(|lane| read(first + lane, block, lane, records.words()));
        records.end_at(rows);
        Ok(())
    }
}

/// Zeroed words that start on a cache line, so that no vector lies in two.
#[derive(Default)]
pub(crate) struct Lines {
    storage: Vec<u32>,
    start: usize,
}

impl Lines {
    pub fn new(count: usize, what: &str) -> Result<Self> {
        let storage: Vec<u32> =
            memory::zeroed_to_fill(count.saturating_mul(PANEL).saturating_add(PANEL - 1), what)?;
        let start = storage.as_ptr().addr().wrapping_neg() % size_of::<Words>() / size_of::<u32>();
        Ok(Self { storage, start })
    }

    #[inline]
    pub fn get(&self) -> &[Words] {
        self.storage[self.start..].as_chunks().0
    }

    #[inline]
    pub fn get_mut(&mut self) -> &mut [Words] {
        self.storage[self.start..].as_chunks_mut().0
    }
}

/// The records of one block of a panel's rows, and what their reader keeps from block to block.
pub struct PanelRecords {
    words: Lines,
    /// Whether the packer stores codes. With `packing = wide` it does so for codebooks too, and has a
    /// record without their indices.
    pub(crate) stores_codes: bool,
    /// The lanes that hold a record. The others are zero.
    rows: usize,
    scratch: Lines,
    /// The lines that a tensor scheme's reader left in the scratch, and the first of their rows.
    pub(super) loaded: Option<(ReaderId, usize, Range<usize>)>,
    /// The rows that a stream fetched, and their bytes.
    pub(super) fetched: Option<(ReaderId, Range<usize>, Vec<u8>)>,
    /// How many rows this thread is about to read, counting those of the present panel.
    pub(super) rows_ahead: usize,
}

/// Tells readers apart, since one [`PanelRecords`] may serve several matrices.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct ReaderId(u64);

impl ReaderId {
    pub fn new() -> Self {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        Self(COUNT.fetch_add(1, Relaxed))
    }
}

impl PanelRecords {
    /// Room for records of `layout`.
    pub fn new(layout: &RecordLayout) -> Result<Self> {
        let (words, scratch) = (Lines::new(layout.words, "packing")?, Lines::default());
        let stores_codes = layout.numerics().decoding.is_stored();
        Ok(Self {
            words,
            stores_codes,
            rows: 0,
            scratch,
            loaded: None,
            fetched: None,
            rows_ahead: PANEL,
        })
    }

    /// The records, side by side.
    #[inline]
    pub fn words(&mut self) -> &mut [Words] {
        self.words.get_mut()
    }

    /// The records, and at least `count` words of scratch. What it held is kept, unless it grows.
    #[inline]
    pub(super) fn with_scratch(&mut self, count: usize) -> Result<(&mut [Words], &mut [Words])> {
        if self.scratch.get().len() < count {
            self.grow_scratch(count)?;
        }
        Ok((self.words.get_mut(), self.scratch.get_mut()))
    }

    /// Makes room for records of `count` words.
    pub(super) fn lengthen(&mut self, count: usize) -> Result<()> {
        if self.words.get().len() < count {
            self.words = Lines::new(count, "packing")?;
        }
        Ok(())
    }

    #[cold]
    fn grow_scratch(&mut self, count: usize) -> Result<()> {
        (self.scratch, self.loaded) = (Lines::new(count, "packing")?, None);
        Ok(())
    }

    /// Says that only the first `rows` lanes hold a record.
    #[inline]
    pub(super) fn end_at(&mut self, rows: usize) {
        self.rows = rows;
        if rows < PANEL {
            self.words().iter_mut().for_each(|words| words[rows..].fill(0));
        }
    }

    /// Fills in the bits of codes that `lookups` has.
    #[inline]
    pub(crate) fn look_up(&mut self, lookups: &CodeLookups) -> Result<()> {
        if !lookups.is_empty() {
            let rows = self.rows;
            self.loaded = None;
            let (words, scratch) = self.with_scratch(lookups.scratch_words)?;
            lookups.run(rows, words, scratch);
        }
        Ok(())
    }
}

/// Writes one panel: `(index, its bytes, records, lines)`.
type WritePanel<'a> =
    &'a (dyn Fn(usize, &mut [u8], &mut PanelRecords, &mut [Words]) -> Result<()> + Sync);

/// Calls `write` for each of the panels that make up `out`, on the global pool. Each thread has
/// room for records of `layout`, and `lines` words that are zero at first.
pub(crate) fn for_each_panel(
    out: &mut [u8],
    panel_bytes: usize,
    (layout, lines): (&RecordLayout, usize),
    write: WritePanel,
) -> Result<()> {
    if out.is_empty() {
        return Ok(());
    }
    let (pool, task_panels) = (Pool::global(), TASK_BYTES.div_ceil(panel_bytes));
    let tasks =
        memory::collect(out.chunks_mut(task_panels * panel_bytes).map(Mutex::new), "packing")?;
    let threads = memory::collect((0..pool.threads()).map(|_| Mutex::new(None)), "packing")?;
    let run = |thread: usize, task: usize| {
        let mut panels = tasks[task].lock().expect("each task runs once");
        let mut own = threads[thread].lock().expect("a panic ends the packing");
        let (records, lines) = match &mut *own {
            Some(own) => own,
            None => own.insert((PanelRecords::new(layout)?, Lines::new(lines, "packing")?)),
        };
        let count = panels.len() / panel_bytes;
        panels.chunks_mut(panel_bytes).enumerate().try_for_each(|(index, panel)| {
            records.rows_ahead = (count - index) * PANEL;
            write(task * task_panels + index, panel, records, lines.get_mut())
        })
    };
    let failure = OnceLock::new();
    pool.for_each(tasks.len(), &|thread, task| {
        if failure.get().is_none()
            && let Err(error) = run(thread, task)
        {
            failure.get_or_init(|| error);
        }
    });
    failure.into_inner().map_or(Ok(()), Err)
}

/// The `f16` that has the value of an `f32`, if there is one. With nothing to round, it needs no branch.
#[inline(always)]
pub(super) fn f16_bits(bits: u32) -> u32 {
    let (sign, magnitude) = (bits >> 16 & 0x8000, bits << 1 >> 1);
    // The last place of 0.5 is the least subnormal `f16`.
    let subnormal = (f32::from_bits(magnitude) + 0.5).to_bits().wrapping_sub(0.5_f32.to_bits());
    let normal = (magnitude >> 13).wrapping_sub(112 << 10);
    let finite = select_unpredictable(magnitude < 113 << 23, subnormal, normal);
    sign | select_unpredictable(magnitude < 143 << 23, finite, magnitude >> 13 & 0x3ff | 0x7c00)
}

/// Replaces the bits of each `f32` by those of the `f16` that has its value.
pub(crate) fn narrow_to_f16(values: &mut [Words]) {
    vectors().run(
        #[inline(always)]
        move || {
            for words in values {
                for_lanes!(lane in PANEL => words[lane] = f16_bits(words[lane]));
            }
        },
    );
}

/// Replaces each word by `above_least(word) / step`.
pub(crate) fn count_steps(values: &mut [Words], step: i32, above_least: impl Fn(u32) -> u32) {
    let (words, step) = (values.as_flattened_mut().iter_mut(), step as u32);
    match step.is_power_of_two() {
        true => words.for_each(|word| *word = above_least(*word) >> step.ilog2()),
        false => words.for_each(|word| *word = above_least(*word) / step),
    }
}
