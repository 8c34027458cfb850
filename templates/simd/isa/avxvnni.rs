/// Adds the products of four unsigned and four signed bytes to each lane.
fn dot(partial: Ints, codes: Ints, x: Ints) -> Ints {
    _mm256_dpbusd_avx_epi32(partial, codes, x)
}

/// Adds the products of two pairs of `i16` to each lane.
fn dot_pairs(sum: Ints, a: Ints, b: Ints) -> Ints {
    // No sum overflows. LLVM would split the form that wraps into two instructions.
    _mm256_dpwssds_avx_epi32(sum, a, b)
}

/// Selects as many whole words as there are in so many `bytes`.
fn first_words(bytes: usize) -> Ints {
    _mm256_cmpgt_epi32(splat((bytes / 4).min(8) as i32), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7))
}

/// As many whole words as a vector holds, and then zeros.
fn load_words(from: &[u8]) -> Ints {
    // SAFETY: the mask leaves out all that the slice lacks.
    unsafe { _mm256_maskload_epi32(from.as_ptr().cast(), first_words(from.len())) }
}

fn store_words(to: &mut [u8], v: Ints) {
    // SAFETY: the mask leaves out all that the slice lacks.
    unsafe { _mm256_maskstore_epi32(to.as_mut_ptr().cast(), first_words(to.len()), v) }
}

fn as_floats(v: Ints) -> Floats {
    _mm256_castsi256_ps(v)
}

/// The same value. LLVM keeps such calls in their order.
fn computed_here(mut v: Ints) -> Ints {
    // SAFETY: the assembly is only a comment.
    unsafe { core::arch::asm!("/* {0} */", inout(ymm_reg) v, options(nomem, nostack, preserves_flags)) };
    v
}

/// `computed_here`, for floats.
fn in_turn(v: Floats) -> Floats {
    as_floats(computed_here(_mm256_castps_si256(v)))
}

fn div_floats(a: Floats, b: Floats) -> Floats {
    _mm256_div_ps(a, b)
}

/// With ties to even.
fn round(v: Floats) -> Ints {
    _mm256_cvtps_epi32(v)
}

/// Four vectors plus `addend`, saturated to unsigned bytes. `from_vector` puts those in order.
fn narrow([a, b, c, d]: [Ints; 4], addend: i16) -> Ints {
    let halves = |a, b| _mm256_adds_epi16(_mm256_packs_epi32(a, b), _mm256_set1_epi16(addend));
    _mm256_packus_epi16(halves(a, b), halves(c, d))
}

/// Each byte within `low..=high`, and then with the bits of `flip` flipped. Each word repeats one byte.
fn limit(bytes: Ints, [low, high, flip]: [i32; 3]) -> Ints {
    _mm256_xor_si256(_mm256_min_epu8(_mm256_max_epu8(bytes, splat(low)), splat(high)), splat(flip))
}

/// The bytes of `narrow`, from those of its vector `first` on.
fn from_vector(bytes: Ints, first: i32) -> Ints {
    _mm256_permutevar8x32_epi32(bytes, add(_mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7), splat(first)))
}

/// Four vectors of bytes as four of words, whose word `i` has byte `i` of each.
fn quads_of([a, b, c, d]: [Ints; 4]) -> [Ints; 4] {
    // Unpacking works within each 16 bytes, so the words are first dealt out to those.
    let deal = |v| _mm256_permutevar8x32_epi32(v, _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7));
    let (a, b, c, d) = (deal(a), deal(b), deal(c), deal(d));
    let (low, high) = ([_mm256_unpacklo_epi8(a, b), _mm256_unpacklo_epi8(c, d)], [_mm256_unpackhi_epi8(a, b), _mm256_unpackhi_epi8(c, d)]);
    [_mm256_unpacklo_epi16(low[0], low[1]), _mm256_unpackhi_epi16(low[0], low[1]), _mm256_unpacklo_epi16(high[0], high[1]), _mm256_unpackhi_epi16(high[0], high[1])]
}
