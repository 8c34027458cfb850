//! How a call's scratch is divided. What it held before never reaches a result.

use nibblesmith_dsl::cpu::panel::LINE;

use super::Plan;
use super::blocking::ScratchBounds;
use super::source::placing_room;
use crate::sys::plain::cast_mut;
use crate::sys::pool::Disjoint;

/// The size of each part in bytes, in whole cache lines.
#[derive(Clone, Copy, Default)]
pub(crate) struct Sizes {
    pub prepared: usize,
    /// Each thread has its own sums, expanded panels and row.
    sums: usize,
    expanded: usize,
    row: usize,
}

/// The parts of all threads.
pub(super) struct Threads<'a> {
    sizes: Sizes,
    bytes: Disjoint<'a, u8>,
}

/// One thread's parts.
pub(super) struct ThreadScratch<'a> {
    pub sums: &'a mut [f32],
    pub expanded: &'a mut [u8],
    /// Room for one row of activations.
    pub row: &'a mut [u8],
}

impl Sizes {
    pub fn new(plan: &Plan, m: usize, source_room: usize) -> Self {
        let ScratchBounds { prepared_bytes, sums, expanded_bytes } = ScratchBounds::new(plan, m);
        let row = placing_room(plan.panels) + source_room;
        let [prepared, sums, expanded, row] =
            [prepared_bytes, sums * size_of::<f32>(), expanded_bytes, row]
                .map(|bytes| bytes.next_multiple_of(LINE));
        Self { prepared, sums, expanded, row }
    }

    /// Enough scratch for either product.
    pub fn max(self, other: Self) -> Self {
        Self {
            prepared: self.prepared.max(other.prepared),
            sums: self.sums.max(other.sums),
            expanded: self.expanded.max(other.expanded),
            row: self.row.max(other.row),
        }
    }

    /// Enough scratch for both products, if their rows are prepared at the same time.
    pub fn beside(self, other: Self) -> Self {
        Self { prepared: self.prepared + other.prepared, ..self.max(other) }
    }

    fn per_thread(self) -> usize {
        self.sums + self.expanded + self.row
    }

    /// The bytes of the whole scratch, with room to align its start.
    pub fn total(self, threads: usize) -> usize {
        LINE - 1 + self.prepared + threads * self.per_thread()
    }

    /// The room for prepared activations, and the threads' parts.
    pub(super) fn divide(self, scratch: &mut [u8]) -> (&mut [u8], Threads<'_>) {
        let skip = scratch.as_ptr().addr().wrapping_neg() % LINE;
        let (prepared, rest) = scratch[skip..].split_at_mut(self.prepared);
        (prepared, Threads { sizes: self, bytes: Disjoint::new(rest) })
    }
}

impl<'a> Threads<'a> {
    /// # Safety
    /// No other result for `thread` is in use.
    pub unsafe fn of(&self, thread: usize) -> ThreadScratch<'a> {
        let len = self.sizes.per_thread();
        // SAFETY: each thread has a range of its own.
        let own = unsafe { self.bytes.part(thread * len..(thread + 1) * len) };
        let (sums, rest) = own.split_at_mut(self.sizes.sums);
        let (expanded, row) = rest.split_at_mut(self.sizes.expanded);
        ThreadScratch { sums: cast_mut(sums), expanded, row }
    }
}
