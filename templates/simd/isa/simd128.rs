use core::arch::wasm32::*;

type Ints = v128;

type Floats = v128;

fn splat(x: i32) -> Ints {
    i32x4_splat(x)
}

fn splat_float(x: f32) -> Floats {
    f32x4_splat(x)
}

fn load(from: &[u32; 4]) -> Ints {
    // SAFETY: the array is as long as a vector.
    unsafe { v128_load(from.as_ptr().cast()) }
}

fn load_8_bytes(from: &[u16; 4]) -> Ints {
    // SAFETY: the array has eight bytes.
    unsafe { v128_load64_zero(from.as_ptr().cast()) }
}

fn load_f32(from: &[u32; 4]) -> Floats {
    load(from)
}

/// The `f16` in the high half of each lane, whose low half is zero.
fn high_f16(v: Ints) -> Floats {
    let magnitude = and(v, splat(0x7fff_0000));
    // The greatest exponent stays the greatest, and scaling puts the others right.
    let normal = mul_floats(add(right::<3>(magnitude), splat(224 << 23)), splat_float(f32::from_bits(15 << 23)));
    let subnormal = mul_floats(float(magnitude), splat_float(f32::from_bits((127 - 40) << 23)));
    or(v128_bitselect(normal, subnormal, i32x4_gt(magnitude, splat(0x03ff_0000))), v128_xor(v, magnitude))
}

fn load_f16(from: &[u16; 4]) -> Floats {
    high_f16(load_bf16(from))
}

fn load_bf16(from: &[u16; 4]) -> Floats {
    left::<16>(u32x4_extend_low_u16x8(load_8_bytes(from)))
}

fn load_e4m3(from: &[u8; 4]) -> Floats {
    // As `f16`, the same bits are a 256th of the value.
    mul_floats(high_f16(and(left::<23>(load_i8(from)), splat(!0x4000_0000))), splat_float(256.0))
}

fn load_u8(from: &[u8; 4]) -> Ints {
    u32x4_extend_low_u16x8(u16x8_extend_low_u8x16(splat(i32::from_le_bytes(*from))))
}

fn load_i8(from: &[u8; 4]) -> Ints {
    i32x4_extend_low_i16x8(i16x8_extend_low_i8x16(splat(i32::from_le_bytes(*from))))
}

fn load_u8_pairs(from: &[u16; 4]) -> Ints {
    u16x8_extend_low_u8x16(load_8_bytes(from))
}

fn load_i8_pairs(from: &[u16; 4]) -> Ints {
    i16x8_extend_low_i8x16(load_8_bytes(from))
}

fn prefetch(_: *const u8) {}

fn left<const BITS: u32>(v: Ints) -> Ints {
    i32x4_shl(v, BITS)
}

fn right<const BITS: u32>(v: Ints) -> Ints {
    u32x4_shr(v, BITS)
}

fn right_by(v: Ints, bits: usize) -> Ints {
    u32x4_shr(v, bits as u32)
}

/// Keeps the same bits of every byte.
fn mask(v: Ints, bits: u8) -> Ints {
    and(v, u8x16_splat(bits))
}

fn and(a: Ints, b: Ints) -> Ints {
    v128_and(a, b)
}

fn or(a: Ints, b: Ints) -> Ints {
    v128_or(a, b)
}

/// The `f16` in the low or the high half of each lane.
fn half_as_f16(v: Ints, index: usize) -> Floats {
    high_f16(left::<16>(right_by(v, 16 * index)))
}

/// One byte of each lane.
fn byte(v: Ints, index: usize) -> Ints {
    and(right_by(v, 8 * index), splat(0xff))
}

/// The bytes of `v` that those of `order`, which are below 16, index.
fn shuffle(v: Ints, order: Ints) -> Ints {
    i8x16_swizzle(v, order)
}

/// Replaces each byte with the entry that it indexes.
fn look_up<const ROWS: usize>(table: &[[u8; 16]; ROWS], codes: Ints) -> Ints {
    let mut found = splat(0);
    for (row, entries) in table.iter().enumerate() {
        // SAFETY: a row is as long as a vector.
        let entries = unsafe { v128_load(entries.as_ptr().cast()) };
        // The codes of other rows are out of range, for which a swizzle gives zero.
        let in_row = i8x16_sub(codes, u8x16_splat(16 * row as u8));
        found = or(found, if ROWS == 1 { shuffle(entries, codes) } else { i8x16_swizzle(entries, in_row) });
    }
    found
}

/// The float whose bits one byte of each lane indexes.
fn pick<const N: usize>(table: &[u32; N], quad: Ints, index: usize) -> Floats {
    if N > 16 {
        let codes = byte(quad, index);
        let entry = |code: u32| table[code as usize % N];
        return u32x4(entry(u32x4_extract_lane::<0>(codes)), entry(u32x4_extract_lane::<1>(codes)), entry(u32x4_extract_lane::<2>(codes)), entry(u32x4_extract_lane::<3>(codes)));
    }
    // Each byte of the floats is looked up for the whole quad at once, which its four calls share.
    let transposed = shuffle(quad, u8x16(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15));
    let plane = |byte: usize| look_up(&[core::array::from_fn(|code| table[code % N].to_le_bytes()[byte])], transposed);
    let pairs = |a, b| match index {
        ..2 => i8x16_shuffle::<0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23>(a, b),
        _ => i8x16_shuffle::<8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31>(a, b),
    };
    let (low, high) = (pairs(plane(0), plane(1)), pairs(plane(2), plane(3)));
    match index % 2 {
        0 => i16x8_shuffle::<0, 8, 1, 9, 2, 10, 3, 11>(low, high),
        _ => i16x8_shuffle::<4, 12, 5, 13, 6, 14, 7, 15>(low, high),
    }
}

/// Adds the products of four unsigned and four signed bytes to each lane.
fn dot(partial: Ints, codes: Ints, x: Ints) -> Ints {
    // A tile widens each operand once.
    let even = dot_pairs(partial, even_bytes(codes), i16x8_shr(i16x8_shl(x, 8), 8));
    dot_pairs(even, odd_bytes(codes), i16x8_shr(x, 8))
}

/// Adds the products of two pairs of `i16` to each lane.
fn dot_pairs(sum: Ints, a: Ints, b: Ints) -> Ints {
    add(sum, i32x4_dot_i16x8(a, b))
}

/// Bytes 0 and 2 of each lane, as a pair of `i16`.
fn even_bytes(v: Ints) -> Ints {
    and(v, splat(0x00ff_00ff))
}

/// Bytes 1 and 3 of each lane, as a pair of `i16`.
fn odd_bytes(v: Ints) -> Ints {
    u16x8_shr(v, 8)
}

/// The low half of each lane, twice.
fn in_both_halves(v: Ints) -> Ints {
    or(and(v, splat(0xffff)), left::<16>(v))
}

fn sub_pairs(a: Ints, b: Ints) -> Ints {
    i16x8_sub(a, b)
}

fn add(a: Ints, b: Ints) -> Ints {
    i32x4_add(a, b)
}

fn mul(a: Ints, b: Ints) -> Ints {
    i32x4_mul(a, b)
}

fn float(v: Ints) -> Floats {
    f32x4_convert_i32x4(v)
}

fn add_floats(a: Floats, b: Floats) -> Floats {
    f32x4_add(a, b)
}

fn sub_floats(a: Floats, b: Floats) -> Floats {
    f32x4_sub(a, b)
}

fn mul_floats(a: Floats, b: Floats) -> Floats {
    f32x4_mul(a, b)
}

/// Rounds twice, unless the build has relaxed SIMD and the engine fuses.
fn fma(a: Floats, b: Floats, c: Floats) -> Floats {
    #[cfg(target_feature = "relaxed-simd")]
    return f32x4_relaxed_madd(a, b, c);
    #[cfg(not(target_feature = "relaxed-simd"))]
    f32x4_add(f32x4_mul(a, b), c)
}

fn xor(a: Ints, b: Ints) -> Ints {
    v128_xor(a, b)
}

/// The sum of the four bytes of each lane.
fn byte_sum(v: Ints) -> Ints {
    u32x4_extadd_pairwise_u16x8(u16x8_extadd_pairwise_u8x16(v))
}

/// The `byte_sum` of each of four words, in one byte each. None is over 255.
fn byte_sums([a, b, c, d]: [Ints; 4]) -> Ints {
    or(or(byte_sum(a), left::<8>(byte_sum(b))), or(left::<16>(byte_sum(c)), left::<24>(byte_sum(d))))
}

/// Each byte as far from `middle` as it is: below it where the top bit of that byte of `signs` is set,
/// and else above.
fn with_signs(codes: Ints, middle: i8, signs: Ints) -> Ints {
    let middles = i8x16_splat(middle);
    let distances = i8x16_abs(i8x16_sub(codes, middles));
    v128_bitselect(i8x16_sub(middles, distances), i8x16_add(middles, distances), i8x16_shr(signs, 7))
}
