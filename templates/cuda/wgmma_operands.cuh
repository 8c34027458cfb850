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

// Stores the quad at value `i` of a row's chunk. Weights come out of a word as bytes 0 and 2, then 1 and 3.
DEVICE void store_prepared(Prepared& out, u32 row, u32 i, const Vector<float, 4>& quad) {
    u32 t = i / 32 % 4, step = step_of(i / 4 % 8, t);
    UNROLL for (int pair = 0; pair < 2; pair++) {
        out.slabs[i / PART][step / 4].words[row % ROWS][(step % 4 * 2 + pair) ^ row % 8][t] = pack(quad.at[pair], quad.at[pair + 2]);
    }
}

// Each way of scaling defines these, and rounds a weight to OPERAND once:
//
//   Run      the fields of a run; `read_run` gives them, and `size` a limit of its weights
//   Scaling  what `scale_quad` needs of a run, whose weights it also multiplies by `unit`
//
// `scale_quad` gives weights 0 and 2 of a quad, then 1 and 3.
#if SCALE_TERMS > 0

// Integer levels, two at a time. Under the exponent of 1024 in f16, or of 128 in bf16, a small
// integer counts as itself. That lift and the zero point are subtracted exactly.
constexpr int FRACTION_BITS = OPERAND == F16 ? 10 : 7;
constexpr u32 BOTH = 0x10001, LIFTED = OPERAND == F16 ? 0x6400 : 0x4300;
// The second segment's codes need no shift if they lie in the fraction as they are.
constexpr bool IN_PLACE = NARROW && !INDEXED && 2 * BITS <= 8 && 2 * BITS <= FRACTION_BITS;
// Inverting its sign makes a byte unsigned. bf16 has no room for all eight bits.
constexpr u32 SIGN = OPERAND == F16 ? 128 : 64;
constexpr bool SPLITS_BYTES = !NARROW && OPERAND == BF16 && !SMALL_BYTES;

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
    float scale = run.scale * unit;
    UNROLL for (int term = 0; term < SCALE_TERMS; term++) {
        found.scale[term] = pack(scale, scale);
        scale -= widen<OPERAND>(found.scale[term]);
    }
    UNROLL for (int segment = 0; segment < 2; segment++) {
        int lift = SPLITS_BYTES ? 0 : (1 << (FRACTION_BITS - IN_PLACE * segment * BITS)) + (NARROW ? 0 : SIGN);
        found.zero[segment] = pack(run.zero + (lift - BIAS), run.zero + (lift - BIAS));
    }
    return found;
}

DEVICE Vector<u32, 2> scale_quad(const Codes& words, int segment, const Scaling& by) {
    auto subtract = [](u32 a, u32 b) { return OPERAND == F16 ? subtract_f16x2(a, b) : subtract_bf16x2(a, b); };
    auto multiply_add = [](u32 a, u32 b, u32 c) { return OPERAND == F16 ? multiply_add_f16x2(a, b, c) : multiply_add_bf16x2(a, b, c); };
#if NARROW
    u32 quad = raw_codes(words, IN_PLACE ? 0 : segment);
#else
    u32 quad = bytes(words, segment);
#endif
    u32 place = IN_PLACE * segment * BITS;
    Vector<u32, 2> found;
    UNROLL for (int pair = 0; pair < 2; pair++, quad >>= 8) {
        u32 level;
        if (NARROW) level = mask_and_flip(quad, ((1u << BITS) - 1) * BOTH << place, (LIFTED - (place << FRACTION_BITS)) * BOTH);
        else if (!SPLITS_BYTES) level = mask_and_flip(quad, (2 * SIGN - 1) * BOTH, (LIFTED + SIGN) * BOTH);
        // The sign turns the 128 that is subtracted into 256.
        else level = subtract(mask_and_flip(quad, 0x7f * BOTH, LIFTED * BOTH), mask_and_flip(quad, 0x80 * BOTH, LIFTED * BOTH));
        if (!SPLITS_BYTES || HAS_ZERO || BIAS != 0) level = subtract(level, by.zero[segment]);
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
        Codes words;
        load_codes(words, at, step);
        UNROLL for (int j = 0; j < 4; j++) peak = fmaxf(peak, fabsf(levels<0>(words, step % 2).at[j]));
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

DEVICE Vector<u32, 2> scale_quad(const Codes& words, int segment, const Scaling& by) {
#if PLAIN
    if (WEIGHT == OPERAND) return { { words[2 * segment], words[2 * segment + 1] } };
#endif
    Vector<float, 4> quad = levels<0>(words, segment);
    UNROLL for (int j = 0; j < 4; j++) {
#if NARROW
        quad.at[j] = __uint_as_float(pick_bytes(codes(words, segment), 0x43000000u, 0x7044 + 0x100 * j));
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
