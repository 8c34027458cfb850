fn pack_4(bytes: __m256i) -> __m128i {
    let pairs = _mm256_maddubs_epi16(_mm256_and_si256(bytes, _mm256_set1_epi8(15)), _mm256_set1_epi16(0x1001));
    _mm_packus_epi16(_mm256_castsi256_si128(pairs), _mm256_extracti128_si256::<1>(pairs))
}

fn pack_2(bytes: __m256i) -> i64 {
    let pairs = _mm256_maddubs_epi16(_mm256_and_si256(bytes, _mm256_set1_epi8(3)), _mm256_set1_epi16(0x0401));
    let quads = _mm256_madd_epi16(pairs, _mm256_set1_epi32(0x0010_0001));
    let quads = _mm_packus_epi32(_mm256_castsi256_si128(quads), _mm256_extracti128_si256::<1>(quads));
    _mm_cvtsi128_si64(_mm_packus_epi16(quads, quads))
}
