// `multiply` has left the sums of every slice in scratch. This writes epilogue(v * H(sums)).
@compute @workgroup_size(128)
fn finish_transformed(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) grid: vec3u, @builtin(local_invocation_index) thread: u32) {
    let span = find_span(workgroup_number(id, grid), p.n, SPAN);
    let m = span.x;
    if m >= p.m {
        return;
    }
    for (var i = thread; i < SPAN; i += 128u) {
        var sum = 0.0;
        for (var slice = 0u; slice < p.slices; slice++) {
            sum += slice_sums[(slice * p.m + m) * p.n + min(span.y + i, p.n - 1u)];
        }
        span_values[i] = sum;
    }
    butterflies(OUTPUT_BLOCK, SPAN, 128u, thread);
    if !enter_output_row(m) {
        return;
    }
    for (var n = span.y + thread; n < min(span.y + SPAN, p.n); n += 128u) {
        let v = output_factor(output_table() + V_PART * p.k + p.first_column + n);
        store_y(p.y_at + output_at(m, n), epilogue(span_values[n - span.y] * from_bits(OUTPUT_NORM_BITS) * v, m, n));
    }
}
