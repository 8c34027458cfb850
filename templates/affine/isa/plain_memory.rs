fn prefetch(_: *const u8) {}

/// # Safety
/// Both are valid for 16 bytes.
unsafe fn stream(to: *mut u8, from: *const u8) {
    // SAFETY: the caller's promise.
    unsafe { to.copy_from_nonoverlapping(from, 16) }
}
