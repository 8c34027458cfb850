// A thread for each output, in the order of y. The weights are f32[tap][channel].
extern "C" __global__ void __launch_bounds__(256) depthwise(const float* __restrict__ weights, const void* x, void* y, TENSOR_PARAMETERS Parameters p) {
    await_earlier_kernels();
    admit_next_kernel();
    const Window& w = p.window;
    u32 thread = blockIdx.x * 256 + threadIdx.x;
    if (thread >= p.m * p.n) return;
    u32 row = p.first_row + (w.y_channel == 1 ? thread / p.n : thread % p.m), n = w.y_channel == 1 ? thread % p.n : thread / p.m;

    Patch patch(row, w);
    u64 channel = patch.image + n / w.group_outputs * w.x_channel;
    float sum = 0;
    for (u32 depth = 0; depth < w.taps[0]; depth++) {
        for (u32 height = 0; height < w.taps[1]; height++) {
            u32 plane = patch.offset(0, depth, w), line = patch.offset(1, height, w);
            if (plane == OUTSIDE || line == OUTSIDE) continue;
            const float* taps = weights + (u64)(depth * w.taps[1] + height) * w.taps[2] * p.n + n;
            for (u32 width = 0; width < w.taps[2]; width++) {
                u32 pixel = patch.offset(2, width, w);
                if (pixel != OUTSIDE) sum = fmaf(taps[(u64)width * p.n], activation(x, channel + plane + line + pixel, p), sum);
            }
        }
    }
    store<OUTPUT>(y, output_at(row, n, p), epilogue(sum, row, n, y, TENSOR_ARGUMENTS p));
}
