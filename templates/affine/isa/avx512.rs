use core::arch::x86_64::*;

type Floats = __m512;

type Codes = __m512i;

fn each<A: Copy, B>(from: [A; PARTS], convert: impl Fn(A) -> B) -> [B; PARTS] {
    [convert(from[0]), convert(from[1])]
}

fn splat(x: Float) -> Floats {
    _mm512_set1_ps(x)
}

fn splat_code(x: i32) -> Codes {
    _mm512_set1_epi32(x)
}

fn add(a: Floats, b: Floats) -> Floats {
    _mm512_add_ps(a, b)
}

fn subtract(a: Floats, b: Floats) -> Floats {
    _mm512_sub_ps(a, b)
}

fn multiply(a: Floats, b: Floats) -> Floats {
    _mm512_mul_ps(a, b)
}

fn divide(a: Floats, b: Floats) -> Floats {
    _mm512_div_ps(a, b)
}

/// `before` for the elements of a step up to `count`, and `after` from there on.
fn switch_at(count: usize, part: usize, before: Floats, after: Floats) -> Floats {
    _mm512_mask_blend_ps((u64::MAX << count >> (part * LANES)) as u16, before, after)
}

fn round_even(v: Floats) -> Floats {
    _mm512_roundscale_ps::<{ _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC }>(v)
}

/// Adding a half would carry the float just below it up to 1.
fn round_away(v: Floats) -> Floats {
    let sign = _mm512_and_si512(_mm512_castps_si512(v), splat_code(i32::MIN));
    let almost_half = _mm512_or_si512(sign, _mm512_castps_si512(splat(0.5f32.next_down())));
    _mm512_roundscale_ps::<{ _MM_FROUND_TO_ZERO | _MM_FROUND_NO_EXC }>(add(v, _mm512_castsi512_ps(almost_half)))
}

fn clamp(v: Floats, job: &Job<Float>) -> Floats {
    _mm512_min_ps(_mm512_max_ps(v, splat(job.low)), splat(job.high))
}

fn is_nan(v: Floats) -> __mmask16 {
    _mm512_cmp_ps_mask::<_CMP_UNORD_Q>(v, v)
}

fn replace_nans(v: [Floats; PARTS], with: [Floats; PARTS]) -> [Floats; PARTS] {
    each([0, 1], |part| _mm512_mask_blend_ps(is_nan(v[part]), v[part], with[part]))
}

/// The limits may be no floats; `low` and `high` are the nearest within them.
fn to_32_bits(v: [Floats; PARTS], zeros: [Floats; PARTS], job: &Job<Float>) -> [Codes; PARTS] {
    each(replace_nans(v, zeros), |v| {
        let codes = _mm512_mask_cvttps_epu32(_mm512_cvttps_epi32(v), _mm512_cmplt_ps_mask(splat(0.0), v), v);
        let codes = _mm512_mask_set1_epi32(codes, _mm512_cmplt_ps_mask(v, splat(job.low)), job.limits[0] as i32);
        _mm512_mask_set1_epi32(codes, _mm512_cmplt_ps_mask(splat(job.high), v), job.limits[1] as i32)
    })
}

/// For limits that are floats.
fn clamped_codes(v: [Floats; PARTS], zeros: [Floats; PARTS], job: &Job<Float>) -> [Codes; PARTS] {
    each(replace_nans(v, zeros), |v| _mm512_cvttps_epi32(clamp(v, job)))
}

/// One half of each lane: 0 is the low one.
fn halves(v: [Codes; PARTS], half: i16) -> Codes {
    let evens: [i16; STEP] = core::array::from_fn(|index| 2 * index as i16 + half);
    // SAFETY: the array is as long as a vector.
    _mm512_permutex2var_epi16(v[0], unsafe { _mm512_loadu_si512(evens.as_ptr().cast()) }, v[1])
}

fn to_16_bits(v: [Floats; PARTS], zeros: [Floats; PARTS], job: &Job<Float>) -> Codes {
    halves(clamped_codes(v, zeros, job), 0)
}

/// Clamps after packing, when there is one vector.
fn to_8_bits(v: [Floats; PARTS], zeros: [Floats; PARTS], job: &Job<Float>) -> __m256i {
    let mixed = _mm512_packs_epi32(_mm512_cvttps_epi32(v[0]), _mm512_cvttps_epi32(v[1]));
    // NaN, and all that is no `i32`, has become the least integer.
    if _mm512_cmpeq_epi16_mask(mixed, _mm512_set1_epi16(i16::MIN)) != 0 {
        return _mm512_cvtepi16_epi8(to_16_bits(v, zeros, job));
    }
    let [low, high] = each(job.limits, |limit| _mm512_set1_epi16(limit as i16));
    let clamped = _mm512_min_epi16(_mm512_max_epi16(mixed, low), high);
    _mm256_permutevar8x32_epi32(_mm512_cvtepi16_epi8(clamped), _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7))
}

/// Adding a power of two whose last place is the FP8's makes the processor do the rounding.
fn to_fp8<const MANTISSA: i32, const BIAS: i32>(v: [Floats; PARTS], job: &Job<Float>) -> __m256i {
    let (least_normal, clamped) = ((128 - BIAS) << 23, each(v, |v| clamp(v, job)));
    let magnitudes = each(clamped, |v| {
        let exponent = _mm512_max_epi32(_mm512_and_si512(_mm512_castps_si512(v), splat_code(0x7f80_0000)), splat_code(least_normal));
        let power = _mm512_add_epi32(exponent, splat_code((23 - MANTISSA) << 23));
        let sum = _mm512_castps_si512(add(_mm512_abs_ps(v), _mm512_castsi512_ps(power)));
        // Only the low half is kept, in which the power has no bits.
        _mm512_add_epi32(sum, _mm512_srlv_epi32(exponent, splat_code(23 - MANTISSA)))
    });
    let excess = _mm512_set1_epi16((least_normal >> (23 - MANTISSA)) as i16);
    let signs = _mm512_srli_epi16::<8>(halves(each(clamped, |v| _mm512_castps_si512(v)), 1));
    let codes = _mm512_or_si512(_mm512_sub_epi16(halves(magnitudes, 0), excess), _mm512_and_si512(signs, _mm512_set1_epi16(0x80)));
    _mm256_mask_set1_epi8(_mm512_cvtepi16_epi8(codes), _mm512_kunpackw(is_nan(v[1]).into(), is_nan(v[0]).into()), 0x7f)
}

/// Moves each lane's field to the top of the lane. The first half of the lanes has those of `words[0]`.
fn fields_on_top(words: [u32; 2], bits: i32) -> Codes {
    let places = _mm512_setr_epi32(1, 2, 3, 4, 5, 6, 7, 8, 1, 2, 3, 4, 5, 6, 7, 8);
    let shifts = _mm512_sub_epi32(splat_code(32), _mm512_mullo_epi32(places, splat_code(bits)));
    _mm512_sllv_epi32(_mm512_mask_set1_epi32(splat_code(words[0] as i32), 0xff00, words[1] as i32), shifts)
}

fn unpack_u2(words: [[u16; 2]; PARTS]) -> [Floats; PARTS] {
    each(words, |words| _mm512_cvtepi32_ps(_mm512_srli_epi32::<30>(fields_on_top(each(words, u32::from), 2))))
}

fn unpack_i2(words: [[u16; 2]; PARTS]) -> [Floats; PARTS] {
    each(words, |words| _mm512_cvtepi32_ps(_mm512_srai_epi32::<30>(fields_on_top(each(words, u32::from), 2))))
}

fn unpack_u4(words: [[u32; 2]; PARTS]) -> [Floats; PARTS] {
    each(words, |words| _mm512_cvtepi32_ps(_mm512_srli_epi32::<28>(fields_on_top(words, 4))))
}

fn unpack_i4(words: [[u32; 2]; PARTS]) -> [Floats; PARTS] {
    each(words, |words| _mm512_cvtepi32_ps(_mm512_srai_epi32::<28>(fields_on_top(words, 4))))
}

fn unpack_u8(codes: [__m128i; PARTS]) -> [Floats; PARTS] {
    each(codes, |codes| _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(codes)))
}

fn unpack_i8(codes: [__m128i; PARTS]) -> [Floats; PARTS] {
    each(codes, |codes| _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(codes)))
}

fn unpack_u16(codes: [__m256i; PARTS]) -> [Floats; PARTS] {
    each(codes, |codes| _mm512_cvtepi32_ps(_mm512_cvtepu16_epi32(codes)))
}

fn unpack_i16(codes: [__m256i; PARTS]) -> [Floats; PARTS] {
    each(codes, |codes| _mm512_cvtepi32_ps(_mm512_cvtepi16_epi32(codes)))
}

fn unpack_u32(codes: [Codes; PARTS]) -> [Floats; PARTS] {
    each(codes, |codes| _mm512_cvtepu32_ps(codes))
}

fn unpack_i32(codes: [Codes; PARTS]) -> [Floats; PARTS] {
    each(codes, |codes| _mm512_cvtepi32_ps(codes))
}

/// Read as an `f16`, whose exponent has one more bit, the value is 256 times too small.
fn unpack_e4m3(codes: __m256i) -> [Floats; PARTS] {
    let spread = _mm512_andnot_si512(_mm512_set1_epi16(0x4000), _mm512_slli_epi16::<7>(_mm512_cvtepi8_epi16(codes)));
    // Only NaN's bits carry into that one, which then makes the `f16` a NaN too.
    let carry = _mm512_and_si512(_mm512_add_epi16(spread, _mm512_set1_epi16(0x80)), _mm512_set1_epi16(0x4000));
    let halves = _mm512_or_si512(spread, carry);
    each(load_f16([_mm512_castsi512_si256(halves), _mm512_extracti64x4_epi64::<1>(halves)]), |v| multiply(v, splat(256.0)))
}

fn unpack_e5m2(codes: [__m128i; PARTS]) -> [Floats; PARTS] {
    load_f16(each(codes, |codes| _mm256_slli_epi16::<8>(_mm256_cvtepu8_epi16(codes))))
}

fn load_f64(x: [[__m512d; 2]; PARTS]) -> [Floats; PARTS] {
    each(x, |x| {
        let [first, second] = each(x, |x| _mm256_castps_pd(_mm512_cvtpd_ps(x)));
        _mm512_castpd_ps(_mm512_insertf64x4::<1>(_mm512_castpd256_pd512(first), second))
    })
}

fn load_f32(x: [Floats; PARTS]) -> [Floats; PARTS] {
    x
}

fn load_f16(x: [__m256i; PARTS]) -> [Floats; PARTS] {
    each(x, |x| _mm512_cvtph_ps(x))
}

fn load_bf16(x: [__m256i; PARTS]) -> [Floats; PARTS] {
    each(x, |x| _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(x))))
}

fn to_f64(v: [Floats; PARTS]) -> [[__m512d; 2]; PARTS] {
    each(v, |v| {
        let second = _mm256_castpd_ps(_mm512_extractf64x4_pd::<1>(_mm512_castps_pd(v)));
        [_mm512_cvtps_pd(_mm512_castps512_ps256(v)), _mm512_cvtps_pd(second)]
    })
}

fn to_f32(v: [Floats; PARTS]) -> [Floats; PARTS] {
    v
}

fn to_f16(v: [Floats; PARTS]) -> [__m256i; PARTS] {
    each(v, |v| _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(v))
}

fn to_bf16(v: [Floats; PARTS]) -> [__m256i; PARTS] {
    let rounded = each(v, |v| {
        let bits = _mm512_castps_si512(v);
        let odd = _mm512_and_si512(_mm512_srli_epi32::<16>(bits), splat_code(1));
        _mm512_mask_set1_epi32(_mm512_add_epi32(bits, _mm512_add_epi32(odd, splat_code(0x7fff))), is_nan(v), -1)
    });
    let halves = halves(rounded, 1);
    [_mm512_castsi512_si256(halves), _mm512_extracti64x4_epi64::<1>(halves)]
}
