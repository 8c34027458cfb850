// `multiply` has left its scaled sums in scratch. The call's own output and epilogue come only here.
#undef OUTPUT
#define OUTPUT FINAL_OUTPUT

DEVICE float final_epilogue(float sum, u64 m, u64 n, const void* y, FINAL_TENSOR_PARAMETERS const Parameters& p) { FINAL_EPILOGUE }

// Writes epilogue(v * H(sums)). A line is a row of this batch.
extern "C" __global__ void __launch_bounds__(256) finish_transformed(const float* sums, COLUMNS_PARAMETER CHOICES_PARAMETER void* y, FINAL_TENSOR_PARAMETERS Parameters p) {
    await_earlier_kernels();
    admit_next_kernel();
    p.tensor_scale = 1;
    auto read = [&](u32 line, u32 n) { return sums[(u64)line * p.n + n]; };
    transform_span<OUTPUT_BLOCK>(p.n, OUTPUT_NORM_BITS, read, [&](u32 line, u32 n, float value) {
        u64 row = p.first_row + line, table = 0;
#if ROUTED
        p.routing.expert = choices[row];
        if (p.routing.expert >= p.routing.experts) return;
        table = (u64)p.routing.expert * p.routing.expert_columns;
#endif
#if HAS_V
        value *= __uint_as_float(columns[table + (u64)V_PART * p.k + n]);
#endif
        store<OUTPUT>(y, output_at(row, n, p), final_epilogue(value, row, n, y, FINAL_TENSOR_ARGUMENTS p));
    });
}
