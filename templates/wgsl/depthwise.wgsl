@group(0) @binding(0) var<storage, read> weights: array<f32>; // [tap][channel]

// A thread for each output, in the order of y.
@compute @workgroup_size(128)
fn depthwise(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) grid: vec3u, @builtin(local_invocation_index) thread: u32) {
    let output = workgroup_number(id, grid) * 128u + thread;
    if output >= p.m * p.n {
        return;
    }
    let channels_last = p.window.y_channel == 1u;
    let row = select(output % p.m, output / p.n, channels_last);
    let n = select(output / p.m, output % p.n, channels_last);

    let inputs = patch_of(p.window, p.range.x_at, row);
    let channel = n / p.window.group_outputs * p.window.x_channel;
    var sum = 0.0;
    var weight = n;
    for (var depth = 0u; depth < p.window.taps.x; depth++) {
        for (var height = 0u; height < p.window.taps.y; height++) {
            for (var width = 0u; width < p.window.taps.z; width++) {
                let at = input_at(p.window, inputs, vec3u(depth, height, width));
                if at != OUTSIDE {
                    sum = fma(weights[weight], activation(at + channel), sum);
                }
                weight += p.n;
            }
        }
    }
    store_y(p.y_at + output_at(row, n), epilogue(sum, row, n));
}
