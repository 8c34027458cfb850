// wgmma takes scaled weights from registers as its A, and activations from shared memory as its B.

// `prepare` leaves the activations as they are, in every mode.
#undef INTEGER
#define INTEGER 0
#undef HAS_SCALE_SUMS
#define HAS_SCALE_SUMS 0

// Four steps of all rows. The 16 bytes at `column` of a row lie at `column ^ row % 8`, which is
// wgmma's swizzle of 128 bytes. In shared memory a slab must be aligned to 1024 bytes.
struct alignas(16) Slab { u32 words[ROWS][8][4]; };

// The address and two strides, in units of 16 bytes. The first stride is unused, and the second
// leads to the next eight rows. The top bits name the swizzle.
DEVICE u64 describe(const Slab& first, u32 bytes_after) {
    u32 low = (shared_address(&first) % (1 << 18) / 16 | 1 << 16) + bytes_after / 16;
    return low | 64ull << 32 | 1ull << 62;
}

// What a step adds to the descriptor of a part's first slab.
DEVICE u32 step_offset(int step) { return step / 4 * (sizeof(Slab) / 16) + step % 4 * 2; }

constexpr int INTERLEAVED = ROWS;
struct Prepared { Slab slabs[PARTS][2]; };

DEVICE u32 pack(float low, float high) { return OPERAND == F16 ? pack_f16x2(low, high) : pack_bf16x2(low, high); }

// Weights come out of a word as bytes 0 and 2, then 1 and 3, but stored nibbles out of a table in order.
#if defined(LEVEL_BYTES) && !INDEXED
DEVICE int weight_of(int pair, int half) { return 2 * pair + half; }
#else
DEVICE int weight_of(int pair, int half) { return pair + 2 * half; }
#endif

// Stores the quad at value `i` of a row's chunk.
DEVICE void store_prepared(Prepared& out, u32 row, u32 i, const Vector<float, 4>& quad) {
    u32 t = i / 32 % 4, step = step_of(i / 4 % 8, t);
    UNROLL for (int pair = 0; pair < 2; pair++) {
        out.slabs[i / PART][step / 4].words[row % ROWS][(step % 4 * 2 + pair) ^ row % 8][t] = pack(quad.at[weight_of(pair, 0)], quad.at[weight_of(pair, 1)]);
    }
}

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

DEVICE float size(Run run) { return fabsf(run.scale) * (PEAK + fabsf(run.zero)); }

// A scale that OPERAND cannot hold is the sum of two terms.
DEVICE Scaling scaling(Run run, float unit) {
    Scaling found;
    float scale = run.scale * (unit * LEVEL_DIVISOR);
    UNROLL for (int term = 0; term < SCALE_TERMS; term++) {
        found.scale[term] = pack(scale, scale);
        scale -= widen<OPERAND>(found.scale[term]);
    }
    UNROLL for (int segment = 0; segment < 2; segment++) {
        int lift = (OPERAND == F16 ? 1024 >> place_of(segment) : 0) + (NARROW ? 0 : 128);
        float subtracted = (BIAS - lift - run.zero) / LEVEL_DIVISOR;
        found.zero[segment] = pack(subtracted, subtracted);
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

DEVICE float size(Run run) { return fabsf(run.scale) * PEAK + fabsf(run.offset); }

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
    return { { pack(quad.at[0], quad.at[2]), pack(quad.at[1], quad.at[3]) } };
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
