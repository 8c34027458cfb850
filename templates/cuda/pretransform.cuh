// `prepare` takes H(u * x) in place of x, rounded to the type of x. Butterflies go from the longest
// stride to the shortest, as on the CPU, and so give its bits.

// A warp's 128 places are whole blocks, or a part of one, unless columns are gathered. Its lanes can
// then share their butterflies, if they also go through a group of activations together.
#if GATHER
constexpr bool SHARES_BUTTERFLIES = false;
#elif INTEGER
constexpr bool SHARES_BUTTERFLIES = 128 % GROUP == 0 || GROUP % 128 == 0;
#else
constexpr bool SHARES_BUTTERFLIES = true;
#endif

DEVICE float scaled_input(const Source& x, u32 column) {
    float value = activation(x.x, x.first + (HAS_ORDER ? x.columns[ORDER_PART * x.p.k + column] : column), x.p);
    return HAS_U ? __fmul_rn(value, __uint_as_float(x.columns[U_PART * x.p.k + column])) : value;
}

// What `column` holds after the butterflies down to STRIDE.
template <u32 STRIDE> DEVICE float signed_sum(const Source& x, u32 column) {
    if constexpr (STRIDE >= INPUT_BLOCK) {
        return scaled_input(x, column);
    } else if constexpr (8 * STRIDE >= INPUT_BLOCK) {
        float low = signed_sum<2 * STRIDE>(x, column & ~STRIDE), high = signed_sum<2 * STRIDE>(x, column | STRIDE);
        return column & STRIDE ? low - high : low + high;
    } else {
        // A loop, or the code would have a load for each value of a block.
        float low = 0, high = 0;
        _Pragma("unroll 1") for (u32 half = 0; half < 2; half++) {
            low = high;
            high = signed_sum<2 * STRIDE>(x, (column & ~STRIDE) + half * STRIDE);
        }
        return column & STRIDE ? low - high : low + high;
    }
}

// The quad at place `k`, or zeros from `length` on. With SHARES_BUTTERFLIES, all lanes call it.
DEVICE Vector<float, 4> load_quad(const Source& x, u32 k, u32 length) {
    Vector<float, 4> quad;
    UNROLL for (int j = 0; j < 4; j++) {
        u32 column = k < length ? x.column(k + j) : PADDING;
        quad.at[j] = column == PADDING ? 0 : signed_sum<SHARES_BUTTERFLIES ? 128 : 1>(x, column);
    }
    UNROLL for (u32 stride = 64; stride > 0; stride /= 2) {
        if (!SHARES_BUTTERFLIES || stride >= INPUT_BLOCK) continue;
        Vector<float, 4> own = quad;
        UNROLL for (u32 j = 0; j < 4; j++) {
            float other = stride >= 4 ? __shfl_xor_sync(~0u, own.at[j], stride / 4) : own.at[(j ^ stride) % 4];
            quad.at[j] = (k + j) & stride ? other - own.at[j] : own.at[j] + other;
        }
    }
    UNROLL for (int j = 0; j < 4; j++) {
        float value = __fmul_rn(quad.at[j], __uint_as_float(INPUT_NORM_BITS));
        quad.at[j] = INPUT == F32 ? value : widen<INPUT>(narrow<INPUT>(value));
    }
    return quad;
}
