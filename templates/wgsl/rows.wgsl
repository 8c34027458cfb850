// The activations of a product are the rows of x.
struct Batch { m: u32, k: u32, x_at: u32, x_stride: u32, row_spans: u32 }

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
    return load_x(row + column_of(place));
}
