// A block multiplies ROWS rows of activations by WARPS * PANELS panels, over one slice of K.
// Chunks of both pass through STAGES buffers in shared memory.
//
//                   TILES x 8 rows of activations
//                  +---+---+---+---+
//   warp 0  PANELS |   |   |   |   |   each cell is one 16 x 8 matrix instruction,
//   warp 1  PANELS |   |   |   |   |   and four sums in each lane
//   ...            +---+---+---+---+
constexpr int TILES = ROWS / 8, THREADS = 32 * WARPS, COLUMNS = WARPS * PANELS * 16;

typedef Vector<float, 4> Sums[PANELS][TILES];

struct Stage {
    Prepared x[TILES];
    uint4 weights[WARPS][PANELS][CHUNK_VECTORS];
};

// The padding keeps a warp's stores in different banks.
struct Output { float sums[ROWS][COLUMNS + 4]; };

static_assert(STAGES * sizeof(Stage) <= SHARED_BYTES && sizeof(Output) <= SHARED_BYTES, "plans size shared memory");

DEVICE void copy_weights(Stage& stage, const uint4* const (&streams)[PANELS], u32 chunk, const Parameters& p) {
    UNROLL for (int panel = 0; panel < PANELS; panel++) {
        u32 at = chunk * CHUNK_VECTORS + threadIdx.x % 32;
        const uint4* source = streams[panel] + at;
        UNROLL for (int first = 0; first < CHUNK_VECTORS; first += 32) {
            u32 i = first + threadIdx.x % 32;
            if (i < CHUNK_VECTORS) copy_async(&stage.weights[threadIdx.x / 32][panel][i], source + first, at + first < p.panel_vectors);
        }
    }
}

DEVICE void copy_activations(Stage& stage, const Prepared* x, u32 chunk, const Parameters& p) {
    constexpr int LENGTH = sizeof(Prepared) / 16;
    UNROLL for (int first = 0; first < TILES * LENGTH; first += THREADS) {
        u32 i = first + threadIdx.x;
        if (i < TILES * LENGTH) copy_async((uint4*)stage.x + i, (const uint4*)(x + i / LENGTH * p.chunks + chunk) + i % LENGTH, true);
    }
}

// The 128 weights of a row that are one `part` of the chunk. Their codes are BITS vectors.
DEVICE void multiply_part(Sums& acc, const Stage& stage, u32 start, u32 part, float gain) {
    const auto& weights = stage.weights[threadIdx.x / 32];
    u32 g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    Words words[PANELS][2];
    UNROLL for (int pair = 0; pair < 4; pair++) {
        Levels levels[PANELS];
        UNROLL for (int panel = 0; panel < PANELS; panel++) {
#if INDEXED
            UNROLL for (int half = 0; half < 2; half++) words[panel][half] = { (const u32*)weights[panel] + g + 8 * half, 16, start, part * 128 + 4 * t };
#else
            UNROLL for (int vector = 0; vector < BITS; vector++) {
                // Each vector is loaded for the first segments that need it.
                const uint4* rows = &weights[panel][FIELD_VECTORS + (part * BITS + vector) * 16];
                if (vector * 4 / BITS == pair) load_matrix(words[panel][0][vector], words[panel][1][vector], rows + threadIdx.x % 16);
            }
#endif
            levels[panel] = unpack(words[panel], pair);
        }
        UNROLL for (int step = 0; step < 32 / DOT_LENGTH; step++) {
            u32 in_pair = step * DOT_LENGTH, i = part * 128 + pair * 32 + in_pair;
            Factors w[PANELS][2];
            UNROLL for (int at = 0; at < 2 * PANELS; at++) w[at / 2][at % 2] = factors(StoredFields{ weights[at / 2], g + at % 2 * 8 }, start, i, gain);
            UNROLL for (int tile = 0; tile < TILES; tile++) {
                Activations x = fetch(stage.x[tile], part * 4 + pair);
                // A dot product that is shorter than a segment belongs to some of the lanes.
                if (DOT_LENGTH < 16 && 4 * t / DOT_LENGTH != in_pair % 16 / DOT_LENGTH) x = Activations();
#if HAS_SCALE_SUMS
                Vector<ScaleSum, 2> scale_sums = ((const Vector<ScaleSum, 2>*)stage.x[tile].scale_sums[i / DOT_LENGTH])[t];
#else
                Vector<ScaleSum, 2> scale_sums = {};
#endif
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

// Split-K. Every slice leaves its sums in scratch. The one that ends last adds them all in the order of K,
// so that the result does not depend on which one that is. Only the last returns true.
DEVICE bool join_slices(Sums& acc, uint4* scratch, u32 rows, const Parameters& p) {
    auto place = [&](u32 slice, int fragment) {
        return (float4*)(scratch + p.sums_at) + (((u64)blockIdx.x * gridDim.y + slice) * PANELS * TILES + fragment) * THREADS + threadIdx.x;
    };
    auto is_padding = [&](int fragment) { return fragment % TILES * 8 + threadIdx.x % 4 * 2 >= rows; };
    UNROLL for (int fragment = 0; fragment < PANELS * TILES; fragment++) {
        const float* sums = acc[fragment / TILES][fragment % TILES].at;
        if (!is_padding(fragment)) *place(blockIdx.y, fragment) = make_float4(sums[0], sums[1], sums[2], sums[3]);
        acc[fragment / TILES][fragment % TILES] = {};
    }
    __shared__ bool is_last;
    __syncthreads();
    if (threadIdx.x == 0) {
        __threadfence();
        is_last = atomicAdd((u32*)(scratch + p.counts_at) + blockIdx.x, 1) == gridDim.y - 1;
        __threadfence();
    }
    __syncthreads();
    if (!is_last) return false;
    constexpr int AT_ONCE = PANELS * TILES < 4 ? 8 : PANELS * TILES < 16 ? 2 : 1;
    for (u32 first = 0; first < gridDim.y; first += AT_ONCE) {
        UNROLL for (int at = 0; at < AT_ONCE * PANELS * TILES; at++) {
            u32 slice = first + at / (PANELS * TILES), fragment = at % (PANELS * TILES);
            float4 part = slice >= gridDim.y || is_padding(fragment) ? make_float4(0, 0, 0, 0) : __ldcg(place(slice, fragment));
            float* sums = acc[fragment / TILES][fragment % TILES].at;
            sums[0] += part.x, sums[1] += part.y, sums[2] += part.z, sums[3] += part.w;
        }
    }
    return true;
}

// Goes through shared memory, so that neighbouring threads write neighbouring outputs.
DEVICE void finish(const Sums& acc, u32 first_m, u32 first_n, void* y, TENSOR_PARAMETERS const Parameters& p) {
    Output& output = *(Output*)dynamic_shared();
    __syncthreads();
    UNROLL for (int at = 0; at < PANELS * TILES * 4; at++) {
        u32 panel = at / 4 / TILES, tile = at / 4 % TILES, j = at % 4;
        u32 m = tile * 8 + threadIdx.x % 4 * 2 + j % 2, n = (threadIdx.x / 32 * PANELS + panel) * 16 + threadIdx.x % 32 / 4 + j / 2 * 8;
        output.sums[m][n] = acc[panel][tile].at[j];
    }
    __syncthreads();
    u32 rows = min((u32)ROWS, p.m - first_m), column = threadIdx.x % (COLUMNS / 4) * 4, n = first_n + column;
    for (u32 m = threadIdx.x / (COLUMNS / 4); m < rows; m += THREADS / (COLUMNS / 4)) {
        u64 row = p.first_row + first_m + m;
        Vector<float, 4> quad = *(const Vector<float, 4>*)&output.sums[m][column];
        UNROLL for (int j = 0; j < 4; j++) {
            if (n + j < p.n) quad.at[j] = epilogue(quad.at[j], row, n + j, y, TENSOR_ARGUMENTS p);
        }
        if (!columns_are_adjacent(p)) {
            UNROLL for (int j = 0; j < 4; j++) if (n + j < p.n) store<OUTPUT>(y, output_at(row, n + j, p), quad.at[j]);
            continue;
        }
        if (n + 4 <= p.n) {
            store_quad<OUTPUT>(y, output_at(row, n, p), quad);
        } else {
            UNROLL for (int j = 0; j < 3; j++) if (n + j < p.n) store<OUTPUT>(y, output_at(row, n, p) + j, quad.at[j]);
        }
    }
}

extern "C" __global__ void BOUNDS(THREADS) multiply(const uint4* __restrict__ weights, uint4* scratch, void* y, TENSOR_PARAMETERS Parameters p) {
    ENTER_WEIGHTS;
    ENTER_SCRATCH;
    // Blocks that read the same weights run side by side.
    u32 row_tiles = (p.m + ROWS - 1) / ROWS, first_m = blockIdx.x % row_tiles * ROWS, first_n = blockIdx.x / row_tiles * COLUMNS;
    u32 first = blockIdx.y * p.slice_chunks, end = min(first + p.slice_chunks, p.chunks);
    const Prepared* x = (const Prepared*)scratch + first_m / 8 * p.chunks;
    Stage* stages = (Stage*)dynamic_shared();

    const uint4* streams[PANELS];
    UNROLL for (int panel = 0; panel < PANELS; panel++) {
        // A panel past the end repeats the last.
        streams[panel] = weights + (u64)min(first_n / 16 + threadIdx.x / 32 * PANELS + panel, (p.n - 1) / 16) * p.panel_vectors;
    }
    UNROLL for (int stage = 0; stage < STAGES - 1; stage++) {
        if (first + stage < end) copy_weights(stages[stage], streams, first + stage, p);
    }
    load_table([](u32 bits) { return table_entry(bits); });
    await_earlier_kernels();
    admit_next_kernel();
    UNROLL for (int stage = 0; stage < STAGES - 1; stage++) {
        if (first + stage < end) copy_activations(stages[stage], x, first + stage, p);
        commit_copies();
    }

    Sums acc = {};
    for (u32 chunk = first, current = 0, vacant = STAGES - 1; chunk < end; chunk++) {
        await_copies<STAGES - 2>();
        __syncthreads();
        if (chunk + STAGES - 1 < end) {
            copy_weights(stages[vacant], streams, chunk + STAGES - 1, p);
            copy_activations(stages[vacant], x, chunk + STAGES - 1, p);
        }
        commit_copies();
        // With more straight-line code, ptxas loads so far ahead that it spills.
        _Pragma("unroll 1") for (u32 part = 0; part < CHUNK / 128; part++) multiply_part(acc, stages[current], chunk * CHUNK, part, GAIN(p));
        vacant = current;
        current = current == STAGES - 1 ? 0 : current + 1;
    }
    if (gridDim.y == 1 || join_slices(acc, scratch, p.m - first_m, p)) finish(acc, first_m, first_n, y, TENSOR_ARGUMENTS p);
}
