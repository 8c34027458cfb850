/// The four words from `first` on, and zeros for those past the end.
fn four<const N: usize>(words: &[i32; N], first: usize) -> Ints {
    let word = |at: usize| words.get(first + at).map_or(0, |word| *word as u32);
    load(&[word(0), word(1), word(2), word(3)])
}

/// Adds to each lane the products of its four signed bytes and those in one lane of `x`.
fn dot_lane<const LANE: usize>(mut partial: Ints, codes: Ints, x: Ints) -> Ints {
    // SAFETY: this only computes in registers. Rust's intrinsic for it is unstable.
    unsafe { core::arch::asm!("sdot {0:v}.4s, {1:v}.16b, {2:v}.4b[{3}]", inout(vreg) partial, in(vreg) codes, in(vreg) x, const LANE, options(pure, nomem, nostack, preserves_flags)) };
    partial
}

/// `dot_lane` of unsigned bytes.
fn unsigned_dot_lane<const LANE: usize>(mut partial: Ints, codes: Ints, x: Ints) -> Ints {
    // SAFETY: this only computes in registers. Rust's intrinsic for it is unstable.
    unsafe { core::arch::asm!("udot {0:v}.4s, {1:v}.16b, {2:v}.4b[{3}]", inout(vreg) partial, in(vreg) codes, in(vreg) x, const LANE, options(pure, nomem, nostack, preserves_flags)) };
    partial
}
