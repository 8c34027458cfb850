// A block multiplies ROWS rows of activations by PANELS panels. Each half of a warp takes one
// chunk at a time, a row to a lane.

DEVICE void multiply_chunk(float (&acc)[PANELS][ROWS], const uint4* const (&streams)[PANELS], const Prepared* x, u32 chunk, const Parameters& p) {
    u32 row = threadIdx.x % 16;
    Words words[PANELS][4];
    UNROLL for (int panel = 0; panel < PANELS; panel++) {
        UNROLL for (int vector = 0; vector < VECTORS; vector++) {
            u32 at = chunk * CHUNK_VECTORS + FIELD_VECTORS + vector * 16 + row;
            uint4 loaded = at < p.panel_vectors ? load_once(streams[panel] + at) : make_uint4(0, 0, 0, 0);
            words[panel][0][vector] = loaded.x;
            words[panel][1][vector] = loaded.y;
            words[panel][2][vector] = loaded.z;
            words[panel][3][vector] = loaded.w;
        }
    }
    UNROLL for (int run = 0; run < CHUNK / RUN; run++) {
        UNROLL for (int panel = 0; panel < PANELS; panel++) {
            Factors w = factors((const u32*)(streams[panel] + chunk * CHUNK_VECTORS) + row, chunk * CHUNK, run * RUN);
            UNROLL for (int m = 0; m < ROWS; m++) {
                const Prepared& prepared = x[m * p.chunks + chunk];
#if INTEGER
                int dot = 0;
                UNROLL for (int quad = run * RUN / 4; quad < (run + 1) * RUN / 4; quad++) {
                    Vector<u32, 4> slot = prepared.quads[quad / 4];
                    dot = dot_bytes(bytes(words[panel][quad % 4], quad / 4), slot.at[quad % 4], dot);
                }
#else
                float dot = 0;
                UNROLL for (int quad = run * RUN / 4; quad < (run + 1) * RUN / 4; quad++) {
                    Vector<float, 4> a = levels<UNABSORBED_BIAS>(words[panel][quad % 4], quad / 4), b = prepared.quads[quad];
                    UNROLL for (int i = 0; i < 4; i++) dot = fmaf(a.at[i], b.at[i], dot);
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
    load_table([](u32 bits) { return bits; });
    await_earlier_kernels();
    admit_next_kernel();

    float acc[PANELS][ROWS] = {};
    for (u32 chunk = threadIdx.x / 16; chunk < p.chunks; chunk += 2 * WARPS) {
        multiply_chunk(acc, streams, (const Prepared*)scratch + first_m * p.chunks, chunk, p);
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
