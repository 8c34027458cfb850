// `dequantize` has left some stored rows in scratch. These two make them v * H W H * u.

// A line is a column.
extern "C" __global__ void __launch_bounds__(256) unfold_columns(float* rows, COLUMNS_PARAMETER Parameters p) {
    await_earlier_kernels();
    auto read = [&](u32 column, u32 row) { return rows[(u64)row * p.y_stride + column]; };
    transform_span<OUTPUT_BLOCK>(p.n, OUTPUT_NORM_BITS, read, [&](u32 column, u32 row, float value) {
#if HAS_V
        value *= __uint_as_float(columns[(u64)V_PART * p.k + p.unfolding.first_row + row]);
#endif
        rows[(u64)row * p.y_stride + column] = value;
    });
}

// A line is a row.
extern "C" __global__ void __launch_bounds__(256) unfold_rows(const float* rows, COLUMNS_PARAMETER void* y, Parameters p) {
    await_earlier_kernels();
    auto read = [&](u32 row, u32 column) { return rows[(u64)row * p.y_stride + column]; };
    transform_span<INPUT_BLOCK>(p.y_stride, INPUT_NORM_BITS, read, [&](u32 row, u32 column, float value) {
#if HAS_U
        value *= __uint_as_float(columns[U_PART * p.k + column]);
#endif
#if HAS_ORDER
        column = columns[ORDER_PART * p.k + column];
#endif
        store<FINAL_OUTPUT>(y, (u64)(p.unfolding.first_row + row) * p.unfolding.y_stride + column, value);
    });
}
