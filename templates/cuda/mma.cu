// A block multiplies ROWS rows of activations by WARPS * PANELS panels, over one slice of K.
// Chunks of both pass through STAGES buffers in shared memory.
//
//                   TILES x 8 rows of activations
//                  +---+---+---+---+
//   warp 0  PANELS |   |   |   |   |   each cell is one 16 x 8 matrix instruction,
//   warp 1  PANELS |   |   |   |   |   and four sums in each lane
//   ...            +---+---+---+---+
//
// With DIVIDES_K, all warps have the same panels, and take their chunks in turn. Stages then hold
// only weights, each warp's its own, so no warp waits for another until their sums are added.
constexpr int THREADS = 32 * WARPS, COLUMNS = WARPS * PANELS * 16;
// In a gated product the later half of the warps has the up projection. A team is the warps that have the same panels.
constexpr int SIDE_WARPS = WARPS / SIDES, TEAM = DIVIDES_K ? SIDE_WARPS : 1, WIDTH = COLUMNS / SIDES / TEAM;

struct Stage {
#if !DIVIDES_K
    Prepared x[TILES];
#endif
    Chunks weights[WARPS];
};

// The padding keeps a warp's stores in different banks.
struct Output { float sums[ROWS][COLUMNS + 4]; };

// `load_codes` may read 16 vectors past its chunk.
static_assert(STAGES * sizeof(Stage) + SCALED * 256 <= SHARED_BYTES && sizeof(Output) <= SHARED_BYTES, "plans size shared memory");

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
#if !DIVIDES_K
    // A thread stays within one tile for as long as it can, where addresses differ by constants.
    constexpr int LENGTH = sizeof(Prepared) / 16, AT_ONCE = TILES < WARPS ? TILES : WARPS, SHARERS = THREADS / AT_ONCE;
    UNROLL for (int first_tile = 0; first_tile < TILES; first_tile += AT_ONCE) {
        u32 tile = first_tile + threadIdx.x / SHARERS, i = threadIdx.x % SHARERS;
        uint4* to = (uint4*)&stage.x[tile] + i;
        const uint4* from = (const uint4*)(x + tile * p.chunks + chunk) + i;
        // An expert's rows are not padded to a whole tile.
        bool exists = !ROUTED || tile * 8 < rows;
        UNROLL for (int first = 0; first < LENGTH; first += SHARERS) {
            if (first + i < LENGTH) copy_async(to + first, from + first, exists);
        }
    }
#endif
}

// An expert's last tile is often nearly empty, and then takes a loop for fewer rows.
template <int USED, class FindX> DEVICE void multiply_chunk(Sums& acc, Rows& own, const Stage& stage, FindX find_x, u32 start, const Tile& tile) {
    if constexpr (ROUTED && USED > 1) {
        if (tile.rows <= USED / 2 * 8) return multiply_chunk<USED / 2>(acc, own, stage, find_x, start, tile);
    }
    // With more straight-line code, ptxas loads so far ahead that it spills.
    _Pragma("unroll 1") for (u32 part = 0; part < CHUNK / 128; part++) {
        multiply_part<USED>(acc, own, stage.weights[threadIdx.x / 32], find_x(part), start, part, tile.gain);
    }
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

// Four sums of each warp of a team, added in order.
DEVICE Vector<float, 4> add_team(const float* first) {
    Vector<float, 4> total = *(const Vector<float, 4>*)first;
    UNROLL for (int member = 1; member < TEAM; member++) {
        Vector<float, 4> sums = *(const Vector<float, 4>*)(first + member * WIDTH);
        UNROLL for (int j = 0; j < 4; j++) total.at[j] += sums.at[j];
    }
    return total;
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
        Vector<float, 4> quad = add_team(&output.sums[m][column]), up = add_team(&output.sums[m][COLUMNS - TEAM * WIDTH + column]);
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

ENTRY(BOUNDS(THREADS)) multiply(JOINT_PARAMETERS const uint4* __restrict__ weights, UP_PARAMETER CHOICES_PARAMETER X_PARAMETERS void* y, TENSOR_PARAMETERS Parameters p) {
    ENTER_WEIGHTS;
    ENTER_SCRATCH;
    ENTER_BLOCK;
    bool is_up = GATED && threadIdx.x / 32 >= SIDE_WARPS;
    Tile tile(block.tile, WIDTH, is_up, weights, UP_ARGUMENT, CHOICES_ARGUMENT, scratch, p);
    if (ROUTED && tile.rows == 0) return await_earlier_kernels();
    u32 warp = threadIdx.x / 32 - is_up * SIDE_WARPS;
    u32 first = block.slice * p.slice_chunks + warp % TEAM, end = min((block.slice + 1) * p.slice_chunks, p.chunks);
    const Prepared* tiles = DIRECT ? nullptr : (const Prepared*)prepared + tile.first_m / 8 * p.chunks;
    Stage* stages = (Stage*)dynamic_shared();

    const uint4* streams[PANELS];
    UNROLL for (int panel = 0; panel < PANELS; panel++) streams[panel] = tile.stream(tile.across * WIDTH / 16 + warp / TEAM * PANELS + panel, p);
    await_weights();
    UNROLL for (int stage = 0; stage < STAGES - 1; stage++) {
        if (first + stage * TEAM < end) copy_weights(stages[stage], streams, first + stage * TEAM, p);
        if (DIVIDES_K) commit_copies();
    }
    Rows own(streams, p);
    await_earlier_kernels();
    admit_next_kernel();
    UNROLL for (int stage = 0; stage < STAGES - 1 && !DIVIDES_K; stage++) {
        if (first + stage < end) copy_activations(stages[stage], tiles, tile.rows, first + stage, p);
        commit_copies();
    }

    Sums acc = {};
    for (u32 chunk = first, current = 0, vacant = STAGES - 1; chunk < end; chunk += TEAM) {
        await_copies<STAGES - 2>();
        if (DIVIDES_K) __syncwarp();
        else __syncthreads();
        u32 ahead = chunk + (STAGES - 1) * TEAM;
        if (ahead < end) {
            copy_weights(stages[vacant], streams, ahead, p);
            copy_activations(stages[vacant], tiles, tile.rows, ahead, p);
        }
        commit_copies();
        auto find_x = [&](u32 part) {
#if DIRECT
            return PartOfX(x, COLUMNS_ARGUMENT, tile, chunk * CHUNK + part * 128, p);
#elif DIVIDES_K
            return PartOfX{ tiles + chunk, p.chunks, part };
#else
            return PartOfX{ stages[current].x, 1, part };
#endif
        };
        multiply_chunk<TILES>(acc, own, stages[current], find_x, chunk * CHUNK, tile);
        vacant = current;
        current = current == STAGES - 1 ? 0 : current + 1;
    }
    own.end(acc);
    // Plans never split the K of experts, nor a K that warps divide.
    if (ROUTED || DIVIDES_K || block.slices() == 1 || join_slices(acc, block, scratch, tile.rows, p)) finish(acc, tile, scratch, y, TENSOR_ARGUMENTS p);
}
