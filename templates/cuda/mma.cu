// A block multiplies ROWS rows of activations by WARPS * PANELS panels, over one slice of K.
// Chunks of both pass through STAGES buffers in shared memory.
//
//                   TILES x 8 rows of activations
//                  +---+---+---+---+
//   warp 0  PANELS |   |   |   |   |   each cell is one 16 x 8 matrix instruction,
//   warp 1  PANELS |   |   |   |   |   and four sums in each lane
//   ...            +---+---+---+---+
constexpr int TILES = ROWS / 8, THREADS = 32 * WARPS, COLUMNS = WARPS * PANELS * 16;
// In a gated product the later half of the warps has the up projection.
constexpr int SIDE_WARPS = WARPS / SIDES, WIDTH = COLUMNS / SIDES;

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

DEVICE void copy_activations(Stage& stage, const Prepared* x, u32 rows, u32 chunk, const Parameters& p) {
    constexpr int LENGTH = sizeof(Prepared) / 16;
    UNROLL for (int first = 0; first < TILES * LENGTH; first += THREADS) {
        u32 i = first + threadIdx.x;
        // An expert's rows are not padded to a whole tile.
        bool exists = !ROUTED || i / LENGTH * 8 < rows;
        if (i < TILES * LENGTH) copy_async((uint4*)stage.x + i, (const uint4*)(x + i / LENGTH * p.chunks + chunk) + i % LENGTH, exists);
    }
}

// The 128 weights of a row that are one `part` of the chunk, by the first USED x 8 rows of activations.
// Their codes are BITS vectors.
template <int USED> DEVICE void multiply_part(Sums& acc, const Stage& stage, u32 start, u32 part, const Tile& own) {
    const auto& weights = stage.weights[threadIdx.x / 32];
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
            UNROLL for (int at = 0; at < 2 * PANELS; at++) w[at / 2][at % 2] = factors(StoredFields{ weights[at / 2], g + at % 2 * 8 }, start, i, own.gain);
            UNROLL for (int tile = 0; tile < USED; tile++) {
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

// An expert's last tile is often nearly empty, and then takes a loop for fewer rows.
template <int USED> DEVICE void multiply_chunk(Sums& acc, const Stage& stage, u32 start, const Tile& tile) {
    if constexpr (ROUTED && USED > 1) {
        if (tile.rows <= USED / 2 * 8) return multiply_chunk<USED / 2>(acc, stage, start, tile);
    }
    // With more straight-line code, ptxas loads so far ahead that it spills.
    _Pragma("unroll 1") for (u32 part = 0; part < CHUNK / 128; part++) multiply_part<USED>(acc, stage, start, part, tile);
}

// Split-K. Every slice leaves its sums in scratch. The one that ends last adds them all in the order of K,
// so that the result does not depend on which one that is. Only the last returns true.
DEVICE bool join_slices(Sums& acc, Block block, uint4* scratch, u32 rows, const Parameters& p) {
    auto place = [&](u32 slice, int fragment) {
        return (float4*)(scratch + p.sums_at) + (((u64)block.tile * block.slices() + slice) * PANELS * TILES + fragment) * THREADS + threadIdx.x;
    };
    auto is_padding = [&](int fragment) { return fragment % TILES * 8 + threadIdx.x % 4 * 2 >= rows; };
    UNROLL for (int fragment = 0; fragment < PANELS * TILES; fragment++) {
        const float* sums = acc[fragment / TILES][fragment % TILES].at;
        if (!is_padding(fragment)) *place(block.slice, fragment) = make_float4(sums[0], sums[1], sums[2], sums[3]);
        acc[fragment / TILES][fragment % TILES] = {};
    }
    __shared__ bool is_last;
    __syncthreads();
    if (threadIdx.x == 0) {
        __threadfence();
        is_last = atomicAdd((u32*)(scratch + p.counts_at) + block.tile, 1) == block.slices() - 1;
        __threadfence();
    }
    __syncthreads();
    if (!is_last) return false;
    constexpr int AT_ONCE = PANELS * TILES < 4 ? 8 : PANELS * TILES < 16 ? 2 : 1;
    for (u32 first = 0; first < block.slices(); first += AT_ONCE) {
        UNROLL for (int at = 0; at < AT_ONCE * PANELS * TILES; at++) {
            u32 slice = first + at / (PANELS * TILES), fragment = at % (PANELS * TILES);
            float4 part = slice >= block.slices() || is_padding(fragment) ? make_float4(0, 0, 0, 0) : __ldcg(place(slice, fragment));
            float* sums = acc[fragment / TILES][fragment % TILES].at;
            sums[0] += part.x, sums[1] += part.y, sums[2] += part.z, sums[3] += part.w;
        }
    }
    return true;
}

// Goes through shared memory, so that neighbouring threads write neighbouring outputs.
DEVICE void finish(const Sums& acc, const Tile& own, const uint4* scratch, void* y, TENSOR_PARAMETERS const Parameters& p) {
    Output& output = *(Output*)dynamic_shared();
    __syncthreads();
    UNROLL for (int at = 0; at < PANELS * TILES * 4; at++) {
        u32 panel = at / 4 / TILES, tile = at / 4 % TILES, j = at % 4;
        u32 m = tile * 8 + threadIdx.x % 4 * 2 + j % 2, n = (threadIdx.x / 32 * PANELS + panel) * 16 + threadIdx.x % 32 / 4 + j / 2 * 8;
        output.sums[m][n] = acc[panel][tile].at[j];
    }
    __syncthreads();
    u32 rows = min((u32)ROWS, own.rows), column = threadIdx.x % (WIDTH / 4) * 4, n = own.across * WIDTH + column;
    for (u32 m = threadIdx.x / (WIDTH / 4); m < rows; m += THREADS / (WIDTH / 4)) {
        u64 row = own.row_of_y(m, scratch, p);
        Vector<float, 4> quad = *(const Vector<float, 4>*)&output.sums[m][column];
        Vector<float, 4> up = *(const Vector<float, 4>*)&output.sums[m][COLUMNS - WIDTH + column];
        UNROLL for (int j = 0; j < 4; j++) {
            if (n + j < p.n) quad.at[j] = epilogue(sum_of(quad.at[j], up.at[j]), row, n + j, y, TENSOR_ARGUMENTS p);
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

ENTRY(BOUNDS(THREADS)) multiply(JOINT_PARAMETERS const uint4* __restrict__ weights, UP_PARAMETER CHOICES_PARAMETER uint4* scratch, void* y, TENSOR_PARAMETERS Parameters p) {
    ENTER_WEIGHTS;
    ENTER_SCRATCH;
    ENTER_BLOCK;
    bool is_up = GATED && threadIdx.x / 32 >= SIDE_WARPS;
    Tile tile(block.tile, WIDTH, is_up, weights, UP_ARGUMENT, CHOICES_ARGUMENT, scratch, p);
    if (ROUTED && tile.rows == 0) return await_earlier_kernels();
    u32 first = block.slice * p.slice_chunks, end = min(first + p.slice_chunks, p.chunks);
    const Prepared* x = (const Prepared*)prepared + tile.first_m / 8 * p.chunks;
    Stage* stages = (Stage*)dynamic_shared();

    const uint4* streams[PANELS];
    UNROLL for (int panel = 0; panel < PANELS; panel++) {
        streams[panel] = tile.stream(tile.across * WIDTH / 16 + (threadIdx.x / 32 - is_up * SIDE_WARPS) * PANELS + panel, p);
#if ROW_TABLES
        tile.tables[panel] = row_table(streams[panel], 0, p);
#endif
    }
    UNROLL for (int stage = 0; stage < STAGES - 1; stage++) {
        if (first + stage < end) copy_weights(stages[stage], streams, first + stage, p);
    }
    load_table([](u32 bits) { return table_entry(bits); });
    await_earlier_kernels();
    admit_next_kernel();
    UNROLL for (int stage = 0; stage < STAGES - 1; stage++) {
        if (first + stage < end) copy_activations(stages[stage], x, tile.rows, first + stage, p);
        commit_copies();
    }

    Sums acc = {};
    for (u32 chunk = first, current = 0, vacant = STAGES - 1; chunk < end; chunk++) {
        await_copies<STAGES - 2>();
        __syncthreads();
        if (chunk + STAGES - 1 < end) {
            copy_weights(stages[vacant], streams, chunk + STAGES - 1, p);
            copy_activations(stages[vacant], x, tile.rows, chunk + STAGES - 1, p);
        }
        commit_copies();
        multiply_chunk<TILES>(acc, stages[current], chunk * CHUNK, tile);
        vacant = current;
        current = current == STAGES - 1 ? 0 : current + 1;
    }
    // Plans never split the K of experts.
    if (ROUTED || block.slices() == 1 || join_slices(acc, block, scratch, tile.rows, p)) finish(acc, tile, scratch, y, TENSOR_ARGUMENTS p);
}
