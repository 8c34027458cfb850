//! Storage that starts on a cache line, and prefetching.

use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;

use nibblesmith_dsl::panel::LINE;

use crate::affine::internal::Plain;
use crate::{Error, Result};

/// `bytes`, which are aligned for `T`, as that type.
pub(crate) fn cast_mut<T: Plain>(bytes: &mut [u8]) -> &mut [T] {
    assert!(bytes.as_ptr().cast::<T>().is_aligned());
    // SAFETY: the alignment was just checked, and any bytes are a `Plain`.
    unsafe {
        std::slice::from_raw_parts_mut(bytes.as_mut_ptr().cast(), bytes.len() / size_of::<T>())
    }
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
        if let Some((pages, start)) = crate::huge_pages::HugePages::new(len) {
            return Ok(Self { storage: Arc::new(pages), start, len });
        }
        let (mut vector, padded) = (Vec::new(), len.saturating_add(LINE - 1));
        vector
            .try_reserve_exact(padded)
            .map_err(|_| Error::new(format!("out of memory for {len} bytes of packed weights")))?;
        vector.resize(padded, 0);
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
