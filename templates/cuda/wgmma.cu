// A block stays on its multiprocessor and takes one *task* after another: a tile of ROWS rows of
// activations by COLUMNS rows of weights, over one slice of K.
//
//   producer     one thread    bulk copies fill a ring of STAGES parts, which runs on across tasks
//        | full       ^ empty
//        v            |
//   consumers    WARPGROUPS    each warp decodes PANELS panels, and has all their sums
//
// The blocks of a cluster have the same activations, and each copies its share of them to all.
constexpr int WARPS = 4 * WARPGROUPS, CONSUMERS = 32 * WARPS, COLUMNS = WARPS * PANELS * 16;
// A chunk of weights comes with its first part, and stays until its last is done.
constexpr int WEIGHT_STAGES = (STAGES + 2 * (PARTS - 1)) / PARTS;

struct Shared {
    Slab x[STAGES][2];
    uint4 weights[WEIGHT_STAGES][WARPS * PANELS][CHUNK_VECTORS];
    // Eight rows of each warp's outputs. The padding keeps its stores in different banks.
    float outputs[WARPS][8][16 * PANELS + 4];
    u64 full[STAGES], empty[STAGES];
    bool is_last_slice;
};

static_assert(sizeof(Shared) + 1024 - 16 <= SHARED_BYTES, "plans size shared memory, with room to align it");

// A place in the ring.
struct Cursor {
    u32 stage = 0, parity = 0, weight_stage = 0;

    DEVICE void pass(u32 part) {
        if (++stage == STAGES) stage = 0, parity ^= 1;
        if (PARTS == 1) weight_stage = stage;
        else if (part % PARTS == PARTS - 1 && ++weight_stage == WEIGHT_STAGES) weight_stage = 0;
    }
};

struct Task {
    u32 tile, slice, first_m, first_n, first_part, end_part;
};

// Tasks are numbered so that those which run at once share their operands in L2: by block of the
// cluster, by slice, by tile within a band of rows, by columns, and by band.
struct Schedule {
    u32 row_tiles, cluster_tiles, slices;

    DEVICE Schedule(const Parameters& p)
        : row_tiles((p.m + ROWS - 1) / ROWS),
          cluster_tiles((p.n + CLUSTER * COLUMNS - 1) / (CLUSTER * COLUMNS)),
          slices(max((p.chunks + p.slice_chunks - 1) / p.slice_chunks, 1u)) {}

    DEVICE u32 tasks() const { return row_tiles * cluster_tiles * slices * CLUSTER; }

    DEVICE Task task(u32 number, const Parameters& p) const {
        constexpr u32 BAND = 1024 / ROWS;
        u32 rank = number % CLUSTER, slice = number / CLUSTER % slices, at = number / CLUSTER / slices;
        u32 first_row = at / (BAND * cluster_tiles) * BAND, in_band = at % (BAND * cluster_tiles), height = min(BAND, row_tiles - first_row);
        u32 first_chunk = slice * p.slice_chunks, end_chunk = min(first_chunk + p.slice_chunks, p.chunks);
        return { at * CLUSTER + rank, slice, (first_row + in_band % height) * ROWS, (in_band / height * CLUSTER + rank) * COLUMNS,
                 first_chunk * PARTS, end_chunk * PARTS };
    }
};

// They stand in for the vectors that a row's last chunk lacks.
__device__ uint4 absent_vectors[CHUNK_VECTORS];

// Waits for an empty stage, announces all its bytes, and starts to copy the weights among them.
DEVICE void request_weights(Shared& s, Cursor& cursor, const uint4* weights, const Task& task, u32 part, const Parameters& p) {
    u64& full = s.full[cursor.stage];
    bool starts_chunk = part % PARTS == 0;
    await_phase(s.empty[cursor.stage], cursor.parity ^ 1);
    arrive_expecting(full, sizeof s.x[0] + (starts_chunk ? sizeof s.weights[0] : 0));
    if (starts_chunk) {
        u32 first = part / PARTS * CHUNK_VECTORS, stored = min((u32)CHUNK_VECTORS, p.panel_vectors - first);
        auto& chunks = s.weights[cursor.weight_stage];
        const uint4* source = weights + first + (u64)(min(task.first_n, p.n - 1) / 16) * p.panel_vectors;
        _Pragma("unroll 4") for (u32 panel = 0; panel < WARPS * PANELS; panel++) {
            copy_bulk(chunks[panel], source, 16 * stored, full);
            // A panel past the end repeats the last.
            if (task.first_n + 16 * panel + 16 < p.n) source += p.panel_vectors;
        }
        _Pragma("unroll 1") for (u32 panel = 0; panel < WARPS * PANELS && stored < CHUNK_VECTORS; panel++) {
            copy_bulk(chunks[panel] + stored, absent_vectors, 16 * (CHUNK_VECTORS - stored), full);
        }
    }
    cursor.pass(part);
}

DEVICE void request_activations(Shared& s, Cursor& cursor, const Prepared* x, const Task& task, u32 part, const Parameters& p) {
    const Slab* slabs = x[(u64)(task.first_m / ROWS) * p.chunks + part / PARTS].slabs[part % PARTS];
    u32 rank = blockIdx.x % CLUSTER;
    static_assert(CLUSTER <= 2, "each block of a cluster copies one slab");
    if (CLUSTER == 1) copy_bulk(s.x[cursor.stage], slabs, sizeof s.x[0], s.full[cursor.stage]);
    else multicast_bulk(s.x[cursor.stage] + rank, slabs + rank, sizeof(Slab), s.full[cursor.stage], 3);
    cursor.pass(part);
}

DEVICE void produce(Shared& s, const uint4* weights, const Prepared* x, const Parameters& p) {
    Schedule schedule(p);
    Cursor for_weights, for_activations;
    for (u32 number = blockIdx.x; number < schedule.tasks(); number += gridDim.x) {
        Task task = schedule.task(number, p);
        u32 requested = task.first_part;
        if (number == blockIdx.x) {
            // Weights do not depend on the kernel ahead, so the ring fills with them while that runs.
            u32 end = min(task.first_part + STAGES, task.end_part);
            _Pragma("unroll 1") for (; requested < end; requested++) request_weights(s, for_weights, weights, task, requested, p);
            await_earlier_kernels();
            admit_next_kernel();
        }
        _Pragma("unroll 1") for (u32 part = task.first_part; part < task.end_part; part++) {
            if (part >= requested) request_weights(s, for_weights, weights, task, part, p);
            request_activations(s, for_activations, x, task, part, p);
        }
    }
}

typedef float Sums[PANELS][SUMS];

DEVICE void pin_sums(Sums& acc) {
    UNROLL for (int panel = 0; panel < PANELS; panel++) pin(acc[panel]);
}

// The whole warpgroup waits for its wgmmas, since only some of its warps may need to.
DEVICE void fit_units(Units& units, Sums& acc, const RowValues& sizes) {
    bool are_outgrown = units.are_outgrown(sizes);
    await_wgmma<0>();
    pin_sums(acc);
    if (!are_outgrown) return;
    units.shrink(sizes, (float*)acc);
    pin_sums(acc);
}

// Tells each producer that writes the stage before the cursor's that the warp is done with it.
DEVICE void release_if(bool condition, Shared& s, const Cursor& cursor) {
    u64& empty = s.empty[(cursor.stage == 0 ? STAGES : cursor.stage) - 1];
    bool signals = condition & (threadIdx.x % 32 < CLUSTER);
    if (CLUSTER == 1) arrive_if(signals, empty);
    else arrive_in_block_if(signals, empty, threadIdx.x % CLUSTER);
}

// One batch is decoded while the one before it is multiplied, so there are two sets of registers for A.
typedef Batch Batches[2];

// Starts the wgmmas of one part of a chunk, whose last batch stays in flight. `release_previous` is
// called once those of the part before have ended.
template <class Release>
DEVICE void multiply_part(Sums& acc, Batches& a, Units& units, const RowPart (&rows)[LANE_ROWS], u64 x, float gain, Release release_previous) {
    Decoder decoder(rows, gain);
    if (HAS_UNITS) fit_units(units, acc, decoder.sizes);
    decoder.use(units);
    UNROLL for (int batch = 0; batch < STEPS / 2; batch++) {
        Batch& fragments = a[batch % 2];
        decoder.decode(fragments, rows, batch);
        UNROLL for (int at = 0; at < 2 * PANELS; at++) pin(fragments[at / PANELS][at % PANELS]);
        fence_wgmma();
        UNROLL for (int at = 0; at < 2 * PANELS; at++) {
            wgmma<OPERAND == F16>(acc[at % PANELS], fragments[at / PANELS][at % PANELS], x + step_offset(2 * batch + at / PANELS));
        }
        commit_wgmma();
        await_wgmma<1>();
        if (batch == 0) release_previous();
    }
}

DEVICE void accumulate(Sums& acc, Shared& s, Cursor& cursor, u32 warp, const Task& task, const uint4* weights, const Parameters& p) {
    Batches a;
    Units units;
    RowTable tables[LANE_ROWS];
    UNROLL for (int row = 0; row < LANE_ROWS; row++) {
        u32 panel = min(task.first_n / 16 + warp * PANELS + row / 2, (p.n - 1) / 16);
        tables[row] = find_table(weights + (u64)panel * p.panel_vectors, threadIdx.x % 32 / 4 + row % 2 * 8, p);
    }
    pin_sums(acc);
    _Pragma("unroll 1") for (u32 chunk = task.first_part / PARTS; chunk < task.end_part / PARTS; chunk++) {
        UNROLL for (u32 part = 0; part < PARTS; part++) {
            RowPart rows[LANE_ROWS];
            UNROLL for (int row = 0; row < LANE_ROWS; row++) {
                rows[row] = { s.weights[cursor.weight_stage][warp * PANELS + row / 2], threadIdx.x % 32 / 4 + row % 2 * 8, chunk * CHUNK, part, tables[row] };
            }
            await_phase(s.full[cursor.stage], cursor.parity);
            multiply_part(acc, a, units, rows, describe(s.x[0][0], cursor.stage * sizeof s.x[0]), GAIN(p), [&] {
                release_if(part > 0 || chunk > task.first_part / PARTS, s, cursor);
            });
            cursor.pass(part);
        }
    }
    await_wgmma<0>();
    pin_sums(acc);
    release_if(task.first_part != task.end_part, s, cursor);
    units.divide((float*)acc);
}

// Split-K. Every slice leaves its sums in scratch. The one that ends last adds them all in the order
// of K, so that the result does not depend on which one that is. Only the last returns true.
DEVICE bool join_slices(Sums& acc, Shared& s, uint4* scratch, const Task& task, u32 slices, const Parameters& p) {
    constexpr int EIGHTS = ROWS / 8, FRAGMENTS = PANELS * EIGHTS;
    float4* first = (float4*)(scratch + p.sums_at) + (u64)task.tile * slices * FRAGMENTS * CONSUMERS + threadIdx.x;
    auto is_padding = [&](int fragment) { return task.first_m + fragment % EIGHTS * 8 >= p.m; };
    UNROLL for (int fragment = 0; fragment < FRAGMENTS; fragment++) {
        float* sums = acc[fragment / EIGHTS] + fragment % EIGHTS * 4;
        if (!is_padding(fragment)) __stcg(first + task.slice * FRAGMENTS * CONSUMERS + fragment * CONSUMERS, make_float4(sums[0], sums[1], sums[2], sums[3]));
        sums[0] = sums[1] = sums[2] = sums[3] = 0;
    }
    sync_named(1, CONSUMERS);
    if (threadIdx.x == 0) {
        __threadfence();
        s.is_last_slice = atomicAdd((u32*)(scratch + p.counts_at) + task.tile, 1) == slices - 1;
        __threadfence();
    }
    sync_named(1, CONSUMERS);
    if (!s.is_last_slice) return false;
    constexpr int AT_ONCE = FRAGMENTS < 8 ? 8 / FRAGMENTS : 1;
    _Pragma("unroll 1") for (u32 slice = 0; slice < slices; slice += AT_ONCE, first += AT_ONCE * FRAGMENTS * CONSUMERS) {
        UNROLL for (int at = 0; at < AT_ONCE * FRAGMENTS; at++) {
            int fragment = at % FRAGMENTS;
            float4 added = slice + at / FRAGMENTS >= slices || is_padding(fragment) ? make_float4(0, 0, 0, 0) : __ldcg(first + at * CONSUMERS);
            float* sums = acc[fragment / EIGHTS] + fragment % EIGHTS * 4;
            sums[0] += added.x, sums[1] += added.y, sums[2] += added.z, sums[3] += added.w;
        }
    }
    return true;
}

// Eight rows at a time go through shared memory, so that a lane writes neighbouring outputs. The
// loop stays rolled, or there would be a copy of the epilogue for each sum.
DEVICE void finish(const Sums& acc, Shared& s, u32 warp, const Task& task, void* y, TENSOR_PARAMETERS const Parameters& p) {
    auto& outputs = s.outputs[warp];
    u32 g = threadIdx.x % 32 / 4, t = threadIdx.x % 4, rows = min((u32)ROWS, p.m - task.first_m);
    _Pragma("unroll 1") for (u32 first = 0; first < rows; first += 8) {
        UNROLL for (int eight = 0; eight < ROWS / 8; eight++) {
            if (8 * eight != first) continue;
            UNROLL for (int at = 0; at < 4 * PANELS; at++) outputs[2 * t + at % 2][g + at / 2 * 8] = acc[at / 4][4 * eight + at % 4];
            __syncwarp();
        }
        UNROLL for (int panel = 0; panel < PANELS; panel++) {
            u64 m = p.first_row + task.first_m + first + g;
            u32 n = task.first_n + (warp * PANELS + panel) * 16 + 4 * t;
            if (first + g >= rows) continue;
            Vector<float, 4> quad = *(const Vector<float, 4>*)&outputs[g][16 * panel + 4 * t];
            UNROLL for (int j = 0; j < 4; j++) if (n + j < p.n) quad.at[j] = epilogue(quad.at[j], m, n + j, y, TENSOR_ARGUMENTS p);
            if (n + 4 <= p.n) {
                store_quad<OUTPUT>(y, output_at(m, n, p), quad);
            } else {
                UNROLL for (int j = 0; j < 3; j++) if (n + j < p.n) store<OUTPUT>(y, output_at(m, n + j, p), quad.at[j]);
            }
        }
        __syncwarp();
    }
}

#ifndef LEAST_BLOCKS
#define LEAST_BLOCKS BLOCKS
#endif
#if CLUSTER > 1
#define IN_CLUSTERS __cluster_dims__(CLUSTER, 1, 1)
#else
#define IN_CLUSTERS
#endif

// Where the consumers need more registers than an equal share, the producer has a whole warpgroup
// that can give them up: 40 + 2 * 232 = 3 * 168.
constexpr bool TRADES_REGISTERS = THREADS == CONSUMERS + 128;

extern "C" __global__ void __launch_bounds__(THREADS, LEAST_BLOCKS) IN_CLUSTERS
multiply(const uint4* __restrict__ weights, uint4* scratch, void* y, TENSOR_PARAMETERS Parameters p) {
    Shared& s = *(Shared*)(dynamic_shared() + -shared_address(dynamic_shared()) % 1024);
    if (threadIdx.x == 0) {
        UNROLL for (int stage = 0; stage < STAGES; stage++) init_mbarrier(s.full[stage], 1), init_mbarrier(s.empty[stage], CLUSTER * WARPS);
        fence_mbarrier_init();
    }
    load_table([](u32 bits) { return bits; });
    if (CLUSTER > 1) sync_cluster();
    else __syncthreads();

    // The shuffle tells the compiler that a warp takes one branch.
    u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    if (warp >= WARPS) {
        if constexpr (TRADES_REGISTERS) release_registers<40>();
        if (threadIdx.x == CONSUMERS) produce(s, weights, (const Prepared*)scratch, p);
        __syncwarp();
        // A block must outlast the signals that the others send it.
        if (CLUSTER > 1) sync_cluster();
    } else {
        if constexpr (TRADES_REGISTERS) claim_registers<232>();
#ifdef BOOKS
        load_books(CONSUMERS);
        sync_named(1, CONSUMERS);
#endif
        await_earlier_kernels();
        Schedule schedule(p);
        Cursor cursor;
        for (u32 number = blockIdx.x; number < schedule.tasks(); number += gridDim.x) {
            Task task = schedule.task(number, p);
            Sums acc = {};
            accumulate(acc, s, cursor, warp, task, weights, p);
            if (schedule.slices == 1 || join_slices(acc, s, scratch, task, schedule.slices, p)) finish(acc, s, warp, task, y, TENSOR_ARGUMENTS p);
        }
        if (CLUSTER > 1) sync_cluster();
    }
}
