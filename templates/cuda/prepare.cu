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
// The scale of the group that holds activation `k`: NaN if any of its values is not finite.
DEVICE float group_scale(const Source& x, u32 length, u32 k, const Vector<float, 4>& quad) {
    // Neighbouring lanes that are sure to be in the same group share the work.
    constexpr int LANES = (GROUP & -GROUP) < 128 ? (GROUP & -GROUP) / 4 : 32;
    u32 peak = 0;
    auto include = [&](float value) { peak = max(peak, __float_as_uint(value) & 0x7fffffffu); };
    if (GROUP == 4 * LANES) {
        UNROLL for (int i = 0; i < 4; i++) include(quad.at[i]);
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
#endif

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

    ScaleSum found = { 1, 0 };
#if INTEGER
    found.scale = group_scale(source, length, k, quad);
    u32 codes = 0;
    UNROLL for (int j = 0; j < 4; j++) {
        // Dividing, because the reciprocal of a tiny scale is infinite.
        quad.at[j] = found.scale > 0 ? rintf(fminf(fmaxf(__fdiv_rn(quad.at[j], found.scale), -127), 127)) : 0;
        codes |= (__float2int_rn(quad.at[j]) & 0xffu) << 8 * j;
    }
#endif
#if HAS_SCALE_SUMS
    float sum = (quad.at[0] + quad.at[1]) + (quad.at[2] + quad.at[3]);
    UNROLL for (int step = 1; step < DOT_LENGTH / 4; step *= 2) sum += __shfl_xor_sync(~0u, sum, step);
    found.sum = found.scale * sum;
#endif

    auto store_as = [&](u32 row) {
        Prepared& out = ((Prepared*)scratch)[row / INTERLEAVED * p.chunks + chunk];
#if HAS_SCALE_SUMS
        if (i % DOT_LENGTH == 0) out.scale_sums[i / DOT_LENGTH][row % INTERLEAVED] = found;
#endif
#if INTEGER
        store_prepared(out, row, i, codes);
#else
        Vector<float, 4> consumed = quad;
        store_prepared(out, row, i, consumed);
#endif
    };
#if ROUTED
    for_each_place(row, scratch, p, store_as);
#else
    store_as(row);
#endif
}
