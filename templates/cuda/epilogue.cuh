DEVICE float activation(const void* x, u64 at, const Parameters& p) { return ACTIVATION; }

// Where output n of row m lies: in an operand by column, in y, and in an operand by element.
// Each operation defines these.
DEVICE u64 column_at(u64 n, const Parameters& p);
DEVICE u64 output_at(u64 m, u64 n, const Parameters& p);
DEVICE u64 element_at(u64 m, u64 n, const Parameters& p);

// The kernels of experts also take the expert that each row of y chose.
#if ROUTED
#define CHOICES_PARAMETER const u32* choices,
#define CHOICES_ARGUMENT choices
#else
#define CHOICES_PARAMETER
#define CHOICES_ARGUMENT nullptr
#endif

// What an epilogue may call. As on the CPU, NaN gives NaN, and an infinity gives the limit.
DEVICE float from_bits(u32 bits) { return __uint_as_float(bits); }
DEVICE float or_else(bool present, float value, float identity) { return present ? value : identity; }
DEVICE float op_min(float a, float b) { return b < a || b != b ? b : a; }
DEVICE float op_max(float a, float b) { return b > a || b != b ? b : a; }
DEVICE float op_clamp(float x, float lo, float hi) { return op_min(op_max(x, lo), hi); }
DEVICE float op_relu(float x) { return x < 0 ? 0 : x; }
DEVICE float op_leaky_relu(float x, float slope) { return x < 0 ? x * slope : x; }
DEVICE float op_abs(float x) { return fabsf(x); }
DEVICE float op_sqrt(float x) { return sqrtf(x); }
DEVICE float op_exp(float x) { return expf(x); }
DEVICE float op_tanh(float x) { return tanhf(x); }
DEVICE float op_sigmoid(float x) { float small = expf(-fabsf(x)); return (x < 0 ? small : 1) / (1 + small); }
DEVICE float gate(float x, float share) { return op_max(x, -3.4028235e38f) * share; }
DEVICE float op_silu(float x) { return gate(x, op_sigmoid(x)); }
DEVICE float op_hardswish(float x) { return gate(x, op_clamp(x + 3, 0, 6) / 6); }
DEVICE float op_gelu(float x) { return gate(x, 0.5f * erfcf(-0.70710678f * x)); }
DEVICE float op_gelu_tanh(float x) { return gate(x, op_sigmoid(x * (1.5957692f + 0.071354814f * (x * x)))); }

// The code of a result. A convention divides by the scale, unless it gives a reciprocal. It adds the zero point before rounding, or after.
// In a short product this is most of the work, so what does not depend on `value` is kept apart for the compiler to hoist.
DEVICE float requantize(float value, float scale, float reciprocal, float before, float after, float ties_away, float low, float high) {
    // In this unit, neither the reciprocal nor the remainder below leaves the normal floats.
    float unit = fabsf(scale) < 0x1p-60f ? 0x1p80f : fabsf(scale) > 0x1p60f ? 0x1p-80f : 1;
    float divisor = scale * unit, correction = reciprocal != 0 ? 0 : __frcp_rn(divisor);
    float factor = reciprocal != 0 ? reciprocal * __frcp_rn(unit) : correction;
    float ends[2] = { (low - before - after) * divisor, (high - before - after) * divisor };
    float dividend = fminf(fmaxf(value != value ? 0 : value * unit, fminf(ends[0], ends[1])), fmaxf(ends[0], ends[1]));
    // With a reciprocal that is rounded to nearest, one correction gives the quotient that a division would.
    float guess = __fmul_rn(dividend, factor), ratio = fmaf(fmaf(-guess, divisor, dividend), correction, guess);
    // Setting its last bit takes a tie away from zero, and nothing else as far as a tie. Adding 1.5 * 2^23 rounds.
    float nudged = __uint_as_float(__float_as_uint(__fadd_rn(ratio, before)) | (ties_away != 0));
    return __fadd_rn(__fadd_rn(nudged, 12582912.0f), after - 12582912.0f);
}

// An output of a gated product is made of two sums: the gate's, and that of the up projection.
#if GATED
typedef float2 Sum;
#else
typedef float Sum;
#endif

DEVICE float epilogue(Sum sum, u64 m, u64 n, const void* y, TENSOR_PARAMETERS const Parameters& p) { EPILOGUE }
