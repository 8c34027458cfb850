// `prepare` turns a batch of rows of x into fragments, with zeros up to a multiple of 128 values.
// `multiply` takes them through one shard of the weights. With split-K it leaves a sum for each
// slice, and `finish` adds these in order.
@group(0) @binding(1) var<storage, read_write> prepared: array<Fragment>;
@group(0) @binding(2) var<storage, read_write> slice_sums: array<f32>;

// A workgroup of `prepare` takes 256 values of one row.
struct RowPart { m: u32, first: u32 }

fn part_to_prepare(number: u32) -> RowPart {
    let parts = (batch.k + 255u) / 256u;
    return RowPart(number / parts, number % parts * 256u);
}

// What a workgroup of `multiply` takes. Neighbouring workgroups share weights.
struct Tile { m: u32, n: u32, slice: u32, first_k: u32, end_k: u32 }

fn tile_to_multiply(id: vec3u, grid: vec3u) -> Tile {
    let number = workgroup_number(id, grid);
    let down = (p.m + TILE_M - 1u) / TILE_M;
    let slice = enter_group(id.z, p.slices);
    let first_k = slice * p.slice_k;
    return Tile(number % down * TILE_M, number / down * TILE_N, slice, first_k, min(first_k + p.slice_k, p.k));
}

// Where a row's fragments start. Rows past the end repeat the last.
fn fragments_of(m: u32) -> u32 { return (current_group() * p.m + min(m, p.m - 1u)) * p.row_fragments; }

// The row of the weights for a column of y. Columns past the end repeat the last.
fn weight_row(n: u32) -> u32 { return first_weight_row() + min(n, p.n - 1u); }

fn write_output(m: u32, n: u32, sum: f32) {
    store_y(p.y_at + output_at(output_row(m), output_column(n)), epilogue(sum, output_row(m), output_column(n)));
}

fn deliver(m: u32, n: u32, slice: u32, sum: f32) {
    if m >= p.m || n >= p.n {
        return;
    }
    if p.slices > 1u {
        slice_sums[((current_group() * p.slices + slice) * p.m + m) * p.n + n] = sum;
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
    var sum = 0.0;
    for (var slice = 0u; slice < p.slices; slice++) {
        sum += slice_sums[(current_group() * p.slices + slice) * p.m * p.n + at];
    }
    write_output(at / p.n, at % p.n, sum);
}
