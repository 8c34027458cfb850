type Ints = [i32; LANES];

type Floats = [f32; LANES];

fn lanes<T: Copy + Default>(value: impl Fn(usize) -> T) -> [T; LANES] {
    let mut all = [T::default(); LANES];
    for (lane, one) in all.iter_mut().enumerate() {
        *one = value(lane);
    }
    all
}

fn splat(x: i32) -> Ints {
    [x; LANES]
}

fn splat_float(x: f32) -> Floats {
    [x; LANES]
}

fn load(from: &[u32; LANES]) -> Ints {
    lanes(|i| from[i] as i32)
}

fn load_f32(from: &[u32; LANES]) -> Floats {
    lanes(|i| f32::from_bits(from[i]))
}

#[inline(never)]
fn load_f16(from: &[u16; LANES]) -> Floats {
    lanes(|i| {
        let (sign, rest) = (u32::from(from[i] & 0x8000) << 16, u32::from(from[i] & 0x7fff));
        let magnitude = match rest {
            ..0x400 => (rest as f32 / 16_777_216.0).to_bits(),
            0x400..0x7c00 => (rest << 13) + (112 << 23),
            _ => rest << 13 | 0x7f80_0000,
        };
        f32::from_bits(sign | magnitude)
    })
}

fn load_bf16(from: &[u16; LANES]) -> Floats {
    lanes(|i| f32::from_bits(u32::from(from[i]) << 16))
}

#[inline(never)]
fn load_e4m3(from: &[u8; LANES]) -> Floats {
    // As `f16`, the same bits are a 256th of the value.
    let half = |byte: u16| (byte & 0x80) << 8 | (byte & 0x7f) << 7;
    mul_floats(load_f16(&lanes(|i| half(from[i].into()))), splat_float(256.0))
}

fn load_u8(from: &[u8; LANES]) -> Ints {
    lanes(|i| i32::from(from[i]))
}

fn load_i8(from: &[u8; LANES]) -> Ints {
    lanes(|i| i32::from(from[i] as i8))
}

fn load_u8_pairs(from: &[u16; LANES]) -> Ints {
    lanes(|i| i32::from(from[i] & 0xff) | i32::from(from[i] >> 8) << 16)
}

fn load_i8_pairs(from: &[u16; LANES]) -> Ints {
    lanes(|i| i32::from(from[i] as i8) & 0xffff | i32::from((from[i] >> 8) as i8) << 16)
}

fn prefetch(_: *const u8) {}

fn left<const BITS: u32>(v: Ints) -> Ints {
    lanes(|i| v[i] << BITS)
}

fn right<const BITS: u32>(v: Ints) -> Ints {
    lanes(|i| (v[i] as u32 >> BITS) as i32)
}

fn right_by(v: Ints, bits: usize) -> Ints {
    lanes(|i| (v[i] as u32 >> bits) as i32)
}

/// Keeps the same bits of every byte.
fn mask(v: Ints, bits: u8) -> Ints {
    lanes(|i| v[i] & i32::from_le_bytes([bits; 4]))
}

fn and(a: Ints, b: Ints) -> Ints {
    lanes(|i| a[i] & b[i])
}

fn or(a: Ints, b: Ints) -> Ints {
    lanes(|i| a[i] | b[i])
}

/// The `f16` in the low or the high half of each lane.
fn half_as_f16(v: Ints, index: usize) -> Floats {
    load_f16(&lanes(|i| (v[i] >> (16 * index)) as u16))
}

/// One byte of each lane.
fn byte(v: Ints, index: usize) -> Ints {
    lanes(|i| v[i] >> (8 * index) & 0xff)
}

/// Replaces each byte with the entry that it indexes.
#[inline(never)]
fn look_up<const ROWS: usize>(table: &[[u8; 16]; ROWS], codes: Ints) -> Ints {
    let entry = |code: u8| table[usize::from(code) / 16 % ROWS][usize::from(code) % 16];
    lanes(|i| i32::from_le_bytes(codes[i].to_le_bytes().map(entry)))
}

/// The float whose bits one byte of each lane indexes.
fn pick<const N: usize>(table: &[u32; N], quad: Ints, index: usize) -> Floats {
    let codes = byte(quad, index);
    lanes(|i| f32::from_bits(table[codes[i] as usize % N]))
}

/// Adds the products of four unsigned and four signed bytes to each lane.
#[inline(never)]
fn dot(partial: Ints, codes: Ints, x: Ints) -> Ints {
    // `x` is the same in every lane.
    let x = x[0].to_le_bytes().map(|byte| i32::from(byte as i8));
    lanes(|i| {
        let product = |byte: usize| (codes[i] >> (8 * byte) & 0xff) * x[byte];
        partial[i].wrapping_add(product(0) + product(1) + product(2) + product(3))
    })
}

/// Adds the products of two pairs of `i16` to each lane.
#[inline(never)]
fn dot_pairs(sum: Ints, a: Ints, b: Ints) -> Ints {
    lanes(|i| sum[i].wrapping_add(i32::from(a[i] as i16) * i32::from(b[i] as i16) + (a[i] >> 16) * (b[i] >> 16)))
}

/// Bytes 0 and 2 of each lane, as a pair of `i16`.
fn even_bytes(v: Ints) -> Ints {
    lanes(|i| v[i] & 0x00ff_00ff)
}

/// Bytes 1 and 3 of each lane, as a pair of `i16`.
fn odd_bytes(v: Ints) -> Ints {
    lanes(|i| v[i] >> 8 & 0x00ff_00ff)
}

/// The low half of each lane, twice.
fn in_both_halves(v: Ints) -> Ints {
    lanes(|i| v[i] & 0xffff | v[i] << 16)
}

fn sub_pairs(a: Ints, b: Ints) -> Ints {
    lanes(|i| a[i].wrapping_sub(b[i]) & 0xffff | ((a[i] >> 16) - (b[i] >> 16)) << 16)
}

fn add(a: Ints, b: Ints) -> Ints {
    lanes(|i| a[i].wrapping_add(b[i]))
}

#[inline(never)]
fn mul(a: Ints, b: Ints) -> Ints {
    lanes(|i| a[i].wrapping_mul(b[i]))
}

fn float(v: Ints) -> Floats {
    lanes(|i| v[i] as f32)
}

fn add_floats(a: Floats, b: Floats) -> Floats {
    lanes(|i| a[i] + b[i])
}

fn sub_floats(a: Floats, b: Floats) -> Floats {
    lanes(|i| a[i] - b[i])
}

fn mul_floats(a: Floats, b: Floats) -> Floats {
    lanes(|i| a[i] * b[i])
}

#[inline(never)]
fn fma(a: Floats, b: Floats, c: Floats) -> Floats {
    lanes(|i| scalar_fma(a[i], b[i], c[i]))
}

/// WebAssembly rounds twice, unless the build has relaxed SIMD and the engine fuses.
fn scalar_fma(a: f32, b: f32, c: f32) -> f32 {
    #[cfg(target_feature = "relaxed-simd")]
    return {
        use core::arch::wasm32::{f32x4_extract_lane, f32x4_relaxed_madd, f32x4_splat};
        f32x4_extract_lane::<0>(f32x4_relaxed_madd(f32x4_splat(a), f32x4_splat(b), f32x4_splat(c)))
    };
    // MinGW's `fmaf` rounds wrongly. A sum in `f64` that is rounded to odd can be rounded again.
    #[cfg(all(windows, target_env = "gnu"))]
    {
        let (product, c) = (f64::from(a) * f64::from(b), f64::from(c));
        let sum = product + c;
        let error = (product - (sum - (sum - product))) + (c - (sum - product));
        if error.abs() > 0.0 {
            let toward_zero = sum.to_bits() - u64::from((error < 0.0) != (sum < 0.0));
            return f64::from_bits(toward_zero | 1) as f32;
        }
        return sum as f32;
    }
    #[cfg(not(any(target_feature = "relaxed-simd", all(windows, target_env = "gnu"))))]
    if cfg!(target_arch = "wasm32") { a * b + c } else { a.mul_add(b, c) }
}

fn xor(a: Ints, b: Ints) -> Ints {
    lanes(|i| a[i] ^ b[i])
}

/// The sum of the four bytes of each lane.
#[inline(never)]
fn byte_sum(v: Ints) -> Ints {
    let pairs = add(even_bytes(v), odd_bytes(v));
    lanes(|i| (pairs[i] & 0xffff) + (pairs[i] >> 16))
}

/// The `byte_sum` of each of four words, in one byte each. None is over 255.
fn byte_sums([a, b, c, d]: [Ints; 4]) -> Ints {
    or(or(byte_sum(a), left::<8>(byte_sum(b))), or(left::<16>(byte_sum(c)), left::<24>(byte_sum(d))))
}

/// Each byte as far from `middle` as it is: below it where the top bit of that byte of `signs` is set,
/// and else above.
#[inline(never)]
fn with_signs(codes: Ints, middle: i8, signs: Ints) -> Ints {
    lanes(|i| {
        let (mut bytes, middle) = (codes[i].to_le_bytes(), middle as u8);
        for (code, sign) in bytes.iter_mut().zip(signs[i].to_le_bytes()) {
            *code = if sign < 128 { middle + code.abs_diff(middle) } else { middle - code.abs_diff(middle) };
        }
        i32::from_le_bytes(bytes)
    })
}
