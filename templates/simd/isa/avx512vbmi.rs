/// Four indices, each with a byte for each row of a panel.
fn load_indices(indices: &[[[u8; 16]; 1]; 4]) -> Ints {
    // SAFETY: the array is as long as a vector.
    unsafe { _mm512_loadu_si512(indices.as_ptr().cast()) }
}

/// `load_indices` from four places, each shifted right. A byte's high bits may come from its neighbour.
fn load_shifted_indices(indices: [(&[u8; 16], i32); 4]) -> Ints {
    let [a, b, c, d] = indices;
    let pair = |low, high| _mm256_set_m128i(load_16_bytes(high), load_16_bytes(low));
    let bytes = _mm512_inserti64x4::<1>(_mm512_castsi256_si512(pair(a.0, b.0)), pair(c.0, d.0));
    _mm512_srlv_epi32(bytes, _mm512_setr_epi32(a.1, a.1, a.1, a.1, b.1, b.1, b.1, b.1, c.1, c.1, c.1, c.1, d.1, d.1, d.1, d.1))
}

/// Which bytes have this bit set.
fn with_bit([a, b]: [Ints; 2], bit: u32) -> [u64; 2] {
    let mask = _mm512_set1_epi8(1 << bit);
    [_mm512_test_epi8_mask(a, mask), _mm512_test_epi8_mask(b, mask)]
}

/// Looks the low seven bits of each byte up. Loading the page takes longer than a permutation, so two
/// vectors share it.
fn permute(page: &[u8; 128], [a, b]: [Ints; 2]) -> [Ints; 2] {
    // SAFETY: the page is as long as two vectors.
    let [low, high] = unsafe { page.as_ptr().cast::<[Ints; 2]>().read_unaligned() };
    let (low, high) = (computed_here(low), computed_here(high));
    [computed_here(_mm512_permutex2var_epi8(low, a, high)), computed_here(_mm512_permutex2var_epi8(low, b, high))]
}

/// Bytes of `b` where `which` has a bit set, and of `a` elsewhere.
fn blend(which: [u64; 2], a: [Ints; 2], b: [Ints; 2]) -> [Ints; 2] {
    [computed_here(_mm512_mask_blend_epi8(which[0], a[0], b[0])), computed_here(_mm512_mask_blend_epi8(which[1], a[1], b[1]))]
}

/// Gives each lane its row's byte of each of four indices.
fn by_row(indices: Ints) -> Ints {
    let rows = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    // If LLVM knew the order, it would make a dozen instructions of this permutation.
    _mm512_permutexvar_epi8(computed_here(add(mul(rows, splat(0x0101_0101)), splat(0x3020_1000))), indices)
}

/// Deals one byte of each lane out to its four bytes, two bits to each, from bit `to` on. The other
/// bits are left over.
fn deal(v: Ints, byte: i64, to: i64) -> Ints {
    // Only the low six bits of an offset count, so 64 can keep them from going negative.
    let offsets = 0x2624_2220_0604_0200 + (64 + 8 * byte - to) * 0x0101_0101_0101_0101;
    _mm512_multishift_epi64_epi8(_mm512_set1_epi64(offsets), v)
}
