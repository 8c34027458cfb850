//! Huge pages on Linux. They take far fewer faults to fill, and fewer address translations to stream.

use std::ops::{Deref, DerefMut};
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::{ptr, slice};

const HUGE_PAGE: usize = 2 << 20;
/// Pieces are cut from regions of at least this size, so that small matrices share huge pages.
const REGION: usize = 32 << 20;
/// A piece of fewer pages would waste too much of its last.
const LEAST_PAGES: usize = 12;
/// A piece whose neighbours are gone is a mapping of its own, and the kernel limits their number.
const MOST: usize = 16 << 10;

static COUNT: AtomicUsize = AtomicUsize::new(0);
/// What is left of the newest region. It has never been written.
static REST: Mutex<Option<HugePages>> = Mutex::new(None);

/// A piece of anonymous memory. Dropping it unmaps its pages. If they share a huge page with another
/// piece, the kernel frees them once it needs memory.
pub(crate) struct HugePages {
    start: *mut u8,
    len: usize,
}

// SAFETY: it owns its bytes, as a `Box` does.
unsafe impl Send for HugePages {}
// SAFETY: as above.
unsafe impl Sync for HugePages {}

impl HugePages {
    /// At least `len` zeros, which start on a page.
    pub fn new(len: usize) -> Option<Self> {
        if len < LEAST_PAGES * page_size() || COUNT.load(Relaxed) >= MOST {
            return None;
        }
        let len = len.checked_next_multiple_of(page_size())?;
        // In a forked child, the thread that holds the lock may not exist.
        let Ok(mut rest) = REST.try_lock() else { return Some(Self::region(len)?.cut(len)) };
        if rest.as_ref().is_none_or(|rest| rest.len < len) {
            *rest = Some(Self::region(len.max(REGION))?);
        }
        Some(rest.as_mut()?.cut(len))
    }

    /// At least `len` bytes that start on a huge page.
    fn region(len: usize) -> Option<Self> {
        let len = len.checked_add(HUGE_PAGE)?;
        let (access, kind) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: the kernel chooses the place.
        let start = unsafe { libc::mmap(ptr::null_mut(), len, access, kind, -1, 0) };
        if start == libc::MAP_FAILED {
            return None;
        }
        COUNT.fetch_add(1, Relaxed);
        let mut region = Self { start: start.cast(), len };
        drop(region.cut(start.addr().wrapping_neg() % HUGE_PAGE));
        advise(&mut region);
        Some(region)
    }

    /// Takes its first `len` bytes, which are whole pages.
    fn cut(&mut self, len: usize) -> Self {
        let first = Self { start: self.start, len };
        (self.start, self.len) = (self.start.wrapping_add(len), self.len.strict_sub(len));
        COUNT.fetch_add(1, Relaxed);
        first
    }
}

/// Leaves all later weights to the global allocator, where tests can guard them.
pub fn forgo_huge_pages() {
    COUNT.store(usize::MAX / 2, Relaxed);
}

pub(super) fn page_size() -> usize {
    // SAFETY: it has no conditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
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
        // SAFETY: the pages are its own. An empty range is refused, and changes nothing.
        unsafe { libc::munmap(self.start.cast(), self.len) };
        COUNT.fetch_sub(1, Relaxed);
    }
}

impl Deref for HugePages {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes are mapped, and its own.
        unsafe { slice::from_raw_parts(self.start, self.len) }
    }
}

impl DerefMut for HugePages {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above.
        unsafe { slice::from_raw_parts_mut(self.start, self.len) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One test, since it uses up what other threads could get.
    #[test]
    fn pieces_start_as_zeros_outlive_their_neighbours_and_are_only_so_many() {
        let shortest = LEAST_PAGES * page_size();
        let lens =
            [shortest, shortest + 1, HUGE_PAGE - 1, REGION + 1, 3 * shortest, HUGE_PAGE, shortest];
        let mut pieces = Vec::new();
        for (mark, len) in (1..).zip(lens) {
            let mut piece = HugePages::new(len).unwrap();
            assert!((len..len + page_size()).contains(&piece.len()));
            assert!(*piece == vec![0; piece.len()]);
            piece.fill(mark);
            pieces.push((mark, piece));
        }
        let held = REST.lock().unwrap();
        pieces.push((1, HugePages::new(shortest).unwrap()));
        pieces.last_mut().unwrap().1.fill(1);
        drop(held);
        pieces.retain(|(mark, _)| mark % 2 == 1);
        assert!(pieces.iter().all(|(mark, piece)| **piece == vec![*mark; piece.len()]));
        assert!(HugePages::new(usize::MAX).is_none() && HugePages::new(usize::MAX / 2).is_none());

        let granted = Vec::from_iter((0..2 * MOST).filter_map(|_| HugePages::new(shortest)));
        assert!((MOST / 2..2 * MOST).contains(&granted.len()), "{}", granted.len());
        drop(granted);
        assert!(HugePages::new(shortest).is_some());
    }
}
