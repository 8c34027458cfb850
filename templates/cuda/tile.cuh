// A `Block` is what one block of `multiply` takes: a tile of the output, and one of the slices of K.
// A product that shares its launch is told its block, and may read what another has prepared.
#if JOINED
struct Block {
    u32 tile, slice, slice_count;
    DEVICE u32 slices() const { return slice_count; }
};
#define JOINT_PARAMETERS Block block, const uint4* prepared,
#define ENTER_BLOCK
#else
struct Block {
    u32 tile, slice;
    // Read before the main loop, this would cost it registers.
    DEVICE u32 slices() const { return gridDim.y; }
};
#define JOINT_PARAMETERS
#define ENTER_BLOCK Block block = { blockIdx.x, blockIdx.y }; [[maybe_unused]] const uint4* prepared = scratch
#endif

// A DIRECT `multiply` is the only launch of its product. It reads x itself, and has no scratch.
#if DIRECT
#define X_PARAMETERS const void* x, COLUMNS_PARAMETER
constexpr uint4* scratch = nullptr;

DEVICE Vector<float, 4> load_quad(const Source& x, u32 k, u32 length);
#else
#define X_PARAMETERS uint4* scratch,
#endif

// Unless `prepare` has waited for them, or no kernel writes them, weights may be an earlier kernel's output.
DEVICE void await_weights() {
#if DIRECT && !defined(CONSTANT_WEIGHTS)
    await_earlier_kernels();
#endif
}

// A gated product has two sides, the gate and the up projection. Each gives half of a tile's rows of weights.
constexpr int SIDES = GATED ? 2 : 1;
#if GATED
#define UP_PARAMETER const uint4* __restrict__ up,
#define UP_ARGUMENT up
DEVICE Sum sum_of(float gate, float up) { return make_float2(gate, up); }
#else
#define UP_PARAMETER
#define UP_ARGUMENT nullptr
DEVICE Sum sum_of(float sum, float) { return sum; }
#endif

// ROWS rows of prepared activations, and the weights that they meet. A tile has `width` columns of y.
struct Tile {
    // The first prepared row, and how many from there on are in use. They may be none, or more than ROWS.
    u32 first_m, rows;
    // Counts the tiles along a row of y.
    u32 across;
    // The weights of this thread's side, and what multiplies their scales.
    const uint4* weights;
    float gain;

#if ROUTED
    Route route;

    // Puts the expert's own number and scale into `p`, for the epilogue.
    DEVICE Tile(u32 number, u32 width, bool is_up, const uint4* gate, const uint4* up, const u32* choices, const uint4* scratch, Parameters& p) {
        // Blocks that are likely to read the same weights run side by side.
        u32 columns = (p.n + width - 1) / width;
        route = find_route(SORTED ? number / columns : number % p.routing.tiles, choices, scratch, p);
        across = SORTED ? number % columns : number / p.routing.tiles;
        first_m = SORTED ? route.first : route.first / p.routing.copies;
        rows = route.rows;
        if (rows == 0) return;
        const uint4* stack = is_up ? up : gate;
        weights = stack + (u64)route.expert * p.routing.expert_vectors;
        gain = factors_of(stack, route.expert, p).gain;
        p.routing.expert = route.expert;
        p.tensor_scale = factors_of(gate, route.expert, p).tensor_scale;
#if GATED
        p.up_tensor_scale = factors_of(up, route.expert, p).tensor_scale;
#endif
    }

    DEVICE u64 row_of_y(u32 m, const uint4* scratch, const Parameters& p) const { return p.first_row + choice_at(route.first + m, scratch, p); }
#else
    DEVICE Tile(u32 number, u32, bool is_up, const uint4* gate, const uint4* up, const u32*, const uint4*, const Parameters& p) {
        // Blocks that read the same weights run side by side.
        u32 row_tiles = (p.m + ROWS - 1) / ROWS;
        first_m = number % row_tiles * ROWS;
        rows = p.m - first_m;
        across = number / row_tiles;
        weights = is_up ? up : gate;
        gain = GAIN(p);
#if GATED
        if (is_up) gain = p.up_gain;
#endif
    }

    DEVICE u64 row_of_y(u32 m, const uint4*, const Parameters& p) const { return p.first_row + first_m + m; }
#endif

    // A panel past the end repeats the last.
    DEVICE const uint4* stream(u32 panel, const Parameters& p) const { return weights + (u64)min(panel, (p.n - 1) / 16) * p.panel_vectors; }
};
