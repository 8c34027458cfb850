// Four threads take a chunk of a row, each one quad of every segment.
extern "C" __global__ void __launch_bounds__(256) dequantize(const uint4* __restrict__ weights, void* y, COLUMNS_PARAMETER Parameters p) {
    load_table([](u32 bits) { return bits; });
    await_earlier_kernels();
#if TRANSFORMS_INPUT || TRANSFORMS_OUTPUT
    weights += (u64)(p.unfolding.first_row / 16) * p.panel_vectors;
#endif
    u64 panel_chunk = blockIdx.x * 4ull + threadIdx.x / 64;
    u32 panel = panel_chunk / p.chunks, chunk = panel_chunk % p.chunks, row = threadIdx.x / 4 % 16, t = threadIdx.x % 4;
    u32 n = panel * 16 + row, start = chunk * CHUNK;
    if (n >= p.n) return;

    const uint4* stream = weights + (u64)panel * p.panel_vectors;
#if INDEXED
    Words words = { (const u32*)(stream + chunk * CHUNK_VECTORS) + row, 16, start, t * 4, row };
#else
    Words words;
    UNROLL for (int vector = 0; vector < VECTORS; vector++) {
        u32 at = chunk * CHUNK_VECTORS + FIELD_VECTORS + vector * 16 + row;
        words[vector] = at < p.panel_vectors ? ((const u32*)(stream + at))[t] : 0;
    }
#endif
#if ROW_TABLES
    words.table = row_table(stream, row, p);
#endif
    StoredFields fields = { stream + chunk * CHUNK_VECTORS, row };
    UNROLL for (int segment = 0; segment < CHUNK / 16; segment++) {
        u32 i = segment * 16 + t * 4;
        if (start + i >= p.k) return;
        Vector<float, 4> quad = levels<0>(words, segment);
        UNROLL for (int j = 0; j < 4; j++) quad.at[j] = __fmul_rn(weight(quad.at[j], fields, start, i, GAIN(p)), p.tensor_scale);
#if GATHER
        UNROLL for (int j = 0; j < 4; j++) {
            u32 column = columns[start + i + j];
            if (column != PADDING) store<OUTPUT>(y, (u64)n * p.y_stride + column, quad.at[j]);
        }
#else
        store_quad<OUTPUT>(y, (u64)n * p.y_stride + start + i, quad);
#endif
    }
}
