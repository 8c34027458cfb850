/// Each operand is two rows of eight signed bytes. Adds the dot products of the first row of `x` with
/// both rows of `codes` to lanes 0 and 1, and those of its second row to lanes 2 and 3.
fn dot_row_pairs(mut partial: Ints, codes: Ints, x: Ints) -> Ints {
    // SAFETY: this only computes in registers. Rust's intrinsic for it is unstable.
    unsafe { core::arch::asm!("smmla {0:v}.4s, {1:v}.16b, {2:v}.16b", inout(vreg) partial, in(vreg) x, in(vreg) codes, options(pure, nomem, nostack, preserves_flags)) };
    partial
}

/// `dot_row_pairs` of unsigned bytes.
fn unsigned_dot_row_pairs(mut partial: Ints, codes: Ints, x: Ints) -> Ints {
    // SAFETY: this only computes in registers. Rust's intrinsic for it is unstable.
    unsafe { core::arch::asm!("ummla {0:v}.4s, {1:v}.16b, {2:v}.16b", inout(vreg) partial, in(vreg) x, in(vreg) codes, options(pure, nomem, nostack, preserves_flags)) };
    partial
}

/// The low halves of both vectors, and their high halves. It is its own inverse.
fn transposed(a: Ints, b: Ints) -> [Ints; 2] {
    let (a, b) = (vreinterpretq_s64_s32(a), vreinterpretq_s64_s32(b));
    [vreinterpretq_s32_s64(vzip1q_s64(a, b)), vreinterpretq_s32_s64(vzip2q_s64(a, b))]
}

/// Makes every two quads of four rows into eight codes of the first two rows, and of the last two.
fn interleave(quads: &mut [Ints]) {
    for [first, second] in quads.as_chunks_mut::<PARTS>().0.as_chunks_mut().0 {
        for (a, b) in first.iter_mut().zip(second) {
            (*a, *b) = (vzip1q_s32(*a, *b), vzip2q_s32(*a, *b));
        }
    }
}
