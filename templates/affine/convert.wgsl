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
