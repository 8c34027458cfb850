//! Huge pages on Linux. They take far fewer faults to fill, and fewer address translations to stream.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use memmap2::{Advice, MmapMut};

const HUGE_PAGE: usize = 2 << 20;
/// Each adds two to the mappings of the process, which the kernel limits and packing reads through.
const MOST: usize = 1024;

static COUNT: AtomicUsize = AtomicUsize::new(0);

pub(crate) struct HugePages(MmapMut);

impl HugePages {
    /// Zeroed memory, and where in it the `len` bytes start.
    pub fn new(len: usize) -> Option<(Self, usize)> {
        if len < HUGE_PAGE || COUNT.load(Relaxed) >= MOST {
            return None;
        }
        let map = MmapMut::map_anon(len.checked_add(HUGE_PAGE)?).ok()?;
        let start = map.as_ptr().addr().wrapping_neg() % HUGE_PAGE;
        // Only whole ones, so that no more is resident than is used. It is just a hint.
        map.advise_range(Advice::HugePage, start, len / HUGE_PAGE * HUGE_PAGE).ok();
        COUNT.fetch_add(1, Relaxed);
        Some((Self(map), start))
    }
}

/// Asks for the whole huge pages within `values`, which have not been touched yet. It is just a hint.
pub(crate) fn advise<T>(values: &mut [T]) {
    let (start, len) = (values.as_mut_ptr().cast::<u8>(), size_of_val(values));
    let skipped = start.addr().wrapping_neg() % HUGE_PAGE;
    let whole = len.saturating_sub(skipped) / HUGE_PAGE * HUGE_PAGE;
    if whole > 0 {
        // SAFETY: the range lies within `values`, and this advice changes no byte.
        unsafe { libc::madvise(start.add(skipped).cast(), whole, libc::MADV_HUGEPAGE) };
    }
}

impl Drop for HugePages {
    fn drop(&mut self) {
        COUNT.fetch_sub(1, Relaxed);
    }
}

impl Deref for HugePages {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl DerefMut for HugePages {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_so_many_are_mapped_at_once() {
        let granted = Vec::from_iter((0..3 * MOST).filter_map(|_| HugePages::new(HUGE_PAGE)));
        assert!((MOST / 2..2 * MOST).contains(&granted.len()), "{}", granted.len());
        drop(granted);
        assert!(HugePages::new(HUGE_PAGE).is_some());
    }
}
