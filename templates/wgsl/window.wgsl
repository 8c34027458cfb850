const OUTSIDE = 0xffffffffu;

// The inputs of one output pixel.
struct Patch { image: u32, corner: vec3u }

fn patch_of(w: Window, x_at: u32, row: u32) -> Patch {
    let pixel = row % w.pixels;
    let position = vec3u(pixel / w.outputs.z / w.outputs.y, pixel / w.outputs.z % w.outputs.y, pixel % w.outputs.z);
    return Patch(x_at + row / w.pixels * w.x_image, position * w.step.xyz + w.origin.xyz);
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
