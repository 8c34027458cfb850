// The activations of a product are patches of images. Each group is a product of its own, whose
// rows follow those of the group before in scratch.
@group(0) @binding(3) var<uniform> batch: Batch;

fn load_quad(m: u32, k: u32) -> vec4f {
    if k >= batch.k {
        return vec4f();
    }
    let inputs = patch_of(batch.window, batch.range.x_at, batch.range.first_row + m % batch.range.rows);
    let channel = (batch.range.first_group + m / batch.range.rows) * batch.window.group_inputs;
    return vec4f(load_place(inputs, channel, k), load_place(inputs, channel, k + 1u), load_place(inputs, channel, k + 2u), load_place(inputs, channel, k + 3u));
}

// The table of columns has a place's channel, and below that its tap along each axis.
fn load_place(inputs: Patch, first_channel: u32, place: u32) -> f32 {
    let bits = batch.window.tap_bits.xyz;
    let tap = (vec3u(column_of(place)) >> vec3u(bits.y + bits.z, bits.z, 0u)) & ((vec3u(1u) << bits) - 1u);
    let at = input_at(batch.window, inputs, tap);
    if is_padding(place) || at == OUTSIDE {
        return 0.0;
    }
    return activation(at + (first_channel + (column_of(place) >> (bits.x + bits.y + bits.z))) * batch.window.x_channel);
}

// A grid has `slices` for each group along z.
var<private> own_group: u32;

fn enter_group(z: u32, slices: u32) -> u32 {
    own_group = z / slices;
    return z % slices;
}

fn current_group() -> u32 { return own_group; }
fn first_weight_row() -> u32 { return (p.range.first_group + own_group) * ((p.n + 15u) / 16u * 16u); }
fn output_row(m: u32) -> u32 { return p.range.first_row + m; }
fn output_column(n: u32) -> u32 { return (p.range.first_group + own_group) * p.n + n; }
