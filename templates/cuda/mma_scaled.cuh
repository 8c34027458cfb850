// Tensor cores take 16 rows of scaled weights as their A, and 8 rows of activations as their B.

// What a warp keeps of its rows along K.
struct Rows {
    Units units;
    RowTable tables[LANE_ROWS];

    DEVICE Rows(const uint4* const (&streams)[PANELS], const Parameters& p) {
        UNROLL for (int row = 0; row < LANE_ROWS; row++) tables[row] = find_table(streams[row / 2], threadIdx.x % 32 / 4 + row % 2 * 8, p);
        load_table([](u32 bits) { return bits; });
#ifdef BOOKS
        load_books(32 * WARPS);
        __syncthreads();
#endif
    }

    DEVICE void end(Sums& acc) const { units.divide((float*)acc); }
};

// One `part` of the chunk that begins at weight `start`, by the first USED x 8 rows of activations.
template <int USED> DEVICE void multiply_part(Sums& acc, Rows& own, const Chunks& weights, const PartOfX& activations, u32 start, u32 part, float gain) {
    RowPart rows[LANE_ROWS];
    UNROLL for (int row = 0; row < LANE_ROWS; row++) rows[row] = { weights[row / 2], threadIdx.x % 32 / 4 + row % 2 * 8, start, part, own.tables[row] };
    Decoder decoder(rows, gain);
    if (HAS_UNITS && own.units.are_outgrown(decoder.sizes)) own.units.shrink(decoder.sizes, (float*)acc);
    decoder.use(own.units);
    UNROLL for (int batch = 0; batch < STEPS / 2; batch++) {
        Batch a;
        decoder.decode(a, rows, batch);
        UNROLL for (int tile = 0; tile < USED; tile++) {
            Activations x = activations.fragments(tile, batch);
            UNROLL for (int at = 0; at < 2 * PANELS; at++) mma_floats(acc[at % PANELS][tile].at, a[at / PANELS][at % PANELS], x.b[0].at + at / PANELS * 2);
        }
    }
}
