// Floats as their bits. WGSL may round either way, fuse, flush subnormals and assume that nothing
// is NaN, so no f32 is used at all.

fn is_nan(v: u32) -> bool { return (v & ~SIGN_BIT) > INFINITY_BITS; }

fn is_finite(v: u32) -> bool { return (v & ~SIGN_BIT) < INFINITY_BITS; }

// An integer that compares as the float does.
fn order(v: u32) -> i32 { return select(i32(v), -i32(v & ~SIGN_BIT), v >= SIGN_BIT); }

fn multiply(a: u32, b: u32) -> u32 {
    let sign_bit = (a ^ b) & SIGN_BIT;
    if !is_finite(a) || !is_finite(b) {
        let invalid = is_nan(a) || is_nan(b) || order(a) == 0 || order(b) == 0;
        return select(sign_bit | INFINITY_BITS, NAN_BITS, invalid);
    }
    let x = split_bits(a);
    let y = split_bits(b);
    // The product has 48 digits, so it is made of halves of 12.
    let middle = (x.digits >> 12u) * (y.digits & 0xfffu) + (x.digits & 0xfffu) * (y.digits >> 12u);
    let low = (x.digits & 0xfffu) * (y.digits & 0xfffu) + ((middle & 0xfffu) << 12u);
    let high = (x.digits >> 12u) * (y.digits >> 12u) + (middle >> 12u);
    let digits = ((high << 6u) + (low >> 18u)) | u32((low & 0x3ffffu) != 0u);
    return join_bits(sign_bit, digits, x.exponent + y.exponent + 18);
}

// The sum of `a` and a finite `b`.
fn add(a: u32, b: u32) -> u32 {
    if !is_finite(a) { return a; }
    let swapped = (a & ~SIGN_BIT) < (b & ~SIGN_BIT);
    let larger = select(a, b, swapped);
    let x = split_bits(larger);
    let y = split_bits(select(b, a, swapped));
    let gap = u32(min(x.exponent - y.exponent, 31));
    let kept = (y.digits << 6u) >> gap;
    let aligned = kept | u32((kept << gap) != (y.digits << 6u));
    let digits = select((x.digits << 6u) + aligned, (x.digits << 6u) - aligned, (a ^ b) >= SIGN_BIT);
    return join_bits(select(larger, a & b, digits == 0u) & SIGN_BIT, digits, x.exponent - 6);
}

fn round_to_integer(v: u32, ties_away: bool) -> u32 {
    let x = split_bits(v);
    if x.exponent >= 0 { return v; }
    // A further digit pushes a tie away from zero.
    return join_bits(v & SIGN_BIT, shift_to_nearest((x.digits << 1u) | u32(ties_away), 1 - x.exponent), 0);
}

fn from_integer(integer: u32, is_signed: bool) -> u32 {
    let negative = is_signed && integer >= SIGN_BIT;
    return join_bits(select(0u, SIGN_BIT, negative), select(integer, 0u - integer, negative), 0);
}

// The nearest integer from `low` to `high`, for a whole number or an infinity.
fn to_integer(v: u32, low: u32, high: u32, is_signed: bool) -> u32 {
    let x = split_bits(v);
    var magnitude = 0xffffffffu;
    if x.exponent <= 8 { magnitude = shift_to_nearest(x.digits, -x.exponent); }
    if !is_signed { return clamp(select(magnitude, 0u, v >= SIGN_BIT), low, high); }
    let integer = select(min(magnitude, ~SIGN_BIT), 0u - min(magnitude, SIGN_BIT), v >= SIGN_BIT);
    return bitcast<u32>(clamp(bitcast<i32>(integer), bitcast<i32>(low), bitcast<i32>(high)));
}

// A float of `bits` bits, `mantissa` of them its mantissa, as an f32.
fn widen(code: u32, bits: u32, mantissa: u32) -> u32 {
    if bits - mantissa == 9u { return code << (32u - bits); }
    let sign_bit = (code >> (bits - 1u)) << 31u;
    let ones = (1u << (bits - 1u)) - 1u;
    let biased = (code & ones) >> mantissa;
    let fraction = code & ((1u << mantissa) - 1u);
    // E4M3 has no infinity, and a single NaN.
    let special = select(biased == (ones >> mantissa), (code & ones) == ones, mantissa == 3u);
    if special { return select(NAN_BITS, sign_bit | INFINITY_BITS, fraction == 0u); }
    let exponent = i32(max(biased, 1u)) - i32(ones >> (mantissa + 1u)) - i32(mantissa);
    return join_bits(sign_bit, fraction | (min(biased, 1u) << mantissa), exponent);
}

// The inverse of `widen`, rounding to nearest and ties to even. An E4M3 must not overflow.
fn narrow(v: u32, bits: u32, mantissa: u32) -> u32 {
    if bits == 32u { return v; }
    let ones = (1u << (bits - 1u)) - 1u;
    if is_nan(v) { return ones; }
    let largest = select((ones >> mantissa) << mantissa, ones, mantissa == 3u);
    let magnitude = round_magnitude(split_bits(v), mantissa, i32(ones >> (mantissa + 1u)));
    return ((v >> 31u) << (bits - 1u)) | min(magnitude, largest);
}
