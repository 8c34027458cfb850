use core::arch::x86_64::*;

type Floats = __m256;

type Codes = __m256i;

fn splat(x: Float) -> Floats {
    _mm256_set1_ps(x)
}

fn splat_code(x: i32) -> Codes {
    _mm256_set1_epi32(x)
}

fn add(a: Floats, b: Floats) -> Floats {
    _mm256_add_ps(a, b)
}

fn subtract(a: Floats, b: Floats) -> Floats {
    _mm256_sub_ps(a, b)
}

fn multiply(a: Floats, b: Floats) -> Floats {
    _mm256_mul_ps(a, b)
}

fn divide(a: Floats, b: Floats) -> Floats {
    _mm256_div_ps(a, b)
}

/// `before` for the elements of a step up to `count`, and `after` from there on.
fn switch_at(count: usize, part: usize, before: Floats, after: Floats) -> Floats {
    let elements = _mm256_add_epi32(_mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7), splat_code((part * LANES) as i32));
    _mm256_blendv_ps(after, before, _mm256_castsi256_ps(_mm256_sub_epi32(elements, splat_code(count as i32))))
}

fn round_even(v: Floats) -> Floats {
    _mm256_round_ps::<{ _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC }>(v)
}

/// Adding a half would carry the float just below it up to 1.
fn round_away(v: Floats) -> Floats {
    let almost_half = _mm256_or_ps(_mm256_and_ps(v, splat(-0.0)), splat(0.5f32.next_down()));
    _mm256_round_ps::<{ _MM_FROUND_TO_ZERO | _MM_FROUND_NO_EXC }>(add(v, almost_half))
}

fn clamp(v: Floats, job: &Job<Float>) -> Floats {
    _mm256_min_ps(_mm256_max_ps(v, splat(job.low)), splat(job.high))
}

fn is_nan(v: Floats) -> Floats {
    _mm256_cmp_ps::<_CMP_UNORD_Q>(v, v)
}

fn has_nan(v: [Floats; PARTS]) -> bool {
    let pairs = [_mm256_cmp_ps::<_CMP_UNORD_Q>(v[0], v[1]), _mm256_cmp_ps::<_CMP_UNORD_Q>(v[2], v[3])];
    _mm256_movemask_ps(_mm256_or_ps(pairs[0], pairs[1])) != 0
}

fn replace_nan(v: Floats, with: Floats) -> Floats {
    _mm256_blendv_ps(v, with, is_nan(v))
}

fn replace_codes(codes: Codes, with: i32, mask: Floats) -> Codes {
    _mm256_blendv_epi8(codes, splat_code(with), _mm256_castps_si256(mask))
}

/// The limits may be no floats; `low` and `high` are the nearest within them.
fn to_32_bits(v: [Floats; PARTS], zeros: [Floats; PARTS], job: &Job<Float>) -> [Codes; PARTS] {
    let mut out = [splat_code(0); PARTS];
    for part in 0..PARTS {
        let v = replace_nan(v[part], zeros[part]);
        let wraps = _mm256_cmp_ps::<_CMP_GE_OQ>(v, splat(2147483648.0));
        let codes = _mm256_cvttps_epi32(subtract(v, _mm256_and_ps(wraps, splat(4294967296.0))));
        let codes = replace_codes(codes, job.limits[0] as i32, _mm256_cmp_ps::<_CMP_LT_OQ>(v, splat(job.low)));
        out[part] = replace_codes(codes, job.limits[1] as i32, _mm256_cmp_ps::<_CMP_GT_OQ>(v, splat(job.high)));
    }
    out
}

fn to_16_bits(v: [Floats; PARTS], zeros: [Floats; PARTS], job: &Job<Float>) -> [Codes; 2] {
    let mut codes = [splat_code(0); PARTS];
    for part in 0..PARTS {
        let clamped = clamp(replace_nan(v[part], zeros[part]), job);
        codes[part] = _mm256_and_si256(_mm256_cvttps_epi32(clamped), splat_code(0xffff));
    }
    unsigned_halves(codes)
}

fn unsigned_halves(v: [Codes; PARTS]) -> [Codes; 2] {
    let [first, second] = [_mm256_packus_epi32(v[0], v[1]), _mm256_packus_epi32(v[2], v[3])];
    [_mm256_permute4x64_epi64::<0b11_01_10_00>(first), _mm256_permute4x64_epi64::<0b11_01_10_00>(second)]
}

/// Saturates to `i16`. Packing works on each half of a vector, so the order is mixed.
fn mixed_halves(v: [Codes; PARTS]) -> [Codes; 2] {
    [_mm256_packs_epi32(v[0], v[1]), _mm256_packs_epi32(v[2], v[3])]
}

/// Orders the bytes that were packed from `mixed_halves`.
fn unmix(bytes: Codes) -> Codes {
    _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7))
}

/// Clamps after packing, when there are fewer vectors.
fn to_8_bits(v: [Floats; PARTS], zeros: [Floats; PARTS], job: &Job<Float>) -> Codes {
    let mut codes = [splat_code(0); PARTS];
    for part in 0..PARTS {
        codes[part] = _mm256_cvttps_epi32(v[part]);
    }
    let [mut first, mut second] = mixed_halves(codes);
    // NaN, and all that is no `i32`, has become the least integer.
    if _mm256_movemask_epi8(_mm256_cmpeq_epi16(_mm256_min_epi16(first, second), _mm256_set1_epi16(i16::MIN))) != 0 {
        for part in 0..PARTS {
            codes[part] = _mm256_cvttps_epi32(clamp(replace_nan(v[part], zeros[part]), job));
        }
        [first, second] = mixed_halves(codes);
    }
    let [low, high] = job.limits;
    let lows = _mm256_set1_epi16(low as i16);
    let above_low = _mm256_packus_epi16(_mm256_subs_epi16(first, lows), _mm256_subs_epi16(second, lows));
    unmix(_mm256_add_epi8(_mm256_min_epu8(above_low, _mm256_set1_epi8((high - low) as i8)), _mm256_set1_epi8(low as i8)))
}

/// Clamps only if it must.
fn to_fp8<const MANTISSA: i32, const BIAS: i32>(v: [Floats; PARTS], job: &Job<Float>) -> Codes {
    let mut peak = splat_code(0);
    for part in 0..PARTS {
        peak = _mm256_max_epu32(peak, _mm256_castps_si256(_mm256_andnot_ps(splat(-0.0), v[part])));
    }
    // As integers, NaN is the greatest, and a negative bound is below all.
    let bound = splat_code(job.high.min(-job.low).to_bits() as i32);
    if _mm256_movemask_epi8(_mm256_cmpgt_epi32(bound, peak)) == -1 {
        return round_to_fp8::<MANTISSA, BIAS>(v);
    }
    let (mut clamped, mut nans) = (v, [splat_code(0); PARTS]);
    for part in 0..PARTS {
        (clamped[part], nans[part]) = (clamp(v[part], job), _mm256_castps_si256(is_nan(v[part])));
    }
    let [first, second] = mixed_halves(nans);
    _mm256_blendv_epi8(round_to_fp8::<MANTISSA, BIAS>(clamped), _mm256_set1_epi8(0x7f), unmix(_mm256_packs_epi16(first, second)))
}

/// Adding a power of two whose last place is the FP8's makes the processor do the rounding.
fn round_to_fp8<const MANTISSA: i32, const BIAS: i32>(v: [Floats; PARTS]) -> Codes {
    let least_normal = (128 - BIAS) << 23;
    let (mut codes, mut signs) = ([splat_code(0); PARTS], [splat_code(0); PARTS]);
    for part in 0..PARTS {
        signs[part] = _mm256_castps_si256(v[part]);
        let exponent = _mm256_max_epi32(_mm256_and_si256(signs[part], splat_code(0x7f80_0000)), splat_code(least_normal));
        let power = _mm256_add_epi32(exponent, splat_code((23 - MANTISSA) << 23));
        let sum = _mm256_castps_si256(add(_mm256_andnot_ps(splat(-0.0), v[part]), _mm256_castsi256_ps(power)));
        codes[part] = _mm256_add_epi32(_mm256_sub_epi32(sum, power), _mm256_srlv_epi32(exponent, splat_code(23 - MANTISSA)));
    }
    let (codes, signs) = (mixed_halves(codes), mixed_halves(signs));
    let excess = _mm256_set1_epi16((least_normal >> (23 - MANTISSA)) as i16);
    let magnitudes = _mm256_packs_epi16(_mm256_sub_epi16(codes[0], excess), _mm256_sub_epi16(codes[1], excess));
    unmix(_mm256_or_si256(magnitudes, _mm256_and_si256(_mm256_packs_epi16(signs[0], signs[1]), _mm256_set1_epi8(i8::MIN))))
}

/// Moves each lane's field of `word` to the top of the lane.
fn fields_on_top(word: u32, bits: i32) -> Codes {
    let top = |lane: i32| 32 - bits * (lane + 1);
    let shifts = _mm256_setr_epi32(top(0), top(1), top(2), top(3), top(4), top(5), top(6), top(7));
    _mm256_sllv_epi32(splat_code(word as i32), shifts)
}

fn unpack_u2(words: [u16; PARTS]) -> [Floats; PARTS] {
    let mut v = [splat(0.0); PARTS];
    for part in 0..PARTS {
        v[part] = _mm256_cvtepi32_ps(_mm256_srli_epi32::<30>(fields_on_top(words[part].into(), 2)));
    }
    v
}

fn unpack_i2(words: [u16; PARTS]) -> [Floats; PARTS] {
    let mut v = [splat(0.0); PARTS];
    for part in 0..PARTS {
        v[part] = _mm256_cvtepi32_ps(_mm256_srai_epi32::<30>(fields_on_top(words[part].into(), 2)));
    }
    v
}

fn unpack_u4(words: [u32; PARTS]) -> [Floats; PARTS] {
    let mut v = [splat(0.0); PARTS];
    for part in 0..PARTS {
        v[part] = _mm256_cvtepi32_ps(_mm256_srli_epi32::<28>(fields_on_top(words[part], 4)));
    }
    v
}

fn unpack_i4(words: [u32; PARTS]) -> [Floats; PARTS] {
    let mut v = [splat(0.0); PARTS];
    for part in 0..PARTS {
        v[part] = _mm256_cvtepi32_ps(_mm256_srai_epi32::<28>(fields_on_top(words[part], 4)));
    }
    v
}

fn unpack_u8(codes: [i64; PARTS]) -> [Floats; PARTS] {
    let mut v = [splat(0.0); PARTS];
    for part in 0..PARTS {
        v[part] = _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(codes[part])));
    }
    v
}

fn unpack_i8(codes: [i64; PARTS]) -> [Floats; PARTS] {
    let mut v = [splat(0.0); PARTS];
    for part in 0..PARTS {
        v[part] = _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(codes[part])));
    }
    v
}

fn unpack_u16(codes: [__m128i; PARTS]) -> [Floats; PARTS] {
    let mut v = [splat(0.0); PARTS];
    for part in 0..PARTS {
        v[part] = _mm256_cvtepi32_ps(_mm256_cvtepu16_epi32(codes[part]));
    }
    v
}

fn unpack_i16(codes: [__m128i; PARTS]) -> [Floats; PARTS] {
    let mut v = [splat(0.0); PARTS];
    for part in 0..PARTS {
        v[part] = _mm256_cvtepi32_ps(_mm256_cvtepi16_epi32(codes[part]));
    }
    v
}

fn unpack_u32(codes: [Codes; PARTS]) -> [Floats; PARTS] {
    let mut v = [splat(0.0); PARTS];
    for part in 0..PARTS {
        let upper = _mm256_cvtepi32_ps(_mm256_srli_epi32::<16>(codes[part]));
        let lower = _mm256_cvtepi32_ps(_mm256_and_si256(codes[part], splat_code(0xffff)));
        v[part] = add(multiply(upper, splat(65536.0)), lower);
    }
    v
}

fn unpack_i32(codes: [Codes; PARTS]) -> [Floats; PARTS] {
    let mut v = [splat(0.0); PARTS];
    for part in 0..PARTS {
        v[part] = _mm256_cvtepi32_ps(codes[part]);
    }
    v
}

/// Read as an `f16`, whose exponent has one more bit, the value is 256 times too small.
fn unpack_e4m3(codes: [__m128i; 2]) -> [Floats; PARTS] {
    let mut v = [splat(0.0); PARTS];
    for pair in 0..2 {
        let spread = _mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(codes[pair]));
        // Only NaN's bits carry into that one, which then makes the `f16` a NaN too.
        let spread = _mm256_andnot_si256(_mm256_set1_epi16(0x4000), spread);
        let carry = _mm256_and_si256(_mm256_add_epi16(spread, _mm256_set1_epi16(0x80)), _mm256_set1_epi16(0x4000));
        let halves = _mm256_or_si256(spread, carry);
        v[2 * pair] = multiply(_mm256_cvtph_ps(_mm256_castsi256_si128(halves)), splat(256.0));
        v[2 * pair + 1] = multiply(_mm256_cvtph_ps(_mm256_extracti128_si256::<1>(halves)), splat(256.0));
    }
    v
}

fn unpack_e5m2(codes: [i64; PARTS]) -> [Floats; PARTS] {
    let mut v = [splat(0.0); PARTS];
    for part in 0..PARTS {
        v[part] = _mm256_cvtph_ps(_mm_unpacklo_epi8(_mm_setzero_si128(), _mm_cvtsi64_si128(codes[part])));
    }
    v
}

fn load_f64(x: [[__m256d; 2]; PARTS]) -> [Floats; PARTS] {
    let mut v = [splat(0.0); PARTS];
    for part in 0..PARTS {
        v[part] = _mm256_setr_m128(_mm256_cvtpd_ps(x[part][0]), _mm256_cvtpd_ps(x[part][1]));
    }
    v
}

fn load_f32(x: [Floats; PARTS]) -> [Floats; PARTS] {
    x
}

fn load_f16(x: [__m128i; PARTS]) -> [Floats; PARTS] {
    let mut v = [splat(0.0); PARTS];
    for part in 0..PARTS {
        v[part] = _mm256_cvtph_ps(x[part]);
    }
    v
}

fn load_bf16(x: [Codes; 2]) -> [Floats; PARTS] {
    let mut v = [splat(0.0); PARTS];
    for pair in 0..2 {
        let (zeros, mixed) = (splat_code(0), _mm256_permute4x64_epi64::<0b11_01_10_00>(x[pair]));
        v[2 * pair] = _mm256_castsi256_ps(_mm256_unpacklo_epi16(zeros, mixed));
        v[2 * pair + 1] = _mm256_castsi256_ps(_mm256_unpackhi_epi16(zeros, mixed));
    }
    v
}

fn to_f64(v: [Floats; PARTS]) -> [[__m256d; 2]; PARTS] {
    let mut out = [[_mm256_setzero_pd(); 2]; PARTS];
    for part in 0..PARTS {
        out[part][0] = _mm256_cvtps_pd(_mm256_castps256_ps128(v[part]));
        out[part][1] = _mm256_cvtps_pd(_mm256_extractf128_ps::<1>(v[part]));
    }
    out
}

fn to_f32(v: [Floats; PARTS]) -> [Floats; PARTS] {
    v
}

fn to_f16(v: [Floats; PARTS]) -> [__m128i; PARTS] {
    let mut out = [_mm_setzero_si128(); PARTS];
    for part in 0..PARTS {
        out[part] = _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(v[part]);
    }
    out
}

fn to_bf16(v: [Floats; PARTS]) -> [Codes; 2] {
    let mut halves = [splat_code(0); PARTS];
    for part in 0..PARTS {
        let bits = _mm256_castps_si256(v[part]);
        let odd = _mm256_and_si256(_mm256_srli_epi32::<16>(bits), splat_code(1));
        halves[part] = _mm256_srli_epi32::<16>(_mm256_add_epi32(bits, _mm256_add_epi32(odd, splat_code(0x7fff))));
    }
    if has_nan(v) {
        for part in 0..PARTS {
            halves[part] = replace_codes(halves[part], 0xffff, is_nan(v[part]));
        }
    }
    unsigned_halves(halves)
}
