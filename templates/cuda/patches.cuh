// Each group of a convolution is a product with weights and scratch of its own.
#define ENTER_WEIGHTS weights += (u64)(p.groups.first + blockIdx.z) * p.groups.weight_vectors
#define ENTER_SCRATCH scratch += (u64)blockIdx.z * p.groups.scratch_vectors

// The activations of a product are patches of images. `at` gives value `j` of the quad at place `k`.
// The table `columns` has a place's channel, and below that its tap along each axis.
struct Source {
    const void* x;
    const u32* columns;
    Patch patch;
    const Parameters& p;

    DEVICE Source(const void* x, const u32* columns, u32 row, const Parameters& p) : x(x), columns(columns), patch(row, p.window), p(p) {}

    DEVICE float at(u32 k, int j) const {
        const Window& w = p.window;
        u32 place = columns[k + j], offset = 0;
        if (place == PADDING) return 0;
        UNROLL for (int axis = 2; axis >= 0; axis--) {
            u32 along = patch.offset(axis, place & (1u << w.tap_bits[axis]) - 1, w);
            if (along == OUTSIDE) return 0;
            offset += along;
            place >>= w.tap_bits[axis];
        }
        u32 channel = (p.groups.first + blockIdx.z) * w.group_inputs + place;
        return activation(x, patch.image + offset + channel * w.x_channel, p);
    }
};
