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
