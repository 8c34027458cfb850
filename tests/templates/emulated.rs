// The AVX-VNNI and AVX-512 intrinsics that the templates use, in plain Rust after Intel's
// descriptions. It is pasted into generated code, where these names hide the real ones.

pub use core::arch::x86_64::*;
use core::array::from_fn;
use core::mem::transmute;

#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub struct __m512i([i32; 16]);

#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub struct __m512([f32; 16]);

fn cast<From: Copy, To: Copy>(from: From) -> To {
    assert_eq!(size_of::<From>(), size_of::<To>());
    unsafe { core::mem::transmute_copy(&from) }
}

fn ints(lane: impl Fn(usize) -> i32) -> __m512i { __m512i(from_fn(lane)) }
fn floats(lane: impl Fn(usize) -> f32) -> __m512 { __m512(from_fn(lane)) }
fn bytes(v: __m512i) -> [u8; 64] { cast(v) }

fn by_halves(a: __m512i, b: __m512i, op: fn(__m256i, __m256i) -> __m256i) -> __m512i {
    let [a, b]: [[__m256i; 2]; 2] = cast([a, b]);
    cast([op(a[0], b[0]), op(a[1], b[1])])
}

fn dpbusd(sum: i32, unsigned: i32, signed: i32) -> i32 {
    let products = unsigned.to_le_bytes().into_iter().zip(signed.to_le_bytes());
    products.fold(sum, |sum, (u, s)| sum.wrapping_add(u as i32 * s as i8 as i32))
}

fn dpwssds(sum: i32, a: i32, b: i32) -> i32 {
    let exact = sum as i64 + a as i16 as i64 * b as i16 as i64 + (a >> 16) as i64 * (b >> 16) as i64;
    exact.clamp(i32::MIN.into(), i32::MAX.into()) as i32
}

fn narrow(op: fn(i32, i32, i32) -> i32, operands: [__m256i; 3]) -> __m256i {
    let [sum, a, b]: [[i32; 8]; 3] = cast(operands);
    cast(from_fn::<i32, 8, _>(|i| op(sum[i], a[i], b[i])))
}

pub fn _mm256_dpbusd_avx_epi32(s: __m256i, a: __m256i, b: __m256i) -> __m256i { narrow(dpbusd, [s, a, b]) }
pub fn _mm256_dpwssds_avx_epi32(s: __m256i, a: __m256i, b: __m256i) -> __m256i { narrow(dpwssds, [s, a, b]) }
pub fn _mm512_dpbusd_epi32(s: __m512i, a: __m512i, b: __m512i) -> __m512i { ints(|i| dpbusd(s.0[i], a.0[i], b.0[i])) }
pub fn _mm512_dpwssds_epi32(s: __m512i, a: __m512i, b: __m512i) -> __m512i { ints(|i| dpwssds(s.0[i], a.0[i], b.0[i])) }

pub fn _mm512_set1_epi8(x: i8) -> __m512i { cast([x; 64]) }
pub fn _mm512_set1_epi32(x: i32) -> __m512i { ints(|_| x) }
pub fn _mm512_set1_ps(x: f32) -> __m512 { floats(|_| x) }
pub fn _mm512_setr4_epi32(a: i32, b: i32, c: i32, d: i32) -> __m512i { cast([[a, b, c, d]; 4]) }
pub fn _mm512_broadcast_i32x4(v: __m128i) -> __m512i { cast([v; 4]) }
pub unsafe fn _mm512_loadu_si512(from: *const __m512i) -> __m512i { unsafe { from.read_unaligned() } }
pub unsafe fn _mm512_i32gather_ps<const SCALE: i32>(offsets: __m512i, base: *const f32) -> __m512 {
    floats(|i| unsafe { *base.byte_offset((offsets.0[i] * SCALE) as isize) })
}

pub fn _mm512_castsi512_ps(v: __m512i) -> __m512 { cast(v) }
pub fn _mm512_cvtepi32_ps(v: __m512i) -> __m512 { floats(|i| v.0[i] as f32) }
pub fn _mm512_cvtepu8_epi32(v: __m128i) -> __m512i { cast(cast::<_, [u8; 16]>(v).map(i32::from)) }
pub fn _mm512_cvtepi8_epi32(v: __m128i) -> __m512i { cast(cast::<_, [i8; 16]>(v).map(i32::from)) }
pub fn _mm512_cvtepu16_epi32(v: __m256i) -> __m512i { cast(cast::<_, [u16; 16]>(v).map(i32::from)) }
pub fn _mm512_cvtepu8_epi16(v: __m256i) -> __m512i { cast(cast::<_, [u8; 32]>(v).map(i16::from)) }
pub fn _mm512_cvtepi8_epi16(v: __m256i) -> __m512i { cast(cast::<_, [i8; 32]>(v).map(i16::from)) }
pub fn _mm512_cvtepi32_epi16(v: __m512i) -> __m256i { cast(v.0.map(|lane| lane as i16)) }
pub fn _mm512_cvtph_ps(v: __m256i) -> __m512 {
    unsafe { cast(transmute::<_, [__m128i; 2]>(v).map(|half| _mm256_cvtph_ps(half))) }
}

pub fn _mm512_slli_epi32<const BITS: u32>(v: __m512i) -> __m512i { ints(|i| v.0[i] << BITS) }
pub fn _mm512_srli_epi32<const BITS: u32>(v: __m512i) -> __m512i { ints(|i| (v.0[i] as u32 >> BITS) as i32) }
pub fn _mm512_srlv_epi32(v: __m512i, by: __m512i) -> __m512i { ints(|i| (v.0[i] as u32).unbounded_shr(by.0[i] as u32) as i32) }
pub fn _mm512_and_si512(a: __m512i, b: __m512i) -> __m512i { ints(|i| a.0[i] & b.0[i]) }
pub fn _mm512_or_si512(a: __m512i, b: __m512i) -> __m512i { ints(|i| a.0[i] | b.0[i]) }
pub fn _mm512_xor_si512(a: __m512i, b: __m512i) -> __m512i { ints(|i| a.0[i] ^ b.0[i]) }
pub fn _mm512_add_epi32(a: __m512i, b: __m512i) -> __m512i { ints(|i| a.0[i].wrapping_add(b.0[i])) }
pub fn _mm512_mullo_epi32(a: __m512i, b: __m512i) -> __m512i { ints(|i| a.0[i].wrapping_mul(b.0[i])) }
pub fn _mm512_srli_epi16<const BITS: u32>(v: __m512i) -> __m512i { cast(cast::<_, [u16; 32]>(v).map(|half| half >> BITS)) }
pub fn _mm512_slli_epi16<const BITS: u32>(v: __m512i) -> __m512i { cast(cast::<_, [u16; 32]>(v).map(|half| half << BITS)) }
pub fn _mm512_srai_epi16<const BITS: u32>(v: __m512i) -> __m512i { cast(cast::<_, [i16; 32]>(v).map(|half| half >> BITS)) }
pub fn _mm512_srai_epi32<const BITS: u32>(v: __m512i) -> __m512i { ints(|i| v.0[i] >> BITS) }
pub fn _mm512_add_epi16(a: __m512i, b: __m512i) -> __m512i { by_halves(a, b, |a, b| unsafe { _mm256_add_epi16(a, b) }) }
pub fn _mm512_mullo_epi16(a: __m512i, b: __m512i) -> __m512i { by_halves(a, b, |a, b| unsafe { _mm256_mullo_epi16(a, b) }) }
pub fn _mm512_madd_epi16(a: __m512i, b: __m512i) -> __m512i { by_halves(a, b, |a, b| unsafe { _mm256_madd_epi16(a, b) }) }
pub fn _mm512_maddubs_epi16(a: __m512i, b: __m512i) -> __m512i { by_halves(a, b, |a, b| unsafe { _mm256_maddubs_epi16(a, b) }) }
pub fn _mm512_packus_epi16(a: __m512i, b: __m512i) -> __m512i { by_halves(a, b, |a, b| unsafe { _mm256_packus_epi16(a, b) }) }
pub fn _mm512_add_epi8(a: __m512i, b: __m512i) -> __m512i { by_halves(a, b, |a, b| unsafe { _mm256_add_epi8(a, b) }) }
pub fn _mm512_abs_epi8(v: __m512i) -> __m512i { cast(bytes(v).map(|byte| (byte as i8).wrapping_abs())) }
pub fn _mm512_movepi8_mask(v: __m512i) -> u64 { _mm512_test_epi8_mask(v, _mm512_set1_epi8(i8::MIN)) }
pub fn _mm512_mask_sub_epi8(others: __m512i, mask: u64, a: __m512i, b: __m512i) -> __m512i {
    _mm512_mask_blend_epi8(mask, others, _mm512_sub_epi8(a, b))
}
pub fn _mm512_sub_epi16(a: __m512i, b: __m512i) -> __m512i {
    let [a, b]: [[i16; 32]; 2] = cast([a, b]);
    cast(from_fn::<i16, 32, _>(|i| a[i].wrapping_sub(b[i])))
}
pub fn _mm512_sub_epi8(a: __m512i, b: __m512i) -> __m512i {
    let (a, b) = (bytes(a), bytes(b));
    cast(from_fn::<u8, 64, _>(|i| a[i].wrapping_sub(b[i])))
}
pub fn _mm512_adds_epu8(a: __m512i, b: __m512i) -> __m512i {
    let (a, b) = (bytes(a), bytes(b));
    cast(from_fn::<u8, 64, _>(|i| a[i].saturating_add(b[i])))
}
pub fn _mm512_shuffle_epi8(v: __m512i, order: __m512i) -> __m512i {
    let (v, order) = (bytes(v), bytes(order));
    cast(from_fn::<u8, 64, _>(|i| if order[i] >= 0x80 { 0 } else { v[i / 16 * 16 + order[i] as usize % 16] }))
}

pub fn _mm512_permutex2var_ps(a: __m512, order: __m512i, b: __m512) -> __m512 { floats(|i| [a, b][order.0[i] as usize / 16 % 2].0[order.0[i] as usize % 16]) }
pub fn _mm512_add_ps(a: __m512, b: __m512) -> __m512 { floats(|i| a.0[i] + b.0[i]) }
pub fn _mm512_sub_ps(a: __m512, b: __m512) -> __m512 { floats(|i| a.0[i] - b.0[i]) }
pub fn _mm512_mul_ps(a: __m512, b: __m512) -> __m512 { floats(|i| a.0[i] * b.0[i]) }
pub fn _mm512_fmadd_ps(a: __m512, b: __m512, c: __m512) -> __m512 { floats(|i| a.0[i].mul_add(b.0[i], c.0[i])) }

pub fn _mm512_set1_epi64(x: i64) -> __m512i { cast([x; 8]) }
pub fn _mm512_setr_epi32(a: i32, b: i32, c: i32, d: i32, e: i32, f: i32, g: i32, h: i32, i: i32, j: i32, k: i32, l: i32, m: i32, n: i32, o: i32, p: i32) -> __m512i {
    __m512i([a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p])
}
pub fn _mm512_castsi256_si512(low: __m256i) -> __m512i { cast([low; 2]) }
pub fn _mm512_inserti64x4<const HALF: usize>(v: __m512i, half: __m256i) -> __m512i {
    let mut halves: [__m256i; 2] = cast(v);
    halves[HALF] = half;
    cast(halves)
}
pub fn _mm512_test_epi8_mask(a: __m512i, b: __m512i) -> u64 {
    bytes(_mm512_and_si512(a, b)).iter().rfold(0, |mask, byte| mask << 1 | u64::from(*byte != 0))
}
pub fn _mm512_mask_blend_epi8(mask: u64, a: __m512i, b: __m512i) -> __m512i {
    let both = [bytes(a), bytes(b)];
    cast(from_fn::<u8, 64, _>(|i| both[(mask >> i & 1) as usize][i]))
}
pub fn _mm512_permutexvar_epi8(order: __m512i, v: __m512i) -> __m512i { _mm512_permutex2var_epi8(v, order, v) }
pub fn _mm512_permutex2var_epi8(a: __m512i, order: __m512i, b: __m512i) -> __m512i {
    let both: [u8; 128] = cast([a, b]);
    cast(bytes(order).map(|index| both[index as usize % 128]))
}
pub fn _mm512_multishift_epi64_epi8(offsets: __m512i, v: __m512i) -> __m512i {
    let (offsets, words) = (bytes(offsets), cast::<_, [u64; 8]>(v));
    cast(from_fn::<u8, 64, _>(|i| words[i / 8].rotate_right(offsets[i].into()) as u8))
}

pub unsafe fn _mm512_maskz_loadu_epi32(mask: u16, from: *const i32) -> __m512i {
    ints(|i| if mask >> i & 1 == 1 { unsafe { from.add(i).read_unaligned() } } else { 0 })
}
pub unsafe fn _mm512_mask_storeu_epi32(to: *mut i32, mask: u16, v: __m512i) {
    (0..16).filter(|i| mask >> i & 1 == 1).for_each(|i| unsafe { to.add(i).write_unaligned(v.0[i]) });
}
pub fn _mm512_set1_epi16(x: i16) -> __m512i { cast([x; 32]) }
pub fn _mm512_div_ps(a: __m512, b: __m512) -> __m512 { floats(|i| a.0[i] / b.0[i]) }
pub fn _mm512_cvtps_epi32(v: __m512) -> __m512i { cast(cast::<_, [__m256; 2]>(v).map(|half| unsafe { _mm256_cvtps_epi32(half) })) }
pub fn _mm512_permutexvar_epi32(order: __m512i, v: __m512i) -> __m512i { ints(|i| v.0[order.0[i] as usize % 16]) }
pub fn _mm512_packs_epi32(a: __m512i, b: __m512i) -> __m512i { by_halves(a, b, |a, b| unsafe { _mm256_packs_epi32(a, b) }) }
pub fn _mm512_adds_epi16(a: __m512i, b: __m512i) -> __m512i { by_halves(a, b, |a, b| unsafe { _mm256_adds_epi16(a, b) }) }
pub fn _mm512_max_epu8(a: __m512i, b: __m512i) -> __m512i { by_halves(a, b, |a, b| unsafe { _mm256_max_epu8(a, b) }) }
pub fn _mm512_min_epu8(a: __m512i, b: __m512i) -> __m512i { by_halves(a, b, |a, b| unsafe { _mm256_min_epu8(a, b) }) }
pub fn _mm512_unpacklo_epi8(a: __m512i, b: __m512i) -> __m512i { by_halves(a, b, |a, b| unsafe { _mm256_unpacklo_epi8(a, b) }) }
pub fn _mm512_unpackhi_epi8(a: __m512i, b: __m512i) -> __m512i { by_halves(a, b, |a, b| unsafe { _mm256_unpackhi_epi8(a, b) }) }
pub fn _mm512_unpacklo_epi16(a: __m512i, b: __m512i) -> __m512i { by_halves(a, b, |a, b| unsafe { _mm256_unpacklo_epi16(a, b) }) }
pub fn _mm512_unpackhi_epi16(a: __m512i, b: __m512i) -> __m512i { by_halves(a, b, |a, b| unsafe { _mm256_unpackhi_epi16(a, b) }) }
pub fn _mm512_castps_si512(v: __m512) -> __m512i { cast(v) }
