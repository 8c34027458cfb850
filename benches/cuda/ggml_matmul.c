// Times ggml's matmul, y[M, N] = x[M, K] * w[N, K]^T, the way llama.cpp runs it.
//
// usage: ggml_matmul DEVICE WEIGHT_MIB FORMAT MxNxK...
//
// One graph multiplies by as many copies of the weights as fill WEIGHT_MIB, so that they come from
// memory. x and y are f32, and quantizing x is inside the time. It prints a JSON line for each shape.

#include <inttypes.h>
#include <string.h>

#include "ggml_timing.h"

enum { MOST_COPIES = 256, MOST_COPIES_FOR_PROMPTS = 16, DISTINCT_ROWS = 16 };

static float *random_floats(size_t count) {
    float *values = malloc(count * sizeof *values);
    if (!values) fail("has no memory for", "floats");
    for (size_t i = 0; i < count; i++) values[i] = drand48() + drand48() - 1;
    return values;
}

// Quantizing is slow for the codebook formats, so a few rows are repeated.
static void *quantized_weights(enum ggml_type type, int64_t n, int64_t k) {
    size_t row = ggml_row_size(type, k);
    char *w = malloc(row * (n + DISTINCT_ROWS));
    if (!w) fail("has no memory for", "weights");
    float *values = random_floats(DISTINCT_ROWS * k), *importance = random_floats(k);
    for (int64_t i = 0; i < k; i++) importance[i] = 1;
    ggml_quantize_chunk(type, values, w, 0, DISTINCT_ROWS, k, ggml_quantize_requires_imatrix(type) ? importance : NULL);
    for (int64_t r = DISTINCT_ROWS; r < n; r++) memcpy(w + r * row, w + r % DISTINCT_ROWS * row, row);
    free(values);
    free(importance);
    return w;
}

static double time_call(ggml_backend_t device, size_t weight_bytes, enum ggml_type type, int64_t m, int64_t n, int64_t k) {
    size_t copies = 1 + weight_bytes / (ggml_row_size(type, k) * n), most = m > 256 ? MOST_COPIES_FOR_PROMPTS : MOST_COPIES;
    if (copies > most) copies = most;
    struct ggml_init_params params = {4 << 20, NULL, true};
    struct ggml_context *weights = ggml_init(params), *values = ggml_init(params);
    struct ggml_cgraph *graph = ggml_new_graph(values);
    struct ggml_tensor *x = ggml_new_tensor_2d(values, GGML_TYPE_F32, k, m);
    for (size_t i = 0; i < copies; i++) {
        struct ggml_tensor *y = ggml_mul_mat(values, ggml_new_tensor_2d(weights, type, k, n), x);
        if (!ggml_backend_supports_op(device, y)) fail("has no kernel for", ggml_type_name(type));
        ggml_build_forward_expand(graph, y);
    }
    ggml_backend_buffer_t weight_buffer = ggml_backend_alloc_ctx_tensors(weights, device);
    ggml_backend_buffer_t value_buffer = ggml_backend_alloc_ctx_tensors(values, device);
    if (!weight_buffer || !value_buffer) fail("has no memory on", ggml_backend_name(device));
    ggml_backend_buffer_set_usage(weight_buffer, GGML_BACKEND_BUFFER_USAGE_WEIGHTS);

    void *bytes = quantized_weights(type, n, k), *inputs = random_floats(m * k);
    struct ggml_tensor *first = ggml_get_first_tensor(weights), *w = first;
    ggml_backend_tensor_set(first, bytes, 0, ggml_nbytes(first));
    while ((w = ggml_get_next_tensor(weights, w))) ggml_backend_tensor_copy(first, w);
    ggml_backend_tensor_set(x, inputs, 0, ggml_nbytes(x));
    double microseconds = median_time(device, graph) / copies;

    free(bytes);
    free(inputs);
    ggml_backend_buffer_free(weight_buffer);
    ggml_backend_buffer_free(value_buffer);
    ggml_free(weights);
    ggml_free(values);
    return microseconds;
}

int main(int argc, char **argv) {
    if (argc < 5) fail("needs", "DEVICE WEIGHT_MIB FORMAT MxNxK...");
    ggml_log_set(only_errors, NULL);
    enum ggml_type type = type_named(argv[3]);
    for (int i = 4; i < argc; i++) {
        int64_t m, n, k;
        if (sscanf(argv[i], "%" SCNd64 "x%" SCNd64 "x%" SCNd64, &m, &n, &k) != 3) fail("cannot read the shape", argv[i]);
        // A new back end forgets the last graph.
        ggml_backend_t device = ggml_backend_init_by_name(argv[1], NULL);
        if (!device) fail("has no device", argv[1]);
        double microseconds = time_call(device, (size_t)atoi(argv[2]) << 20, type, m, n, k);
        printf("{\"m\": %" PRId64 ", \"n\": %" PRId64 ", \"k\": %" PRId64 ", \"median_us\": %.3f}\n", m, n, k, microseconds);
        fflush(stdout);
        ggml_backend_free(device);
    }
}
