// IEEE division in integers. WGSL's own may be off by 2.5 units, and may flush subnormals.

const SIGN_BIT = 0x80000000u;
const INFINITY_BITS = 0x7f800000u;
const NAN_BITS = 0x7fffffffu;

// digits * 2^exponent.
struct Magnitude { digits: u32, exponent: i32 }

// The magnitude of a finite f32. Unless it is zero, its digits are from 2^23 to 2^24.
fn split_bits(bits: u32) -> Magnitude {
    let biased = (bits >> 23u) & 0xffu;
    let digits = (bits & 0x7fffffu) | select(0x800000u, 0u, biased == 0u);
    let shift = countLeadingZeros(digits) - 8u;
    return Magnitude(digits << shift, i32(max(biased, 1u)) - 150 - i32(shift));
}

// digits / 2^shift, to nearest and ties to even. Digits are below 2^31 if the shift is over 31.
fn shift_to_nearest(digits: u32, shift: i32) -> u32 {
    if shift <= 0 { return digits << u32(-shift); }
    if shift > 31 { return 0u; }
    let kept = digits >> u32(shift);
    let rest = digits - (kept << u32(shift));
    return kept + u32(rest + (kept & 1u) > (1u << u32(shift - 1)));
}

// The bits of the nearest float with this mantissa and bias; more than any, if it is too large.
fn round_magnitude(value: Magnitude, mantissa: u32, bias: i32) -> u32 {
    if value.digits == 0u { return 0u; }
    let exponent = max(value.exponent + 31 - i32(countLeadingZeros(value.digits)), 1 - bias);
    if exponent > bias + 1 { return NAN_BITS; }
    // The leading digit adds the last 1 to the exponent.
    return (u32(exponent + bias - 1) << mantissa) + shift_to_nearest(value.digits, exponent - i32(mantissa) - value.exponent);
}

// The bits of the nearest f32.
fn join_bits(sign_bit: u32, digits: u32, exponent: i32) -> u32 {
    return sign_bit | min(round_magnitude(Magnitude(digits, exponent), 23u, 127), INFINITY_BITS);
}

fn divide_bits(a: u32, b: u32) -> u32 {
    let sign_bit = (a ^ b) & SIGN_BIT;
    let top = a & ~SIGN_BIT;
    let bottom = b & ~SIGN_BIT;
    if max(top, bottom) > INFINITY_BITS { return NAN_BITS; }
    if top == INFINITY_BITS || bottom == 0u { return select(sign_bit | INFINITY_BITS, NAN_BITS, top == bottom); }
    if bottom == INFINITY_BITS { return sign_bit; }

    let dividend = split_bits(a);
    let divisor = split_bits(b);
    var quotient = 0u;
    var rest = dividend.digits;
    for (var i = 0; i < 4; i++) {
        let next = (rest << 7u) / divisor.digits;
        rest = (rest << 7u) - next * divisor.digits;
        quotient = (quotient << 7u) + next;
    }
    // The last digit records that something is left, which breaks a false tie.
    return join_bits(sign_bit, quotient | u32(rest != 0u), dividend.exponent - divisor.exponent - 28);
}

fn divide(a: f32, b: f32) -> f32 {
    return bitcast<f32>(divide_bits(bitcast<u32>(a), bitcast<u32>(b)));
}
