// GEMV. A block multiplies ROWS rows of activations by PANELS panels. Each half of a warp takes one
// chunk at a time, a row to a lane. If DIRECT, a warp prepares the activations of its two chunks in
// shared memory, while their weights arrive.

constexpr int INTERLEAVED = 1;
// The sixteen lanes of a panel have RUN rows of each side.
constexpr int RUN = 16 / SIDES, WIDTH = PANELS * RUN;

// A chunk of one row of activations, in order.
struct alignas(16) Prepared {
#if INTEGER
    Vector<u32, 4> quads[CHUNK / 16];
#else
    Vector<float, 4> quads[CHUNK / 4];
#endif
#if HAS_SCALE_SUMS
    ScaleSum scale_sums[CHUNK / DOT_LENGTH][INTERLEAVED];
#endif
};

// Stores the quad at value `i` of the chunk.
#if INTEGER
DEVICE void store_prepared(Prepared& out, u32 row, u32 i, u32 codes) { out.quads[i / 16].at[i / 4 % 4] = codes; }
#else
DEVICE void store_prepared(Prepared& out, u32 row, u32 i, Vector<float, 4>& quad) { out.quads[i / 4] = quad; }
#endif

// A lane's chunk of a row of weights.
struct Fetched {
#if TRELLIS
    // The row's views stand in place of the rings.
    u32 fields[FIRST_STATE_WORD + CHUNK / RING_COLUMNS * VIEW_WORDS];
#else
    u32 fields[PLAIN ? 1 : FIELD_VECTORS / 4];
#endif
#if INDEXED
    DEVICE Words quads(int t, u32 start) const { return { fields, 1, start, 4u * t }; }
#else
    Words words[4];
    DEVICE const Words& quads(int t, u32) const { return words[t]; }
#endif
};

DEVICE void fetch(Fetched (&fetched)[PANELS], const uint4* const (&streams)[PANELS], u32 first_run, u32 chunk, const Parameters& p) {
    UNROLL for (int panel = 0; panel < PANELS; panel++) {
        u32 row = (first_run + panel) % SIDES * RUN + threadIdx.x % RUN, first = chunk * CHUNK_VECTORS + FIELD_VECTORS + row;
        const uint4* stored = streams[panel] + chunk * CHUNK_VECTORS;
#if ROW_TABLES
        UNROLL for (int t = 0; t < 4; t++) fetched[panel].words[t].table = row_table(streams[panel], row, p);
#endif
#if !INDEXED
        UNROLL for (int vector = 0; vector < VECTORS; vector++) {
            bool exists = first + vector * 16 < p.panel_vectors;
            uint4 loaded = exists ? load_once(stored + FIELD_VECTORS + row + vector * 16) : make_uint4(0, 0, 0, 0);
            u32 words[4] = { loaded.x, loaded.y, loaded.z, loaded.w };
            UNROLL for (int t = 0; t < 4; t++) fetched[panel].words[t][vector] = words[t];
        }
#endif
#if TRELLIS
        UNROLL for (int word = 0; word < FIRST_STATE_WORD; word++) fetched[panel].fields[word] = StoredFields{ stored, row }[word];
        UNROLL for (int word = 0; word < CHUNK / RING_COLUMNS * VIEW_WORDS; word++) {
            fetched[panel].fields[FIRST_STATE_WORD + word] = view_bits((const u32*)stored, row, word / VIEW_WORDS * RING_COLUMNS, word % VIEW_WORDS * 32);
        }
#else
        UNROLL for (int word = 0; word < FIELD_VECTORS / 4; word++) fetched[panel].fields[word] = StoredFields{ stored, row }[word];
#endif
    }
}

#ifdef BOOKS
// With codebooks in shared memory, two neighbouring quads share their loads.
DEVICE u32 quad_bytes(const Words& words, int segment) {
    u32 i = words.i + 16 * segment;
    u32 nibbles = look_up_books(i / 8 * 8, [&](int, const Book& book, u32 weight) {
        return words.index(book.first_bit + weight / book.dimension * book.index_bits, book.index_bits);
    });
    return look_up_nibbles<true>(nibbles, i / 4 % 2);
}

DEVICE Vector<float, 4> quad_levels(const Words& words, int segment) { return levels_of_bytes<UNABSORBED_BIAS>(quad_bytes(words, segment)); }
#elif INTEGER
DEVICE u32 quad_bytes(const Words& words, int segment) { return bytes(words, segment); }
#else
DEVICE Vector<float, 4> quad_levels(const Words& words, int segment) { return levels<UNABSORBED_BIAS>(words, segment); }
#endif

#if INTEGER
typedef int Dot;
typedef Vector<u32, 4> Segment;

DEVICE Dot add_quad(Dot dot, const Words& words, int segment, const Segment& x, int t) { return dot_bytes(quad_bytes(words, segment), x.at[t], dot); }
#else
typedef float Dot;
struct Segment { Vector<float, 4> at[4]; };

DEVICE Dot add_quad(Dot dot, const Words& words, int segment, const Segment& x, int t) {
    Vector<float, 4> quad = quad_levels(words, segment);
    UNROLL for (int i = 0; i < 4; i++) dot = fmaf(quad.at[i], x.at[t].at[i], dot);
    return dot;
}
#endif

DEVICE void multiply_chunk(float (&acc)[PANELS][ROWS], const Fetched (&fetched)[PANELS], const Prepared* x, u32 x_stride, u32 chunk, float gain) {
    Dot dots[PANELS][ROWS] = {};
    UNROLL for (int segment = 0; segment < CHUNK / 16; segment++) {
        UNROLL for (int m = 0; m < ROWS; m++) {
            const Prepared& prepared = x[m * x_stride];
            Segment activations = ((const Segment*)prepared.quads)[segment];
            UNROLL for (int at = 0; at < 4 * PANELS; at++) {
                int t = at / PANELS, panel = at % PANELS, i = segment * 16 + t * 4;
                Dot& dot = dots[panel][m];
                dot = add_quad(dot, fetched[panel].quads(t, chunk * CHUNK), segment, activations, t);
                if ((i + 4) % DOT_LENGTH != 0) continue;
#if HAS_SCALE_SUMS
                ScaleSum scale_sum = prepared.scale_sums[i / DOT_LENGTH][0];
#else
                ScaleSum scale_sum = {};
#endif
                acc[panel][m] = fold(acc[panel][m], dot, factors(fetched[panel].fields, chunk * CHUNK, i, gain), scale_sum);
                dot = 0;
            }
        }
    }
}

template <int CHUNKS> DEVICE void prepare_chunks(Prepared (&out)[CHUNKS], const Source& x, u32 first_chunk, u32 length);

ENTRY(BOUNDS(32 * WARPS)) multiply(JOINT_PARAMETERS const uint4* __restrict__ weights, UP_PARAMETER CHOICES_PARAMETER X_PARAMETERS void* y, TENSOR_PARAMETERS Parameters p) {
    ENTER_WEIGHTS;
    ENTER_SCRATCH;
    ENTER_BLOCK;
    Tile tile(block.tile, WIDTH, threadIdx.x % 16 >= RUN, weights, UP_ARGUMENT, CHOICES_ARGUMENT, scratch, p);
    if (ROUTED && tile.rows == 0) return await_earlier_kernels();
    u32 first_run = tile.across * PANELS;
    const uint4* streams[PANELS];
    UNROLL for (int panel = 0; panel < PANELS; panel++) streams[panel] = tile.stream((first_run + panel) / SIDES, p);
    // Loads stand at the end of the loop, or the compiler would issue each only when it is needed.
    u32 chunk = threadIdx.x / 16;
    Fetched fetched[PANELS];
    await_weights();
    if (chunk < p.chunks) fetch(fetched, streams, first_run, chunk, p);
    load_table([](u32 bits) { return bits; });
#ifdef BOOKS
    load_books(32 * WARPS);
    __syncthreads();
#endif
    await_earlier_kernels();
    admit_next_kernel();

    float acc[PANELS][ROWS] = {};
    while ((DIRECT ? chunk & ~1u : chunk) < p.chunks) {
#if DIRECT
        static_assert(WARPS * ROWS * 2 * sizeof(Prepared) <= SHARED_BYTES, "plans size shared memory");
        // The shuffle keeps the address of shared memory in a uniform register, which loads of codebooks add for free.
        auto& own = ((Prepared (*)[ROWS][2])dynamic_shared())[__shfl_sync(~0u, threadIdx.x / 32, 0)];
        __syncwarp();
        UNROLL for (int m = 0; m < ROWS; m++) {
            prepare_chunks(own[m], Source(x, COLUMNS_ARGUMENT, p.first_row + tile.first_m + m, p), chunk & ~1u, m < tile.rows ? p.k : 0);
        }
        __syncwarp();
        if (chunk < p.chunks) multiply_chunk(acc, fetched, (const Prepared*)own + chunk % 2, 2, chunk, tile.gain);
#else
        multiply_chunk(acc, fetched, (const Prepared*)prepared + tile.first_m * p.chunks + chunk, p.chunks, chunk, tile.gain);
#endif
        chunk += 2 * WARPS;
        if (chunk < p.chunks) fetch(fetched, streams, first_run, chunk, p);
    }

    __shared__ float sums[WARPS][ROWS][PANELS * 16];
    UNROLL for (int panel = 0; panel < PANELS; panel++) {
        UNROLL for (int m = 0; m < ROWS; m++) {
            float both = acc[panel][m] + __shfl_xor_sync(~0u, acc[panel][m], 16);
            if (threadIdx.x % 32 < 16) sums[threadIdx.x / 32][m][panel * 16 + threadIdx.x % 16] = both;
        }
    }
    __syncthreads();
    UNROLL for (int first = 0; first < ROWS * WIDTH; first += 32 * WARPS) {
        u32 at = first + threadIdx.x, m = at / WIDTH, column = at % WIDTH, n = first_run * RUN + column;
        if (m >= ROWS || m >= tile.rows || n >= p.n) return;
        float sum[2] = {};
        UNROLL for (int i = 0; i < WARPS * SIDES; i++) sum[i % SIDES] += sums[i / SIDES][m][column / RUN * 16 + i % SIDES * RUN + column % RUN];
        u64 row = tile.row_of_y(m, scratch, p);
        store<OUTPUT>(y, output_at(row, n, p), epilogue(sum_of(sum[0], sum[1]), row, n, y, TENSOR_ARGUMENTS p));
    }
}
