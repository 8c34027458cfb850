@group(0) @binding(2u + TABLES) var<uniform> p: Parameters;

// As on the CPU every operation rounds, so none may be fused with the next.
fn rounded(values: vec4f) -> vec4f { return bitcast<vec4f>(bitcast<vec4u>(values) ^ vec4u(p.nothing)); }

// A workgroup takes 128 weights of 16 rows, and a thread one quad of every fourth row.
@compute @workgroup_size(128)
fn dequantize(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) grid: vec3u, @builtin(local_invocation_index) thread: u32) {
    load_table(thread);
    let across = (p.k + 127u) / 128u;
    let first = workgroup_number(id, grid) / across * 16u;
    let k = workgroup_number(id, grid) % across * 128u + thread % 32u * 4u;
    if k >= p.k {
        return;
    }
    for (var row = first + thread / 32u; row < min(first + 16u, p.rows); row += 4u) {
        let at = locate(p.first_row + row, k);
        let w = factors(at, k % CHUNK);
        let quad = levels(load_segment(at, k % CHUNK / 16u)[thread % 4u]);
        var values = rounded(vec4f(w.scale)) * rounded(quad - w.zero);
        if HAS_OFFSET {
            values = rounded(values) + rounded(vec4f(w.offset));
        }
        values = rounded(values) * p.tensor_scale;
        let y_row = p.y_at + row * p.y_stride;
        if !GATHERS {
            store_pair(y_row + k, values.xy);
            store_pair(y_row + k + 2u, values.zw);
            continue;
        }
        for (var i = 0u; i < 4u; i++) {
            if !is_padding(k + i) {
                store_y(y_row + column_of(k + i), values[i]);
            }
        }
    }
}
