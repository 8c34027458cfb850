// The driver's results: name without CUDA_ERROR_, number, description.
#pragma once

#define ERRORS(X)                                                                       \
    X(INVALID_VALUE, 1, "invalid argument")                                             \
    X(OUT_OF_MEMORY, 2, "out of memory")                                                \
    X(NO_DEVICE, 100, "no CUDA-capable device is detected")                             \
    X(INVALID_DEVICE, 101, "invalid device ordinal")                                    \
    X(INVALID_IMAGE, 200, "device kernel image is invalid")                             \
    X(INVALID_CONTEXT, 201, "invalid device context")                                   \
    X(INVALID_HANDLE, 400, "invalid resource handle")                                   \
    X(ILLEGAL_STATE, 401, "the operation cannot be performed in the present state")     \
    X(NOT_FOUND, 500, "named symbol not found")                                         \
    X(ILLEGAL_ADDRESS, 700, "an illegal memory access was encountered")                 \
    X(MISALIGNED_ADDRESS, 716, "misaligned address")                                    \
    X(LAUNCH_FAILED, 719, "unspecified launch failure")                                 \
    X(STREAM_CAPTURE_UNSUPPORTED, 900, "operation not permitted when stream is capturing") \
    X(STREAM_CAPTURE_INVALIDATED, 901, "operation failed due to a previous error during capture") \
    X(STREAM_CAPTURE_ISOLATION, 905, "dependency created on uncaptured work in another stream") \
    X(CAPTURED_EVENT, 907, "operation not permitted on an event last recorded in a capturing stream") \
    X(INVALID_CLUSTER_SIZE, 912, "a kernel launch error has occurred due to cluster misconfiguration")

enum Status : int {
    SUCCESS = 0,
#define X(name, number, text) name = number,
    ERRORS(X)
#undef X
};
