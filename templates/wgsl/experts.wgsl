// Each row of y is a choice of an expert. Choices are read only here, on the device.
//
// If a tile has one row, `routes` are the choices themselves. Otherwise `route` sorts the choices
// by expert into places, and `routes` has the choice in each place, and then for each tile its
// expert, its first place and the end of its places. The m of `multiply` is a place.
const SORTED = TILE_M > 1u;

// The expert of an idle tile.
const NOBODY = 0xffffffffu;

// A row of `prepare` is a row of x, or a choice if experts differ in their tables.
@group(0) @binding(2u + TABLES) var<storage, read> batch_choices: array<u32>;
@group(0) @binding(3u + TABLES) var<uniform> batch: Batch;

fn input_row(m: u32) -> vec2u {
    let r = batch.routing;
    if r.expert_columns == 0u {
        return vec2u(batch.x_at + m * batch.x_stride, 0u);
    }
    let number = min(batch_choices[r.choices_at + m], r.experts - 1u);
    return vec2u(batch.x_at + (r.skipped + m) / r.each * batch.x_stride, number * r.expert_columns);
}

// The expert of this workgroup. A shard has the scale and the gain of each, after the weights of all.
struct Expert { number: u32, tensor_scale: f32, gain: f32, up_tensor_scale: f32, up_gain: f32 }
var<private> expert: Expert;
var<workgroup> own_route: vec3u;

fn row_tiles() -> u32 { return p.routing.tiles; }

// A tile has no rows unless its expert is in this shard.
fn enter_rows(tile: u32, thread: u32) -> vec2u {
    if thread == 0u {
        if SORTED {
            let at = p.m + 3u * tile;
            own_route = vec3u(routes[at], routes[at + 1u], routes[at + 2u]);
        } else {
            own_route = vec3u(routes[p.routing.choices_at + tile], tile, tile + 1u);
        }
    }
    let own = workgroupUniformLoad(&own_route);
    // The result is to be uniform, so it may depend only on `own` and on the parameters.
    enter_expert(own.x);
    return select(vec2u(), own.yz, own.x - p.routing.first_expert < p.routing.shard_experts);
}

// False unless the expert is in this shard.
fn enter_expert(number: u32) -> bool {
    let in_shard = number - p.routing.first_expert;
    if in_shard >= p.routing.shard_experts {
        return false;
    }
    let at = p.routing.factors_at + in_shard / 2u;
    let both = bitcast<vec4f>(weight_vector(at));
    let up_both = bitcast<vec4f>(weight_vector(at + panel_at((SIDES - 1u) << 31u)));
    let factors = select(vec4f(both.xy, up_both.xy), vec4f(both.zw, up_both.zw), in_shard % 2u == 1u);
    expert = Expert(number, factors.x, factors.y, factors.z, factors.w);
    return true;
}

// `finish_transformed` goes by rows of y, and has the choices in place of the routes.
@group(0) @binding(ROUTES_BINDING) var<storage, read> output_choices: array<u32>;
fn enter_output_row(m: u32) -> bool { return enter_expert(output_choices[p.routing.choices_at + m]); }
fn output_table() -> u32 { return expert.number * p.routing.expert_columns; }

fn output_row(m: u32) -> u32 {
    if SORTED {
        return routes[m];
    }
    return m;
}

fn prepared_row(m: u32) -> u32 {
    let choice = output_row(m);
    return select((p.routing.skipped + choice) / p.routing.each, choice, p.routing.expert_columns > 0u);
}

fn first_weight_row() -> u32 { return (expert.number - p.routing.first_expert) * ((p.n + 15u) / 16u * 16u); }
fn output_at(m: u32, n: u32) -> u32 { return m * p.y_stride + n; }
fn element_at(m: u32, n: u32) -> u32 { return m * p.n + n; }
fn output_column(n: u32) -> u32 { return n; }
fn enter_group(z: u32, slices: u32) -> u32 { return z; }
fn current_group() -> u32 { return 0u; }

@group(0) @binding(0) var<storage, read> unsorted: array<u32>;
@group(0) @binding(1) var<storage, read_write> sorted: array<u32>;
@group(0) @binding(2) var<uniform> sorting: Batch;

// Each expert's choices, and later its next free place.
var<workgroup> counts: array<atomic<u32>, MAX_EXPERTS>;
// The places and the tiles of each thread's experts.
var<workgroup> shares: array<vec2u, 256>;

// A counting sort in one workgroup. The order among an expert's choices is left to chance, as no sum depends on it.
@compute @workgroup_size(256)
fn route(@builtin(local_invocation_index) thread: u32) {
    let r = sorting.routing;
    let threads = min(r.experts, 256u);
    let per_thread = (r.experts + 255u) / 256u;
    let first = min(thread * per_thread, r.experts);
    let end = min(first + per_thread, r.experts);
    for (var number = first; number < end; number++) {
        atomicStore(&counts[number], 0u);
    }
    workgroupBarrier();
    for (var choice = thread; choice < sorting.m; choice += 256u) {
        let number = unsorted[r.choices_at + choice];
        if number < r.experts {
            atomicAdd(&counts[number], 1u);
        }
    }
    workgroupBarrier();
    var share = vec2u();
    for (var number = first; number < end; number++) {
        let count = atomicLoad(&counts[number]);
        share += vec2u(count, (count + TILE_M - 1u) / TILE_M);
    }
    shares[thread] = share;
    workgroupBarrier();
    var next = vec2u();
    var busy_tiles = 0u;
    for (var other = 0u; other < threads; other++) {
        next += select(vec2u(), shares[other], other < thread);
        busy_tiles += shares[other].y;
    }
    for (var number = first; number < end; number++) {
        let places_end = next.x + atomicExchange(&counts[number], next.x);
        for (var place = next.x; place < places_end; place += TILE_M) {
            let at = sorting.m + 3u * next.y;
            sorted[at] = number;
            sorted[at + 1u] = place;
            sorted[at + 2u] = places_end;
            next.y++;
        }
        next.x = places_end;
    }
    for (var tile = busy_tiles + thread; tile < r.tiles; tile += 256u) {
        sorted[sorting.m + 3u * tile] = NOBODY;
    }
    workgroupBarrier();
    for (var choice = thread; choice < sorting.m; choice += 256u) {
        let number = unsorted[r.choices_at + choice];
        if number < r.experts {
            let place = atomicAdd(&counts[number], 1u);
            sorted[place] = choice;
        }
    }
}
