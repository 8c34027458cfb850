/// Up to 32 bytes, and zeros after them.
fn load_padded(bytes: &[u8]) -> __m256i {
    let mut padded = [0; 32];
    padded[..bytes.len()].copy_from_slice(bytes);
    // SAFETY: any bytes are a vector.
    unsafe { core::mem::transmute::<[u8; 32], __m256i>(padded) }
}

/// The `code_of` each value, up to 127.
fn byte_codes<const N: usize>(x: &[f32; N], divisor: f32, codes: &mut [u8; N]) {
    let ((whole, rest), (whole_codes, rest_codes)) = (x.as_chunks::<32>(), codes.as_chunks_mut::<32>());
    for (x, codes) in whole.iter().zip(whole_codes) {
        // SAFETY: `x` has eight floats from each `at` on.
        let eight = |at: usize| _mm256_cvtps_epi32(_mm256_div_ps(unsafe { _mm256_loadu_ps(x.as_ptr().add(at)) }, _mm256_set1_ps(divisor)));
        // Packing saturates, and works within each half of a vector.
        let bytes = _mm256_packs_epi16(_mm256_packs_epi32(eight(0), eight(8)), _mm256_packs_epi32(eight(16), eight(24)));
        let bytes = _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
        // SAFETY: the array is as long as a vector.
        unsafe { _mm256_storeu_si256(codes.as_mut_ptr().cast(), _mm256_max_epi8(bytes, _mm256_set1_epi8(-127))) };
    }
    for (x, code) in rest.iter().zip(rest_codes) {
        *code = code_of(*x, divisor, 127.0) as u8;
    }
}

/// The sums of the first two and of the last two codes of every quad. There are at most 256 codes.
fn half_sums(codes: &[u8]) -> [i32; 2] {
    let mut sums = _mm256_setzero_si256();
    for codes in codes.chunks(32) {
        sums = _mm256_add_epi16(sums, _mm256_maddubs_epi16(_mm256_set1_epi8(1), load_padded(codes)));
    }
    let four = _mm_add_epi16(_mm256_castsi256_si128(sums), _mm256_extracti128_si256::<1>(sums));
    let two = _mm_add_epi16(four, _mm_unpackhi_epi64(four, four));
    let both = _mm_cvtsi128_si32(_mm_add_epi16(two, _mm_srli_epi64::<32>(two)));
    [both << 16 >> 16, both >> 16]
}

/// Widens the even and the odd codes of each quad to a pair of `i16` each. Returns the sum of each even
/// code times the odd one after it.
fn spread_into_pairs(codes: &[u8], pairs: &mut [[i32; 2]]) -> i32 {
    let mut sums = _mm256_setzero_si256();
    for (codes, pairs) in codes.chunks(32).zip(pairs.chunks_mut(8)) {
        // Unpacking works within each half of a vector.
        let bytes = _mm256_permute4x64_epi64::<0b11_01_10_00>(load_padded(codes));
        let (even, odd) = (_mm256_srai_epi16::<8>(_mm256_slli_epi16::<8>(bytes)), _mm256_srai_epi16::<8>(bytes));
        sums = _mm256_add_epi32(sums, _mm256_madd_epi16(even, odd));
        // SAFETY: any vectors are integers.
        let spread = unsafe { core::mem::transmute::<[__m256i; 2], [[i32; 2]; 8]>([_mm256_unpacklo_epi32(even, odd), _mm256_unpackhi_epi32(even, odd)]) };
        pairs.copy_from_slice(&spread[..pairs.len()]);
    }
    sum_of_lanes(sums)
}

/// The sum of each even byte times the byte after it, wrapping.
fn neighbour_products(bytes: &[u8]) -> i32 {
    let products = |bytes| _mm256_madd_epi16(_mm256_and_si256(bytes, _mm256_set1_epi16(0xff)), _mm256_srli_epi16::<8>(bytes));
    let (whole, rest) = bytes.as_chunks::<32>();
    let mut sums = products(load_padded(rest));
    for bytes in whole {
        sums = _mm256_add_epi32(sums, products(load_padded(bytes)));
    }
    sum_of_lanes(sums)
}

fn sum_of_lanes(sums: __m256i) -> i32 {
    let four = _mm_add_epi32(_mm256_castsi256_si128(sums), _mm256_extracti128_si256::<1>(sums));
    let two = _mm_add_epi32(four, _mm_unpackhi_epi64(four, four));
    _mm_cvtsi128_si32(_mm_add_epi32(two, _mm_srli_epi64::<32>(two)))
}
