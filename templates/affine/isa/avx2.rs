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

fn round_even(v: Floats) -> Floats {
    _mm256_round_ps::<{ _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC }>(v)
}

/// Adding a half would carry the float just below it up to 1.
fn round_away(v: Floats) -> Floats {
    let almost_half = _mm256_or_ps(_mm256_and_ps(v, splat(-0.0)), splat(0.5f32.next_down()));
    _mm256_round_ps::<{ _MM_FROUND_TO_ZERO | _MM_FROUND_NO_EXC }>(add(v, almost_half))
}

fn clamp(v: Floats, low: Floats, high: Floats) -> Floats {
    _mm256_min_ps(_mm256_max_ps(v, low), high)
}

fn is_nan(v: Floats) -> Floats {
    _mm256_cmp_ps::<_CMP_UNORD_Q>(v, v)
}

fn replace_nan(v: Floats, with: Floats) -> Floats {
    _mm256_blendv_ps(v, with, is_nan(v))
}

fn replace_codes(codes: Codes, with: i32, mask: Floats) -> Codes {
    _mm256_blendv_epi8(codes, splat_code(with), _mm256_castps_si256(mask))
}

fn to_code(v: Floats) -> Codes {
    _mm256_cvttps_epi32(v)
}

/// The limits of 32-bit codes may be no floats; `low` and `high` are the nearest within them.
fn to_wide_code(v: Floats, low: Floats, high: Floats, limits: [i64; 2]) -> Codes {
    let wraps = _mm256_cmp_ps::<_CMP_GE_OQ>(v, splat(2147483648.0));
    let codes = to_code(subtract(v, _mm256_and_ps(wraps, splat(4294967296.0))));
    let codes = replace_codes(codes, limits[0] as i32, _mm256_cmp_ps::<_CMP_LT_OQ>(v, low));
    replace_codes(codes, limits[1] as i32, _mm256_cmp_ps::<_CMP_GT_OQ>(v, high))
}

/// Adding a power of two whose last place is the FP8's makes the processor do the rounding.
fn to_fp8<const MANTISSA: i32, const BIAS: i32>(v: Floats, unclamped: Floats) -> Codes {
    let magnitude = _mm256_andnot_ps(splat(-0.0), v);
    let least_normal = splat_code((128 - BIAS) << 23);
    let exponent = _mm256_castps_si256(_mm256_and_ps(v, splat(f32::INFINITY)));
    let exponent = _mm256_max_epi32(exponent, least_normal);
    let power = _mm256_add_epi32(exponent, splat_code((23 - MANTISSA) << 23));
    let sum = _mm256_castps_si256(add(magnitude, _mm256_castsi256_ps(power)));
    let binades = _mm256_srlv_epi32(_mm256_sub_epi32(exponent, least_normal), splat_code(23 - MANTISSA));
    let codes = _mm256_add_epi32(_mm256_sub_epi32(sum, power), binades);
    let sign = _mm256_srli_epi32::<24>(_mm256_castps_si256(_mm256_and_ps(v, splat(-0.0))));
    replace_codes(_mm256_or_si256(codes, sign), 0x7f, is_nan(unclamped))
}

fn pack_32(codes: [Codes; PARTS]) -> [Codes; PARTS] {
    codes
}

fn pack_16(codes: [Codes; PARTS]) -> [Codes; 2] {
    [low_halves(codes[0], codes[1]), low_halves(codes[2], codes[3])]
}

fn low_halves(a: Codes, b: Codes) -> Codes {
    let mask = splat_code(0xffff);
    let halves = _mm256_packus_epi32(_mm256_and_si256(a, mask), _mm256_and_si256(b, mask));
    _mm256_permute4x64_epi64::<0b11_01_10_00>(halves)
}

fn pack_8(codes: [Codes; PARTS]) -> Codes {
    let mask = _mm256_set1_epi16(0xff);
    let first = _mm256_and_si256(_mm256_packs_epi32(codes[0], codes[1]), mask);
    let second = _mm256_and_si256(_mm256_packs_epi32(codes[2], codes[3]), mask);
    _mm256_permutevar8x32_epi32(_mm256_packus_epi16(first, second), _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7))
}

fn pack_4(codes: [Codes; PARTS]) -> __m128i {
    let nibbles = _mm256_and_si256(pack_8(codes), _mm256_set1_epi8(15));
    let pairs = _mm256_maddubs_epi16(nibbles, _mm256_set1_epi16(0x1001));
    _mm_packus_epi16(_mm256_castsi256_si128(pairs), _mm256_extracti128_si256::<1>(pairs))
}

fn pack_2(codes: [Codes; PARTS]) -> i64 {
    let fields = _mm256_and_si256(pack_8(codes), _mm256_set1_epi8(3));
    let pairs = _mm256_maddubs_epi16(fields, _mm256_set1_epi16(0x0401));
    let quads = _mm256_madd_epi16(pairs, splat_code(0x0010_0001));
    let quads = _mm_packus_epi32(_mm256_castsi256_si128(quads), _mm256_extracti128_si256::<1>(quads));
    _mm_cvtsi128_si64(_mm_packus_epi16(quads, quads))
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
fn unpack_e4m3(codes: [i64; PARTS]) -> [Floats; PARTS] {
    let mut v = [splat(0.0); PARTS];
    for part in 0..PARTS {
        let spread = _mm_slli_epi16::<7>(_mm_cvtepi8_epi16(_mm_cvtsi64_si128(codes[part])));
        let is_nan = _mm_cmpeq_epi16(_mm_and_si128(spread, _mm_set1_epi16(0x3f80)), _mm_set1_epi16(0x3f80));
        let half = _mm_or_si128(_mm_andnot_si128(_mm_set1_epi16(0x4000), spread), is_nan);
        v[part] = multiply(_mm256_cvtph_ps(half), splat(256.0));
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

fn load_bf16(x: [__m128i; PARTS]) -> [Floats; PARTS] {
    let mut v = [splat(0.0); PARTS];
    for part in 0..PARTS {
        v[part] = _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(x[part])));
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

fn to_bf16(v: [Floats; PARTS]) -> [__m128i; PARTS] {
    let mut out = [_mm_setzero_si128(); PARTS];
    for part in 0..PARTS {
        let bits = _mm256_castps_si256(v[part]);
        let odd = _mm256_and_si256(_mm256_srli_epi32::<16>(bits), splat_code(1));
        let rounded = _mm256_add_epi32(bits, _mm256_add_epi32(odd, splat_code(0x7fff)));
        let halves = _mm256_srai_epi32::<16>(_mm256_or_si256(rounded, _mm256_castps_si256(is_nan(v[part]))));
        out[part] = _mm_packs_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256::<1>(halves));
    }
    out
}
