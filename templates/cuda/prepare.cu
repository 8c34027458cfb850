// `prepare` leaves the activations in scratch just as `multiply` reads them, with zeros up to
// whole tiles and chunks. A launch of its own costs latency, but takes strides, types, padding and
// quantizing out of the inner loop.
//
// Scratch has a `Prepared` for each chunk of each INTERLEAVED rows. The kernel family defines
// those two, and `store_prepared`.
static_assert(sizeof(Prepared) == INTERLEAVED * PREPARED_ROW_BYTES, "plans size the scratch");

#if !TRANSFORMS_INPUT
// The quad at place `k`, or zeros from `length` on.
DEVICE Vector<float, 4> load_quad(const Source& x, u32 k, u32 length) {
    Vector<float, 4> quad;
    UNROLL for (int j = 0; j < 4; j++) quad.at[j] = k < length ? x.at(k, j) : 0;
    return quad;
}
#endif

#if INTEGER
// The scale of the group that holds activation `k`: NaN if any of its values is not finite. The lane
// has HELD `quads` of that group already, from `k` on and 128 apart.
template <int HELD> DEVICE float group_scale(const Source& x, u32 length, u32 k, const Vector<float, 4>* quads) {
    // Neighbouring lanes that are sure to be in the same group share the work.
    constexpr int LANES = (GROUP & -GROUP) < 128 ? (GROUP & -GROUP) / 4 : 32;
    u32 peak = 0;
    auto include = [&](float value) { peak = max(peak, __float_as_uint(value) & 0x7fffffffu); };
    if (GROUP == 4 * LANES * HELD) {
        UNROLL for (int i = 0; i < 4 * HELD; i++) include(quads[i / 4].at[i % 4]);
    } else {
        // The lanes of a warp end together, since they may share the work of loading.
        u32 first = k - k % GROUP, end = min(first + GROUP, (length + 127) / 128 * 128);
        for (u32 at = first + k % (4 * LANES); at < end; at += 4 * LANES) {
            Vector<float, 4> other = load_quad(x, at, length);
            UNROLL for (int i = 0; i < 4; i++) include(other.at[i]);
        }
    }
    UNROLL for (int step = 1; step < LANES; step *= 2) peak = max(peak, __shfl_xor_sync(~0u, peak, step));
    return peak < 0x7f800000u ? __fdiv_rn(__uint_as_float(peak), 127) : __uint_as_float(0x7fc00000u);
}

// Each value over `scale`, rounded as a division would, and at most about 127.
DEVICE void divide(Vector<float, 4>& quad, float scale) {
    if (scale >= 0x1p-60f && scale <= 0x1p60f) {
        // With a correctly rounded reciprocal, one correction gives the correctly rounded quotient.
        // Four divisions would each branch, and so run one after another.
        float reciprocal = __frcp_rn(scale);
        UNROLL for (int j = 0; j < 4; j++) {
            float estimate = __fmul_rn(quad.at[j], reciprocal);
            quad.at[j] = fmaf(fmaf(-estimate, scale, quad.at[j]), reciprocal, estimate);
        }
    } else {
        UNROLL for (int j = 0; j < 4; j++) quad.at[j] = scale > 0 ? fminf(fmaxf(__fdiv_rn(quad.at[j], scale), -127), 127) : 0;
    }
}
#else
template <int HELD> DEVICE float group_scale(const Source&, u32, u32, const Vector<float, 4>*) { return 1; }
#endif

// A quad as it is stored, with the scale and the sum of its dot product. All lanes of a warp make theirs together.
struct EncodedQuad {
    ScaleSum scale_sum;
#if INTEGER
    u32 values;
#else
    Vector<float, 4> values;
#endif

    DEVICE EncodedQuad(Vector<float, 4> quad, float scale) {
#if INTEGER
        divide(quad, scale);
        // Adding this rounds to an integer, and leaves that in the low bits.
        constexpr float LIFT = 0x1.8p23f;
        u32 lifted[4];
        UNROLL for (int j = 0; j < 4; j++) {
            lifted[j] = __float_as_uint(__fadd_rn(quad.at[j], LIFT));
            quad.at[j] = __uint_as_float(lifted[j]) - LIFT;
        }
        values = pick_bytes(pick_bytes(lifted[0], lifted[1], 0x40), pick_bytes(lifted[2], lifted[3], 0x40), 0x5410);
#else
        values = quad;
#endif
#if HAS_SCALE_SUMS
        float sum = (quad.at[0] + quad.at[1]) + (quad.at[2] + quad.at[3]);
        UNROLL for (int step = 1; step < DOT_LENGTH / 4; step *= 2) sum += __shfl_xor_sync(~0u, sum, step);
        scale_sum = { scale, scale * sum };
#endif
    }

    // At value `i` of a row's chunk.
    DEVICE void store(Prepared& out, u32 row, u32 i) const {
#if HAS_SCALE_SUMS
        if (i % DOT_LENGTH == 0) out.scale_sums[i / DOT_LENGTH][row % INTERLEAVED] = scale_sum;
#endif
        auto consumed = values;
        store_prepared(out, row, i, consumed);
    }
};

#if DIRECT

// In place of the kernel: a warp prepares some chunks of one row.
template <int CHUNKS> DEVICE void prepare_chunks(Prepared (&out)[CHUNKS], const Source& x, u32 first_chunk, u32 length) {
    constexpr int QUADS = CHUNKS * CHUNK / 128, HELD = GROUP == 256 ? 2 : 1;
    u32 i = threadIdx.x % 32 * 4, k = first_chunk * CHUNK + i;
    Vector<float, 4> quads[QUADS];
    if (x.is_dense(first_chunk * CHUNK, 128 * QUADS, length)) {
        UNROLL for (int at = 0; at < QUADS; at++) quads[at] = widen_quad(x.dense_quads(k)[32 * at]);
    } else {
        UNROLL for (int at = 0; at < QUADS; at++) quads[at] = load_quad(x, k + 128 * at, length);
    }
    float scales[QUADS / HELD];
    UNROLL for (int at = 0; at < QUADS; at += HELD) scales[at / HELD] = group_scale<HELD>(x, length, k + 128 * at, quads + at);
    UNROLL for (int at = 0; at < QUADS; at++) EncodedQuad(quads[at], scales[at / HELD]).store(out[128 * at / CHUNK], 0, 128 * at % CHUNK + i);
}

#else

// Split-K counts the finished slices of each tile.
DEVICE void clear_counts(uint4* scratch, const Parameters& p) {
    for (u32 tile = blockIdx.x * 256 + threadIdx.x; tile < p.counts; tile += gridDim.x * 256) ((u32*)(scratch + p.counts_at))[tile] = 0;
}

#if TRANSFORMS_INPUT
// Left to itself, ptxas spills to stay within 32 registers.
#define PREPARE_BOUNDS __launch_bounds__(256, 4)
#else
#define PREPARE_BOUNDS __launch_bounds__(256)
#endif

// A thread for each quad.
ENTRY(PREPARE_BOUNDS) prepare(const void* x, uint4* scratch, COLUMNS_PARAMETER CHOICES_PARAMETER Parameters p) {
    // `multiply` reads weights before it waits, so it may start only when they are written.
    // Defining CONSTANT_WEIGHTS promises that no kernel writes them, and lets it start sooner.
    // Only these first loads overlap the kernel ahead: prefetching more weights into L2 made an H200
    // slower at every distance from 4 to 40 MiB. Which expert's weights to read is never constant.
#if defined(CONSTANT_WEIGHTS) && !ROUTED
    admit_next_kernel();
    await_earlier_kernels();
#else
    await_earlier_kernels();
    admit_next_kernel();
#endif
    ENTER_SCRATCH;
    clear_counts(scratch, p);
    u64 row_chunk = (u64)blockIdx.x * (1024 / CHUNK) + threadIdx.x / (CHUNK / 4);
    if (row_chunk >= (u64)(p.m + ROWS - 1) / ROWS * ROWS * p.chunks) return;

    u32 row = (u32)row_chunk / p.chunks, chunk = (u32)row_chunk % p.chunks, i = threadIdx.x * 4 % CHUNK;
    u32 k = chunk * CHUNK + i, length = row < p.m ? p.k : 0;
#if ROUTED
    if (row >= p.m) return;
    Source source = routed_source(x, COLUMNS_ARGUMENT, choices, row, p);
#else
    Source source(x, COLUMNS_ARGUMENT, p.first_row + row, p);
#endif
    Vector<float, 4> quad = load_quad(source, k, length);

    EncodedQuad encoded(quad, group_scale<1>(source, length, k, &quad));
    auto store_as = [&](u32 row) { encoded.store(((Prepared*)scratch)[row / INTERLEAVED * p.chunks + chunk], row, i); };
#if ROUTED
    for_each_place(row, scratch, p, store_as);
#else
    store_as(row);
#endif
}

#endif
