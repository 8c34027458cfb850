// The stand-in for libcuda.so. Work is done before its call returns, unless a graph captures it.
#include <dlfcn.h>
#include <link.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <ctime>
#include <functional>
#include <map>
#include <mutex>
#include <vector>

#include "compiler.h"
#include "scheduler.h"

using namespace emulator;

#define TRY(call) do { if (Status status = (call)) return status; } while (false)

namespace {

using Address = unsigned char*;
using Work = std::function<Status()>;
using Graph = std::vector<Work>;

struct Stream { Graph* capture; bool is_spoiled; };
struct Event { bool timed, captured; double milliseconds; };

struct Function {
    std::string name;
    void* library;
    const Entry* entry;
    unsigned most_dynamic_bytes;
};
struct Module {
    void* library;
    std::map<std::string, Function> functions;
};

struct LaunchConfig {
    uint3 grid, block;
    unsigned dynamic_bytes;
    Stream* stream;
};

// Held while work is done, and guards the allocations.
std::mutex device;
std::map<Address, size_t> allocations;
size_t allocated;

int primary_context;
thread_local void* context;
// The stream that this thread captures.
thread_local Stream* capturing;

[[gnu::format(printf, 2, 3)]] Status refuse(Status status, const char* format, ...) {
    __builtin_va_list arguments;
    __builtin_va_start(arguments, format);
    char text[256];
    vsnprintf(text, sizeof text, format, arguments);
    __builtin_va_end(arguments);
    fprintf(stderr, "CUDA emulator: %s\n", text);
    return status;
}

bool has_fault(const char* name) {
    const char* fault = getenv("NIBBLESMITH_EMULATOR_FAULT");
    return fault && !strcmp(fault, name);
}

Status health() { return has_fault("lost") ? ILLEGAL_ADDRESS : SUCCESS; }
Status bound() { return context ? SUCCESS : INVALID_CONTEXT; }

size_t capacity() {
    const char* mib = getenv("NIBBLESMITH_EMULATOR_MIB");
    return (mib ? strtoull(mib, nullptr, 10) : 1024) << 20;
}

// Handles 0, 1 and 2 are the default streams.
bool is_default(Stream* stream) { return size_t(stream) <= 2; }
Graph* capture_of(Stream* stream) { return is_default(stream) ? nullptr : stream->capture; }

// A call that a capture forbids also makes the rest of that capture fail.
Status spoil(Stream* stream, Status status) { return stream->is_spoiled = true, status; }
Status expect_no_capture() { return capturing ? spoil(capturing, STREAM_CAPTURE_UNSUPPORTED) : SUCCESS; }

Status submit(Stream* stream, Work work) {
    if (capture_of(stream) && stream->is_spoiled) return STREAM_CAPTURE_INVALIDATED;
    if (Graph* graph = capture_of(stream)) return graph->push_back(work), SUCCESS;
    std::lock_guard lock(device);
    return work();
}

Status expect_allocated(Address start, size_t bytes) {
    auto after = allocations.upper_bound(start);
    if (bytes == 0 || (after != allocations.begin() && (--after, Memory{after->first, after->second}.holds(start, bytes)))) return SUCCESS;
    return refuse(INVALID_VALUE, "%zu bytes at %p are not within an allocation", bytes, start);
}

Status copy(Address to, bool to_device, Address from, bool from_device, size_t bytes, Stream* stream) {
    if (!to_device) TRY(health());
    return submit(stream, [=] {
        if (to_device) TRY(expect_allocated(to, bytes));
        if (from_device) TRY(expect_allocated(from, bytes));
        return memmove(to, from, bytes), SUCCESS;
    });
}

template <class T> Status fill(Address start, T value, size_t count, Stream* stream) {
    return submit(stream, [=] {
        TRY(expect_allocated(start, count * sizeof(T)));
        return std::fill_n((T*)start, count, value), SUCCESS;
    });
}

// The calling thread's copy of a module's thread-local storage, which is its __shared__ variables.
Memory static_shared(void* library) {
    struct Search { void* anchor; Memory found; } search = {((void* (*)())dlsym(library, "touch_shared"))(), {}};
    dl_iterate_phdr([](dl_phdr_info* info, size_t, void* data) {
        auto& search = *(Search*)data;
        for (auto header = info->dlpi_phdr; header < info->dlpi_phdr + info->dlpi_phnum; header++) {
            Memory storage = {Address(info->dlpi_tls_data), header->p_memsz};
            if (header->p_type == PT_TLS && storage.holds(search.anchor, 1)) return search.found = storage, 1;
        }
        return 0;
    }, &search);
    return search.found;
}

Status check(const Function& function, const LaunchConfig& config) {
    auto [grid, block, dynamic_bytes, stream] = config;
    const char* name = function.name.c_str();
    if (grid.x - 1 >= 0x7fffffff || grid.y - 1 >= 65535 || grid.z - 1 >= 65535)
        return refuse(INVALID_VALUE, "%s: a grid of %u x %u x %u", name, grid.x, grid.y, grid.z);
    unsigned most = std::min(function.entry->most_threads, 1024u);
    if (block.x - 1 >= 1024 || block.y - 1 >= 1024 || block.z - 1 >= 64 || block.x * block.y * block.z > most)
        return refuse(INVALID_VALUE, "%s: a block of %u x %u x %u, with a limit of %u threads", name, block.x, block.y, block.z, most);
    uint3 cluster = function.entry->cluster;
    if (cluster.x - 1 >= MOST_CLUSTER_BLOCKS || cluster.y != 1 || cluster.z != 1)
        return refuse(INVALID_VALUE, "%s: only clusters of up to %u blocks along x are emulated", name, MOST_CLUSTER_BLOCKS);
    if (grid.x % cluster.x) return refuse(INVALID_CLUSTER_SIZE, "%s: %u blocks in clusters of %u", name, grid.x, cluster.x);
    if (dynamic_bytes > function.most_dynamic_bytes)
        return refuse(INVALID_VALUE, "%s: %u bytes of dynamic shared memory, with a limit of %u", name, dynamic_bytes, function.most_dynamic_bytes);
    return SUCCESS;
}

}  // namespace

extern "C" {

Status cuGetErrorName(Status status, const char** out) {
    if (status == SUCCESS) return *out = "CUDA_SUCCESS", SUCCESS;
#define X(name, number, text) if (status == name) return *out = "CUDA_ERROR_" #name, SUCCESS;
    ERRORS(X)
#undef X
    return *out = nullptr, INVALID_VALUE;
}

Status cuGetErrorString(Status status, const char** out) {
    if (status == SUCCESS) return *out = "no error", SUCCESS;
#define X(name, number, text) if (status == name) return *out = text, SUCCESS;
    ERRORS(X)
#undef X
    return *out = nullptr, INVALID_VALUE;
}

// The device and its context

Status cuInit(unsigned) { return has_fault("no_device") ? NO_DEVICE : SUCCESS; }
Status cuDriverGetVersion(int* version) { return *version = has_fault("old_driver") ? 12020 : 13000, SUCCESS; }
Status cuDeviceGetCount(int* count) { return *count = !has_fault("no_device"), SUCCESS; }
Status cuDeviceGet(int* handle, int ordinal) { return *handle = 0, ordinal == 0 ? cuInit(0) : INVALID_DEVICE; }
Status cuDeviceGetName(char* name, int size, int) {
    return snprintf(name, size, has_fault("future_gpu") ? "Future GPU" : "nibblesmith CUDA emulator"), SUCCESS;
}
Status cuDeviceGetUuid_v2(char* uuid, int) { return memcpy(uuid, "nibblesmith CUDA", 16), SUCCESS; }
Status cuDeviceTotalMem_v2(size_t* bytes, int) { return *bytes = capacity(), SUCCESS; }

Status cuDeviceGetAttribute(int* value, int attribute, int) {
    const int capability = has_fault("old_device") ? 75 : has_fault("future_gpu") ? 120 : 90;
    const int attributes[][2] = {
        {1, 1024}, {2, 1024}, {3, 1024}, {4, 64},      // threads in a block; along x, y and z
        {5, 0x7fffffff}, {6, 65535}, {7, 65535},       // blocks along x, y and z
        {8, 48 << 10}, {97, MOST_SHARED_BYTES},        // shared memory of a block; with the opt-in
        {81, 228 << 10}, {111, 1 << 10},               // of a multiprocessor; reserved for each block
        {10, 32},                                      // warp size
        {12, 65536}, {82, 65536},                      // registers of a block; of a multiprocessor
        {13, 1000000}, {36, 1000000}, {37, 64},        // clock and memory clock in kHz; bus width
        {16, 4}, {39, 2048}, {106, 32},                // multiprocessors; threads and blocks on each
        {38, 256 << 10},                               // L2
        {75, capability / 10}, {76, capability % 10},  // compute capability
        {20, 0},                                       // compute mode: processes share it
        {115, 1},                                      // memory pools
    };
    for (auto [number, known] : attributes)
        if (number == attribute) return *value = known, SUCCESS;
    return refuse(INVALID_VALUE, "device attribute %d is not emulated", attribute);
}

Status cuDevicePrimaryCtxRetain(void** out, int) { return *out = &primary_context, SUCCESS; }
Status cuDevicePrimaryCtxRelease_v2(int) { return SUCCESS; }
Status cuCtxGetCurrent(void** out) { return *out = context, SUCCESS; }
Status cuCtxSetCurrent(void* current) { return context = current, SUCCESS; }
Status cuCtxGetDevice(int* handle) { return *handle = 0, bound(); }
Status cuCtxSetFlags(unsigned) { return bound(); }
Status cuCtxSynchronize() {
    TRY(bound());
    TRY(expect_no_capture());
    return health();
}
Status cuCtxGetStreamPriorityRange(int* least, int* greatest) { return *least = *greatest = 0, SUCCESS; }

// Memory

Status cuMemGetInfo_v2(size_t* free, size_t* total) {
    std::lock_guard lock(device);
    *total = capacity();
    *free = *total - std::min(allocated, *total);
    return bound();
}

Status cuMemAlloc_v2(Address* out, size_t bytes) {
    TRY(bound());
    if (bytes == 0) return INVALID_VALUE;
    std::lock_guard lock(device);
    if (bytes > capacity() || allocated + bytes > capacity() || !(*out = map_guarded(bytes))) return OUT_OF_MEMORY;
    memset(*out, 0xff, (bytes + 15) / 16 * 16);
    allocated += allocations[*out] = bytes;
    return SUCCESS;
}

Status cuMemFree_v2(Address start) {
    if (!start) return SUCCESS;
    std::lock_guard lock(device);
    auto found = allocations.find(start);
    if (found == allocations.end()) return refuse(INVALID_VALUE, "%p is not an allocation", start);
    unmap_guarded({start, found->second});
    allocated -= found->second;
    allocations.erase(found);
    return SUCCESS;
}

Status cuMemAllocAsync(Address* out, size_t bytes, Stream*) { return bytes ? cuMemAlloc_v2(out, bytes) : (*out = nullptr, SUCCESS); }
// What is freed during a capture stays, since the graph will need it.
Status cuMemFreeAsync(Address start, Stream* stream) { return capture_of(stream) ? SUCCESS : cuMemFree_v2(start); }
Status cuMemHostAlloc(void** out, size_t bytes, unsigned) { return (*out = malloc(bytes)) ? SUCCESS : OUT_OF_MEMORY; }
Status cuMemFreeHost(void* start) { return free(start), SUCCESS; }

Status cuMemsetD8_v2(Address start, unsigned char value, size_t count) { return fill(start, value, count, nullptr); }
Status cuMemsetD8Async(Address start, unsigned char value, size_t count, Stream* stream) { return fill(start, value, count, stream); }
Status cuMemsetD32_v2(Address start, unsigned value, size_t count) { return fill(start, value, count, nullptr); }
Status cuMemsetD32Async(Address start, unsigned value, size_t count, Stream* stream) { return fill(start, value, count, stream); }
Status cuMemcpyHtoD_v2(Address to, Address from, size_t bytes) { return copy(to, true, from, false, bytes, nullptr); }
Status cuMemcpyDtoH_v2(Address to, Address from, size_t bytes) { return copy(to, false, from, true, bytes, nullptr); }
Status cuMemcpyDtoD_v2(Address to, Address from, size_t bytes) { return copy(to, true, from, true, bytes, nullptr); }
Status cuMemcpyHtoDAsync_v2(Address to, Address from, size_t bytes, Stream* stream) { return copy(to, true, from, false, bytes, stream); }
Status cuMemcpyDtoHAsync_v2(Address to, Address from, size_t bytes, Stream* stream) { return copy(to, false, from, true, bytes, stream); }
Status cuMemcpyDtoDAsync_v2(Address to, Address from, size_t bytes, Stream* stream) { return copy(to, true, from, true, bytes, stream); }

// Streams and events

Status cuStreamCreate(Stream** out, unsigned) {
    TRY(bound());
    return *out = new Stream{}, SUCCESS;
}
Status cuStreamCreateWithPriority(Stream** out, unsigned flags, int) { return cuStreamCreate(out, flags); }
Status cuStreamDestroy_v2(Stream* stream) { return is_default(stream) ? INVALID_HANDLE : (delete stream, SUCCESS); }
Status cuStreamSynchronize(Stream* stream) { return capture_of(stream) ? spoil(stream, STREAM_CAPTURE_UNSUPPORTED) : health(); }
Status cuStreamQuery(Stream* stream) { return cuStreamSynchronize(stream); }

Status cuStreamWaitEvent(Stream* stream, Event* event, unsigned) {
    if (!capture_of(stream)) return event->captured ? refuse(INVALID_VALUE, "a wait outside a capture for an event recorded in one") : SUCCESS;
    return event->milliseconds && !event->captured ? spoil(stream, STREAM_CAPTURE_ISOLATION) : SUCCESS;
}

Status cuEventCreate(Event** out, unsigned flags) {
    constexpr unsigned DISABLE_TIMING = 2;
    TRY(bound());
    return *out = new Event{!(flags & DISABLE_TIMING)}, SUCCESS;
}

Status cuEventRecord(Event* event, Stream* stream) {
    timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    event->milliseconds = now.tv_sec * 1e3 + now.tv_nsec * 1e-6;
    event->captured = capture_of(stream);
    return SUCCESS;
}

Status cuEventDestroy_v2(Event* event) { return delete event, SUCCESS; }
Status cuEventSynchronize(Event* event) { return event->captured ? CAPTURED_EVENT : health(); }
Status cuEventQuery(Event* event) { return cuEventSynchronize(event); }

Status cuEventElapsedTime(float* milliseconds, Event* start, Event* end) {
    for (Event* event : {start, end}) {
        TRY(cuEventSynchronize(event));
        if (!event->timed || !event->milliseconds) return INVALID_HANDLE;
    }
    return *milliseconds = end->milliseconds - start->milliseconds, SUCCESS;
}
Status cuEventElapsedTime_v2(float* milliseconds, Event* start, Event* end) { return cuEventElapsedTime(milliseconds, start, end); }

// Graphs

Status cuStreamBeginCapture_v2(Stream* stream, int) {
    if (is_default(stream)) return STREAM_CAPTURE_UNSUPPORTED;
    if (stream->capture) return ILLEGAL_STATE;
    return *stream = {new Graph, false}, capturing = stream, SUCCESS;
}

Status cuStreamEndCapture(Stream* stream, Graph** out) {
    if (!(*out = capture_of(stream))) return ILLEGAL_STATE;
    stream->capture = nullptr;
    capturing = nullptr;
    if (stream->is_spoiled) return delete *out, *out = nullptr, STREAM_CAPTURE_INVALIDATED;
    return SUCCESS;
}

Status cuStreamIsCapturing(Stream* stream, int* active) { return *active = capture_of(stream) != nullptr, SUCCESS; }
Status cuGraphInstantiateWithFlags(Graph** out, Graph* graph, unsigned long long) { return *out = new Graph(*graph), SUCCESS; }
Status cuGraphUpload(Graph*, Stream*) { return SUCCESS; }
Status cuGraphDestroy(Graph* graph) { return delete graph, SUCCESS; }
Status cuGraphExecDestroy(Graph* graph) { return delete graph, SUCCESS; }

Status cuGraphLaunch(Graph* graph, Stream* stream) {
    TRY(health());
    for (const Work& work : *graph) TRY(submit(stream, work));
    return SUCCESS;
}

// Modules and kernels

Status cuModuleLoadData(Module** out, const char* image) {
    TRY(bound());
    std::string log, path = compile(image, log);
    if (path.empty()) return refuse(INVALID_IMAGE, "the image is not CUDA source: %s", log.c_str());
    void* library = dlopen(path.c_str(), RTLD_NOW);
    if (!library) return refuse(INVALID_IMAGE, "%s", dlerror());
    return *out = new Module{library}, SUCCESS;
}

// The library stays, for graphs that outlive the module.
Status cuModuleUnload(Module* module) { return delete module, SUCCESS; }

Status cuModuleGetFunction(Function** out, Module* module, const char* name) {
    auto entry = (const Entry*)dlsym(module->library, (std::string("entry_") + name).c_str());
    // A kernel that is not extern "C" has no such name.
    if (!entry || !dlsym(module->library, name)) return NOT_FOUND;
    std::lock_guard lock(device);
    return *out = &module->functions.try_emplace(name, Function{name, module->library, entry, 48 << 10}).first->second, SUCCESS;
}

enum FunctionAttribute { MOST_THREADS, STATIC_BYTES, CONSTANT_BYTES, LOCAL_BYTES, REGISTERS, PTX, BINARY, MOST_DYNAMIC_BYTES = 8, CARVEOUT };

Status cuFuncGetAttribute(int* value, FunctionAttribute attribute, Function* function) {
    switch (attribute) {
        case MOST_THREADS: return *value = function->entry->most_threads, SUCCESS;
        case STATIC_BYTES: return *value = static_shared(function->library).bytes - 1, SUCCESS;
        case CONSTANT_BYTES: case LOCAL_BYTES: return *value = 0, SUCCESS;
        case REGISTERS: return *value = 32, SUCCESS;
        case PTX: case BINARY: return *value = 90, SUCCESS;
        case MOST_DYNAMIC_BYTES: return *value = function->most_dynamic_bytes, SUCCESS;
        default: return refuse(INVALID_VALUE, "function attribute %d is not emulated", attribute);
    }
}

Status cuFuncSetAttribute(Function* function, FunctionAttribute attribute, int value) {
    if (attribute == CARVEOUT) return value < -1 || value > 100 ? INVALID_VALUE : SUCCESS;
    if (attribute != MOST_DYNAMIC_BYTES || unsigned(value) > MOST_SHARED_BYTES) return INVALID_VALUE;
    return function->most_dynamic_bytes = value, SUCCESS;
}

Status cuFuncSetCacheConfig(Function*, int) { return SUCCESS; }

Status cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, Function*, int threads, size_t dynamic_bytes) {
    if (threads <= 0) return INVALID_VALUE;
    return *blocks = std::min(std::min(32, 2048 / threads), int((228 << 10) / (dynamic_bytes + 1024))), SUCCESS;
}

Status cuLaunchKernelEx(const LaunchConfig* config, Function* function, void** arguments, void** extra) {
    TRY(health());
    TRY(check(*function, *config));
    if (extra) return refuse(INVALID_VALUE, "arguments in `extra` are not emulated");
    std::vector<std::vector<char>> values;
    for (const unsigned* size = function->entry->sizes; *size; size++, arguments++)
        values.emplace_back((char*)*arguments, (char*)*arguments + *size);
    return submit(config->stream, [config = *config, function = *function, values] {
        std::vector<void*> pointers;
        for (auto& value : values) pointers.push_back((void*)value.data());
        return run({function.name.c_str(), function.entry, config.grid, config.block, config.dynamic_bytes,
                    static_shared(function.library), pointers.data()});
    });
}

Status cuLaunchKernel(Function* function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x, unsigned block_y,
                      unsigned block_z, unsigned dynamic_bytes, Stream* stream, void** arguments, void** extra) {
    LaunchConfig config = {{grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, dynamic_bytes, stream};
    return cuLaunchKernelEx(&config, function, arguments, extra);
}

}
