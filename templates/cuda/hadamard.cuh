// The grid has 256 threads for each span of each line of `length` values. They multiply each BLOCK
// of their span by H. `load(line, at)` gives a value, and `store(line, at, value)` takes a result.
template <u32 BLOCK, class Load, class Store> DEVICE void transform_span(u32 length, u32 norm_bits, Load load, Store store) {
    constexpr u32 SPAN = BLOCK > 256 ? BLOCK : 256;
    __shared__ float values[SPAN];
    u32 spans = (length + SPAN - 1) / SPAN, line = blockIdx.x / spans, first = blockIdx.x % spans * SPAN;
    for (u32 i = threadIdx.x; i < SPAN; i += 256) values[i] = first + i < length ? load(line, first + i) : 0;
    UNROLL for (u32 stride = BLOCK / 2; stride > 0; stride /= 2) {
        __syncthreads();
        for (u32 pair = threadIdx.x; pair < SPAN / 2; pair += 256) {
            u32 low = 2 * pair - pair % stride;
            float a = values[low], b = values[low + stride];
            values[low] = a + b;
            values[low + stride] = a - b;
        }
    }
    __syncthreads();
    for (u32 i = threadIdx.x; i < SPAN && first + i < length; i += 256) store(line, first + i, __fmul_rn(values[i], __uint_as_float(norm_bits)));
}
