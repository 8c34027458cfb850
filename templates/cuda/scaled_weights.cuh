// Scales on the weights: each is rounded once to OPERAND, the type of x, and tensor cores sum over all of K.

// Offsets are in the weights, so the activations need no sums.
#undef HAS_SCALE_SUMS
#define HAS_SCALE_SUMS 0

// Weights come out of a word as bytes 0 and 2, then 1 and 3, but stored nibbles out of a table in order.
#if defined(LEVEL_BYTES) && !INDEXED
DEVICE int weight_of(int pair, int half) { return 2 * pair + half; }
#else
DEVICE int weight_of(int pair, int half) { return pair + 2 * half; }
#endif

// Each way of scaling defines these, and rounds a weight to OPERAND once:
//
//   Run      the fields of a run; `read_run` gives them, and `size` a limit of its weights
//   Scaling  what `scale_quad` needs of a run, whose weights it also multiplies by `unit`
//
// `scale_quad` gives a quad as two pairs.
#if SCALE_TERMS > 0

// Integer levels, two at a time. An unsigned integer in the low bits of a float counts as itself:
// in f16 under the exponent of 1024, and in bf16, as a subnormal, in steps of 2^-133. One exact
// multiply-add then gives the level less the zero point, in f16 as it is and in bf16 over 64.
constexpr u32 BOTH = 0x10001, LIFT = OPERAND == F16 ? 0x6400 : 0;
constexpr float LEVEL_DIVISOR = OPERAND == F16 ? 1 : 64;
// The second segment's codes need no shift if they lie in the same bytes. They count 2^BITS times.
constexpr bool IN_PLACE = NARROW && !INDEXED && 2 * BITS <= 8;

DEVICE int place_of(int segment) { return IN_PLACE ? segment * BITS : 0; }

// The quad's codes if they are narrow, and else its bytes plus 128.
DEVICE u32 lifted_pair(const Codes& codes, int segment, int pair) {
#if NARROW
    return mask_and_flip(raw_codes(codes, IN_PLACE ? 0 : segment) >> 8 * pair, ((1u << BITS) - 1) * BOTH << place_of(segment), LIFT * BOTH);
#elif defined(BOOKS)
    return pick_bytes(look_up_nibbles(codes.nibbles, segment), LIFT, pair ? 0x5351 : 0x5250);
#elif defined(LEVEL_BYTES)
    // The nibbles of a word's half are two neighbours of both segments, in turn.
    return pick_bytes(look_up_nibbles(codes[0], pair), LIFT, segment ? 0x5351 : 0x5250);
#else
    return pick_bytes(bytes(codes, segment) ^ 0x80808080u, LIFT, pair ? 0x5351 : 0x5250);
#endif
}

struct Run { float scale, zero; };
struct Scaling { u32 scale[SCALE_TERMS], zero[2]; };

DEVICE Run read_run(const RowPart& at, u32 i, float gain) {
    StoredFields fields = { at.chunk, at.row };
#if HAS_ZERO
    return { factors(fields, at.start, i, gain).scale, zero(fields, at.start, i) };
#else
    return { factors(fields, at.start, i, gain).scale, 0 };
#endif
}

DEVICE float size(Run run, float peak) { return fabsf(run.scale) * (peak + fabsf(run.zero)); }

// A scale that OPERAND cannot hold is the sum of two terms.
DEVICE Scaling scaling(Run run, float unit) {
    Scaling found;
    float scale = run.scale * (unit * LEVEL_DIVISOR);
    UNROLL for (int term = 0; term < SCALE_TERMS; term++) {
        found.scale[term] = narrow_pair<OPERAND>(scale, scale);
        scale -= widen<OPERAND>(found.scale[term]);
    }
    UNROLL for (int segment = 0; segment < 2; segment++) {
        int lift = (OPERAND == F16 ? 1024 >> place_of(segment) : 0) + (NARROW ? 0 : 128);
        float subtracted = (BIAS - lift - run.zero) / LEVEL_DIVISOR;
        found.zero[segment] = narrow_pair<OPERAND>(subtracted, subtracted);
    }
    return found;
}

DEVICE Vector<u32, 2> scale_quad(const Codes& codes, int segment, const Scaling& by) {
    auto multiply_add = [](u32 a, u32 b, u32 c) { return OPERAND == F16 ? multiply_add_f16x2(a, b, c) : multiply_add_bf16x2(a, b, c); };
    // 1 or 2^127, for a code in the lowest bits.
    u32 step = OPERAND == F16 ? (15 - place_of(segment)) << 10 : (254 - place_of(segment)) << 7;
    Vector<u32, 2> found;
    UNROLL for (int pair = 0; pair < 2; pair++) {
        u32 level = multiply_add(lifted_pair(codes, segment, pair), step * BOTH, by.zero[segment]);
        found.at[pair] = 0x8000 * BOTH;
        UNROLL for (int term = SCALE_TERMS - 1; term >= 0; term--) found.at[pair] = multiply_add(level, by.scale[term], found.at[pair]);
    }
    return found;
}

#else

// In f32, for offsets, float zero points and levels that are floats.
typedef Factors Run;
typedef Factors Scaling;

DEVICE Run read_run(const RowPart& at, u32 i, float gain) {
#if PLAIN
    // Plain weights have no scale that would limit them. Their greatest takes the offset's place.
    float peak = 0;
    UNROLL for (int step = 0; step < STEPS; step++) {
        Codes lane_codes;
        load_codes(lane_codes, at, step);
        UNROLL for (int j = 0; j < 4; j++) peak = fmaxf(peak, fabsf(levels<0>(lane_codes, step % 2).at[j]));
    }
    return { 0, peak };
#else
    return factors(StoredFields{ at.chunk, at.row }, at.start, i, gain);
#endif
}

DEVICE float size(Run run, float peak) { return fabsf(run.scale) * peak + fabsf(run.offset); }

// A narrow code counts as itself under the exponent of 128, and that lift goes into the offset. It
// costs the f32 seven of the 13 or 16 bits that it has to spare.
DEVICE Scaling scaling(Run run, float unit) {
    if (PLAIN) return { unit, -0.0f };
    float scale = run.scale * unit, offset = run.offset * unit;
    return { scale, NARROW ? fmaf(BIAS - 128, scale, offset) : offset };
}

DEVICE Vector<u32, 2> scale_quad(const Codes& lane_codes, int segment, const Scaling& by) {
#if PLAIN
    if (WEIGHT == OPERAND) return { { lane_codes[2 * segment], lane_codes[2 * segment + 1] } };
#endif
    Vector<float, 4> quad = levels<0>(lane_codes, segment);
    UNROLL for (int j = 0; j < 4; j++) {
#if NARROW
        quad.at[j] = __uint_as_float(pick_bytes(codes(lane_codes, segment), 0x43000000u, 0x7044 + 0x100 * j));
#endif
        quad.at[j] = fmaf(quad.at[j], by.scale, by.offset);
    }
    return { { narrow_pair<OPERAND>(quad.at[0], quad.at[2]), narrow_pair<OPERAND>(quad.at[1], quad.at[3]) } };
}

#endif

// f16 has too few exponents for all weights, so those of a row are multiplied by a power of two,
// its *unit*. A unit starts large, and shrinks when the row's weights would reach 2^15.
#if PLAIN
constexpr bool HAS_UNITS = OPERAND == F16 && WEIGHT != F16;
#else
constexpr bool HAS_UNITS = OPERAND == F16;
#endif
constexpr float FIRST_UNIT = HAS_UNITS ? 0x1p112f : 1;

DEVICE bool outgrows(float size, float unit) { return size * unit >= 0x1p15f; }

// It brings `size` to between 2^11 and 2^12, so that few later weights outgrow it.
DEVICE float unit_for(float size) { return __uint_as_float((2 * 127 + 11 - (__float_as_uint(size) >> 23)) << 23); }

DEVICE float invert(float unit) { return __uint_as_float((2 * 127 << 23) - __float_as_uint(unit)); }

// A lane has two rows of weights in each panel.
constexpr int LANE_ROWS = 2 * PANELS;
typedef float RowValues[LANE_ROWS];

// Sum 4j + 2h + e of a panel is that of its row g + 8h, and of row 8j + 2t + e of the activations.
constexpr int SUMS = ROWS / 2;

DEVICE void scale_sums(float* sums, const RowValues& by) {
    UNROLL for (int at = 0; at < PANELS * SUMS; at++) sums[at] *= by[at / SUMS * 2 + at / 2 % 2];
}

// The units of a lane's rows.
struct Units {
    RowValues at;

    DEVICE Units() {
        UNROLL for (int row = 0; row < LANE_ROWS; row++) at[row] = FIRST_UNIT;
    }

    // Whether weights of these sizes outgrow a unit anywhere in the warp.
    DEVICE bool are_outgrown(const RowValues& sizes) const {
        bool any = false;
        UNROLL for (int row = 0; row < LANE_ROWS; row++) any |= outgrows(sizes[row], at[row]);
        return __any_sync(~0u, any);
    }

    // Shrinks those that are outgrown, and the sums so far with them.
    DEVICE void shrink(const RowValues& sizes, float* sums) {
        RowValues changes;
        UNROLL for (int row = 0; row < LANE_ROWS; row++) {
            float size = sizes[row];
            UNROLL for (int step = 1; step < 4; step *= 2) size = fmaxf(size, __shfl_xor_sync(~0u, size, step));
            float unit = outgrows(size, at[row]) ? unit_for(size) : at[row];
            changes[row] = unit * invert(at[row]);
            at[row] = unit;
        }
        scale_sums(sums, changes);
    }

    DEVICE void divide(float* sums) const {
        RowValues inverses;
        UNROLL for (int row = 0; row < LANE_ROWS; row++) inverses[row] = invert(at[row]);
        if (HAS_UNITS) scale_sums(sums, inverses);
    }
};

// A *batch* is the A of two steps, for all panels.
typedef u32 Batch[2][PANELS][4];

// Turns one part of a lane's rows into batches: `use` units that hold its `sizes`, then `decode` each batch in order.
// It keeps no reference to the rows: with one, NVRTC spends 0.3 instructions more on a codebook's weight.
struct Decoder {
    Run runs[LANE_ROWS][RUNS];
    Scaling scalings[LANE_ROWS][RUNS];
    Codes codes[LANE_ROWS];
    RowValues sizes;

    DEVICE Decoder(const RowPart (&rows)[LANE_ROWS], float gain) {
        UNROLL for (int row = 0; row < LANE_ROWS; row++) {
            UNROLL for (int run = 0; run < RUNS; run++) {
                runs[row][run] = read_run(rows[row], first_weight(rows[row].part, first_step(run)) & ~(RUN_LENGTH - 1u), gain);
                float own = size(runs[row][run], rows[row].table.peak());
                sizes[row] = run == 0 ? own : fmaxf(sizes[row], own);
            }
            load_codes(codes[row], rows[row], 0);
        }
    }

    DEVICE void use(const Units& units) {
        UNROLL for (int at = 0; at < LANE_ROWS * RUNS; at++) scalings[at / RUNS][at % RUNS] = scaling(runs[at / RUNS][at % RUNS], units.at[at / RUNS]);
    }

    DEVICE void decode(Batch& a, const RowPart (&rows)[LANE_ROWS], int batch) {
        UNROLL for (int at = 0; at < 2 * LANE_ROWS; at++) {
            int row = at / 2, step = 2 * batch + at % 2;
            Vector<u32, 2> pairs = scale_quad(codes[row], segment_of(step), scalings[row][run_of(step)]);
            UNROLL for (int pair = 0; pair < 2; pair++) a[step % 2][row / 2][2 * pair + row % 2] = pairs.at[pair];
            // The next batch's codes arrive while this one is multiplied.
            if (step + 1 < STEPS && segment_of(step + 1) == 0) load_codes(codes[row], rows[row], step + 1);
        }
    }
};
