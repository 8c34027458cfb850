// What a token needs besides products, written plainly. `cuda.rs` defines the sizes in front of this.
// The position is read from memory, so that one graph serves every token.

using Size = unsigned long long;

constexpr int CHANNELS = KEY_HEADS * HEAD_WIDTH;

// Gives every thread the `combine` of all threads' values. It is also a barrier.
template <class Combine> __device__ float reduce(float value, Combine combine) {
    __shared__ float of_warps[THREADS / 32];
    for (int distance = 16; distance; distance /= 2) value = combine(value, __shfl_xor_sync(~0u, value, distance));
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = value;
    __syncthreads();
    value = of_warps[0];
    for (int warp = 1; warp < THREADS / 32; warp++) value = combine(value, of_warps[warp]);
    __syncthreads();
    return value;
}

__device__ float sum(float value) { return reduce(value, [](float a, float b) { return a + b; }); }
__device__ float highest(float value) { return reduce(value, [](float a, float b) { return fmaxf(a, b); }); }

// One block divides `x` by its root mean square, and multiplies each channel by a gain.
extern "C" __global__ void normalize(const float* x, const float* gains, float* y) {
    float squares = 0;
    for (int i = threadIdx.x; i < WIDTH; i += THREADS) squares += x[i] * x[i];
    float scale = 1 / sqrtf(sum(squares) / WIDTH + EPSILON);
    for (int i = threadIdx.x; i < WIDTH; i += THREADS) y[i] = x[i] * scale * gains[i];
}

// `turns` has a sine and a cosine for each pair of the head's channels.
__device__ void rotate(const float* from, const float* turns, float* to) {
    for (int pair = threadIdx.x; pair < HEAD_WIDTH / 2; pair += THREADS) {
        int first = PAIRS_HALVES ? pair : 2 * pair, second = first + (PAIRS_HALVES ? HEAD_WIDTH / 2 : 1);
        float a = from[first], b = from[second], sine = turns[2 * pair], cosine = turns[2 * pair + 1];
        to[first] = a * cosine - b * sine;
        to[second] = a * sine + b * cosine;
    }
}

// A block for each head of queries rotates it. The first blocks also add a head's key and value to the cache.
extern "C" __global__ void remember(const unsigned* position, const float* turns, float* q, const float* k,
                                    const float* v, float* keys, float* values) {
    int head = blockIdx.x * HEAD_WIDTH;
    turns += Size(*position) * HEAD_WIDTH;
    rotate(q + head, turns, q + head);
    if (blockIdx.x >= KEY_HEADS) return;
    Size cached = Size(*position) * CHANNELS + head;
    rotate(k + head, turns, keys + cached);
    for (int i = threadIdx.x; i < HEAD_WIDTH; i += THREADS) values[cached + i] = v[head + i];
}

// A block for each head replaces its query with what that finds. `scores` is scratch memory.
extern "C" __global__ void attend(const unsigned* position, float* q, const float* keys, const float* values,
                                  float* scores) {
    Size visible = *position + 1;
    int channel = blockIdx.x / (QUERY_HEADS / KEY_HEADS) * HEAD_WIDTH;
    q += blockIdx.x * HEAD_WIDTH;
    scores += blockIdx.x * visible;

    float best = -3e38f, total = 0;
    for (Size token = threadIdx.x; token < visible; token += THREADS) {
        float score = 0;
        for (int i = 0; i < HEAD_WIDTH; i++) score += q[i] * keys[token * CHANNELS + channel + i];
        scores[token] = score;
        best = fmaxf(best, score);
    }
    best = highest(best);
    for (Size token = threadIdx.x; token < visible; token += THREADS) {
        scores[token] = expf((scores[token] - best) / sqrtf(HEAD_WIDTH));
        total += scores[token];
    }
    total = sum(total);
    for (int i = threadIdx.x; i < HEAD_WIDTH; i += THREADS) {
        float found = 0;
        for (Size token = 0; token < visible; token++) found += scores[token] * values[token * CHANNELS + channel + i];
        q[i] = found / total;
    }
}
