// The operands of `mma.sync`. A part is 128 weights of a row, and eight steps of one instruction.
// Each step takes one quad from a lane, as two pairs.

constexpr int TILES = ROWS / 8;

typedef Vector<float, 4> Sums[PANELS][TILES];
// A chunk of each of a warp's panels.
typedef uint4 Chunks[PANELS][CHUNK_VECTORS];

#if !SCALED
// A step is a segment, of which lane t has quad t. Weights come out of a word as bytes 0 and 2, then 1 and 3.
DEVICE u32 first_weight(u32 part, u32 step) { return part * 128 + step * 16 + threadIdx.x % 4 * 4; }
DEVICE int weight_of(int pair, int half) { return pair + 2 * half; }
#endif

constexpr int INTERLEAVED = 8;

// A chunk of 8 rows of activations, in the order of the matrix instructions' B.
struct alignas(16) Prepared {
#if INTEGER
    Vector<u32, 2> fragments[CHUNK / 32][32]; // two segments for each lane
#else
    Vector<u32, 4> fragments[X_TERMS][CHUNK / 32][32];
#endif
#if HAS_SCALE_SUMS
    ScaleSum scale_sums[CHUNK / DOT_LENGTH][INTERLEAVED];
#endif
};

// `Activations` is a lane's share of two steps, and `store_prepared` stores the quad at value `i` of a row's chunk.
#if INTEGER

struct Activations { Vector<u32, 2> b; };

DEVICE Activations fetch(const Prepared& x, int pair) { return { x.fragments[pair][threadIdx.x % 32] }; }

DEVICE void store_prepared(Prepared& out, u32 row, u32 i, u32 codes) { out.fragments[i / 32][row % 8 * 4 + i / 4 % 4].at[i / 16 % 2] = codes; }

#else

struct Activations { Vector<u32, 4> b[X_TERMS]; };

DEVICE Activations fetch(const Prepared& x, int pair) {
    Activations activations;
    UNROLL for (int term = 0; term < X_TERMS; term++) activations.b[term] = x.fragments[term][pair][threadIdx.x % 32];
    return activations;
}

// Takes the greatest term out of a quad.
DEVICE Vector<u32, 2> take_term(Vector<float, 4>& quad) {
    Vector<u32, 2> pairs;
    UNROLL for (int pair = 0; pair < 2; pair++) {
        pairs.at[pair] = narrow_pair<OPERAND>(quad.at[weight_of(pair, 0)], quad.at[weight_of(pair, 1)]);
        UNROLL for (int half = 0; half < 2; half++) quad.at[weight_of(pair, half)] -= widen<OPERAND>(pairs.at[pair] >> 16 * half);
    }
    return pairs;
}

DEVICE void store_prepared(Prepared& out, u32 row, u32 i, Vector<float, 4>& quad) {
#if SCALED
    u32 t = i / 32 % 4, step = i / 128 * 8 + step_of(i / 4 % 8, t);
#else
    u32 t = i / 4 % 4, step = i / 16;
#endif
    UNROLL for (int term = 0; term < X_TERMS; term++) ((Vector<u32, 2>*)&out.fragments[term][step / 2][row % 8 * 4 + t])[step % 2] = take_term(quad);
}

DEVICE void mma_floats(float (&c)[4], const u32 (&a)[4], const u32* b) {
    if (OPERAND == F16) mma_f16(c, a, b[0], b[1]);
    else mma_bf16(c, a, b[0], b[1]);
}

#endif

// `PartOfX` has one part of a block's activations. `fragments` gives two steps of one of their tiles.
#if DIRECT

// Only one warp of the block wants these values, so they go from x straight into its registers.
struct PartOfX {
    StoredQuad quads[TILES][8];

    // From place `k` on. A row past the end repeats the last.
    DEVICE PartOfX(const void* x, const u32* columns, const Tile& own, u32 k, const Parameters& p) {
        auto row = [&](int tile) { return Source(x, columns, p.first_row + own.first_m + min(8 * tile + threadIdx.x % 32 / 4, own.rows - 1), p); };
        if (row(0).is_dense(k, 128, p.k)) {
            UNROLL for (int at = 0; at < 8 * TILES; at++) {
                // Steps share the address of an earlier one wherever their quads lie a constant apart.
                int step = at % 8, earlier = SCALED && !INDEXED ? step / 2 * 2 : 0, apart = SCALED && INDEXED ? 1 : 4;
                quads[at / 8][step] = row(at / 8).dense_quads(k + first_weight(0, earlier))[(step - earlier) * apart];
            }
            return;
        }
        // The shuffle keeps the compiler from computing these addresses on the usual path too.
        k = __shfl_sync(~0u, k, 0);
        UNROLL for (int at = 0; at < 8 * TILES; at++) quads[at / 8][at % 8] = narrow_quad(load_quad(row(at / 8), k + first_weight(0, at % 8), p.k));
    }

    DEVICE Activations fragments(int tile, int pair) const {
        Activations x;
        UNROLL for (int step = 0; step < 2; step++) {
            const StoredQuad& quad = quads[tile][2 * pair + step];
            Vector<float, 4> values = widen_quad(quad);
            UNROLL for (int term = 0; term < X_TERMS; term++) {
                Vector<u32, 2> pairs = STORED == OPERAND ? reorder(quad) : take_term(values);
                UNROLL for (int i = 0; i < 2; i++) x.b[term].at[2 * step + i] = pairs.at[i];
            }
        }
        return x;
    }

    static DEVICE Vector<u32, 2> reorder(const StoredQuad& quad) {
        if (weight_of(0, 1) == 1) return { { quad.at[0], quad.at[1] } };
        return { { pick_bytes(quad.at[0], quad.at[1], 0x5410), pick_bytes(quad.at[0], quad.at[1], 0x7632) } };
    }
};

#else

struct PartOfX {
    // The chunk of the first tile, and how far the next tile's is.
    const Prepared* first;
    u32 stride, part;

    DEVICE const Prepared& of(int tile) const { return first[tile * stride]; }
    DEVICE Activations fragments(int tile, int pair) const { return fetch(of(tile), part * 4 + pair); }
};

#endif
