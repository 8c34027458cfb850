//! Guard pages. Within [`guarded`], each allocation of the thread lies between pages that cannot be
//! touched, flush with one of them, and cannot be touched itself once it is freed.

/// Memory is flush with the page before it for even `case`s, and with that after it for odd ones.
#[cfg(target_os = "linux")]
pub fn guarded<T>(case: usize, work: impl FnOnce() -> T) -> T {
    nibblesmith::internal::forgo_huge_pages();
    linux::IS_AT_END.set(Some(case % 2 == 1));
    let result = work();
    linux::IS_AT_END.set(None);
    result
}

#[cfg(not(target_os = "linux"))]
pub fn guarded<T>(_: usize, work: impl FnOnce() -> T) -> T {
    use std::io::Write;

    static REPORT: std::sync::Once = std::sync::Once::new();
    let line = b"skipped guard pages: they need Linux\n";
    REPORT.call_once(|| std::io::stderr().write_all(line).unwrap());
    work()
}

#[cfg(target_os = "linux")]
mod linux {
    use std::alloc::{GlobalAlloc, Layout, System};
    use std::cell::Cell;
    use std::ptr::{null_mut, with_exposed_provenance_mut};
    use std::sync::OnceLock;
    use std::sync::atomic::AtomicUsize;
    use std::sync::atomic::Ordering::Relaxed;

    use libc::{MAP_ANONYMOUS, MAP_FIXED, MAP_NORESERVE, MAP_PRIVATE, PROT_NONE};

    /// The arena reserves only addresses, and uses none of them twice.
    const ARENA_BYTES: usize = 1 << 38;

    thread_local!(pub static IS_AT_END: Cell<Option<bool>> = const { Cell::new(None) });

    static ARENA: OnceLock<usize> = OnceLock::new();
    static USED: AtomicUsize = AtomicUsize::new(0);

    struct Guarding;

    #[global_allocator]
    static ALLOCATOR: Guarding = Guarding;

    // SAFETY: each allocation has pages of its own, and is aligned within them.
    unsafe impl GlobalAlloc for Guarding {
        unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
            let Some(is_at_end) = IS_AT_END.get().filter(|_| layout.align() <= page()) else {
                // SAFETY: the same contract.
                return unsafe { System.alloc(layout) };
            };
            // SAFETY: the kernel chooses the place.
            let arena = *ARENA.get_or_init(|| unsafe { forbid(0, ARENA_BYTES, 0) });
            let (size, access) = (layout.pad_to_align().size(), libc::PROT_READ | libc::PROT_WRITE);
            let len = size.next_multiple_of(page());
            let offset = USED.fetch_add(page() + len, Relaxed) + page();
            let start = with_exposed_provenance_mut(arena.wrapping_add(offset));
            // SAFETY: these pages of the arena are nobody else's.
            if offset + len >= ARENA_BYTES || unsafe { libc::mprotect(start, len, access) } != 0 {
                return null_mut();
            }
            start.cast::<u8>().wrapping_add(if is_at_end { len - size } else { 0 })
        }

        unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
            let at = pointer.addr();
            if ARENA.get().is_some_and(|arena| at.wrapping_sub(*arena) < ARENA_BYTES) {
                // SAFETY: the pages held only this allocation.
                unsafe { forbid(at / page() * page(), at % page() + layout.size(), MAP_FIXED) };
            } else {
                // SAFETY: the same contract.
                unsafe { System.dealloc(pointer, layout) }
            }
        }
    }

    fn page() -> usize {
        // SAFETY: `sysconf` has no conditions.
        unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
    }

    /// Maps pages that cannot be touched.
    ///
    /// # Safety
    /// No memory that these pages replace is in use.
    unsafe fn forbid(at: usize, len: usize, flags: libc::c_int) -> usize {
        let flags = flags | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
        // SAFETY: the caller's promise.
        unsafe { libc::mmap(with_exposed_provenance_mut(at), len, PROT_NONE, flags, -1, 0) }
            .expose_provenance()
    }

    #[test]
    fn the_byte_beside_a_guarded_allocation_cannot_be_read() {
        let (_reader, writer) = std::io::pipe().unwrap();
        let descriptor = std::os::fd::AsRawFd::as_raw_fd(&writer);
        // SAFETY: the kernel answers a bad address with an error.
        let is_readable = |at: *const u8| unsafe { libc::write(descriptor, at.cast(), 1) == 1 };
        let readable = |case| {
            let bytes = super::guarded(case, || vec![1u8; 100]);
            [-1, 0, 99, 100].map(|at| is_readable(bytes.as_ptr().wrapping_offset(at)))
        };
        assert_eq!([0, 1].map(readable), [[false, true, true, true], [true, true, true, false]]);
    }
}
