// A block multiplies ROWS rows of activations by PANELS panels. Each half of a warp takes one
// chunk at a time, a row to a lane.

DEVICE u32 part(uint4 vector, int i) { return i == 0 ? vector.x : i == 1 ? vector.y : i == 2 ? vector.z : vector.w; }

DEVICE uint4 load_whole(const void* vector) { return *(const uint4*)vector; }

// A lane's chunk of a row.
struct Fetched {
    u32 fields[FIELD_VECTORS / 4];
    Words words[4];
};

DEVICE void fetch(Fetched (&fetched)[PANELS], const uint4* const (&streams)[PANELS], u32 chunk, const Parameters& p) {
    u32 row = threadIdx.x % 16, first = chunk * CHUNK_VECTORS + FIELD_VECTORS + row;
    UNROLL for (int panel = 0; panel < PANELS; panel++) {
        const uint4* record = streams[panel] + chunk * CHUNK_VECTORS;
        UNROLL for (int vector = 0; vector < VECTORS; vector++) {
            bool exists = first + vector * 16 < p.panel_vectors;
            uint4 loaded = exists ? load_once(record + FIELD_VECTORS + row + vector * 16) : make_uint4(0, 0, 0, 0);
            UNROLL for (int t = 0; t < 4; t++) fetched[panel].words[t][vector] = part(loaded, t);
        }
        UNROLL for (int word = 0; word < FIELD_VECTORS / 4; word++) fetched[panel].fields[word] = StoredFields{ record, row }[word];
    }
}

DEVICE void multiply_chunk(float (&acc)[PANELS][ROWS], const Fetched (&fetched)[PANELS], const Prepared* x, u32 chunk, const Parameters& p) {
    UNROLL for (int run = 0; run < CHUNK / RUN; run++) {
        UNROLL for (int panel = 0; panel < PANELS; panel++) {
            Factors w = factors(fetched[panel].fields, chunk * CHUNK, run * RUN);
            UNROLL for (int m = 0; m < ROWS; m++) {
                const Prepared& prepared = x[m * p.chunks + chunk];
#if INTEGER
                int dot = 0;
                UNROLL for (int step = 0; step < RUN / 4; step++) {
                    int quad = run * RUN / 4 + step;
                    dot = dot_bytes(bytes(fetched[panel].words[quad % 4], quad / 4), part(load_whole(prepared.quads + quad / 4), quad % 4), dot);
                }
#else
                float dot = 0;
                UNROLL for (int step = 0; step < RUN / 4; step++) {
                    int quad = run * RUN / 4 + step;
                    Vector<float, 4> a = levels<UNABSORBED_BIAS>(fetched[panel].words[quad % 4], quad / 4);
                    uint4 b = load_whole(prepared.quads + quad);
                    UNROLL for (int i = 0; i < 4; i++) dot = fmaf(a.at[i], __uint_as_float(part(b, i)), dot);
                }
#endif
#if HAS_RUNS
                acc[panel][m] = fold(acc[panel][m], dot, w, prepared.runs[run][0]);
#else
                acc[panel][m] = fold(acc[panel][m], dot, w, Run());
#endif
            }
        }
    }
}

extern "C" __global__ void __launch_bounds__(32 * WARPS) multiply(const uint4* __restrict__ weights, uint4* scratch, void* y, TENSOR_PARAMETERS Parameters p) {
    u32 row_tiles = (p.m + ROWS - 1) / ROWS, first_m = blockIdx.x % row_tiles * ROWS, first_panel = blockIdx.x / row_tiles * PANELS;
    const uint4* streams[PANELS];
    UNROLL for (int panel = 0; panel < PANELS; panel++) {
        // A panel past the end repeats the last.
        streams[panel] = weights + (u64)min(first_panel + panel, (p.n - 1) / 16) * p.panel_vectors;
        u32 ahead = min(p.prefetch_vectors, p.panel_vectors);
        if (threadIdx.x == 0 && ahead > 0) prefetch(streams[panel], 16 * ahead);
    }
    // Loads stand at the end of the loop, or the compiler would issue each only when it is needed.
    u32 chunk = threadIdx.x / 16;
    Fetched fetched[PANELS];
    if (chunk < p.chunks) fetch(fetched, streams, chunk, p);
    load_table([](u32 bits) { return bits; });
    await_earlier_kernels();
    admit_next_kernel();

    float acc[PANELS][ROWS] = {};
    while (chunk < p.chunks) {
        multiply_chunk(acc, fetched, (const Prepared*)scratch + first_m * p.chunks, chunk, p);
        chunk += 2 * WARPS;
        if (chunk < p.chunks) fetch(fetched, streams, chunk, p);
    }

    __shared__ float sums[WARPS][ROWS][PANELS * 16];
    UNROLL for (int panel = 0; panel < PANELS; panel++) {
        UNROLL for (int m = 0; m < ROWS; m++) {
            float both = acc[panel][m] + __shfl_xor_sync(~0u, acc[panel][m], 16);
            if (threadIdx.x % 32 < 16) sums[threadIdx.x / 32][m][panel * 16 + threadIdx.x % 16] = both;
        }
    }
    __syncthreads();
    for (u32 at = threadIdx.x; at < ROWS * PANELS * 16; at += 32 * WARPS) {
        u32 m = at / (PANELS * 16), column = at % (PANELS * 16), n = first_panel * 16 + column;
        float sum = 0;
        UNROLL for (int warp = 0; warp < WARPS; warp++) sum += sums[warp][m][column];
        if (first_m + m < p.m && n < p.n) {
            u64 row = p.first_row + first_m + m;
            store<OUTPUT>(y, row * p.y_stride + n, epilogue(sum, row, n, y, TENSOR_ARGUMENTS p));
        }
    }
}
