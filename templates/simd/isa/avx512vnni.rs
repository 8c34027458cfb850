/// Adds the products of four unsigned and four signed bytes to each lane.
fn dot(partial: Ints, codes: Ints, x: Ints) -> Ints {
    _mm512_dpbusd_epi32(partial, codes, x)
}

/// Adds the products of two pairs of `i16` to each lane.
fn dot_pairs(sum: Ints, a: Ints, b: Ints) -> Ints {
    // No sum overflows. LLVM would split the form that wraps into two instructions.
    _mm512_dpwssds_epi32(sum, a, b)
}

/// Selects as many whole words as there are in so many `bytes`.
fn first_words(bytes: usize) -> u16 {
    ((1_u32 << (bytes / 4).min(16)) - 1) as u16
}

/// As many whole words as a vector holds, and then zeros.
fn load_words(from: &[u8]) -> Ints {
    // SAFETY: the mask leaves out all that the slice lacks.
    unsafe { _mm512_maskz_loadu_epi32(first_words(from.len()), from.as_ptr().cast()) }
}

fn store_words(to: &mut [u8], v: Ints) {
    // SAFETY: the mask leaves out all that the slice lacks.
    unsafe { _mm512_mask_storeu_epi32(to.as_mut_ptr().cast(), first_words(to.len()), v) }
}

fn as_floats(v: Ints) -> Floats {
    _mm512_castsi512_ps(v)
}

/// `computed_here`, for floats.
fn in_turn(v: Floats) -> Floats {
    as_floats(computed_here(_mm512_castps_si512(v)))
}

fn div_floats(a: Floats, b: Floats) -> Floats {
    _mm512_div_ps(a, b)
}

/// With ties to even.
fn round(v: Floats) -> Ints {
    _mm512_cvtps_epi32(v)
}

/// Four vectors plus `addend`, saturated to unsigned bytes. `from_vector` puts those in order.
fn narrow([a, b, c, d]: [Ints; 4], addend: i16) -> Ints {
    let halves = |a, b| _mm512_adds_epi16(_mm512_packs_epi32(a, b), _mm512_set1_epi16(addend));
    _mm512_packus_epi16(halves(a, b), halves(c, d))
}

/// Each byte within `low..=high`, and then with the bits of `flip` flipped. Each word repeats one byte.
fn limit(bytes: Ints, [low, high, flip]: [i32; 3]) -> Ints {
    _mm512_xor_si512(_mm512_min_epu8(_mm512_max_epu8(bytes, splat(low)), splat(high)), splat(flip))
}

/// The bytes of `narrow`, from those of its vector `first` on.
fn from_vector(bytes: Ints, first: i32) -> Ints {
    let order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    _mm512_permutexvar_epi32(add(order, splat(first)), bytes)
}

/// Four vectors of bytes as four of words, whose word `i` has byte `i` of each.
fn quads_of([a, b, c, d]: [Ints; 4]) -> [Ints; 4] {
    // Unpacking works within each 16 bytes, so the words are first dealt out to those.
    let order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    let deal = |v| _mm512_permutexvar_epi32(order, v);
    let (a, b, c, d) = (deal(a), deal(b), deal(c), deal(d));
    let (low, high) = ([_mm512_unpacklo_epi8(a, b), _mm512_unpacklo_epi8(c, d)], [_mm512_unpackhi_epi8(a, b), _mm512_unpackhi_epi8(c, d)]);
    [_mm512_unpacklo_epi16(low[0], low[1]), _mm512_unpackhi_epi16(low[0], low[1]), _mm512_unpacklo_epi16(high[0], high[1]), _mm512_unpackhi_epi16(high[0], high[1])]
}
