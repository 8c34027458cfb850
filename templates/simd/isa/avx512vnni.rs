/// Adds the products of four unsigned and four signed bytes to each lane.
fn dot(partial: Ints, codes: Ints, x: Ints) -> Ints {
    _mm512_dpbusd_epi32(partial, codes, x)
}

/// Adds the products of two pairs of `i16` to each lane.
fn dot_pairs(sum: Ints, a: Ints, b: Ints) -> Ints {
    // No sum overflows. LLVM would split the form that wraps into two instructions.
    _mm512_dpwssds_epi32(sum, a, b)
}
