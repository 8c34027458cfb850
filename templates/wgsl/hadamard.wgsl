// The values that a workgroup multiplies by H.
var<workgroup> span_values: array<f32, SPAN>;

// The butterflies of each `block` of the first `length` values, from the longest stride to the shortest.
fn butterflies(block: u32, length: u32, threads: u32, thread: u32) {
    for (var stride = block / 2u; stride > 0u; stride /= 2u) {
        workgroupBarrier();
        for (var pair = thread; pair < length / 2u; pair += threads) {
            let low = 2u * pair - pair % stride;
            let a = span_values[low];
            let b = span_values[low + stride];
            span_values[low] = a + b;
            span_values[low + stride] = a - b;
        }
    }
    workgroupBarrier();
}

// The line that workgroup `number` takes, and the first value of its span, where lines have `length` values.
fn find_span(number: u32, length: u32, span: u32) -> vec2u {
    let spans = (length + span - 1u) / span;
    return vec2u(number / spans, number % spans * span);
}
