// A matmul has one matrix of weights, and writes rows of y.
#define ENTER_WEIGHTS
#define ENTER_SCRATCH

DEVICE u64 column_at(u64 n, const Parameters& p) { return n; }
#if TRANSFORMS_OUTPUT
DEVICE u64 output_at(u64 m, u64 n, const Parameters& p) { return (m - p.first_y_row) * p.y_stride + n; }
#else
DEVICE u64 output_at(u64 m, u64 n, const Parameters& p) { return m * p.y_stride + n; }
#endif
DEVICE u64 element_at(u64 m, u64 n, const Parameters& p) { return m * p.n + n; }
DEVICE bool columns_are_adjacent(const Parameters& p) { return true; }

// The activations of a product are the rows of x. `at` gives value `j` of the quad at place `k`.
struct Source {
    const void* x;
    const u32* columns;
    u64 first;
    const Parameters& p;

    DEVICE Source(const void* x, const u32* columns, u32 row, const Parameters& p) : x(x), columns(columns), first((u64)row * p.x_stride), p(p) {}

#if GATHER
    DEVICE u32 column(u32 place) const { return columns[place]; }
#else
    DEVICE u32 column(u32 place) const { return place; }
#endif

    DEVICE float at(u32 k, int j) const {
#if GATHER
        u32 column = columns[k + j];
        return column == PADDING ? 0 : activation(x, first + column, p);
#else
        return activation(x, first + k + j, p);
#endif
    }
};
