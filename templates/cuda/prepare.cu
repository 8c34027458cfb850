// Defining LEAST_BLOCKS, for a multiprocessor, overrides the compiler's trade of registers for blocks.
#ifdef LEAST_BLOCKS
#define BOUNDS(threads) __launch_bounds__(threads, LEAST_BLOCKS)
#else
#define BOUNDS(threads) __launch_bounds__(threads)
#endif

// `prepare` leaves the activations in scratch just as `multiply` reads them, with zeros up to
// whole tiles and chunks. Scratch has a `Prepared` for each chunk of each INTERLEAVED rows.
constexpr int INTERLEAVED = STAGES == 0 ? 1 : 8;

struct alignas(16) Prepared {
#if STAGES == 0 && INTEGER
    Vector<u32, 4> quads[CHUNK / 16];
#elif STAGES == 0
    Vector<float, 4> quads[CHUNK / 4];
#elif INTEGER
    Vector<u32, 2> fragments[CHUNK / 32][32]; // two slots for each lane of a matrix instruction
#else
    Vector<u32, 4> fragments[X_TERMS][CHUNK / 32][32];
#endif
#if HAS_RUNS
    Run runs[CHUNK / RUN][INTERLEAVED];
#endif
};
static_assert(sizeof(Prepared) == PREPARED_BYTES, "plans size the scratch");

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
        u32 first = k - k % GROUP, end = min(first + GROUP, length);
        for (u32 at = first + k % (4 * LANES); at < end; at += 4 * LANES) {
            UNROLL for (int i = 0; i < 4; i++) include(x.at(at, i));
        }
    }
    UNROLL for (int step = 1; step < LANES; step *= 2) peak = max(peak, __shfl_xor_sync(~0u, peak, step));
    return peak < 0x7f800000u ? __fdiv_rn(__uint_as_float(peak), 127) : __uint_as_float(0x7fc00000u);
}
#endif

// A thread for each quad.
extern "C" __global__ void __launch_bounds__(256) prepare(const void* x, uint4* scratch, COLUMNS_PARAMETER Parameters p) {
    // `multiply` reads weights before it waits, so it may start only when they are written.
    // Defining CONSTANT_WEIGHTS promises that no kernel writes them, and lets it start sooner.
#ifdef CONSTANT_WEIGHTS
    admit_next_kernel();
    await_earlier_kernels();
#else
    await_earlier_kernels();
    admit_next_kernel();
#endif
    ENTER_SCRATCH;
    u32 thread = blockIdx.x * 256 + threadIdx.x;
    for (u32 tile = thread; tile < p.counts; tile += gridDim.x * 256) ((u32*)(scratch + p.counts_at))[tile] = 0;
    u64 record = (u64)blockIdx.x * (1024 / CHUNK) + threadIdx.x / (CHUNK / 4);
    if (record >= (u64)(p.m + ROWS - 1) / ROWS * ROWS * p.chunks) return;

    u32 row = (u32)record / p.chunks, chunk = (u32)record % p.chunks, i = threadIdx.x * 4 % CHUNK;
    u32 k = chunk * CHUNK + i, length = row < p.m ? p.k : 0;
    Source source(x, COLUMNS_ARGUMENT, p.first_row + row, p);
    Prepared& out = ((Prepared*)scratch)[row / INTERLEAVED * p.chunks + chunk];
    Vector<float, 4> quad;
    UNROLL for (int j = 0; j < 4; j++) quad.at[j] = k < length ? source.at(k, j) : 0;

    Run run = { 1, 0 };
#if INTEGER
    run.scale = group_scale(source, length, k, quad);
    u32 codes = 0;
    UNROLL for (int j = 0; j < 4; j++) {
        // Dividing, because the reciprocal of a tiny scale is infinite.
        quad.at[j] = run.scale > 0 ? rintf(fminf(fmaxf(__fdiv_rn(quad.at[j], run.scale), -127), 127)) : 0;
        codes |= (__float2int_rn(quad.at[j]) & 0xffu) << 8 * j;
    }
#endif
#if HAS_RUNS
    float sum = (quad.at[0] + quad.at[1]) + (quad.at[2] + quad.at[3]);
    UNROLL for (int step = 1; step < RUN / 4; step *= 2) sum += __shfl_xor_sync(~0u, sum, step);
    run.sum = run.scale * sum;
    if (i % RUN == 0) out.runs[i / RUN][row % INTERLEAVED] = run;
#endif

#if STAGES == 0 && INTEGER
    out.quads[i / 16].at[i / 4 % 4] = codes;
#elif STAGES == 0
    out.quads[i / 4] = quad;
#elif INTEGER
    out.fragments[i / 32][row % 8 * 4 + i / 4 % 4].at[i / 16 % 2] = codes;
#else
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
#endif
}
