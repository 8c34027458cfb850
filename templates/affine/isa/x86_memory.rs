#[inline(always)]
fn prefetch(at: *const u8) {
    // SAFETY: every x86-64 has SSE, and a prefetch never faults.
    unsafe { core::arch::x86_64::_mm_prefetch::<{ core::arch::x86_64::_MM_HINT_T0 }>(at.cast()) }
}

/// Copies 16 bytes past the caches, which saves reading the line first.
///
/// # Safety
/// Both are valid, `to` is aligned, and a fence follows before it is used.
#[inline(always)]
unsafe fn stream(to: *mut u8, from: *const u8) {
    // The intrinsic has the SSE encoding, which some processors are slow to mix with AVX.
    // SAFETY: the caller's promise; only kernels for AVX2 call this.
    unsafe {
        let value: core::arch::x86_64::__m128i = read::<_, 16>(from, 0);
        core::arch::asm!("vmovntdq [{}], {}", in(reg) to, in(xmm_reg) value, options(nostack, preserves_flags));
    }
}
