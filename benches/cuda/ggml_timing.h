// What the programs that time ggml share.
#pragma once

#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "ggml-alloc.h"
#include "ggml-backend.h"
#include "ggml.h"

// experts.rs samples in the same way.
enum { WARM_UPS = 4, SAMPLES = 5, SAMPLE_US = 20000 };

static void fail(const char *what, const char *subject) {
    fprintf(stderr, "ggml's side %s %s\n", what, subject);
    exit(1);
}

static double time_graph(ggml_backend_t device, struct ggml_cgraph *graph, int repeats) {
    int64_t start = ggml_time_us();
    for (int i = 0; i < repeats; i++) {
        if (ggml_backend_graph_compute_async(device, graph) != GGML_STATUS_SUCCESS) fail("cannot compute", "the graph");
    }
    ggml_backend_synchronize(device);
    return (double)(ggml_time_us() - start) / repeats;
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static enum ggml_type type_named(const char *name) {
    for (int type = 0; type < GGML_TYPE_COUNT; type++) {
        if (ggml_type_name(type) && !strcasecmp(ggml_type_name(type), name)) return type;
    }
    fail("has no format", name);
    return GGML_TYPE_COUNT;
}

static void only_errors(enum ggml_log_level level, const char *text, void *unused) {
    (void)unused;
    if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
}

// In microseconds, for the whole graph.
static double median_time(ggml_backend_t device, struct ggml_cgraph *graph) {
    // ggml captures a CUDA graph once it has seen the same work again.
    time_graph(device, graph, WARM_UPS);
    int repeats = 1 + SAMPLE_US / (1 + time_graph(device, graph, 1));
    double samples[SAMPLES];
    for (int i = 0; i < SAMPLES; i++) samples[i] = time_graph(device, graph, repeats);
    qsort(samples, SAMPLES, sizeof *samples, ascending);
    return samples[SAMPLES / 2];
}
