// The stand-in for libnvrtc.so. A program's image, CUBIN or PTX, is its source.
#include <cstdlib>
#include <cstring>

#include "compiler.h"

namespace {

enum Result : int { SUCCESS = 0, INVALID_INPUT = 3, INVALID_PROGRAM = 4, INVALID_OPTION = 5, COMPILATION = 6 };

struct Program {
    std::string source, log, image;
    bool has_cubin;
};

constexpr int ARCHITECTURES[] = {75, 80, 86, 89, 90};

Result size_of(const std::string& text, size_t* size) { return *size = text.size() + 1, SUCCESS; }
Result copy_of(const std::string& text, char* out) { return memcpy(out, text.c_str(), text.size() + 1), SUCCESS; }

bool supported(const char* architecture) {
    const char* number = strchr(architecture, '_');
    for (int known : ARCHITECTURES)
        if (number && atoi(number + 1) == known) return true;
    return false;
}

}  // namespace

extern "C" {

// No real NVRTC has this version, so a cache never hands these images to a real driver.
Result nvrtcVersion(int* major, int* minor) { return *major = 13, *minor = 999, SUCCESS; }
Result nvrtcGetNumSupportedArchs(int* count) { return *count = sizeof ARCHITECTURES / sizeof(int), SUCCESS; }
Result nvrtcGetSupportedArchs(int* out) { return memcpy(out, ARCHITECTURES, sizeof ARCHITECTURES), SUCCESS; }

const char* nvrtcGetErrorString(Result result) {
    switch (result) {
        case SUCCESS: return "NVRTC_SUCCESS";
        case INVALID_INPUT: return "NVRTC_ERROR_INVALID_INPUT";
        case INVALID_PROGRAM: return "NVRTC_ERROR_INVALID_PROGRAM";
        case INVALID_OPTION: return "NVRTC_ERROR_INVALID_OPTION";
        case COMPILATION: return "NVRTC_ERROR_COMPILATION";
    }
    return "NVRTC_ERROR unknown";
}

Result nvrtcCreateProgram(Program** program, const char* source, const char*, int headers, const char**, const char**) {
    if (!source || headers) return INVALID_INPUT;
    return *program = new Program{source}, SUCCESS;
}

Result nvrtcDestroyProgram(Program** program) {
    if (!*program) return INVALID_PROGRAM;
    delete *program;
    return *program = nullptr, SUCCESS;
}

// Of the options, only the architecture and -DNAME=VALUE are looked at.
Result nvrtcCompileProgram(Program* program, int count, const char** options) {
    std::string defines;
    program->has_cubin = false;
    for (int i = 0; i < count; i++) {
        std::string option = options[i];
        size_t equals = option.find('=');
        std::string name = option.substr(0, equals), value = equals == option.npos ? "1" : option.substr(equals + 1);
        if (name.find("-D") == 0) defines += "#define " + name.substr(2) + " " + value + "\n";
        if (name != "-arch" && name != "--gpu-architecture") continue;
        if (!supported(value.c_str())) return program->log = "invalid value for --gpu-architecture (-arch)", INVALID_OPTION;
        program->has_cubin = value.find("sm_") == 0;
        if (value.substr(value.find('_')) == "_90a") defines += "#define __CUDA_ARCH_FEAT_SM90_ALL 1\n";
    }
    program->image = defines + program->source;
    return emulator::compile(program->image, program->log).empty() ? COMPILATION : SUCCESS;
}

Result nvrtcGetProgramLogSize(Program* program, size_t* size) { return size_of(program->log, size); }
Result nvrtcGetProgramLog(Program* program, char* out) { return copy_of(program->log, out); }
Result nvrtcGetPTXSize(Program* program, size_t* size) { return size_of(program->image, size); }
Result nvrtcGetPTX(Program* program, char* out) { return copy_of(program->image, out); }
Result nvrtcGetCUBINSize(Program* program, size_t* size) { return program->has_cubin ? size_of(program->image, size) : (*size = 0, SUCCESS); }
Result nvrtcGetCUBIN(Program* program, char* out) { return program->has_cubin ? copy_of(program->image, out) : SUCCESS; }

}
