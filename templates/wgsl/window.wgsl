// A convolution. Along each axis, tap t of output o meets the input (o * step + origin + t * reach)
// / divisor, if that is whole and its numerator is below the limit. What is negative wraps.
struct Window {
    outputs: vec4u, taps: vec4u, tap_bits: vec4u, // depth, height, width, and nothing
    step: vec4u, origin: vec4u, reach: vec4u, divisor: vec4u, limit: vec4u, x_strides: vec4u,
    x_image: u32, x_channel: u32, y_image: u32, y_pixel: u32, y_channel: u32,
    pixels: u32, // of one output image
    group_inputs: u32, group_outputs: u32,
    // What this dispatch takes. Rows count the output pixels of the images that are bound.
    first_row: u32, rows: u32, first_group: u32, x_at: u32,
}

const OUTSIDE = 0xffffffffu;

// The inputs of one output pixel.
struct Patch { image: u32, corner: vec3u }

fn patch_of(w: Window, row: u32) -> Patch {
    let pixel = row % w.pixels;
    let position = vec3u(pixel / w.outputs.z / w.outputs.y, pixel / w.outputs.z % w.outputs.y, pixel % w.outputs.z);
    return Patch(w.x_at + row / w.pixels * w.x_image, position * w.step.xyz + w.origin.xyz);
}

// Where a tap's input lies in x, in channel 0, or OUTSIDE.
fn input_at(w: Window, inputs: Patch, tap: vec3u) -> u32 {
    var position = inputs.corner + tap * w.reach.xyz;
    if any(position >= w.limit.xyz) {
        return OUTSIDE;
    }
    if any(w.divisor.xyz > vec3u(1u)) {
        if any(position % w.divisor.xyz != vec3u()) {
            return OUTSIDE;
        }
        position /= w.divisor.xyz;
    }
    return inputs.image + dot(position, w.x_strides.xyz);
}

// Where an output lies in y, and in an operand by element.
fn output_at(row: u32, channel: u32) -> u32 {
    return row / p.window.pixels * p.window.y_image + row % p.window.pixels * p.window.y_pixel + channel * p.window.y_channel;
}

fn element_at(row: u32, channel: u32) -> u32 { return output_at(row, channel); }
