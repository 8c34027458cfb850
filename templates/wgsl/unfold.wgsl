// `dequantize` has left some stored rows in scratch, which is its y. These two make them v * H W H * u.
@group(0) @binding(0) var<storage, read_write> stored_rows: array<f32>;

// Multiplies a span of one of `lines` of `length` values by H without its norm, and says which span.
// `steps` lead to the next line and to the next value.
fn mix_span(number: u32, lines: u32, length: u32, steps: vec2u, block: u32, thread: u32) -> vec2u {
    let size = max(block, 256u);
    let span = find_span(number, length, size);
    for (var i = thread; i < size; i += 128u) {
        span_values[i] = stored_rows[dot(min(span + vec2u(0u, i), vec2u(lines, length) - 1u), steps)];
    }
    butterflies(block, size, 128u, thread);
    return span;
}

fn scaled(sum: f32, norm_bits: u32, has_factor: bool, factor_at: u32) -> f32 {
    let value = rounded(vec4f(sum * from_bits(norm_bits))).x;
    if has_factor {
        return value * bitcast<f32>(table_word(factor_at));
    }
    return value;
}

@compute @workgroup_size(128)
fn unfold_columns(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) grid: vec3u, @builtin(local_invocation_index) thread: u32) {
    let span = mix_span(workgroup_number(id, grid), p.y_stride, p.rows, vec2u(1u, p.y_stride), OUTPUT_BLOCK, thread);
    for (var row = span.y + thread; span.x < p.y_stride && row < min(span.y + max(OUTPUT_BLOCK, 256u), p.rows); row += 128u) {
        let v_at = V_PART * p.k + p.matrix_row + row;
        stored_rows[row * p.y_stride + span.x] = scaled(span_values[row - span.y], OUTPUT_NORM_BITS, HAS_V == 1u, v_at);
    }
}

@compute @workgroup_size(128)
fn unfold_rows(@builtin(workgroup_id) id: vec3u, @builtin(num_workgroups) grid: vec3u, @builtin(local_invocation_index) thread: u32) {
    let span = mix_span(workgroup_number(id, grid), p.rows, p.y_stride, vec2u(p.y_stride, 1u), INPUT_BLOCK, thread);
    for (var at = span.y + thread; span.x < p.rows && at < min(span.y + max(INPUT_BLOCK, 256u), p.y_stride); at += 128u) {
        var column = at;
        if HAS_ORDER == 1u {
            column = table_word(ORDER_PART * p.k + at);
        }
        let value = scaled(span_values[at - span.y], INPUT_NORM_BITS, HAS_U == 1u, U_PART * p.k + at);
        store_unfolded(p.unfolded_at + span.x * p.unfolded_stride + column, value);
    }
}
