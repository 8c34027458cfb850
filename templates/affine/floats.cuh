// Arithmetic in intrinsics, which are never fused, and conversions that round as the CPU's do.

#if ARITHMETIC_BITS == 64
typedef double Float;
DEVICE Float add(Float a, Float b) { return __dadd_rn(a, b); }
DEVICE Float multiply(Float a, Float b) { return __dmul_rn(a, b); }
DEVICE Float divide(Float a, Float b) { return __ddiv_rn(a, b); }
DEVICE Float round_even(Float v) { return rint(v); }
#else
typedef float Float;
DEVICE Float add(Float a, Float b) { return __fadd_rn(a, b); }
DEVICE Float multiply(Float a, Float b) { return __fmul_rn(a, b); }
DEVICE Float divide(Float a, Float b) { return __fdiv_rn(a, b); }
DEVICE Float round_even(Float v) { return rintf(v); }
#endif

DEVICE Float round_away(Float v) {
    Float even = round_even(v), half = v < 0 ? -0.5f : 0.5f;
    return add(v, -even) == half ? add(v, half) : even;
}

// The width of its mantissa names a float type.
template <int MANTISSA> DEVICE Float decode(u64 bits) {
    if (MANTISSA == 52) return __longlong_as_double(bits);
    if (MANTISSA == 23) return __uint_as_float(bits);
    if (MANTISSA == 10) return f16_to_float(bits);
    if (MANTISSA == 7) return bf16_to_float(bits);
    if (MANTISSA == 2) return f16_to_float(bits << 8);
    // Read as an f16, whose exponent has one more bit, an E4M3 is 256 times too small.
    return multiply(f16_to_float((bits & 0x7f) == 0x7f ? 0x7fff : (bits & 0x80) << 8 | (bits & 0x7f) << 7), 256);
}

// A value that becomes an FP8 must be within its range.
template <int MANTISSA> DEVICE u64 encode(Float value) {
    if (MANTISSA == 52) return __double_as_longlong(value);
    float v = value;
    if (MANTISSA == 23) return __float_as_uint(v);
    if (MANTISSA == 10) return float_to_f16(v);
    if (MANTISSA == 7) return float_to_bf16(v);
    // Adding a power of two whose last place is the FP8's makes the processor do the rounding.
    constexpr u32 DROPPED = MANTISSA == 3 ? 20 : 21, LEAST_NORMAL = (MANTISSA == 3 ? 121 : 113) << 23;
    u32 bits = __float_as_uint(v), exponent = max(bits & 0x7f800000u, LEAST_NORMAL), power = exponent + (DROPPED << 23);
    u32 sum = __float_as_uint(__fadd_rn(fabsf(v), __uint_as_float(power)));
    return bits >> 31 << 7 | (sum - power + ((exponent - LEAST_NORMAL) >> DROPPED));
}

// Rounds to the type of the arithmetic.
DEVICE Float rounded(Float v) { return decode<ARITHMETIC_MANTISSA>(encode<ARITHMETIC_MANTISSA>(v)); }
