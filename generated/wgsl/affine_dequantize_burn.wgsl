const THREADS = 256u;
const RANK = 0u;
const REAL_BITS = 32u;
const REAL_MANTISSA = 23u;
const ARITHMETIC_BITS = 32u;
const ARITHMETIC_MANTISSA = 23u;
const SCALE_BITS = 32u;
const SCALE_MANTISSA = 23u;
const ZERO_BITS = 32u;
const CODE_BITS = 8u;
const FP8_MANTISSA = 0u;
const TRAILER_WORDS = 0u;
const QUANTIZE = false;
const CODE_SIGNED = true;
const ZERO_SIGNED = true;
const DIVIDES = false;
const ADDS_FIRST = false;
const ROUNDS = false;
const TIES_AWAY = false;

@group(0) @binding(0) var<storage, read> source: array<u32>;
@group(0) @binding(1) var<storage, read_write> results: array<u32>;
@group(0) @binding(2) var<storage, read> scales: array<u32>;
@group(0) @binding(3) var<storage, read> zeros: array<u32>;
@group(0) @binding(4) var<uniform> p: Parameters;

fn scale_word(at: u32) -> u32 { return scales[at]; }
fn zero_word(at: u32) -> u32 { return zeros[at]; }

struct Parameters {
    // The elements of this dispatch. The first is at the start of both bindings.
    first: u32,
    count: u32,
    // The values themselves, or else what to add to an index to find them in their bindings.
    scale: u32,
    zero: u32,
    // The least and the greatest code.
    low: u32,
    high: u32,
    // Each axis's length, block and stride, the innermost first.
    axes: array<vec4u, 1>,
}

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

// Affine quantize or dequantize. An invocation writes one word.

const SOURCE_BITS = select(CODE_BITS, REAL_BITS, QUANTIZE);
const RESULT_BITS = select(REAL_BITS, CODE_BITS, QUANTIZE);
const PER_WORD = 32u / RESULT_BITS;

// Field `at` of a stream, given the word that holds it.
fn field(word: u32, at: u32, bits: u32) -> u32 {
    return (word >> (at * bits % 32u)) & (0xffffffffu >> (32u - bits));
}

fn extend(value: u32, bits: u32, is_signed: bool) -> u32 {
    return select(value, bitcast<u32>(bitcast<i32>(value << (32u - bits)) >> (32u - bits)), is_signed);
}

fn parameter_of(element: u32) -> u32 {
    var rest = element;
    var parameter = 0u;
    for (var i = 0u; i < RANK; i++) {
        let axis = p.axes[i];
        parameter += rest % axis.x / axis.y * axis.z;
        rest /= axis.x;
    }
    return parameter;
}

fn load_scale(parameter: u32) -> u32 {
    let at = parameter + p.scale;
    return widen(field(scale_word(at / (32u / SCALE_BITS)), at, SCALE_BITS), SCALE_BITS, SCALE_MANTISSA);
}

// Of 64 bits the low half is enough, since a zero point is a code.
fn load_zero(parameter: u32) -> u32 {
    const BITS = min(ZERO_BITS, 32u);
    let at = (parameter + p.zero) * (ZERO_BITS / BITS);
    return extend(field(zero_word(at / (32u / BITS)), at, BITS), BITS, ZERO_SIGNED);
}

// Rounds to the type of the arithmetic.
fn rounded(v: u32) -> u32 {
    return widen(narrow(v, ARITHMETIC_BITS, ARITHMETIC_MANTISSA), ARITHMETIC_BITS, ARITHMETIC_MANTISSA);
}

fn quantize(real: u32, factor: u32, zero: u32) -> u32 {
    var v = rounded(widen(real, REAL_BITS, REAL_MANTISSA));
    if DIVIDES { v = divide_bits(v, factor); } else { v = multiply(v, factor); }
    v = rounded(v);
    if ADDS_FIRST && zero != 0u { v = rounded(add(v, zero)); }
    if ROUNDS { v = round_to_integer(v, TIES_AWAY); }
    if !ADDS_FIRST { v = add(v, zero); }
    if FP8_MANTISSA == 0u { return field(to_integer(select(v, zero, is_nan(v)), p.low, p.high, CODE_SIGNED), 0u, CODE_BITS); }

    let low = from_integer(p.low, true);
    let high = from_integer(p.high, true);
    if !is_nan(v) { v = select(select(high, v, order(v) < order(high)), low, order(v) <= order(low)); }
    return narrow(v, 8u, FP8_MANTISSA);
}

fn dequantize(code: u32, scale: u32, zero: u32) -> u32 {
    var v = from_integer(extend(code, CODE_BITS, CODE_SIGNED), CODE_SIGNED);
    if FP8_MANTISSA != 0u { v = widen(code, 8u, FP8_MANTISSA); }
    v = rounded(multiply(rounded(add(v, zero ^ SIGN_BIT)), scale));
    return narrow(v, REAL_BITS, REAL_MANTISSA);
}

@compute @workgroup_size(THREADS)
fn convert(@builtin(global_invocation_id) id: vec3<u32>) {
    let start = id.x * PER_WORD;
    if start >= p.count {
        // Burn's parameters follow the codes.
        if TRAILER_WORDS > 0u && start < p.count + PER_WORD {
            results[id.x] = load_zero(0u);
            results[id.x + TRAILER_WORDS - 1u] = load_scale(0u);
        }
        return;
    }

    let count = min(PER_WORD, p.count - start);
    var word = 0u;
    var loaded = 0u;
    var factor = 0u;
    var zero = 0u;
    for (var i = 0u; i < count; i++) {
        let at = start + i;
        let parameter = parameter_of(p.first + at);
        if i == 0u || parameter != loaded {
            loaded = parameter;
            factor = rounded(load_scale(parameter));
            if QUANTIZE && !DIVIDES { factor = divide_bits(0x3f800000u, factor); }
            zero = from_integer(load_zero(parameter), CODE_SIGNED);
        }
        let given = field(source[at / (32u / SOURCE_BITS)], at, SOURCE_BITS);
        var result: u32;
        if QUANTIZE { result = quantize(given, factor, zero); } else { result = dequantize(given, factor, zero); }
        word |= result << (i * RESULT_BITS);
    }
    // The bytes after the last are not ours, unless they are Burn's padding.
    let written = (count * RESULT_BITS + 7u) & ~7u;
    if written < 32u && TRAILER_WORDS == 0u { word |= (results[id.x] >> written) << written; }
    results[id.x] = word;
}
