enable f16;
enable subgroups;
requires packed_4x8_integer_dot_product;

fn dot_bytes(a: u32, b: u32) -> i32 { return dot4I8Packed(a, b); }
const LANES = 4u;
fn add_lanes(value: Sum) -> Sum {
    let pair = value + subgroupShuffleXor(value, 1u);
    return pair + subgroupShuffleXor(pair, 2u);
}

@group(0) @binding(0) var<storage, read> x_values: array<f16>;
fn load_x(at: u32) -> f32 { return f32(x_values[at]); }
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
    tensor_at0: u32,
    tensor_scale: f32,
}

@group(0) @binding(3) var<storage, read_write> y: array<f16>;
fn load_y(at: u32) -> f32 { return f32(y[at]); }
fn store_y(at: u32, value: f32) {
    y[at] = f16(widen_f16(narrow_f16(value)));
}

@group(0) @binding(4) var<storage, read> tensor0_values: array<f32>;
fn load_tensor0(at: u32) -> f32 { return f32(tensor0_values[at]); }

@group(0) @binding(5) var<uniform> p: Parameters;

alias Sum = f32;

fn epilogue(sum: Sum, m: u32, n: u32) -> f32 {
    let acc = sum * p.tensor_scale;
    let operand0 = load_tensor0(p.tensor_at0 + n); /* bias */
    return op_silu((acc + operand0));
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

// block=32 bits=4 map=linear:-8 scale=f16/32 activations=i8/32
//
// A panel is 16 rows, as a stream of chunks: the fields as u32[word][row], then the codes as
// vec4u[vector][row]. A segment is 16 weights of a row, and word t of the vectors has its quad t.
const BITS = 4u;
const CHUNK = 128u;
const FIELD_VECTORS = 2u * 4u;
const CHUNK_VECTORS = FIELD_VECTORS + 4u * 16u;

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
    let base = vec2f(8388608.0, 32768.0).xyxy - f32(-8);
    return bitcast<vec4f>(bytes | vec2u(0x4b000000u, 0x47000000u).xyxy) - base;
}

// From here on, `i` is a weight of the chunk.
fn field(row: u32, bit: u32, width: u32) -> u32 {
    let word = row + bit / 32u * 16u;
    return extractBits(weight_word(word / 4u, row % 4u), bit % 32u, width);
}

fn scale_float(row: u32, start: u32, i: u32) -> f32 {
    let bits = field(row, 0u + i / 32u * 16u, 16u);
    return widen_f16(bits);
}

// A weight is `scale * (level - zero) + offset`.
const HAS_OFFSET = false;
struct Factors { scale: f32, zero: f32, offset: f32 }

fn factors(at: RowChunk, i: u32) -> Factors {
    let row = at.row;
    let start = at.start;
    return Factors(
        scale_float(row, start, i),
        0.0,
        0.0,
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

// IEEE division in integers. WGSL's own may be off by 2.5 units, and may flush subnormals.

const SIGN_BIT = 0x80000000u;
const INFINITY_BITS = 0x7f800000u;
const NAN_BITS = 0x7fffffffu;

// digits * 2^exponent.
struct Magnitude { digits: u32, exponent: i32 }

// The magnitude of a finite f32. Unless it is zero, its digits are from 2^23 to 2^24.
fn split_bits(bits: u32) -> Magnitude {
    let biased = (bits >> 23u) & 0xffu;
    let digits = (bits & 0x7fffffu) | select(0x800000u, 0u, biased == 0u);
    let shift = countLeadingZeros(digits) - 8u;
    return Magnitude(digits << shift, i32(max(biased, 1u)) - 150 - i32(shift));
}

// digits / 2^shift, to nearest and ties to even. Digits are below 2^31 if the shift is over 31.
fn shift_to_nearest(digits: u32, shift: i32) -> u32 {
    if shift <= 0 { return digits << u32(-shift); }
    if shift > 31 { return 0u; }
    let kept = digits >> u32(shift);
    let rest = digits - (kept << u32(shift));
    return kept + u32(rest + (kept & 1u) > (1u << u32(shift - 1)));
}

// The bits of the nearest float with this mantissa and bias; more than any, if it is too large.
fn round_magnitude(value: Magnitude, mantissa: u32, bias: i32) -> u32 {
    if value.digits == 0u { return 0u; }
    let exponent = max(value.exponent + 31 - i32(countLeadingZeros(value.digits)), 1 - bias);
    if exponent > bias + 1 { return NAN_BITS; }
    // The leading digit adds the last 1 to the exponent.
    return (u32(exponent + bias - 1) << mantissa) + shift_to_nearest(value.digits, exponent - i32(mantissa) - value.exponent);
}

// The bits of the nearest f32.
fn join_bits(sign_bit: u32, digits: u32, exponent: i32) -> u32 {
    return sign_bit | min(round_magnitude(Magnitude(digits, exponent), 23u, 127), INFINITY_BITS);
}

fn divide_bits(a: u32, b: u32) -> u32 {
    let sign_bit = (a ^ b) & SIGN_BIT;
    let top = a & ~SIGN_BIT;
    let bottom = b & ~SIGN_BIT;
    if max(top, bottom) > INFINITY_BITS { return NAN_BITS; }
    if top == INFINITY_BITS || bottom == 0u { return select(sign_bit | INFINITY_BITS, NAN_BITS, top == bottom); }
    if bottom == INFINITY_BITS { return sign_bit; }

    let dividend = split_bits(a);
    let divisor = split_bits(b);
    var quotient = 0u;
    var rest = dividend.digits;
    for (var i = 0; i < 4; i++) {
        let next = (rest << 7u) / divisor.digits;
        rest = (rest << 7u) - next * divisor.digits;
        quotient = (quotient << 7u) + next;
    }
    // The last digit records that something is left, which breaks a false tie.
    return join_bits(sign_bit, quotient | u32(rest != 0u), dividend.exponent - divisor.exponent - 28);
}

fn divide(a: f32, b: f32) -> f32 {
    return bitcast<f32>(divide_bits(bitcast<u32>(a), bitcast<u32>(b)));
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
const FRAGMENT = 32u;
// Activations that share a scale.
const GROUP = 32u;

// Signed bytes, and a pair for each dot product of 32:
// for activations their scale and their sum, for weights what multiplies these.
// An odd count of vectors keeps lanes on different banks.
struct Fragment { low: vec4u, high: vec4u, scale_sums: array<vec4f, 1> }

fn bytes(codes: vec4u) -> vec4u { return codes; }

fn weight_factors(w: Factors) -> vec2f {
    // A level is its byte plus -8.
    return vec2f(w.scale, w.scale * (f32(-8) - w.zero));
}

fn decode(low: vec4u, high: vec4u, at: RowChunk, i: u32) -> Fragment {
    let pair0 = weight_factors(factors(at, i + 0u));
    return Fragment(bytes(low), bytes(high), array(vec4f(pair0, 0.0, 0.0)));
}

fn accumulate(acc: f32, x: Fragment, w: Fragment) -> f32 {
    var sum = acc;
    var whole: i32;
    whole = dot_bytes(x.low.x, w.low.x);
    whole += dot_bytes(x.low.y, w.low.y);
    whole += dot_bytes(x.low.z, w.low.z);
    whole += dot_bytes(x.low.w, w.low.w);
    whole += dot_bytes(x.high.x, w.high.x);
    whole += dot_bytes(x.high.y, w.high.y);
    whole += dot_bytes(x.high.z, w.high.z);
    whole += dot_bytes(x.high.w, w.high.w);
    sum = fma(f32(whole) * x.scale_sums[0].x, w.scale_sums[0].x, sum);
    sum = fma(x.scale_sums[0].y, w.scale_sums[0].y, sum);
    return sum;
}

// The greatest magnitude, as bits, of each group that overlaps the workgroup's part of the row.
var<workgroup> peaks: array<atomic<u32>, 64>;
var<workgroup> quad_codes: array<u32, PART_QUADS>;
var<workgroup> quad_scales: array<f32, PART_QUADS>;

// The codes are the CPU's. WGSL's own division gives the same ones, except near a tie or near the
// ends of the floats.
fn quantize(quad: vec4f, scale: f32) -> vec4i {
    var ratios = quad / scale;
    let exponent = bitcast<u32>(scale) >> 23u;
    if exponent < 32u || exponent > 222u || any(abs(ratios - round(ratios)) > vec4f(0.4998)) {
        for (var i = 0u; i < 4u; i++) {
            // Direct3D's FXC cannot store to a vector by a variable index.
            ratios = select(ratios, vec4f(divide(quad[i], scale)), vec4u(0u, 1u, 2u, 3u) == vec4u(i));
        }
    }
    return vec4i(round(clamp(ratios, vec4f(-127.0), vec4f(127.0))));
}

// The greatest magnitude, as bits.
fn peak_of(quad: vec4f) -> u32 {
    let bits = bitcast<vec4u>(quad) & vec4u(0x7fffffffu);
    return max(max(bits.x, bits.y), max(bits.z, bits.w));
}

// NaN unless the peak is finite.
fn scale_of(peak: u32) -> f32 { return select(from_bits(0x7fc00000u), divide(bitcast<f32>(peak), 127.0), peak < 0x7f800000u); }

fn codes_of(quad: vec4f, scale: f32) -> u32 {
    let word = dot(bitcast<vec4u>(quantize(quad, scale)) & vec4u(0xffu), vec4u(1u, 0x100u, 0x10000u, 0x1000000u));
    return select(0u, word, !is_nan(scale) && bitcast<u32>(scale) != 0u);
}

fn segment_of_codes(quad: u32) -> vec4u {
    return vec4u(quad_codes[quad], quad_codes[quad + 1u], quad_codes[quad + 2u], quad_codes[quad + 3u]);
}

fn scale_and_sum(first: u32) -> vec2f {
    var sum = 0;
    sum += dot_bytes(quad_codes[first + 0u], 0x01010101u);
    sum += dot_bytes(quad_codes[first + 1u], 0x01010101u);
    sum += dot_bytes(quad_codes[first + 2u], 0x01010101u);
    sum += dot_bytes(quad_codes[first + 3u], 0x01010101u);
    sum += dot_bytes(quad_codes[first + 4u], 0x01010101u);
    sum += dot_bytes(quad_codes[first + 5u], 0x01010101u);
    sum += dot_bytes(quad_codes[first + 6u], 0x01010101u);
    sum += dot_bytes(quad_codes[first + 7u], 0x01010101u);
    return vec2f(quad_scales[first], quad_scales[first] * f32(sum));
}

fn fragment_of_quads(first: u32) -> Fragment {
    let pair0 = scale_and_sum(first + 0u);
    return Fragment(segment_of_codes(first), segment_of_codes(first + 4u), array(vec4f(pair0, 0.0, 0.0)));
}

// A thread for each quad.
@compute @workgroup_size(64)
fn prepare(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) grid: vec3u, @builtin(local_invocation_index) thread: u32) {
    let part = part_to_prepare(workgroup_number(id, grid));
    if part.m >= batch.m {
        return;
    }
    transform_part(part.m, part.first, thread);
    let quad = load_quad(part.m, part.first + thread * 4u);
    let first_group = part.first / GROUP;
    let end = min((part.first + 255u) / GROUP * GROUP + GROUP, batch.k);
    atomicStore(&peaks[thread], 0u);
    workgroupBarrier();
    for (var k = first_group * GROUP + thread * 4u; k < end; k += 256u) {
        var values = quad;
        if 256u % GROUP != 0u {
            values = load_quad(part.m, k);
        }
        atomicMax(&peaks[k / GROUP - first_group], peak_of(values));
    }
    workgroupBarrier();

    let scale = scale_of(atomicLoad(&peaks[(part.first + thread * 4u) / GROUP - first_group]));
    quad_codes[thread] = codes_of(quad, scale);
    quad_scales[thread] = scale;
    workgroupBarrier();

    let in_row = part.first / FRAGMENT + thread;
    if thread < 8u && in_row < batch.row_fragments {
        prepared[part.m * batch.row_fragments + in_row] = fragment_of_quads(thread * 8u);
    }
}

// GEMV. A team of sixteen neighbouring threads takes K_STEP weights of a panel, a row each, so that
// it loads 256 adjacent bytes. The workgroup's teams take turns along K, and add their sums at the end.
const TILE_M = 1u;
const TILE_N = 1u * 16u;
const THREADS = 256u;
const K_STEP = 128u;
const TEAMS = THREADS / 16u;
const OUTPUTS = TILE_M * TILE_N;
// The quads of x that a workgroup quantizes at once.
const PART_QUADS = 64u;

var<workgroup> team_sums: array<f32, TEAMS * OUTPUTS>;

@compute @workgroup_size(THREADS)
fn multiply(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) grid: vec3u, @builtin(local_invocation_index) thread: u32) {
    let tile = tile_to_multiply(id, grid, thread);
    if tile.n >= p.n {
        return;
    }
    load_table(thread);
    var acc0_0 = 0.0;
    for (var k_step = tile.first_k / K_STEP + thread / 16u; k_step * K_STEP < tile.end_k; k_step += TEAMS) {
        let in_chunk = k_step % (CHUNK / K_STEP);
        let at0 = locate(weight_row(tile, 0u + thread % 16u), k_step * K_STEP);
        let vector0_0 = load_vector(at0, in_chunk * 4u + 0u);
        let vector0_1 = load_vector(at0, in_chunk * 4u + 1u);
        let vector0_2 = load_vector(at0, in_chunk * 4u + 2u);
        let vector0_3 = load_vector(at0, in_chunk * 4u + 3u);
        let row0 = fragments_of(tile, 0u) + k_step * (K_STEP / FRAGMENT);
        let codes0_0 = segment_codes(vector0_0, vector0_0, 0u);
        let codes0_1 = segment_codes(vector0_0, vector0_0, 4u);
        let codes0_2 = segment_codes(vector0_1, vector0_1, 0u);
        let codes0_3 = segment_codes(vector0_1, vector0_1, 4u);
        let codes0_4 = segment_codes(vector0_2, vector0_2, 0u);
        let codes0_5 = segment_codes(vector0_2, vector0_2, 4u);
        let codes0_6 = segment_codes(vector0_3, vector0_3, 0u);
        let codes0_7 = segment_codes(vector0_3, vector0_3, 4u);
        let w0_0 = decode(codes0_0, codes0_1, at0, in_chunk * K_STEP + 0u);
        let x0_0 = prepared[row0 + 0u];
        acc0_0 = accumulate(acc0_0, x0_0, w0_0);
        let w0_1 = decode(codes0_2, codes0_3, at0, in_chunk * K_STEP + 32u);
        let x0_1 = prepared[row0 + 1u];
        acc0_0 = accumulate(acc0_0, x0_1, w0_1);
        let w0_2 = decode(codes0_4, codes0_5, at0, in_chunk * K_STEP + 64u);
        let x0_2 = prepared[row0 + 2u];
        acc0_0 = accumulate(acc0_0, x0_2, w0_2);
        let w0_3 = decode(codes0_6, codes0_7, at0, in_chunk * K_STEP + 96u);
        let x0_3 = prepared[row0 + 3u];
        acc0_0 = accumulate(acc0_0, x0_3, w0_3);
    }

    let own = thread / 16u * OUTPUTS + thread % 16u;
    team_sums[own + 0u] = acc0_0;
    workgroupBarrier();
    // LANES threads share each output.
    for (var first = 0u; first < TILE_M * WIDTH; first += THREADS / LANES) {
        let row = (first + thread / LANES) / WIDTH;
        let column = (first + thread / LANES) % WIDTH;
        var sum = Sum();
        for (var team = thread % LANES; team < TEAMS && row < TILE_M; team += LANES) {
            let at = team * OUTPUTS + row * TILE_N + column;
            sum += sum_of(team_sums[at], team_sums[at + TILE_N - WIDTH]);
        }
        sum = add_lanes(sum);
        if row < TILE_M && thread % LANES == 0u {
            deliver(tile, row, column, sum);
        }
    }
}
