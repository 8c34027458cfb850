// A matmul has one matrix of weights, and writes rows of y.
#define ENTER_WEIGHTS
#define ENTER_SCRATCH

DEVICE u64 column_at(u64 n, const Parameters& p) { return n; }
DEVICE u64 output_at(u64 m, u64 n, const Parameters& p) { return m * p.y_stride + n; }
DEVICE u64 element_at(u64 m, u64 n, const Parameters& p) { return m * p.n + n; }
DEVICE bool columns_are_adjacent(const Parameters& p) { return true; }

// The activations of a product are the rows of x. `at` gives value `j` of the quad at place `k`.
struct Source {
    const void* x;
    const u32* columns;
    u64 first;
    const Parameters& p;

    DEVICE Source(const void* x, const u32* columns, u32 row, const Parameters& p) : x(x), columns(columns), first((u64)row * p.x_stride), p(p) {}

    DEVICE float at(u32 k, int j) const {
#if GATHER
        u32 column = columns[k + j];
        return column == PADDING ? 0 : activation(x, first + column, p);
#else
        return activation(x, first + k + j, p);
#endif
    }
};
