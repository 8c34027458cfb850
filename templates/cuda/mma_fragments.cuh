// Tensor cores take 16 rows of levels as their A, and 8 rows of activations as their B. Levels
// stay unscaled, so they are exact, and scales are applied to the f32 sums.
//
// `Levels` is a lane's share of two segments: `words[0]` is its upper row, `words[1]` the lower.
// `multiply_fragments` takes both segments, or if DOT_LENGTH is below 32, the one that is named.

constexpr int INTERLEAVED = 8;

// A chunk of 8 rows of activations, in the order of the matrix instructions' B.
struct alignas(16) Prepared {
#if INTEGER
    Vector<u32, 2> fragments[CHUNK / 32][32]; // two segments for each lane
#else
    Vector<u32, 4> fragments[X_TERMS][CHUNK / 32][32];
#endif
#if HAS_SCALE_SUMS
    ScaleSum scale_sums[CHUNK / DOT_LENGTH][INTERLEAVED];
#endif
};

// Stores the quad at value `i` of a row's chunk.
#if INTEGER
DEVICE void store_prepared(Prepared& out, u32 row, u32 i, u32 codes) { out.fragments[i / 32][row % 8 * 4 + i / 4 % 4].at[i / 16 % 2] = codes; }
#else
DEVICE void store_prepared(Prepared& out, u32 row, u32 i, Vector<float, 4>& quad) {
    UNROLL for (int term = 0; term < X_TERMS; term++) {
        // Weights come out of a word as bytes 0 and 2, then 1 and 3.
        Vector<u16, 4> halves;
        UNROLL for (int j = 0; j < 4; j++) {
            u32 bits = narrow<OPERAND>(quad.at[j]);
            halves.at[j % 2 * 2 + j / 2] = bits;
            quad.at[j] -= widen<OPERAND>(bits);
        }
        ((Vector<u16, 4>*)&out.fragments[term][i / 32][row % 8 * 4 + i / 4 % 4])[i / 16 % 2] = halves;
    }
}
#endif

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

DEVICE void multiply_fragments(Dot (&dot)[4], const Levels& w, const Activations& x, int segment) {
    if (DOT_LENGTH == 32) mma_i8_k32(dot, w.a, x.b.at[0], x.b.at[1]);
    else mma_i8_k16(dot, w.a[2 * segment], w.a[2 * segment + 1], x.b.at[segment]);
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
DEVICE u32 level_pair(const Words& words, int segment, int shift, int term) {
#if PLAIN
    if (WEIGHT == OPERAND) return words[2 * segment + shift / 8];
#endif
#if PLAIN || ROW_TABLES || COMPUTED_LEVELS
    Vector<float, 4> quad = levels<0>(words, segment);
    auto terms = [&](int i) { return table_entry(__float_as_uint(quad.at[shift / 8 + i])); };
    return pick_bytes(terms(0), terms(2), term == 0 ? 0x5410 : 0x7632);
#elif FLOAT_TABLE
    u32 quad = codes(words, segment) >> shift;
    return pick_bytes(table[quad & 0xff], table[quad >> 16 & 0xff], term == 0 ? 0x5410 : 0x7632);
#else
    // Under the exponent of 1024 in f16, or of 128 in bf16, a small integer counts as itself.
    constexpr u32 BASE = OPERAND == F16 ? 0x6400 : 0x4300, BOTH = 0x10001;
    auto subtract = [](u32 a, u32 b) { return OPERAND == F16 ? subtract_f16x2(a, b) : subtract_bf16x2(a, b); };
    if (!BYTE_TABLE && BITS < 8) {
        u32 lifted = mask_and_flip(raw_codes(words, segment) >> shift, ((1u << BITS) - 1) * BOTH, BASE * BOTH);
        return subtract(lifted, ((int)BASE + UNABSORBED_BIAS - BIAS) * BOTH);
    }
    u32 pair = bytes(words, segment) >> shift;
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

DEVICE void multiply_fragments(Dot (&dot)[4], const Levels& w, const Activations& x, int first_segment) {
    auto add = [&](int level_term, int x_term) {
        UNROLL for (int step = 0; step < (DOT_LENGTH + 15) / 16; step++) {
            int segment = first_segment + step;
            const u32* b = x.b[x_term].at + 2 * segment;
            if (OPERAND == F16) mma_f16(dot, w.a[level_term][segment], b[0], b[1]);
            else mma_bf16(dot, w.a[level_term][segment], b[0], b[1]);
        }
    };
    // The product of the two lesser terms is too small to matter.
    if (X_TERMS > 1) add(0, X_TERMS - 1);
    if (LEVEL_TERMS > 1) add(LEVEL_TERMS - 1, 0);
    add(0, 0);
}

#endif
