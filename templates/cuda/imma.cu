// A block multiplies ROWS rows of codes by COLUMNS rows of levels, in integers, over all of K.
// Chunks of both pass through STAGES buffers in shared memory.
//
//                     TILES x 8 rows of codes
//                    +---+---+---+---+
//   one warp  PANELS |   |   |   |   |   each cell is one 16 x 8 matrix instruction; a block
//                    |   |   |   |   |   is WARPS_DOWN warps along M, by WARPS_ACROSS along N
//                    +---+---+---+---+
//
// Tensor cores take the codes as they are: sum((code - zero) * level) is sum(code * level) - zero * sum(level).
// Either term may wrap around, since their difference does not.
constexpr int TILES = ROWS / WARPS_DOWN / 8, PANELS = COLUMNS / WARPS_ACROSS / 16;

struct Sums {
    int products[PANELS][TILES][4];
    // Of this lane's quads of its two rows.
    int levels[PANELS][2];
};

struct Stage {
    Codes x;
    uint4 weights[COLUMNS / 16][CHUNK_VECTORS];
};

// The outputs that a thread finishes and stores together.
constexpr int RUN = 8;

// The first quads of a row's runs come before the second ones. With the gap between them, neither
// the stores of fragments nor the loads of runs meet in a bank.
struct Output {
    Vector<float, 4> quads[ROWS][COLUMNS / 4 + 1];
    DEVICE Vector<float, 4>& quad(u32 m, u32 run, u32 half) { return quads[m][half * (COLUMNS / RUN + 1) + run]; }
    DEVICE float& at(u32 m, u32 n) { return quad(m, n / RUN, n / 4 % 2).at[n % 4]; }
};

static_assert(STAGES * sizeof(Stage) <= SHARED_BYTES && sizeof(Output) <= SHARED_BYTES, "plans size shared memory");

// A panel past the end repeats the last.
DEVICE const uint4* stream(const uint4* weights, u32 panel, const Parameters& p) { return weights + (u64)min(panel, (p.n - 1) / 16) * p.panel_vectors; }

// The threads that copy one panel.
constexpr int COPIERS = THREADS / (COLUMNS / 16);

DEVICE void copy_weights(Stage& stage, const uint4* own_stream, u32 chunk, const Parameters& p) {
    u32 at = chunk * CHUNK_VECTORS + threadIdx.x % COPIERS;
    UNROLL for (int first = 0; first < CHUNK_VECTORS; first += COPIERS) {
        u32 i = first + threadIdx.x % COPIERS;
        if (i < CHUNK_VECTORS) copy_async(&stage.weights[threadIdx.x / COPIERS][i], own_stream + at + first, at + first < p.panel_vectors);
    }
}

// Each level is a signed byte in this mode. Only codes below 128 have a bias, so adding it carries nothing.
DEVICE u32 signed_levels(const Words& words, int segment) {
    return (bytes(words, segment) + (BIAS & 0x7f) * 0x01010101u) ^ (BIAS & 0x80) * 0x01010101u;
}

// The 128 weights of a row that are one `part` of the chunk. Their codes are BITS vectors.
DEVICE void multiply_part(Sums& sums, Stage& stage, u32 start, u32 part) {
    u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    Words words[PANELS][2];
    UNROLL for (int half = 0; half < 2; half++) {
        u32 levels[PANELS][2][4];
        UNROLL for (int panel = 0; panel < PANELS; panel++) {
            const uint4* chunk = stage.weights[warp % WARPS_ACROSS * PANELS + panel];
#if INDEXED
            UNROLL for (int i = 0; i < 2; i++) words[panel][i] = { (const u32*)chunk + lane / 4 + 8 * i, 16, start, part * 128 + lane % 4 * 4, lane / 4 + 8 * i };
#else
            UNROLL for (int vector = 0; vector < BITS; vector++) {
                const uint4* rows = chunk + FIELD_VECTORS + (part * BITS + vector) * 16;
                if (vector * 2 / BITS == half) load_matrix(words[panel][0][vector], words[panel][1][vector], rows + lane % 16);
            }
#endif
            UNROLL for (int i = 0; i < 8; i++) {
                levels[panel][i / 4][i % 4] = signed_levels(words[panel][i % 2], 4 * half + i / 2);
                sums.levels[panel][i % 2] = dot_bytes(levels[panel][i / 4][i % 4], 0x01010101u, sums.levels[panel][i % 2]);
            }
        }
        UNROLL for (int tile = 0; tile < TILES; tile++) {
            u32 codes[4];
            load_four_matrices(codes, stage.x.at(warp / WARPS_ACROSS * TILES * 8 + lane % 8, part * 8 + half * 4 + lane / 8) + tile * 8 * SEGMENTS);
            UNROLL for (int at = 0; at < 2 * PANELS; at++) {
                int step = at / PANELS, panel = at % PANELS;
                if (INPUT == U8) mma_u8_k32(sums.products[panel][tile], levels[panel][step], codes[2 * step], codes[2 * step + 1]);
                else mma_i8_k32(sums.products[panel][tile], levels[panel][step], codes[2 * step], codes[2 * step + 1]);
            }
        }
    }
}

// In the CPU's order: the whole sum is rounded to a float, and then takes the scale of x and that of its column.
DEVICE void scale_sums(Output& output, const Sums& sums, const float* scales, float x_scale, const Parameters& p) {
    u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    UNROLL for (int i = 0; i < 2 * PANELS; i++) {
        u32 levels = sums.levels[i / 2][i % 2], n = warp % WARPS_ACROSS * PANELS * 16 + i * 8 + lane / 4;
        UNROLL for (int step = 1; step < 4; step *= 2) levels += __shfl_xor_sync(~0u, levels, step);
        u32 excess = levels * __float2int_rn(p.x_zero);
        float scale = scales[n];
        UNROLL for (int j = 0; j < 2 * TILES; j++) {
            int sum = sums.products[i / 2][j / 2][i % 2 * 2 + j % 2] - excess;
            output.at((warp / WARPS_ACROSS * TILES + j / 2) * 8 + lane % 4 * 2 + j % 2, n) = __fmul_rn(__fmul_rn(__int2float_rn(sum), x_scale), scale);
        }
    }
}

constexpr int OUTPUT_BYTES = OUTPUT == F32 ? 4 : OUTPUT == U8 || OUTPUT == I8 ? 1 : 2;

// Whether each row of y is whole runs, which are aligned for `store_run`.
DEVICE bool has_runs(const void* y, const Parameters& p) {
#if CONVOLVES
    u32 pitch = p.window.y_pixel;
#else
    u32 pitch = p.y_stride;
#endif
    return columns_are_adjacent(p) && (p.n | pitch) % RUN == 0 && (u64)y % min(RUN * OUTPUT_BYTES, 16) == 0;
}

DEVICE void store_run(void* y, u64 at, const float (&values)[RUN]) {
    u32 words[RUN * OUTPUT_BYTES / 4];
    UNROLL for (int i = 0; i < RUN * OUTPUT_BYTES / 4; i++) {
        // Beside 1.5 * 2^23 a code is the low byte of a float, which is faster than a conversion.
        auto code = [&](int j) { return __float_as_uint(values[(4 * i + j) % RUN] + 12582912.0f); };
        if (OUTPUT_BYTES == 1) words[i] = pick_bytes(pick_bytes(code(0), code(1), 0x40), pick_bytes(code(2), code(3), 0x40), 0x5410);
        else if (OUTPUT_BYTES == 2) words[i] = narrow<OUTPUT>(values[2 * i % RUN]) | narrow<OUTPUT>(values[(2 * i + 1) % RUN]) << 16;
        else words[i] = __float_as_uint(values[i]);
    }
    u8* address = (u8*)y + at * OUTPUT_BYTES;
    if constexpr (OUTPUT_BYTES == 1) *(uint2*)address = make_uint2(words[0], words[1]);
    UNROLL for (int i = 0; i + 4 <= RUN * OUTPUT_BYTES / 4; i += 4) ((uint4*)address)[i / 4] = make_uint4(words[i], words[i + 1], words[i + 2], words[i + 3]);
}

// A thread takes one run of several rows before it stores any. The loads of their operands then overlap,
// and those by column are shared.
DEVICE void finish_runs(Output& output, u32 first_m, u32 first_n, void* y, TENSOR_PARAMETERS Parameters p) {
#if CONVOLVES
    // With channels last, each pixel can count as an image. That takes the divisions out of addresses.
    p.window.pixels = 1, p.window.y_image = p.window.y_pixel, p.window.y_channel = 1;
#endif
    constexpr int STEP = THREADS / (COLUMNS / RUN), AT_ONCE = ROWS / STEP < 4 ? ROWS / STEP : 4;
    u32 rows = min((u32)ROWS, p.m - first_m), run = threadIdx.x % (COLUMNS / RUN);
    u64 top = p.first_row + first_m, n = first_n + run * RUN;
    if (n >= p.n) return;
    _Pragma("unroll 1") for (u32 first = threadIdx.x / (COLUMNS / RUN); first < rows; first += AT_ONCE * STEP) {
        float values[AT_ONCE][RUN];
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
            // A row past the end repeats the thread's first, since other threads may have written any other.
            u32 m = first + i * STEP < rows ? first + i * STEP : first;
            Vector<float, 4> quads[2] = { output.quad(m, run, 0), output.quad(m, run, 1) };
            UNROLL for (int j = 0; j < RUN; j++) values[i][j] = epilogue(quads[j / 4].at[j % 4], top + m, n + j, y, TENSOR_ARGUMENTS p);
        }
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
            if (first + i * STEP < rows) store_run(y, output_at(top + first + i * STEP, n, p), values[i]);
        }
    }
}

// For any layout of y. Neighbouring threads write neighbouring outputs.
DEVICE void finish_each(Output& output, u32 first_m, u32 first_n, void* y, TENSOR_PARAMETERS const Parameters& p) {
    _Pragma("unroll 1") for (u32 at = threadIdx.x; at < ROWS * COLUMNS; at += THREADS) {
        u32 m = columns_are_adjacent(p) ? at / COLUMNS : at % ROWS, n = columns_are_adjacent(p) ? at % COLUMNS : at / ROWS;
        if (first_m + m >= p.m || first_n + n >= p.n) continue;
        u64 row = p.first_row + first_m + m;
        store<OUTPUT>(y, output_at(row, first_n + n, p), epilogue(output.at(m, n), row, first_n + n, y, TENSOR_ARGUMENTS p));
    }
}

// Several blocks on a multiprocessor let the epilogue of one overlap the products of another.
#ifndef LEAST_BLOCKS
#undef BOUNDS
#define BOUNDS(threads) __launch_bounds__(threads, BLOCKS)
#endif

ENTRY(BOUNDS(THREADS)) multiply(const uint4* __restrict__ weights, const void* x, COLUMNS_PARAMETER void* y, TENSOR_PARAMETERS Parameters p) {
    // Only weights that no kernel writes may be read before the wait.
#ifndef CONSTANT_WEIGHTS
    await_earlier_kernels();
#endif
    ENTER_WEIGHTS;
    // Blocks that read the same part of the larger operand run side by side.
    u32 down = (p.m + ROWS - 1) / ROWS, across = (p.n + COLUMNS - 1) / COLUMNS;
    u32 first_m = (p.m < p.n ? blockIdx.x % down : blockIdx.x / across) * ROWS;
    u32 first_n = (p.m < p.n ? blockIdx.x / down : blockIdx.x % across) * COLUMNS;
    Stage* stages = (Stage*)dynamic_shared();
    const uint4* own_stream = stream(weights, first_n / 16 + threadIdx.x / COPIERS, p);
    _Pragma("unroll 1") for (u32 chunk = 0; chunk < min(STAGES - 1u, p.chunks); chunk++) copy_weights(stages[chunk], own_stream, chunk, p);

    // A row has one scale, so its first is enough. A row of x past the end repeats the last.
    __shared__ Origin origins[ROWS];
    __shared__ float scales[COLUMNS];
    Gatherer gatherer(x, COLUMNS_ARGUMENT, origins, p);
    if (threadIdx.x < COLUMNS) {
        StoredFields fields = { stream(weights, (first_n + threadIdx.x) / 16, p), threadIdx.x % 16 };
        scales[threadIdx.x] = p.chunks == 0 ? 0 : factors(fields, 0, 0, GAIN(p)).scale;
    }
    if (threadIdx.x < ROWS) origins[threadIdx.x] = origin_of(p.first_row + min(first_m + threadIdx.x, p.m - 1), p);
    load_table([](u32 bits) { return bits; });
    __syncthreads();
#ifdef CONSTANT_WEIGHTS
    await_earlier_kernels();
#endif
    admit_next_kernel();
    _Pragma("unroll 1") for (u32 chunk = 0; chunk < STAGES - 1; chunk++) {
        if (chunk < p.chunks) gatherer.next(stages[chunk].x, p);
        commit_copies();
    }

    Sums sums = {};
    for (u32 chunk = 0, current = 0, vacant = STAGES - 1; chunk < p.chunks; chunk++) {
        await_copies<STAGES - 2>();
        __syncthreads();
        if (chunk + STAGES - 1 < p.chunks) {
            copy_weights(stages[vacant], own_stream, chunk + STAGES - 1, p);
            gatherer.next(stages[vacant].x, p);
        }
        commit_copies();
        _Pragma("unroll 1") for (u32 part = 0; part < CHUNK / 128; part++) multiply_part(sums, stages[current], chunk * CHUNK, part);
        vacant = current;
        current = current == STAGES - 1 ? 0 : current + 1;
    }

    // The epilogue would apply the scale of x last, as the kernel after a transform still does.
    float x_scale = 1;
#if !TRANSFORMS_OUTPUT
    x_scale = p.x_scale, p.x_scale = 1;
#endif
    Output& output = *(Output*)dynamic_shared();
    __syncthreads();
    scale_sums(output, sums, scales, x_scale, p);
    __syncthreads();
    if (has_runs(y, p)) finish_runs(output, first_m, first_n, y, TENSOR_ARGUMENTS p);
    else finish_each(output, first_m, first_n, y, TENSOR_ARGUMENTS p);
}
