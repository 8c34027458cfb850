//! Several products in one hand-off to the threads: all are prepared, then all are multiplied.

use std::ops::Range;
use std::ptr::fn_addr_eq;

use nibblesmith_dsl::cpu::panel::LINE;

use super::scratch::Sizes;
use super::transform::has_same_input;
use super::{Activations, Blocking, Finish, Plan, work};
use crate::sys::pool::{Disjoint, Team};

/// The product of one matrix with some rows of the activations.
pub(crate) struct BatchItem<'a> {
    plan: Plan<'a>,
    pub(super) blocking: Blocking,
    finish: Finish<'a>,
    rows: Range<usize>,
    /// The number that `finish` gets for the first row.
    first_output: usize,
    /// Where its prepared rows start in the scratch.
    start: usize,
    /// Its tasks in each stage. It has none in the first if an earlier item prepares for it.
    tasks: [usize; 2],
}

impl<'a> BatchItem<'a> {
    /// The product, cut up for `m` rows, or `None` if there is nothing to write. It has no rows yet.
    pub fn new(plan: Plan<'a>, m: usize, threads: usize, finish: Finish<'a>) -> Option<Self> {
        let blocking = (m > 0 && plan.panels.n > 0).then(|| Blocking::new(&plan, m, threads))?;
        Some(Self { plan, blocking, finish, rows: 0..0, first_output: 0, start: 0, tasks: [0; 2] })
    }

    pub fn most_rows(&self) -> usize {
        self.blocking.pass_rows
    }

    /// Gives it `rows` of the activations, which are no more than [`most_rows`](Self::most_rows).
    pub fn take(&mut self, rows: Range<usize>, first_output: usize) {
        (self.rows, self.first_output) = (rows, first_output);
    }

    /// The scratch that its prepared rows take.
    pub fn prepared_bytes(&self) -> usize {
        self.bytes_of(self.rows.len()).next_multiple_of(LINE)
    }

    fn bytes_of(&self, rows: usize) -> usize {
        rows.div_ceil(self.plan.variant.tile.m) * self.blocking.tile_bytes
    }

    fn task_rows(&self) -> usize {
        self.blocking.prepare_tiles * self.plan.variant.tile.m
    }
}

impl Plan<'_> {
    /// Whether the two turn any rows into the same bytes.
    pub fn prepares_like(&self, other: &Plan) -> bool {
        let key = |plan: &Plan| (plan.variant.tile.m, plan.panels.k, plan.panels.places);
        // One address is one function. Two addresses for equal code only cost the sharing.
        fn_addr_eq(self.routines.prepare, other.routines.prepare)
            && key(self) == key(other)
            && self.panels.placement == other.panels.placement
            && has_same_input(&self.panels.transform, &other.panels.transform)
    }
}

/// Runs `items`, whose modes take `x`.
///
/// # Panics
/// Unless `sizes` cover each item and the prepared rows of all, and `scratch` has their total.
pub(crate) fn run_batch(
    (team, scratch): (Team, &mut [u8]),
    sizes: Sizes,
    x: Activations,
    items: &mut [Option<BatchItem>],
) {
    share_scratch(items);
    let items = || items.iter().flatten();
    let count = |stage: usize| items().map(|item| item.tasks[stage]).sum();
    let locate = |stage: usize, mut index: usize| {
        for item in items() {
            match index.checked_sub(item.tasks[stage]) {
                Some(later) => index = later,
                None => return (item, index),
            }
        }
        unreachable!("the items' tasks add up to the count")
    };
    let (prepared, threads) = sizes.divide(scratch);

    let out = Disjoint::new(prepared);
    let prepare = |thread: usize, index: usize| {
        let (item, index) = locate(0, index);
        let first = index * item.task_rows();
        let end = item.rows.len().min(first + item.task_rows());
        let bytes = item.start + item.bytes_of(first)..item.start + item.bytes_of(end);
        // SAFETY: a thread runs one task at a time, and each tile belongs to one task.
        let (own, out) = unsafe { (threads.of(thread), out.part(bytes)) };
        let rows = item.rows.start + first..item.rows.start + end;
        item.plan.prepare(&item.blocking, own.row, x, rows, out);
    };
    let preparing = items().filter(|item| item.tasks[0] > 0);
    let work = preparing.map(|item| work::preparing([item.rows.len(), item.plan.panels.places]));
    team.part(work.sum()).for_each(count(0), &prepare);

    let prepared = &*prepared;
    team.for_each(count(1), &|thread, index| {
        let (item, index) = locate(1, index);
        let [rows, columns] = item.blocking.split.of_rows(item.rows.len()).task(index);
        let prepared_rows = &prepared[item.start + item.bytes_of(rows.start)..];
        let rows = item.first_output + rows.start..item.first_output + rows.end;
        // SAFETY: a thread runs one task at a time.
        let own = &mut unsafe { threads.of(thread) };
        item.plan.multiply(&item.blocking, own, (x, prepared_rows), [rows, columns], item.finish);
    });
}

/// Gives each item its place in the scratch, and counts its tasks.
fn share_scratch(items: &mut [Option<BatchItem>]) {
    let mut free = 0;
    for index in 0..items.len() {
        let (earlier, [Some(item), ..]) = items.split_at_mut(index) else { continue };
        let is_twin =
            |other: &&BatchItem| other.rows == item.rows && other.plan.prepares_like(&item.plan);
        let rows = item.rows.len();
        (item.start, item.tasks[0]) = match earlier.iter().flatten().find(is_twin) {
            Some(twin) => (twin.start, 0),
            None => (free, rows.div_ceil(item.task_rows())),
        };
        free += if item.tasks[0] > 0 { item.prepared_bytes() } else { 0 };
        item.tasks[1] = item.blocking.split.of_rows(rows).tasks();
    }
}
