// Times ggml's `mul_mat_id` the way llama.cpp runs it, on the inputs that experts.rs wrote.
//
// usage: ggml_experts DEVICE FOLDER FORMAT EXPERTS N K TOKENS CHOSEN ROWS GATED STACKS CALLS
//
// FOLDER has `weights` (one stack), `x` (ROWS rows for each token) and `choices` (a routing for
// each call). One graph makes all CALLS, which take turns among STACKS copies of the weights. With
// GATED, a call is SwiGLU on two of them. It writes the last call's output to FOLDER/y, and prints
// the median time of a call in microseconds.

#include "ggml_timing.h"

static FILE *open_file(const char *folder, const char *name, const char *mode) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, mode);
    if (!file) fail("cannot open", path);
    return file;
}

// Fills `tensor` with the next bytes of `file`.
static void read_tensor(FILE *file, struct ggml_tensor *tensor) {
    size_t size = ggml_nbytes(tensor);
    void *bytes = malloc(size);
    if (!bytes || fread(bytes, 1, size, file) != size) fail("cannot read", "an input");
    ggml_backend_tensor_set(tensor, bytes, 0, size);
    free(bytes);
}

static void write_tensor(FILE *file, const struct ggml_tensor *tensor) {
    size_t size = ggml_nbytes(tensor);
    void *bytes = malloc(size);
    if (!bytes) fail("has no memory for", "y");
    ggml_backend_tensor_get(tensor, bytes, 0, size);
    if (fwrite(bytes, 1, size, file) != size || fclose(file)) fail("cannot write", "y");
    free(bytes);
}

int main(int argc, char **argv) {
    if (argc != 13) fail("needs", "DEVICE FOLDER FORMAT EXPERTS N K TOKENS CHOSEN ROWS GATED STACKS CALLS");
    const char *folder = argv[2];
    enum ggml_type type = type_named(argv[3]);
    int experts = atoi(argv[4]), n = atoi(argv[5]), k = atoi(argv[6]), tokens = atoi(argv[7]), chosen = atoi(argv[8]);
    int rows = atoi(argv[9]), gated = atoi(argv[10]), stacks = atoi(argv[11]), calls = atoi(argv[12]);
    ggml_log_set(only_errors, NULL);
    ggml_backend_t device = ggml_backend_init_by_name(argv[1], NULL);
    if (!device) fail("has no device", argv[1]);

    struct ggml_init_params params = {4 << 20, NULL, true};
    struct ggml_context *weights = ggml_init(params), *values = ggml_init(params);
    struct ggml_cgraph *graph = ggml_new_graph(values);
    struct ggml_tensor *w[stacks], *ids[calls], *x = ggml_new_tensor_3d(values, GGML_TYPE_F32, k, rows, tokens), *y = NULL;
    for (int i = 0; i < stacks; i++) w[i] = ggml_new_tensor_3d(weights, type, k, n, experts);
    for (int i = 0; i < calls; i++) {
        ids[i] = ggml_new_tensor_2d(values, GGML_TYPE_I32, chosen, tokens);
        y = ggml_mul_mat_id(values, w[i % stacks], x, ids[i]);
        if (!ggml_backend_supports_op(device, y)) fail("has no kernel for", argv[3]);
        if (gated) y = ggml_swiglu_split(values, y, ggml_mul_mat_id(values, w[(i + 1) % stacks], x, ids[i]));
        ggml_build_forward_expand(graph, y);
    }
    ggml_backend_buffer_t weight_buffer = ggml_backend_alloc_ctx_tensors(weights, device);
    if (!weight_buffer || !ggml_backend_alloc_ctx_tensors(values, device)) fail("has no memory on", argv[1]);
    ggml_backend_buffer_set_usage(weight_buffer, GGML_BACKEND_BUFFER_USAGE_WEIGHTS);

    read_tensor(open_file(folder, "weights", "rb"), w[0]);
    for (int i = 1; i < stacks; i++) ggml_backend_tensor_copy(w[0], w[i]);
    read_tensor(open_file(folder, "x", "rb"), x);
    FILE *choices = open_file(folder, "choices", "rb");
    for (int i = 0; i < calls; i++) read_tensor(choices, ids[i]);

    double microseconds = median_time(device, graph) / calls;
    write_tensor(open_file(folder, "y", "wb"), y);
    printf("%.3f\n", microseconds);
}
