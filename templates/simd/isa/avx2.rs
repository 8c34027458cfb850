use core::arch::x86_64::*;

type Ints = __m256i;

type Floats = __m256;

fn splat(x: i32) -> Ints {
    _mm256_set1_epi32(x)
}

fn splat_float(x: f32) -> Floats {
    _mm256_set1_ps(x)
}

fn load(from: &[u32; 8]) -> Ints {
    // SAFETY: the array is as long as a vector.
    unsafe { _mm256_loadu_si256(from.as_ptr().cast()) }
}

fn load_16_bytes<T, const N: usize>(from: &[T; N]) -> __m128i {
    const { assert!(size_of::<[T; N]>() == 16) };
    // SAFETY: the size was just checked, and callers pass integers.
    unsafe { _mm_loadu_si128(from.as_ptr().cast()) }
}

fn load_f32(from: &[u32; 8]) -> Floats {
    _mm256_castsi256_ps(load(from))
}

fn load_f16(from: &[u16; 8]) -> Floats {
    _mm256_cvtph_ps(load_16_bytes(from))
}

fn load_bf16(from: &[u16; 8]) -> Floats {
    _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(load_16_bytes(from))))
}

fn load_e4m3(from: &[u8; 8]) -> Floats {
    mul_floats(_mm256_cvtph_ps(e4m3_as_f16(_mm_cvtsi64_si128(i64::from_le_bytes(*from)))), splat_float(256.0))
}

/// A 256th of each of the low eight bytes.
fn e4m3_as_f16(bytes: __m128i) -> __m128i {
    _mm_and_si128(_mm_slli_epi16::<7>(_mm_cvtepi8_epi16(bytes)), _mm_set1_epi16(!0x4000))
}

fn load_u8(from: &[u8; 8]) -> Ints {
    _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(i64::from_le_bytes(*from)))
}

fn load_i8(from: &[u8; 8]) -> Ints {
    _mm256_cvtepi8_epi32(_mm_cvtsi64_si128(i64::from_le_bytes(*from)))
}

fn load_u8_pairs(from: &[u16; 8]) -> Ints {
    _mm256_cvtepu8_epi16(load_16_bytes(from))
}

fn load_i8_pairs(from: &[u16; 8]) -> Ints {
    _mm256_cvtepi8_epi16(load_16_bytes(from))
}

/// Factors of narrow partial sums: each stands in both halves of its lane.
fn load_u8_factors(from: &[u8; 8]) -> Ints {
    let order = _mm256_setr_epi8(
        0, -1, 0, -1, 1, -1, 1, -1, 2, -1, 2, -1, 3, -1, 3, -1,
        4, -1, 4, -1, 5, -1, 5, -1, 6, -1, 6, -1, 7, -1, 7, -1,
    );
    _mm256_shuffle_epi8(_mm256_set1_epi64x(i64::from_le_bytes(*from)), order)
}

/// Factors of narrow partial sums: each stands in both halves of its lane.
fn load_i8_factors(from: &[u8; 8]) -> Ints {
    _mm256_srai_epi16::<8>(_mm256_slli_epi16::<8>(load_u8_factors(from)))
}

fn factor_values(factors: Ints) -> Ints {
    _mm256_srai_epi32::<16>(factors)
}

fn unit_factors() -> Ints {
    _mm256_set1_epi16(1)
}

/// The same reference, through which the compiler loads again rather than spill what it loaded.
fn afresh<T>(reference: &T) -> &T {
    let mut pointer = core::ptr::from_ref(reference);
    // SAFETY: the assembly is only a comment, so the pointer is still the reference.
    unsafe {
        core::arch::asm!("/* {0} */", inout(reg) pointer, options(readonly, nostack, preserves_flags));
        &*pointer
    }
}

/// Makes LLVM align the caller's stack frame. Otherwise it spills vectors across cache lines and
/// pages, and a tile's speed depends on where the stack happens to start.
fn align_stack() {
    let vector = core::mem::MaybeUninit::<Ints>::uninit();
    // SAFETY: the assembly is only a comment.
    unsafe { core::arch::asm!("/* {0} */", in(reg) vector.as_ptr(), options(readonly, nostack, preserves_flags)) };
}

fn prefetch(at: *const u8) {
    _mm_prefetch::<_MM_HINT_T0>(at.cast());
}

fn left<const BITS: i32>(v: Ints) -> Ints {
    _mm256_slli_epi32::<BITS>(v)
}

fn right<const BITS: i32>(v: Ints) -> Ints {
    _mm256_srli_epi32::<BITS>(v)
}

fn right_by(v: Ints, bits: usize) -> Ints {
    _mm256_srlv_epi32(v, splat(bits as i32))
}

/// Keeps the same bits of every byte.
fn mask(v: Ints, bits: u8) -> Ints {
    _mm256_and_si256(v, _mm256_set1_epi8(bits as i8))
}

fn and(a: Ints, b: Ints) -> Ints {
    _mm256_and_si256(a, b)
}

fn or(a: Ints, b: Ints) -> Ints {
    _mm256_or_si256(a, b)
}

/// The `f16` in the low or the high half of each lane.
fn half_as_f16(v: Ints, index: usize) -> Floats {
    let order = _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
    let sorted = _mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_shuffle_epi8(v, order));
    _mm256_cvtph_ps(if index == 0 { _mm256_castsi256_si128(sorted) } else { _mm256_extracti128_si256::<1>(sorted) })
}

/// One byte of each lane.
fn byte(v: Ints, index: usize) -> Ints {
    let lanes = _mm256_setr_epi32(0, 4, 8, 12, 0, 4, 8, 12);
    _mm256_shuffle_epi8(v, or(lanes, splat(index as i32 - 256)))
}

/// Replaces each byte with the entry that it indexes.
fn look_up<const ROWS: usize>(table: &[[u8; 16]; ROWS], codes: Ints) -> Ints {
    let entries = |row: usize| _mm256_broadcastsi128_si256(load_16_bytes(&table[row]));
    let mut found = splat(0);
    for row in 0..ROWS {
        // A shuffle gives zero for an index whose top bit is set. Up to eight rows, that hides the codes
        // of earlier rows, and each row corrects the one before. Otherwise it hides all other rows.
        let (entries, indices) = match (ROWS, row) {
            (..=8, 0) => (entries(0), codes),
            (..=8, _) => (_mm256_xor_si256(entries(row - 1), entries(row)), sub_bytes(codes, 16 * row as i32)),
            _ => (entries(row), _mm256_adds_epu8(_mm256_xor_si256(codes, _mm256_set1_epi8((16 * row) as i8)), _mm256_set1_epi8(0x70))),
        };
        found = _mm256_xor_si256(found, _mm256_shuffle_epi8(entries, indices));
    }
    found
}

/// The float whose bits one byte of each lane indexes.
fn pick<const N: usize>(table: &[u32; N], quad: Ints, index: usize) -> Floats {
    if N > 16 {
        // SAFETY: the mask keeps every index below `N`.
        return unsafe { _mm256_i32gather_ps::<4>(table.as_ptr().cast(), and(byte(quad, index), splat(N as i32 - 1))) };
    }
    // Each byte of the floats is looked up for the whole quad at once, which its four calls share.
    let transposed = |v: Ints| _mm256_shuffle_epi8(v, _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15)));
    let plane = |byte: usize| look_up(&[core::array::from_fn(|code| table[code % N].to_le_bytes()[byte])], transposed(quad));
    let pairs = |a, b| if index < 2 { _mm256_unpacklo_epi8(a, b) } else { _mm256_unpackhi_epi8(a, b) };
    let (low, high) = (pairs(plane(0), plane(1)), pairs(plane(2), plane(3)));
    _mm256_castsi256_ps(if index.is_multiple_of(2) { _mm256_unpacklo_epi16(low, high) } else { _mm256_unpackhi_epi16(low, high) })
}

/// Adds the products of four unsigned and four signed bytes to each lane's partial sum, in both
/// parts of a panel. It is two `i16`: one for the first two bytes, one for the last two.
fn dots(partials: [Ints; 2], codes: [Ints; 2], x: Ints) -> [Ints; 2] {
    // Zen 3 spreads two products and then two additions best over its pipes.
    let products = in_order(_mm256_maddubs_epi16(codes[0], x), _mm256_maddubs_epi16(codes[1], x));
    in_order(_mm256_add_epi16(partials[0], products[0]), _mm256_add_epi16(partials[1], products[1]))
}

/// The products of four signed bytes in each lane, summed in pairs as `i16`. No byte of `x` is -128.
fn signed_products(levels: Ints, x: Ints) -> Ints {
    _mm256_maddubs_epi16(_mm256_abs_epi8(levels), _mm256_sign_epi8(x, levels))
}

/// Subtracts each lane of `each` from the four bytes of that lane, and wraps.
fn sub_from_bytes(v: Ints, each: Ints) -> Ints {
    let order = _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 0, 0, 0, 4, 4, 4, 4, 8, 8, 8, 8, 12, 12, 12, 12));
    _mm256_sub_epi8(v, _mm256_shuffle_epi8(each, order))
}

/// The same values, computed here: LLVM would reorder a chain of additions, and spill the tile.
fn in_order(mut a: Ints, mut b: Ints) -> [Ints; 2] {
    // SAFETY: the assembly is only a comment.
    unsafe { core::arch::asm!("/* {0} {1} */", inout(ymm_reg) a, inout(ymm_reg) b, options(nomem, nostack, preserves_flags)) };
    [a, b]
}

/// The sum of the products of two pairs of `i16` in each lane.
fn times(a: Ints, b: Ints) -> Ints {
    _mm256_madd_epi16(a, b)
}

/// Adds the products of two pairs of `i16` to each lane.
fn dot_pairs(sum: Ints, a: Ints, b: Ints) -> Ints {
    add(sum, _mm256_madd_epi16(a, b))
}

/// `dot_pairs`, as one of many in a row.
fn chain_pairs(sum: Ints, a: Ints, b: Ints) -> Ints {
    let mut sum = dot_pairs(sum, a, b);
    // Stops LLVM from reordering the chain of additions, which spills the tile.
    // SAFETY: the assembly is only a comment.
    unsafe { core::arch::asm!("/* {0} */", inout(ymm_reg) sum, options(nomem, nostack, preserves_flags)) };
    sum
}

/// Bytes 0 and 2 of each lane, as a pair of `i16`.
fn even_bytes(v: Ints) -> Ints {
    _mm256_and_si256(v, splat(0x00ff_00ff))
}

/// Bytes 1 and 3 of each lane, as a pair of `i16`.
fn odd_bytes(v: Ints) -> Ints {
    _mm256_srli_epi16::<8>(v)
}

/// The low half of each lane, twice.
fn in_both_halves(v: Ints) -> Ints {
    or(_mm256_and_si256(v, splat(0xffff)), left::<16>(v))
}

fn mul_pairs(a: Ints, b: Ints) -> Ints {
    _mm256_mullo_epi16(a, b)
}

/// The second of `values` in the lanes that have this bit set, and the first in the others.
fn by_bit(bits: Ints, place: usize, values: [i32; 2]) -> Ints {
    let floats = |v: Ints| _mm256_castsi256_ps(v);
    let signs = _mm256_sllv_epi32(bits, splat(31 - place as i32));
    _mm256_castps_si256(_mm256_blendv_ps(floats(splat(values[0])), floats(splat(values[1])), floats(signs)))
}

fn add_pairs(a: Ints, b: Ints) -> Ints {
    _mm256_add_epi16(a, b)
}

fn sub(a: Ints, b: Ints) -> Ints {
    _mm256_sub_epi32(a, b)
}

fn sub_pairs(a: Ints, b: Ints) -> Ints {
    _mm256_sub_epi16(a, b)
}

/// Subtracts the same from every byte, and wraps.
fn sub_bytes(v: Ints, each: i32) -> Ints {
    _mm256_sub_epi8(v, _mm256_set1_epi8(each as i8))
}

fn add(a: Ints, b: Ints) -> Ints {
    _mm256_add_epi32(a, b)
}

fn mul(a: Ints, b: Ints) -> Ints {
    _mm256_mullo_epi32(a, b)
}

fn float(v: Ints) -> Floats {
    _mm256_cvtepi32_ps(v)
}

fn add_floats(a: Floats, b: Floats) -> Floats {
    _mm256_add_ps(a, b)
}

fn sub_floats(a: Floats, b: Floats) -> Floats {
    _mm256_sub_ps(a, b)
}

fn mul_floats(a: Floats, b: Floats) -> Floats {
    _mm256_mul_ps(a, b)
}

fn fma(a: Floats, b: Floats, c: Floats) -> Floats {
    _mm256_fmadd_ps(a, b, c)
}

fn xor(a: Ints, b: Ints) -> Ints {
    _mm256_xor_si256(a, b)
}

/// The sum of each two bytes, as an `i16`.
fn byte_pairs(v: Ints) -> Ints {
    _mm256_maddubs_epi16(v, _mm256_set1_epi8(1))
}

/// The sum of the four bytes of each lane.
fn byte_sum(v: Ints) -> Ints {
    _mm256_madd_epi16(byte_pairs(v), splat(0x0001_0001))
}

/// The `byte_sum` of each of four words, in one byte each. None is over 255.
fn byte_sums([a, b, c, d]: [Ints; 4]) -> Ints {
    let first = byte_pairs(_mm256_packus_epi16(byte_pairs(a), byte_pairs(b)));
    let last = byte_pairs(_mm256_packus_epi16(byte_pairs(c), byte_pairs(d)));
    // Packing leaves every 16 bytes word by word, and they are wanted lane by lane.
    let order = _mm256_setr_epi32(0x0c08_0400, 0x0d09_0501, 0x0e0a_0602, 0x0f0b_0703, 0x0c08_0400, 0x0d09_0501, 0x0e0a_0602, 0x0f0b_0703);
    _mm256_shuffle_epi8(_mm256_packus_epi16(first, last), order)
}

/// Each byte as far from `middle` as it is: below it where the top bit of that byte of `signs` is set,
/// and else above.
fn with_signs(codes: Ints, middle: i8, signs: Ints) -> Ints {
    let middles = _mm256_set1_epi8(middle);
    let distances = _mm256_abs_epi8(_mm256_sub_epi8(codes, middles));
    _mm256_add_epi8(middles, _mm256_sign_epi8(distances, or(signs, _mm256_set1_epi8(1))))
}
