// A convolution. Along each axis, tap t of output o meets the input (o * step + origin + t * reach)
// / divisor, if that is whole and its numerator is below the limit. What is negative wraps.
struct Window {
    u32 outputs[4], taps[4], tap_bits[4]; // depth, height, width, and nothing
    u32 step[4], origin[4], reach[4], divisor[4], limit[4], x_strides[4];
    u32 x_image, x_channel, y_image, y_pixel, y_channel;
    u32 pixels; // of one output image
    u32 group_inputs, group_outputs;
};

constexpr u32 OUTSIDE = ~0u;

// The inputs of one output pixel. Rows count those of all images.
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
