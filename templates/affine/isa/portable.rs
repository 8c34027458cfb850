type Floats = Float;

fn splat(x: Float) -> Floats {
    x
}

/// Unlike `array::map`, this is always inlined, and so vectorized.
fn each<A: Copy, B: Copy + Default>(from: [A; PARTS], convert: impl Fn(A) -> B) -> [B; PARTS] {
    let mut out = [B::default(); PARTS];
    for part in 0..PARTS {
        out[part] = convert(from[part]);
    }
    out
}

fn add(a: Floats, b: Floats) -> Floats {
    a + b
}

fn subtract(a: Floats, b: Floats) -> Floats {
    a - b
}

fn multiply(a: Floats, b: Floats) -> Floats {
    a * b
}

fn divide(a: Floats, b: Floats) -> Floats {
    a / b
}

/// `before` for the elements of a step up to `count`, and `after` from there on.
fn switch_at(count: usize, part: usize, before: Floats, after: Floats) -> Floats {
    if (part as i32) < count as i32 { before } else { after }
}

fn round_even(v: Floats) -> Floats {
    v.round_ties_even()
}

fn round_away(v: Floats) -> Floats {
    v.round()
}

fn clamp(v: Floats, job: &Job<Float>) -> Floats {
    let v = if v > job.low { v } else { job.low };
    if v < job.high { v } else { job.high }
}

fn replace_nans(mut v: [Floats; PARTS], with: [Floats; PARTS]) -> [Floats; PARTS] {
    for part in 0..PARTS {
        v[part] = if v[part].is_nan() { with[part] } else { v[part] };
    }
    v
}

/// The sum has the integer in its lowest bits. A cast would saturate, and not be vectorized.
fn low_bits(v: Floats) -> u16 {
    (v + (3u64 << (Float::MANTISSA_DIGITS - 2)) as Float).to_bits() as u16
}

fn to_8_bits(v: [Floats; PARTS], zeros: [Floats; PARTS], job: &Job<Float>) -> [u8; PARTS] {
    each(replace_nans(v, zeros), |v| low_bits(clamp(v, job)) as u8)
}

fn to_16_bits(v: [Floats; PARTS], zeros: [Floats; PARTS], job: &Job<Float>) -> [u16; PARTS] {
    each(replace_nans(v, zeros), |v| low_bits(clamp(v, job)))
}

/// The limits may be no `f32`.
fn to_32_bits(v: [Floats; PARTS], zeros: [Floats; PARTS], job: &Job<Float>) -> [u32; PARTS] {
    let (low, high) = (job.limits[0] as f64, job.limits[1] as f64);
    each(replace_nans(v, zeros), |v| ((v as f64).max(low).min(high) + (3u64 << 51) as f64).to_bits() as u32)
}

/// Adding a power of two whose last place is the small float's makes the processor do the rounding.
fn round_magnitude<const MANTISSA: u32, const BIAS: u32>(magnitude: f32) -> u32 {
    let least_normal = (128 - BIAS) << 23;
    let exponent = (magnitude.to_bits() & 0x7f80_0000).max(least_normal);
    let power = exponent + ((23 - MANTISSA) << 23);
    (magnitude + f32::from_bits(power)).to_bits() - power + ((exponent - least_normal) >> (23 - MANTISSA))
}

fn to_fp8<const MANTISSA: u32, const BIAS: u32>(v: [Floats; PARTS], job: &Job<Float>) -> [u8; PARTS] {
    each(v, |v| {
        let clamped = clamp(v, job) as f32;
        let code = round_magnitude::<MANTISSA, BIAS>(clamped.abs()) | clamped.to_bits() >> 31 << 7;
        if v.is_nan() { 0x7f } else { code as u8 }
    })
}

fn from_half(bits: u16) -> Float {
    let magnitude = u32::from(bits & 0x7fff);
    let rebias = if magnitude < 0x7c00 { 112 << 23 } else { 224 << 23 };
    let subnormal = (magnitude as i32 as f32 / 16777216.0).to_bits();
    let widened = if magnitude < 0x400 { subnormal } else { (magnitude << 13) + rebias };
    f32::from_bits(widened | u32::from(bits >> 15) << 31) as Float
}

fn to_half(v: f32) -> u16 {
    let magnitude = round_magnitude::<10, 15>(v.abs().min(65536.0));
    if v.is_nan() { 0x7fff } else { (magnitude | v.to_bits() >> 31 << 15) as u16 }
}

fn pack_fields<const BITS: usize, const BYTES: usize>(codes: [u8; PARTS]) -> [u8; BYTES] {
    let mut bytes = [0; BYTES];
    for part in 0..PARTS {
        bytes[part * BITS / 8] |= (codes[part] & ((1 << BITS) - 1)) << (part * BITS % 8);
    }
    bytes
}

/// Moves each field to the top of a byte.
fn fields_on_top<const BITS: usize, const BYTES: usize>(bytes: [u8; BYTES]) -> [u8; PARTS] {
    let mut fields = [0; PARTS];
    for part in 0..PARTS {
        fields[part] = bytes[part * BITS / 8] << (8 - BITS - part * BITS % 8);
    }
    fields
}

fn pack_4(codes: [u8; PARTS]) -> [u8; PARTS / 2] {
    pack_fields::<4, _>(codes)
}

fn pack_2(codes: [u8; PARTS]) -> [u8; PARTS / 4] {
    pack_fields::<2, _>(codes)
}

fn unpack_u2(bytes: [u8; PARTS / 4]) -> [Floats; PARTS] {
    each(fields_on_top::<2, _>(bytes), |field| (field >> 6) as Float)
}

fn unpack_i2(bytes: [u8; PARTS / 4]) -> [Floats; PARTS] {
    each(fields_on_top::<2, _>(bytes), |field| (field as i8 >> 6) as Float)
}

fn unpack_u4(bytes: [u8; PARTS / 2]) -> [Floats; PARTS] {
    each(fields_on_top::<4, _>(bytes), |field| (field >> 4) as Float)
}

fn unpack_i4(bytes: [u8; PARTS / 2]) -> [Floats; PARTS] {
    each(fields_on_top::<4, _>(bytes), |field| (field as i8 >> 4) as Float)
}

fn unpack_u8(codes: [u8; PARTS]) -> [Floats; PARTS] {
    each(codes, |code| code as Float)
}

fn unpack_i8(codes: [i8; PARTS]) -> [Floats; PARTS] {
    each(codes, |code| code as Float)
}

fn unpack_u16(codes: [u16; PARTS]) -> [Floats; PARTS] {
    each(codes, |code| code as Float)
}

fn unpack_i16(codes: [i16; PARTS]) -> [Floats; PARTS] {
    each(codes, |code| code as Float)
}

fn unpack_u32(codes: [u32; PARTS]) -> [Floats; PARTS] {
    each(codes, |code| code as Float)
}

fn unpack_i32(codes: [i32; PARTS]) -> [Floats; PARTS] {
    each(codes, |code| code as Float)
}

/// Read as an `f16`, whose exponent has one more bit, the value is 256 times too small.
fn unpack_e4m3(codes: [i8; PARTS]) -> [Floats; PARTS] {
    each(codes, |code| from_half(if code & 0x7f == 0x7f { 0x7fff } else { (code as u16) << 7 & 0xbfff }) * 256.0)
}

fn unpack_e5m2(codes: [u8; PARTS]) -> [Floats; PARTS] {
    each(codes, |code| from_half(u16::from(code) << 8))
}

fn load_f64(x: [f64; PARTS]) -> [Floats; PARTS] {
    each(x, |x| x as Float)
}

fn load_f32(x: [f32; PARTS]) -> [Floats; PARTS] {
    each(x, |x| x as Float)
}

fn load_f16(x: [u16; PARTS]) -> [Floats; PARTS] {
    each(x, from_half)
}

fn load_bf16(x: [u16; PARTS]) -> [Floats; PARTS] {
    each(x, |x| f32::from_bits(u32::from(x) << 16) as Float)
}

fn to_f64(v: [Floats; PARTS]) -> [f64; PARTS] {
    each(v, |v| v as f64)
}

fn to_f32(v: [Floats; PARTS]) -> [f32; PARTS] {
    each(v, |v| v as f32)
}

fn to_f16(v: [Floats; PARTS]) -> [u16; PARTS] {
    each(v, |v| to_half(v as f32))
}

fn to_bf16(v: [Floats; PARTS]) -> [u16; PARTS] {
    each(v, |v| {
        let bits = (v as f32).to_bits();
        if v.is_nan() { 0xffff } else { (bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16) as u16 }
    })
}
