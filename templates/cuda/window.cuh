constexpr u32 OUTSIDE = ~0u;

// The inputs of one output pixel. Rows count the output pixels of all images.
struct Patch {
    u64 image;
    u32 corner[3];

    DEVICE Patch(u32 row, const Window& w) {
        UNROLL for (int axis = 2; axis >= 0; axis--) {
            corner[axis] = row % w.outputs[axis] * w.step[axis] + w.origin[axis];
            row /= w.outputs[axis];
        }
        image = (u64)row * w.x_image;
    }

    // How far along an axis a tap's input lies in the image, or OUTSIDE.
    DEVICE u32 offset(int axis, u32 tap, const Window& w) const {
        u32 input = corner[axis] + tap * w.reach[axis];
        if (input >= w.limit[axis]) return OUTSIDE;
        if (w.divisor[axis] == 1) return input * w.x_strides[axis];
        return input % w.divisor[axis] == 0 ? input / w.divisor[axis] * w.x_strides[axis] : OUTSIDE;
    }
};

DEVICE u64 column_at(u64 n, const Parameters& p) { return (p.groups.first + blockIdx.z) * p.window.group_outputs + n; }
DEVICE u64 output_at(u64 m, u64 n, const Parameters& p) {
    const Window& w = p.window;
    return (u64)((u32)m / w.pixels) * w.y_image + (u32)m % w.pixels * w.y_pixel + column_at(n, p) * w.y_channel;
}
DEVICE u64 element_at(u64 m, u64 n, const Parameters& p) { return output_at(m, n, p); }
DEVICE bool columns_are_adjacent(const Parameters& p) { return p.window.y_channel == 1; }
