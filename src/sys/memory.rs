//! Allocation that can be refused, storage that starts on a cache line, and prefetching.
//!
//! A `Vec` aborts the process when memory is refused. So whatever grows with the user's data is
//! allocated here, where `what` says in the error what the memory was for.

use std::alloc::{Layout, alloc_zeroed};
use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;

use nibblesmith_dsl::cpu::panel::LINE;

use super::plain::Plain;
use crate::{Error, ErrorKind, Result};

fn refused<T>(len: usize, what: &str) -> Error {
    let bytes = len as u128 * size_of::<T>() as u128;
    ErrorKind::OutOfMemory.error(format!("there is no memory for {what} ({bytes} bytes)"))
}

/// An empty vector with room for `len` values.
pub(crate) fn reserved<T>(len: usize, what: &str) -> Result<Vec<T>> {
    let mut vector = Vec::new();
    vector.try_reserve_exact(len).map_err(|_| refused::<T>(len, what))?;
    Ok(vector)
}

/// Makes room for `more` values, with some to spare, as `push` would.
pub(crate) fn grow<T>(vector: &mut Vec<T>, more: usize, what: &str) -> Result<()> {
    vector.try_reserve(more).map_err(|_| refused::<T>(vector.len().saturating_add(more), what))
}

pub(crate) fn resize<T: Clone>(vector: &mut Vec<T>, len: usize, fill: T, what: &str) -> Result<()> {
    grow(vector, len.saturating_sub(vector.len()), what)?;
    vector.resize(len, fill);
    Ok(())
}

/// As with `vec![0; len]`, fresh pages stay untouched until the threads that fill them do so.
pub(crate) fn zeroed<T: Plain>(len: usize, what: &str) -> Result<Vec<T>> {
    let layout = Layout::array::<T>(len).map_err(|_| refused::<T>(len, what))?;
    if layout.size() == 0 {
        return Ok(Vec::new());
    }
    // SAFETY: the size is not zero.
    let start = unsafe { alloc_zeroed(layout) };
    if start.is_null() {
        return Err(refused::<T>(len, what));
    }
    // SAFETY: the global allocator gave room for `len` of `T`, and any bytes are a `Plain`.
    Ok(unsafe { Vec::from_raw_parts(start.cast(), len, len) })
}

/// Like [`zeroed`], for values that are all about to be written. In small pages, the faults of fresh
/// memory can take longer than the writing.
pub(crate) fn zeroed_to_fill<T: Plain>(len: usize, what: &str) -> Result<Vec<T>> {
    #[cfg_attr(not(target_os = "linux"), expect(unused_mut))]
    let mut vector = zeroed(len, what)?;
    #[cfg(target_os = "linux")]
    super::huge_pages::advise(&mut vector);
    Ok(vector)
}

pub(crate) fn collect<T>(values: impl ExactSizeIterator<Item = T>, what: &str) -> Result<Vec<T>> {
    let mut vector = reserved(values.len(), what)?;
    vector.extend(values);
    Ok(vector)
}

/// Stops at the first error. The vector grows as the values arrive.
pub(crate) fn try_collect<T>(
    values: impl Iterator<Item = Result<T>>,
    what: &str,
) -> Result<Vec<T>> {
    let mut vector = Vec::new();
    for value in values {
        grow(&mut vector, 1, what)?;
        vector.push(value?);
    }
    Ok(vector)
}

/// Asks for `count` times `bytes`, and gives them back at once. It goes before work that takes up
/// to that much in many plain vectors.
pub(crate) fn require(count: usize, bytes: usize, what: &str) -> Result<()> {
    // An allocation that nothing reads may be optimized away.
    reserved::<u8>(count.saturating_mul(bytes), what).map(std::hint::black_box).map(drop)
}

/// Asks for `bytes` to be brought into the second-level cache.
#[inline]
#[cfg(target_arch = "x86_64")]
pub(crate) fn prefetch(bytes: &[u8]) {
    use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};

    for line in bytes.chunks(LINE) {
        // SAFETY: every x86-64 processor has SSE.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(line.as_ptr().cast()) };
    }
}

#[cfg(not(target_arch = "x86_64"))]
pub(crate) fn prefetch(_: &[u8]) {}

/// Zeroed, aligned bytes for weights.
pub(crate) struct Buffer {
    storage: Arc<
        dyn DerefMut<Target = [u8]>
            + Send
            + Sync
            + std::panic::RefUnwindSafe
            + std::panic::UnwindSafe,
    >,
    start: usize,
    len: usize,
}

impl Buffer {
    pub fn new(len: usize) -> Result<Self> {
        #[cfg(target_os = "linux")]
        if let Some(pages) = crate::sys::huge_pages::HugePages::new(len) {
            return Ok(Self { storage: Arc::new(pages), start: 0, len });
        }
        let vector = zeroed::<u8>(len.saturating_add(LINE - 1), "packed weights")?;
        Ok(Self {
            start: vector.as_ptr().addr().wrapping_neg() % LINE,
            len,
            storage: Arc::new(vector),
        })
    }

    /// Some of its bytes, in the same memory. Neither can be written afterwards.
    pub fn part(&self, range: Range<usize>) -> Self {
        Self {
            storage: self.storage.clone(),
            start: self.start + range.start,
            len: self[range].len(),
        }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.storage[self.start..][..self.len]
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        let storage =
            Arc::get_mut(&mut self.storage).expect("a buffer is written before it is shared");
        &mut storage[self.start..][..self.len]
    }
}

impl Clone for Buffer {
    fn clone(&self) -> Self {
        // As with a `Vec`, a copy has no way to report that memory ran out.
        let mut copy = Self::new(self.len).unwrap_or_else(|error| panic!("{error}"));
        copy.copy_from_slice(self);
        copy
    }
}
