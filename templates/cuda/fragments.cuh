// Tensor cores take 16 rows of levels as their A, and 8 rows of activations as their B. Levels
// stay unscaled, so they are exact, and scales are applied to the f32 sums.
//
// `Levels` is a lane's share of two slots: `words[0]` is its upper row, `words[1]` the lower.
// `dot_run` multiplies both slots, or if runs are shorter than 32, the one slot that is named.

#if INTEGER

typedef int Dot;
struct Levels { u32 a[4]; };
struct Activations { Vector<u32, 2> b; };

DEVICE Levels unpack(const Words (&words)[2], int pair) {
    Levels levels;
    UNROLL for (int i = 0; i < 4; i++) levels.a[i] = bytes(words[i % 2], 2 * pair + i / 2);
    return levels;
}

DEVICE Activations fetch(const Prepared& x, int pair) { return { x.fragments[pair][threadIdx.x % 32] }; }

DEVICE void dot_run(Dot (&dot)[4], const Levels& w, const Activations& x, int slot) {
    if (RUN == 32) mma_i8_k32(dot, w.a, x.b.at[0], x.b.at[1]);
    else mma_i8_k16(dot, w.a[2 * slot], w.a[2 * slot + 1], x.b.at[slot]);
}

DEVICE u32 table_entry(u32 bits) { return bits; }

#else

typedef float Dot;
struct Levels { u32 a[LEVEL_TERMS][2][4]; };
struct Activations { Vector<u32, 4> b[X_TERMS]; };

// A float level as two terms, the greater in the low half.
DEVICE u32 table_entry(u32 bits) {
    float level = __uint_as_float(bits);
    u32 first = narrow<OPERAND>(level);
    return first | narrow<OPERAND>(level - widen<OPERAND>(first)) << 16;
}

// One term of levels 0 and 2 of a quad, or with a shift of 8, of levels 1 and 3.
DEVICE u32 level_pair(const Words& words, int slot, int shift, int term) {
#if PLAIN
    if (WEIGHT == OPERAND) return words[2 * slot + shift / 8];
    Vector<float, 4> quad = levels<0>(words, slot);
    auto terms = [&](int i) { return table_entry(__float_as_uint(quad.at[shift / 8 + i])); };
    return pick_bytes(terms(0), terms(2), term == 0 ? 0x5410 : 0x7632);
#elif FLOAT_TABLE
    u32 quad = codes(words, slot) >> shift;
    return pick_bytes(table[quad & 0xff], table[quad >> 16 & 0xff], term == 0 ? 0x5410 : 0x7632);
#else
    // Under the exponent of 1024 in f16, or of 128 in bf16, a small integer counts as itself.
    constexpr u32 BASE = OPERAND == F16 ? 0x6400 : 0x4300, BOTH = 0x10001;
    auto subtract = [](u32 a, u32 b) { return OPERAND == F16 ? subtract_f16x2(a, b) : subtract_bf16x2(a, b); };
    if (!BYTE_TABLE && BITS < 8) {
        u32 lifted = mask_and_flip(raw_codes(words, slot) >> shift, ((1u << BITS) - 1) * BOTH, BASE * BOTH);
        return subtract(lifted, ((int)BASE + UNABSORBED_BIAS - BIAS) * BOTH);
    }
    u32 pair = bytes(words, slot) >> shift;
    if (OPERAND == F16) return subtract(mask_and_flip(pair, 0xff * BOTH, (BASE + 128) * BOTH), (BASE + 128) * BOTH);
    // bf16 has room for seven bits. The sign turns the 128 that is subtracted into 256.
    return subtract(mask_and_flip(pair, 0x7f * BOTH, BASE * BOTH), mask_and_flip(pair, 0x80 * BOTH, BASE * BOTH));
#endif
}

DEVICE Levels unpack(const Words (&words)[2], int pair) {
    Levels levels;
    UNROLL for (int term = 0; term < LEVEL_TERMS; term++) {
        UNROLL for (int i = 0; i < 8; i++) levels.a[term][i / 4][i % 4] = level_pair(words[i % 2], 2 * pair + i / 4, i / 2 % 2 * 8, term);
    }
    return levels;
}

DEVICE Activations fetch(const Prepared& x, int pair) {
    Activations activations;
    UNROLL for (int term = 0; term < X_TERMS; term++) activations.b[term] = x.fragments[term][pair][threadIdx.x % 32];
    return activations;
}

DEVICE void dot_run(Dot (&dot)[4], const Levels& w, const Activations& x, int first_slot) {
    auto add = [&](int level_term, int x_term) {
        UNROLL for (int step = 0; step < (RUN + 15) / 16; step++) {
            int slot = first_slot + step;
            const u32* b = x.b[x_term].at + 2 * slot;
            if (OPERAND == F16) mma_f16(dot, w.a[level_term][slot], b[0], b[1]);
            else mma_bf16(dot, w.a[level_term][slot], b[0], b[1]);
        }
    };
    // The product of the two lesser terms is too small to matter.
    if (X_TERMS > 1) add(0, X_TERMS - 1);
    if (LEVEL_TERMS > 1) add(LEVEL_TERMS - 1, 0);
    add(0, 0);
}

#endif
