// The activations of a product are the rows of x.
@group(0) @binding(2u + TABLES) var<uniform> batch: Batch;

fn load_quad(m: u32, k: u32) -> vec4f {
    if k >= batch.k {
        return vec4f();
    }
    let at = batch.x_at + m * batch.x_stride;
    return vec4f(load_place(at, k), load_place(at, k + 1u), load_place(at, k + 2u), load_place(at, k + 3u));
}

fn load_place(row: u32, place: u32) -> f32 {
    if is_padding(place) {
        return 0.0;
    }
    return activation(row + column_of(place));
}

// Where an output lies in y, and in an operand by element.
fn output_at(m: u32, n: u32) -> u32 { return m * p.y_stride + n; }
fn element_at(m: u32, n: u32) -> u32 { return m * p.whole_n + n; }

// A matmul has only one group.
fn enter_group(z: u32, slices: u32) -> u32 { return z; }
fn current_group() -> u32 { return 0u; }
fn first_weight_row() -> u32 { return 0u; }
fn output_row(m: u32) -> u32 { return m; }
fn output_column(n: u32) -> u32 { return n; }
