// `prepare` takes H(u * x) in place of x, rounded to the type of x. Unless columns are gathered, a
// workgroup shares the butterflies of its own 256 places. Any other value is a sum by itself.
const SHARES_BUTTERFLIES = !GATHERS && INPUT_BLOCK > 1u;
var<private> first_shared: u32;

fn scaled_input(row: vec2u, column: u32) -> f32 {
    var source = column;
    if HAS_ORDER == 1u {
        source = table_word(row.y + ORDER_PART * batch.k + column);
    }
    let value = activation(row.x + source);
    if HAS_U == 1u {
        return value * bitcast<f32>(table_word(row.y + U_PART * batch.k + column));
    }
    return value;
}

// What `column` holds after the butterflies down to `stride`. It adds in their order: the leaves of
// that tree come with their bits reversed, and `waiting` has a sum for each level.
fn signed_sum(row: vec2u, column: u32, stride: u32) -> f32 {
    let leaves = max(INPUT_BLOCK / stride, 1u);
    let base = column & ~((leaves - 1u) * stride);
    var waiting: array<f32, 11>;
    var sum = 0.0;
    for (var leaf = 0u; leaf < leaves; leaf++) {
        let offset = (reverseBits(leaf) >> 22u) * INPUT_BLOCK / 1024u;
        sum = bitcast<f32>(bitcast<u32>(scaled_input(row, base + offset)) ^ (countOneBits(column & offset) << 31u));
        var level = 0u;
        for (; ((leaf >> level) & 1u) == 1u; level++) {
            sum = waiting[level] + sum;
        }
        waiting[level] = sum;
    }
    return sum;
}

// All 64 threads call this before they load any value of row `m`.
fn transform_part(m: u32, first: u32, thread: u32) {
    if SHARES_BUTTERFLIES {
        for (var i = thread; i < 256u; i += 64u) {
            span_values[i] = signed_sum(input_row(m), min(first + i, batch.k - 1u), 256u);
        }
        butterflies(min(INPUT_BLOCK, 256u), 256u, 64u, thread);
        first_shared = first;
    }
}

fn input_value(row: vec2u, column: u32) -> f32 {
    var sum: f32;
    if SHARES_BUTTERFLIES && column - first_shared < 256u {
        sum = span_values[column - first_shared];
    } else {
        sum = signed_sum(row, column, 1u);
    }
    return round_as_x(sum * from_bits(INPUT_NORM_BITS));
}
