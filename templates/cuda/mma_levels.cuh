// Scales on the sums. Tensor cores take 16 rows of levels as their A, and 8 rows of activations as
// their B. Levels stay unscaled, so they are exact, and scales are applied to the f32 sums.
//
// `Levels` is a lane's share of two segments: `words[0]` is its upper row, `words[1]` the lower.
// `multiply_fragments` takes both segments, or if DOT_LENGTH is below 32, the one that is named.

#if INTEGER

typedef int Dot;
struct Levels { u32 a[4]; };

DEVICE Levels unpack(const Words (&words)[2], int pair) {
    Levels levels;
    UNROLL for (int i = 0; i < 4; i++) levels.a[i] = bytes(words[i % 2], 2 * pair + i / 2);
    return levels;
}

DEVICE void multiply_fragments(Dot (&dot)[4], const Levels& w, const Activations& x, int segment) {
    if (DOT_LENGTH == 32) mma_i8_k32(dot, w.a, x.b.at[0], x.b.at[1]);
    else mma_i8_k16(dot, w.a[2 * segment], w.a[2 * segment + 1], x.b.at[segment]);
}

DEVICE u32 table_entry(u32 bits) { return bits; }

#else

typedef float Dot;
struct Levels { u32 a[LEVEL_TERMS][2][4]; };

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

DEVICE void multiply_fragments(Dot (&dot)[4], const Levels& w, const Activations& x, int first_segment) {
    auto add = [&](int level_term, int x_term) {
        UNROLL for (int step = 0; step < (DOT_LENGTH + 15) / 16; step++) {
            int segment = first_segment + step;
            const u32* b = x.b[x_term].at + 2 * segment;
            mma_floats(dot, w.a[level_term][segment], b);
        }
    };
    // The product of the two lesser terms is too small to matter.
    if (X_TERMS > 1) add(0, X_TERMS - 1);
    if (LEVEL_TERMS > 1) add(LEVEL_TERMS - 1, 0);
    add(0, 0);
}

#endif

// The scales and sums of the dot product at weight `i` of the chunk, for a lane's two rows of a tile of activations.
DEVICE Vector<ScaleSum, 2> find_scale_sums(const PartOfX& x, int tile, u32 i, const Activations& fragments, int segment) {
#if !HAS_SCALE_SUMS
    return {};
#elif DIRECT
    // A product with ones leaves each lane just the sums that it needs.
    Levels ones = {};
    UNROLL for (int at = 0; at < 8; at++) ones.a[0][at / 4][at % 4] = OPERAND == F16 ? 0x3c003c00 : 0x3f803f80;
    Dot sums[4] = {};
    multiply_fragments(sums, ones, fragments, segment);
    return { { { 1, sums[0] }, { 1, sums[1] } } };
#else
    return ((const Vector<ScaleSum, 2>*)x.of(tile).scale_sums[i / DOT_LENGTH])[threadIdx.x % 4];
#endif
}

// What a warp keeps of its rows along K: their tables, if they have any.
struct Rows {
#if ROW_TABLES
    const float* tables[PANELS];
#endif

    DEVICE Rows(const uint4* const (&streams)[PANELS], const Parameters& p) {
#if ROW_TABLES
        UNROLL for (int panel = 0; panel < PANELS; panel++) tables[panel] = row_table(streams[panel], 0, p);
#endif
        load_table([](u32 bits) { return table_entry(bits); });
    }

    DEVICE void end(Sums&) const {}
};

// The 128 weights of a row that are one `part` of the chunk, by the first USED x 8 rows of activations.
// Their codes are BITS vectors.
template <int USED> DEVICE void multiply_part(Sums& acc, Rows& own, const Chunks& weights, const PartOfX& activations, u32 start, u32 part, float gain) {
    u32 g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    Words words[PANELS][2];
    UNROLL for (int pair = 0; pair < 4; pair++) {
        Levels levels[PANELS];
        UNROLL for (int panel = 0; panel < PANELS; panel++) {
#if INDEXED
            UNROLL for (int half = 0; half < 2; half++) words[panel][half] = { (const u32*)weights[panel] + g + 8 * half, 16, start, part * 128 + 4 * t, g + 8 * half };
#else
            UNROLL for (int vector = 0; vector < BITS; vector++) {
                // Each vector is loaded for the first segments that need it.
                const uint4* rows = &weights[panel][FIELD_VECTORS + (part * BITS + vector) * 16];
                if (vector * 4 / BITS == pair) load_matrix(words[panel][0][vector], words[panel][1][vector], rows + threadIdx.x % 16);
            }
#endif
#if ROW_TABLES
            UNROLL for (int half = 0; half < 2; half++) words[panel][half].table = own.tables[panel] + g + 8 * half;
#endif
            levels[panel] = unpack(words[panel], pair);
        }
        UNROLL for (int step = 0; step < 32 / DOT_LENGTH; step++) {
            u32 in_pair = step * DOT_LENGTH, i = part * 128 + pair * 32 + in_pair;
            Factors w[PANELS][2];
            UNROLL for (int at = 0; at < 2 * PANELS; at++) w[at / 2][at % 2] = factors(StoredFields{ weights[at / 2], g + at % 2 * 8 }, start, i, gain);
            UNROLL for (int tile = 0; tile < USED; tile++) {
                Activations x = activations.fragments(tile, pair);
                // A dot product that is shorter than a segment belongs to some of the lanes.
                if (DOT_LENGTH < 16 && 4 * t / DOT_LENGTH != in_pair % 16 / DOT_LENGTH) x = Activations();
                Vector<ScaleSum, 2> scale_sums = find_scale_sums(activations, tile, i, x, in_pair / 16);
                UNROLL for (int panel = 0; panel < PANELS; panel++) {
                    Dot dot[4] = {};
                    multiply_fragments(dot, levels[panel], x, in_pair / 16);
                    float* sums = acc[panel][tile].at;
                    UNROLL for (int j = 0; j < 4; j++) sums[j] = fold(sums[j], dot[j], w[panel][j / 2], scale_sums.at[j % 2]);
                }
            }
        }
    }
}
