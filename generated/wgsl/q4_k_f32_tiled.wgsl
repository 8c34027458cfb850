@group(0) @binding(0) var<storage, read> x_values: array<u32>;
fn load_x(at: u32) -> f32 { return widen_f16((x_values[at / 2u] >> (at % 2u * 16u)) & 0xffffu); }
fn activation(at: u32) -> f32 { return load_x(at); }

const GATHERS = false;
const TABLES = 0u;
fn table_word(at: u32) -> u32 { return 0u; }
fn column_of(place: u32) -> u32 { return table_word(place); }
fn is_padding(place: u32) -> bool { return table_word(place) == 0xffffffffu; }

@group(0) @binding(0) var<storage, read> weights: array<vec4u>;
const SIDES = 1u;
fn sum_of(sum: f32, up: f32) -> f32 { return sum; }
fn panel_at(n: u32) -> u32 { return n / 16u * p.panel_vectors; }
fn weight_vector(at: u32) -> vec4u { return weights[at]; }
fn weight_word(at: u32, word: u32) -> u32 { return weights[at][word]; }

// The parameters of `prepare`.
struct Batch {
    m: u32,
    k: u32,
    // Where the first value of x lies in its binding.
    x_at: u32,
    x_stride: u32,
    // The length of a prepared row.
    row_fragments: u32,
    x_zero: f32,
}

struct Parameters {
    // The sizes of this batch and shard.
    m: u32,
    n: u32,
    k: u32,
    // The rows of all shards.
    whole_n: u32,
    y_stride: u32,
    // The length of a prepared row.
    row_fragments: u32,
    // The size of a panel. A vector is 16 bytes.
    panel_vectors: u32,
    // Split-K: the weights of a row in each slice, and the number of slices.
    slice_k: u32,
    slices: u32,
    // Where the first value of y, and of each of the epilogue's tensors, lies in its binding.
    y_at: u32,
    tensor_scale: f32,
}

@group(0) @binding(3) var<storage, read_write> y: array<atomic<u32>>;
fn load_y(at: u32) -> f32 { return widen_f16((atomicLoad(&y[at / 2u]) >> (at % 2u * 16u)) & 0xffffu); }
fn store_y(at: u32, value: f32) {
    atomicAnd(&y[at / 2u], 0xffff0000u >> (at % 2u * 16u));
    atomicOr(&y[at / 2u], narrow_f16(value) << (at % 2u * 16u));
}

@group(0) @binding(4) var<uniform> p: Parameters;

alias Sum = f32;

fn epilogue(sum: Sum, m: u32, n: u32) -> f32 {
    let acc = sum * p.tensor_scale;
    return acc;
}

const TRANSFORMS_OUTPUT = false;
fn transform_part(m: u32, first: u32, thread: u32) {}
fn input_value(row: vec2u, column: u32) -> f32 { return activation(row.x + column); }

// A function, because a constant expression must be finite.
fn from_bits(bits: u32) -> f32 { return bitcast<f32>(bits); }

// Tests the bits, because a compiler may assume that no float is NaN.
fn is_nan(value: f32) -> bool { return (bitcast<u32>(value) & 0x7fffffffu) > 0x7f800000u; }

// Conversions from and to 16 bits. WGSL's own conversions may flush subnormals, round either way and
// give anything on overflow.
fn widen_bf16(bits: u32) -> f32 { return bitcast<f32>(bits << 16u); }

fn widen_f16(bits: u32) -> f32 {
    let magnitude = bits & 0x7fffu;
    let normal = (magnitude << 13u) + select(0x38000000u, 0x70000000u, magnitude >= 0x7c00u);
    let subnormal = bitcast<u32>(f32(magnitude) * 0x1p-24f);
    return bitcast<f32>(select(normal, subnormal, magnitude < 0x400u) | ((bits & 0x8000u) << 16u));
}

fn narrow_bf16(value: f32) -> u32 {
    let bits = bitcast<u32>(value);
    return select((bits + 0x7fffu + ((bits >> 16u) & 1u)) >> 16u, 0x7fc0u, is_nan(value));
}

fn narrow_f16(value: f32) -> u32 {
    let magnitude = bitcast<u32>(value) & 0x7fffffffu;
    let normal = (magnitude - 0x38000000u + 0xfffu + ((magnitude >> 13u) & 1u)) >> 13u;
    let subnormal = u32(round(bitcast<f32>(min(magnitude, 0x38800000u)) * 0x1p24f));
    let bits = select(min(normal, 0x7c00u), subnormal, magnitude < 0x38800000u);
    return select(bits, 0x7e00u, is_nan(value)) | ((bitcast<u32>(value) >> 16u) & 0x8000u);
}

// A grid is folded into x and y, so the last few workgroups may have nothing to do.
fn workgroup_number(id: vec3u, grid: vec3u) -> u32 { return id.y * grid.x + id.x; }

// block=256 bits=4 map=linear:0 scale=f16/256*0..63/32 offset=f16/256*0..63/32 activations=f32
//
// A panel is 16 rows, as a stream of chunks: the fields as u32[word][row], then the codes as
// vec4u[vector][row]. A segment is 16 weights of a row, and word t of the vectors has its quad t.
const BITS = 4u;
const CHUNK = 256u;
const FIELD_VECTORS = 5u * 4u;
const CHUNK_VECTORS = FIELD_VECTORS + 8u * 16u;

// One chunk of one row.
struct RowChunk {
    row: u32, // its first field word
    codes: u32, // its first vector
    last: u32, // the panel's last vector
    start: u32, // its first weight
}

fn locate(n: u32, k: u32) -> RowChunk {
    let panel = panel_at(n);
    let chunk = panel + k / CHUNK * CHUNK_VECTORS;
    return RowChunk(chunk * 4u + n % 16u, chunk + FIELD_VECTORS + n % 16u, panel + p.panel_vectors - 1u, k / CHUNK * CHUNK);
}

fn load_vector(at: RowChunk, vector: u32) -> vec4u {
    let index = at.codes + vector * 16u;
    // Past the end of a row the scale is zero, so any codes will do.
    return weight_vector(min(index, at.last));
}

// A segment's codes, one in each byte. They start at bit `shift` of `low`, and may end in `high`.
fn segment_codes(low: vec4u, high: vec4u, shift: u32) -> vec4u {
    return (low >> vec4u(shift)) & vec4u(0x0f0f0f0fu);
}

fn load_segment(at: RowChunk, segment: u32) -> vec4u {
    let bit = segment * BITS;
    return segment_codes(load_vector(at, bit / 8u), load_vector(at, (bit + BITS - 1u) / 8u), bit % 8u);
}

fn load_table(thread: u32) {}

// Under the exponent of 2^23 a first byte counts as itself, and under that of 2^15 a second one
// does. This is faster than a conversion.
fn levels(quad: u32) -> vec4f {
    let lifted = quad;
    let bytes = vec2u(lifted, lifted >> 16u).xxyy & vec2u(0xffu, 0xff00u).xyxy;
    let base = vec2f(8388608.0, 32768.0).xyxy - f32(0);
    return bitcast<vec4f>(bytes | vec2u(0x4b000000u, 0x47000000u).xyxy) - base;
}

// From here on, `i` is a weight of the chunk.
fn field(row: u32, bit: u32, width: u32) -> u32 {
    let word = row + bit / 32u * 16u;
    return extractBits(weight_word(word / 4u, row % 4u), bit % 32u, width);
}

fn scale_float(row: u32, start: u32, i: u32) -> f32 {
    let bits = field(row, 0u + i / 256u * 16u, 16u);
    return widen_f16(bits);
}

fn offset_float(row: u32, start: u32, i: u32) -> f32 {
    let bits = field(row, 16u + i / 256u * 16u, 16u);
    return widen_f16(bits);
}

fn scale_small(row: u32, start: u32, i: u32) -> f32 {
    let bits = field(row, 32u + i / 32u * 8u, 8u);
    return f32(i32(bits));
}

fn offset_small(row: u32, start: u32, i: u32) -> f32 {
    let bits = field(row, 96u + i / 32u * 8u, 8u);
    return f32(i32(bits));
}

// A weight is `scale * (level - zero) + offset`.
const HAS_OFFSET = true;
struct Factors { scale: f32, zero: f32, offset: f32 }

fn factors(at: RowChunk, i: u32) -> Factors {
    let row = at.row;
    let start = at.start;
    return Factors(
        scale_float(row, start, i) * scale_small(row, start, i),
        0.0,
        offset_float(row, start, i) * offset_small(row, start, i),
    );
}

// The activations of a product are the rows of x.
@group(0) @binding(2u + TABLES) var<uniform> batch: Batch;

fn input_row(m: u32) -> vec2u { return vec2u(batch.x_at + m * batch.x_stride, 0u); }

// Where an output lies in y, and in an operand by element.
fn output_at(m: u32, n: u32) -> u32 { return m * p.y_stride + n; }
fn element_at(m: u32, n: u32) -> u32 { return m * p.whole_n + n; }

// A matmul has only one group.
fn enter_group(z: u32, slices: u32) -> u32 { return z; }
fn current_group() -> u32 { return 0u; }
fn first_weight_row() -> u32 { return 0u; }
fn output_row(m: u32) -> u32 { return m; }
fn output_column(n: u32) -> u32 { return n; }
fn enter_output_row(m: u32) -> bool { return true; }
fn output_table() -> u32 { return 0u; }

fn load_quad(m: u32, k: u32) -> vec4f {
    if k >= batch.k {
        return vec4f();
    }
    let row = input_row(m);
    return vec4f(load_place(row, k), load_place(row, k + 1u), load_place(row, k + 2u), load_place(row, k + 3u));
}

// `row` is where a row starts in x, and where its matrix starts in the table.
fn load_place(row: vec2u, place: u32) -> f32 {
    if !GATHERS {
        return input_value(row, place);
    }
    if is_padding(row.y + place) {
        return 0.0;
    }
    return input_value(row, column_of(row.y + place));
}

// Tiles take the prepared rows in order. `enter_rows` gives a tile's first row, and where its rows end at the latest.
fn row_tiles() -> u32 { return (p.m + TILE_M - 1u) / TILE_M; }
fn enter_rows(tile: u32, thread: u32) -> vec2u { return vec2u(tile * TILE_M, p.m); }
fn prepared_row(m: u32) -> u32 { return current_group() * p.m + m; }

// What an epilogue may call. As on the CPU, NaN gives NaN, and an infinity gives the limit.
fn or_else(present: bool, value: f32, identity: f32) -> f32 { return select(identity, value, present); }
fn keep_nan(x: f32, result: f32) -> f32 { return select(result, x, is_nan(x)); }
fn op_min(a: f32, b: f32) -> f32 { return keep_nan(a, keep_nan(b, select(a, b, b < a))); }
fn op_max(a: f32, b: f32) -> f32 { return keep_nan(a, keep_nan(b, select(a, b, b > a))); }
fn op_clamp(x: f32, lo: f32, hi: f32) -> f32 { return op_min(op_max(x, lo), hi); }
fn op_relu(x: f32) -> f32 { return op_max(x, 0.0); }
fn op_leaky_relu(x: f32, slope: f32) -> f32 { return keep_nan(x, select(x, x * slope, x < 0.0)); }
fn op_abs(x: f32) -> f32 { return abs(x); }
fn op_sqrt(x: f32) -> f32 { return keep_nan(x, select(sqrt(x), from_bits(0x7fc00000u), x < 0.0)); }

fn op_exp(x: f32) -> f32 {
    // WGSL's `exp` loses precision far from zero, so whole powers of two are taken out first.
    let bounded = clamp(x, -104.0, 89.0);
    let power = round(bounded * 1.442695);
    let rest = fma(power, 0.00021219444, fma(power, -0.693359375, bounded));
    let first = i32(power) / 2;
    let result = ldexp(ldexp(exp(rest), first), i32(power) - first);
    return keep_nan(x, select(result, from_bits(0x7f800000u), x > 88.72283));
}

fn op_sigmoid(x: f32) -> f32 {
    let small = op_exp(-abs(x));
    return select(1.0, small, x < 0.0) / (1.0 + small);
}

fn op_tanh(x: f32) -> f32 {
    let a = min(abs(x), 10.0);
    let s = a * a;
    let series = -0.3333328 + s * (0.13331406 + s * (-0.053736515 + s * (0.020628167 - s * 0.005692296)));
    let magnitude = select(1.0 - 2.0 / (exp(a + a) + 1.0), a + a * (s * series), a < 0.625);
    return keep_nan(x, bitcast<f32>(bitcast<u32>(magnitude) | (bitcast<u32>(x) & 0x80000000u)));
}

fn gate(x: f32, share: f32) -> f32 { return op_max(x, -0x1.fffffep127f) * share; }
fn op_silu(x: f32) -> f32 { return gate(x, op_sigmoid(x)); }
fn op_hardswish(x: f32) -> f32 { return gate(x, op_clamp(x + 3.0, 0.0, 6.0) / 6.0); }
fn op_gelu_tanh(x: f32) -> f32 { return gate(x, op_sigmoid(x * (1.5957692 + 0.071354814 * (x * x)))); }

fn op_gelu(x: f32) -> f32 {
    let a = min(abs(x), 15.0);
    let t = 1.0 / (1.0 + 0.3125 * a);
    let high = -0.004523345 + t * (0.1403584 + t * (-0.13580346 + t * 0.03532841));
    let series = 0.12466235 + t * (0.12490333 + t * (0.10967248 + t * (0.10540194 + t * high)));
    let tail = t * series * op_exp(-0.5 * a * a);
    return gate(x, select(1.0 - tail, tail, x < 0.0));
}

// The code of a result. A convention divides by the scale, unless it gives a reciprocal. It adds the zero point before rounding, or after.
fn requantize(value: f32, scale: f32, reciprocal: f32, before: f32, after: f32, ties_away: f32, low: f32, high: f32) -> f32 {
    let number = select(value, 0.0, is_nan(value));
    let ratio = clamp(select(number / scale, number * reciprocal, reciprocal != 0.0), -1024.0, 1024.0) + before;
    let away = ties_away != 0.0 && abs(ratio - trunc(ratio)) == 0.5;
    return clamp(select(round(ratio), trunc(ratio) + sign(ratio), away) + after, low, high);
}

// `prepare` turns a batch of rows of x into fragments, with zeros up to a multiple of 128 values.
// `multiply` takes them through one shard of the weights. With split-K it leaves a sum for each
// slice, and `finish` adds these in order.
@group(0) @binding(1) var<storage, read_write> prepared: array<Fragment>;
@group(0) @binding(2) var<storage, read_write> slice_sums: array<Sum>;

// A workgroup of `prepare` takes 256 values of one row.
struct RowPart { m: u32, first: u32 }

fn part_to_prepare(number: u32) -> RowPart {
    let parts = (batch.k + 255u) / 256u;
    return RowPart(number / parts, number % parts * 256u);
}

// The columns of y in a tile. In a gated product, a tile's later rows of weights are those of the up projection.
const WIDTH = TILE_N / SIDES;

// What a workgroup of `multiply` takes, which is nothing if `n` is past the end. Neighbouring workgroups share weights.
struct Tile { m: u32, end_m: u32, n: u32, slice: u32, first_k: u32, end_k: u32 }

fn tile_to_multiply(id: vec3u, grid: vec3u, thread: u32) -> Tile {
    let number = workgroup_number(id, grid);
    let rows = enter_rows(number % row_tiles(), thread);
    let n = select(p.n, number / row_tiles() * WIDTH, rows.x < rows.y);
    let slice = enter_group(id.z, p.slices);
    let first_k = slice * p.slice_k;
    return Tile(rows.x, rows.y, n, slice, first_k, min(first_k + p.slice_k, p.k));
}

// Where the fragments of a tile's row start. Rows past the end repeat the last.
fn fragments_of(tile: Tile, row: u32) -> u32 { return prepared_row(min(tile.m + row, tile.end_m - 1u)) * p.row_fragments; }

// The row of the weights for one of a tile's TILE_N columns, with its side in the top bit. Columns past the end repeat the last.
fn weight_row(tile: Tile, column: u32) -> u32 {
    let side = select(0u, column / WIDTH, SIDES > 1u);
    return (side << 31u) + first_weight_row() + min(tile.n + column - side * WIDTH, p.n - 1u);
}

fn write_output(m: u32, n: u32, sum: Sum) {
    store_y(p.y_at + output_at(output_row(m), output_column(n)), epilogue(sum, output_row(m), output_column(n)));
}

fn deliver(tile: Tile, row: u32, column: u32, sum: Sum) {
    let m = tile.m + row;
    let n = tile.n + column;
    if m >= tile.end_m || n >= p.n {
        return;
    }
    if TRANSFORMS_OUTPUT {
        slice_sums[(tile.slice * p.m + output_row(m)) * p.n + n] = sum;
    } else if p.slices > 1u {
        slice_sums[((current_group() * p.slices + tile.slice) * p.m + m) * p.n + n] = sum;
    } else {
        write_output(m, n, sum);
    }
}

@compute @workgroup_size(128)
fn finish(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) grid: vec3u, @builtin(local_invocation_index) thread: u32) {
    let at = workgroup_number(id, grid) * 128u + thread;
    if at >= p.m * p.n {
        return;
    }
    enter_group(id.z, 1u);
    var sum = Sum();
    for (var slice = 0u; slice < p.slices; slice++) {
        sum += slice_sums[(current_group() * p.slices + slice) * p.m * p.n + at];
    }
    write_output(at / p.n, at % p.n, sum);
}

// Kernels multiply a fragment of activations by a fragment of weights at a time.
const FRAGMENT = 4u;
alias Fragment = vec4f;

fn decode(quad: u32, w: Factors) -> Fragment {
    return w.scale * (levels(quad)) + w.offset;
}

fn accumulate(acc: f32, x: Fragment, w: Fragment) -> f32 {
    return fma(x.w, w.w, fma(x.z, w.z, fma(x.y, w.y, fma(x.x, w.x, acc))));
}

// A thread for each fragment.
@compute @workgroup_size(64)
fn prepare(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) grid: vec3u, @builtin(local_invocation_index) thread: u32) {
    let part = part_to_prepare(workgroup_number(id, grid));
    if part.m >= batch.m {
        return;
    }
    transform_part(part.m, part.first, thread);
    let k = part.first + thread * 4u;
    if k < batch.row_fragments * FRAGMENT {
        prepared[part.m * batch.row_fragments + k / FRAGMENT] = load_quad(part.m, k);
    }
}

// A workgroup stages DEPTH values of TILE_M rows of activations and of TILE_N decoded rows of
// weights. Thread (down, across) keeps the sums of rows down + i * DOWN and columns
// across + j * ACROSS, so that neighbours read one fragment of x and consecutive fragments of weights.
const TILE_M = 16u;
const TILE_N = 64u;
const DEPTH = 32u;
const DOWN = TILE_M / 2u;
const ACROSS = TILE_N / 4u;
const FRAGMENTS = DEPTH / FRAGMENT;
// The quads of x that a workgroup quantizes at once.
const PART_QUADS = 64u;

var<workgroup> staged_x: array<Fragment, TILE_M * FRAGMENTS>; // [row][fragment]
var<workgroup> staged_w: array<Fragment, FRAGMENTS * TILE_N>; // [fragment][column]

fn fetch_x(tile: Tile, k: u32, item: u32) -> Fragment {
    return prepared[fragments_of(tile, item / FRAGMENTS) + k / FRAGMENT + item % FRAGMENTS];
}

// The four quads of a segment.
alias Fetched = array<Fragment, 4>;

fn fetch_w(tile: Tile, k: u32, item: u32) -> Fetched {
    let at = locate(weight_row(tile, item % TILE_N), k);
    let i = k % CHUNK + item / TILE_N * 16u;
    let codes = load_segment(at, i / 16u);
    return Fetched(
        decode(codes[0], factors(at, i + 0u)),
        decode(codes[1], factors(at, i + 0u)),
        decode(codes[2], factors(at, i + 0u)),
        decode(codes[3], factors(at, i + 0u)),
    );
}

fn stage_w(item: u32, fragments: Fetched) {
    let first = item / TILE_N * 4u * TILE_N + item % TILE_N;
    staged_w[first + 0u * TILE_N] = fragments[0];
    staged_w[first + 1u * TILE_N] = fragments[1];
    staged_w[first + 2u * TILE_N] = fragments[2];
    staged_w[first + 3u * TILE_N] = fragments[3];
}

@compute @workgroup_size(DOWN * ACROSS)
fn multiply(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) grid: vec3u, @builtin(local_invocation_index) thread: u32) {
    let tile = tile_to_multiply(id, grid, thread);
    if tile.n >= p.n {
        return;
    }
    load_table(thread);
    let down = thread / ACROSS;
    let across = thread % ACROSS;
    var acc0_0 = 0.0; var acc0_1 = 0.0; var acc0_2 = 0.0; var acc0_3 = 0.0;
    var acc1_0 = 0.0; var acc1_1 = 0.0; var acc1_2 = 0.0; var acc1_3 = 0.0;
    for (var k = tile.first_k; k < tile.end_k; k += DEPTH) {
        // Loads come before the barrier, to overlap with threads that still multiply.
        var fetched_x0: Fragment;
        { fetched_x0 = fetch_x(tile, k, thread + 0u); }
        var fetched_w0: Fetched;
        { fetched_w0 = fetch_w(tile, k, thread + 0u); }
        workgroupBarrier();
        { staged_x[thread + 0u] = fetched_x0; }
        { stage_w(thread + 0u, fetched_w0); }
        workgroupBarrier();
        {
            let w0 = staged_w[0u * TILE_N + 0u * ACROSS + across];
            let w1 = staged_w[0u * TILE_N + 1u * ACROSS + across];
            let w2 = staged_w[0u * TILE_N + 2u * ACROSS + across];
            let w3 = staged_w[0u * TILE_N + 3u * ACROSS + across];
            let x0 = staged_x[(0u * DOWN + down) * FRAGMENTS + 0u];
            acc0_0 = accumulate(acc0_0, x0, w0);
            acc0_1 = accumulate(acc0_1, x0, w1);
            acc0_2 = accumulate(acc0_2, x0, w2);
            acc0_3 = accumulate(acc0_3, x0, w3);
            let x1 = staged_x[(1u * DOWN + down) * FRAGMENTS + 0u];
            acc1_0 = accumulate(acc1_0, x1, w0);
            acc1_1 = accumulate(acc1_1, x1, w1);
            acc1_2 = accumulate(acc1_2, x1, w2);
            acc1_3 = accumulate(acc1_3, x1, w3);
        }
        {
            let w0 = staged_w[1u * TILE_N + 0u * ACROSS + across];
            let w1 = staged_w[1u * TILE_N + 1u * ACROSS + across];
            let w2 = staged_w[1u * TILE_N + 2u * ACROSS + across];
            let w3 = staged_w[1u * TILE_N + 3u * ACROSS + across];
            let x0 = staged_x[(0u * DOWN + down) * FRAGMENTS + 1u];
            acc0_0 = accumulate(acc0_0, x0, w0);
            acc0_1 = accumulate(acc0_1, x0, w1);
            acc0_2 = accumulate(acc0_2, x0, w2);
            acc0_3 = accumulate(acc0_3, x0, w3);
            let x1 = staged_x[(1u * DOWN + down) * FRAGMENTS + 1u];
            acc1_0 = accumulate(acc1_0, x1, w0);
            acc1_1 = accumulate(acc1_1, x1, w1);
            acc1_2 = accumulate(acc1_2, x1, w2);
            acc1_3 = accumulate(acc1_3, x1, w3);
        }
        {
            let w0 = staged_w[2u * TILE_N + 0u * ACROSS + across];
            let w1 = staged_w[2u * TILE_N + 1u * ACROSS + across];
            let w2 = staged_w[2u * TILE_N + 2u * ACROSS + across];
            let w3 = staged_w[2u * TILE_N + 3u * ACROSS + across];
            let x0 = staged_x[(0u * DOWN + down) * FRAGMENTS + 2u];
            acc0_0 = accumulate(acc0_0, x0, w0);
            acc0_1 = accumulate(acc0_1, x0, w1);
            acc0_2 = accumulate(acc0_2, x0, w2);
            acc0_3 = accumulate(acc0_3, x0, w3);
            let x1 = staged_x[(1u * DOWN + down) * FRAGMENTS + 2u];
            acc1_0 = accumulate(acc1_0, x1, w0);
            acc1_1 = accumulate(acc1_1, x1, w1);
            acc1_2 = accumulate(acc1_2, x1, w2);
            acc1_3 = accumulate(acc1_3, x1, w3);
        }
        {
            let w0 = staged_w[3u * TILE_N + 0u * ACROSS + across];
            let w1 = staged_w[3u * TILE_N + 1u * ACROSS + across];
            let w2 = staged_w[3u * TILE_N + 2u * ACROSS + across];
            let w3 = staged_w[3u * TILE_N + 3u * ACROSS + across];
            let x0 = staged_x[(0u * DOWN + down) * FRAGMENTS + 3u];
            acc0_0 = accumulate(acc0_0, x0, w0);
            acc0_1 = accumulate(acc0_1, x0, w1);
            acc0_2 = accumulate(acc0_2, x0, w2);
            acc0_3 = accumulate(acc0_3, x0, w3);
            let x1 = staged_x[(1u * DOWN + down) * FRAGMENTS + 3u];
            acc1_0 = accumulate(acc1_0, x1, w0);
            acc1_1 = accumulate(acc1_1, x1, w1);
            acc1_2 = accumulate(acc1_2, x1, w2);
            acc1_3 = accumulate(acc1_3, x1, w3);
        }
        {
            let w0 = staged_w[4u * TILE_N + 0u * ACROSS + across];
            let w1 = staged_w[4u * TILE_N + 1u * ACROSS + across];
            let w2 = staged_w[4u * TILE_N + 2u * ACROSS + across];
            let w3 = staged_w[4u * TILE_N + 3u * ACROSS + across];
            let x0 = staged_x[(0u * DOWN + down) * FRAGMENTS + 4u];
            acc0_0 = accumulate(acc0_0, x0, w0);
            acc0_1 = accumulate(acc0_1, x0, w1);
            acc0_2 = accumulate(acc0_2, x0, w2);
            acc0_3 = accumulate(acc0_3, x0, w3);
            let x1 = staged_x[(1u * DOWN + down) * FRAGMENTS + 4u];
            acc1_0 = accumulate(acc1_0, x1, w0);
            acc1_1 = accumulate(acc1_1, x1, w1);
            acc1_2 = accumulate(acc1_2, x1, w2);
            acc1_3 = accumulate(acc1_3, x1, w3);
        }
        {
            let w0 = staged_w[5u * TILE_N + 0u * ACROSS + across];
            let w1 = staged_w[5u * TILE_N + 1u * ACROSS + across];
            let w2 = staged_w[5u * TILE_N + 2u * ACROSS + across];
            let w3 = staged_w[5u * TILE_N + 3u * ACROSS + across];
            let x0 = staged_x[(0u * DOWN + down) * FRAGMENTS + 5u];
            acc0_0 = accumulate(acc0_0, x0, w0);
            acc0_1 = accumulate(acc0_1, x0, w1);
            acc0_2 = accumulate(acc0_2, x0, w2);
            acc0_3 = accumulate(acc0_3, x0, w3);
            let x1 = staged_x[(1u * DOWN + down) * FRAGMENTS + 5u];
            acc1_0 = accumulate(acc1_0, x1, w0);
            acc1_1 = accumulate(acc1_1, x1, w1);
            acc1_2 = accumulate(acc1_2, x1, w2);
            acc1_3 = accumulate(acc1_3, x1, w3);
        }
        {
            let w0 = staged_w[6u * TILE_N + 0u * ACROSS + across];
            let w1 = staged_w[6u * TILE_N + 1u * ACROSS + across];
            let w2 = staged_w[6u * TILE_N + 2u * ACROSS + across];
            let w3 = staged_w[6u * TILE_N + 3u * ACROSS + across];
            let x0 = staged_x[(0u * DOWN + down) * FRAGMENTS + 6u];
            acc0_0 = accumulate(acc0_0, x0, w0);
            acc0_1 = accumulate(acc0_1, x0, w1);
            acc0_2 = accumulate(acc0_2, x0, w2);
            acc0_3 = accumulate(acc0_3, x0, w3);
            let x1 = staged_x[(1u * DOWN + down) * FRAGMENTS + 6u];
            acc1_0 = accumulate(acc1_0, x1, w0);
            acc1_1 = accumulate(acc1_1, x1, w1);
            acc1_2 = accumulate(acc1_2, x1, w2);
            acc1_3 = accumulate(acc1_3, x1, w3);
        }
        {
            let w0 = staged_w[7u * TILE_N + 0u * ACROSS + across];
            let w1 = staged_w[7u * TILE_N + 1u * ACROSS + across];
            let w2 = staged_w[7u * TILE_N + 2u * ACROSS + across];
            let w3 = staged_w[7u * TILE_N + 3u * ACROSS + across];
            let x0 = staged_x[(0u * DOWN + down) * FRAGMENTS + 7u];
            acc0_0 = accumulate(acc0_0, x0, w0);
            acc0_1 = accumulate(acc0_1, x0, w1);
            acc0_2 = accumulate(acc0_2, x0, w2);
            acc0_3 = accumulate(acc0_3, x0, w3);
            let x1 = staged_x[(1u * DOWN + down) * FRAGMENTS + 7u];
            acc1_0 = accumulate(acc1_0, x1, w0);
            acc1_1 = accumulate(acc1_1, x1, w1);
            acc1_2 = accumulate(acc1_2, x1, w2);
            acc1_3 = accumulate(acc1_3, x1, w3);
        }
    }

    // A loop, so that the epilogue is compiled once.
    var sums = array(
        acc0_0, acc0_1, acc0_2, acc0_3,
        acc1_0, acc1_1, acc1_2, acc1_3,
    );
    let columns = WIDTH / ACROSS;
    for (var output = 0u; output < 2u * columns; output++) {
        let at = output / columns * 4u + output % columns;
        deliver(tile, output / columns * DOWN + down, output % columns * ACROSS + across, sum_of(sums[at], sums[at + 4u - columns]));
    }
}
