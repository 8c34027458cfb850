//! A table of levels for each row, as micro-kernels read it.
//!
//! Each lane of a vector has another table, so no shuffle can look a code up. A panel's tables are
//! stored as `[code][row]` differences of their bit patterns instead: a code's level is the sum of
//! the entries of all codes whose bits are among its own. That takes only masks and additions.

use std::sync::Arc;

use nibblesmith_dsl::cpu::space::MAX_PANELS;
use nibblesmith_dsl::ir::record::{PANEL, RecordLayout, Words};

use super::panels::Given;
use crate::Result;
use crate::scheme::packing::{PanelRecords, ReadRows};
use crate::sys::memory;

/// `common` with the tables of each panel, for `n` rows of so many `blocks`.
pub(super) fn given(
    layout: &RecordLayout,
    common: Given,
    [n, blocks]: [usize; 2],
    read: ReadRows,
) -> Result<Arc<[Given]>> {
    let all = std::iter::repeat_n(common, n.div_ceil(PANEL) + MAX_PANELS);
    let (mut all, mut records) =
        (memory::collect(all, "the tables of the rows")?, PanelRecords::new(layout)?);
    for (first, given) in (0..n).step_by(PANEL).zip(&mut all).filter(|_| blocks > 0) {
        read(first, PANEL.min(n - first), 0, &mut records)?;
        let levels = &mut records.words()[layout.levels.clone()];
        over_subsets(levels, u32::wrapping_sub);
        given.levels[..levels.len() * PANEL].copy_from_slice(levels.as_flattened());
    }
    Ok(all.into())
}

/// Writes the table of the row in `lane` into the first lane of `levels`.
pub(super) fn restore(given: &Given, lane: usize, levels: &mut [Words]) {
    levels
        .iter_mut()
        .enumerate()
        .for_each(|(code, level)| level[0] = given.levels[code * PANEL + lane]);
    over_subsets(levels, u32::wrapping_add);
}

/// For each bit in turn, combines every entry that has it with the one that lacks it.
fn over_subsets(entries: &mut [Words], combine: fn(u32, u32) -> u32) {
    for bit in (0..entries.len().trailing_zeros()).map(|bit| 1 << bit) {
        for code in (0..entries.len()).filter(|code| code & bit != 0) {
            entries[code] =
                std::array::from_fn(|lane| combine(entries[code][lane], entries[code ^ bit][lane]));
        }
    }
}
