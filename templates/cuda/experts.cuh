// Each row of y is a choice of an expert. Choices are read only here, on the device.
//
// If a tile has one row, its block reads its own choice. Otherwise `route` sorts the choices by
// expert into places, `prepare` writes each row of x to the places of its choices, and the
// epilogue takes each place back to its row of y.
#define SORTED (ROWS > 1)

// The place of a choice that is no expert.
constexpr u32 NOWHERE = ~0u;

// The places of one tile, which all chose `expert`. A tile without rows is idle.
struct alignas(16) Route { u32 expert, first, rows; };

// A stack has these for each expert, after the weights of all.
struct alignas(8) ExpertFactors { float tensor_scale, gain; };

DEVICE const ExpertFactors& factors_of(const uint4* stack, u32 expert, const Parameters& p) {
    return ((const ExpertFactors*)(stack + (u64)p.routing.experts * p.routing.expert_vectors))[expert];
}

// `multiply` calls this before it waits, so that it can fetch weights while `prepare` runs. That
// is sound because `prepare` admits it only when all earlier kernels have ended.
DEVICE Route find_route(u32 tile, const u32* choices, const uint4* scratch, const Parameters& p) {
    if (SORTED) {
        uint4 stored = __ldcg(scratch + p.routing.routes_at + tile);
        return { stored.x, stored.y, stored.z };
    }
    u32 expert = __ldcg(choices + p.first_row + tile);
    return { expert, tile, expert < p.routing.experts };
}

DEVICE u32 choice_at(u32 place, const uint4* scratch, const Parameters& p) {
    return SORTED ? ((const u32*)(scratch + p.routing.choices_at))[place] : place;
}

// Row `row` of `prepare` serves `copies` choices. If experts differ in their tables, that is one.
DEVICE Source routed_source(const void* x, const u32* columns, const u32* choices, u32 row, const Parameters& p) {
    u32 choice = p.first_row + row * p.routing.copies;
#if HAS_TABLE
    columns += (u64)min(choices[choice], p.routing.experts - 1) * p.routing.expert_columns;
#endif
    return Source(x, columns, choice / p.routing.each, p);
}

// Calls `store` with each row of scratch that row `row` of `prepare` goes to.
template <class Store> DEVICE void for_each_place(u32 row, const uint4* scratch, const Parameters& p, Store store) {
    if (!SORTED) return store(row);
    const u32* places = (const u32*)(scratch + p.routing.places_at) + row * p.routing.copies;
    for (u32 copy = 0; copy < p.routing.copies; copy++) {
        u32 place = places[copy];
        if (place != NOWHERE) store(place);
    }
}

#if SORTED
// The sum of `value` over this lane and those before it.
DEVICE u32 running_sum(u32 value) {
    UNROLL for (int step = 1; step < 32; step *= 2) {
        u32 before = __shfl_up_sync(~0u, value, step);
        if (threadIdx.x % 32 >= step) value += before;
    }
    return value;
}

// A counting sort in one block. Each expert starts at a multiple of 8 places, since rows are
// prepared in eights. The order among its choices is left to chance, as no sum depends on it.
extern "C" __global__ void __launch_bounds__(1024) route(const u32* choices, uint4* scratch, Parameters p) {
    await_earlier_kernels();
    admit_next_kernel();
    // Each expert's choices, and later its next free place.
    __shared__ u32 counts[MAX_EXPERTS], busy_tiles;
    const Routing& r = p.routing;
    choices += p.first_row;
    Route* routes = (Route*)(scratch + r.routes_at);

    for (u32 expert = threadIdx.x; expert < r.experts; expert += blockDim.x) counts[expert] = 0;
    __syncthreads();
    for (u32 choice = threadIdx.x; choice < r.choices; choice += blockDim.x) {
        if (choices[choice] < r.experts) atomicAdd(&counts[choices[choice]], 1u);
    }
    __syncthreads();
    if (threadIdx.x < 32) {
        u32 all_places = 0, all_tiles = 0;
        for (u32 first = 0; first < r.experts; first += 32) {
            u32 expert = first + threadIdx.x, count = expert < r.experts ? counts[expert] : 0;
            u32 places = (count + 7) / 8 * 8, tiles = (count + ROWS - 1) / ROWS;
            u32 places_end = all_places + running_sum(places), tiles_end = all_tiles + running_sum(tiles);
            if (expert < r.experts) counts[expert] = places_end - places;
            for (u32 tile = 0; tile < tiles; tile++) {
                routes[tiles_end - tiles + tile] = { expert, places_end - places + tile * ROWS, min((u32)ROWS, count - tile * ROWS) };
            }
            all_places = __shfl_sync(~0u, places_end, 31);
            all_tiles = __shfl_sync(~0u, tiles_end, 31);
        }
        if (threadIdx.x == 0) busy_tiles = all_tiles;
    }
    __syncthreads();
    for (u32 tile = busy_tiles + threadIdx.x; tile < r.tiles; tile += blockDim.x) routes[tile] = {};
    for (u32 choice = threadIdx.x; choice < r.choices; choice += blockDim.x) {
        u32 expert = choices[choice], place = expert < r.experts ? atomicAdd(&counts[expert], 1u) : NOWHERE;
        ((u32*)(scratch + r.places_at))[choice] = place;
        if (place != NOWHERE) ((u32*)(scratch + r.choices_at))[place] = choice;
    }
}
#endif
