#include "compiler.h"

#include <dlfcn.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>

using std::string;

namespace emulator {
namespace {

string own_folder() {
    Dl_info info;
    dladdr((void*)own_folder, &info);
    char* resolved = realpath(info.dli_fname, nullptr);
    string path = resolved ? resolved : info.dli_fname;
    free(resolved);
    return path.substr(0, path.rfind('/'));
}

// Measured: -O1 doubles the time to compile, which pays only from some 15 million scalar products on.
string flags() {
    string flags = " -std=c++17 -O0 -w -pipe -fPIC -fno-exceptions -fno-rtti -fno-asynchronous-unwind-tables"
                   " -fno-strict-aliasing -fwrapv -ffp-contract=off -fno-math-errno -fsigned-char -fvisibility-inlines-hidden"
                   " -fno-gnu-unique -fno-semantic-interposition -fno-extern-tls-init"
                   " -fsanitize=alignment,bounds,float-cast-overflow -fno-sanitize-recover=all";
#ifdef __x86_64__
    if (__builtin_cpu_supports("fma")) flags += " -mfma";
#endif
    return flags;
}

string quoted(const string& text) {
    string result = "'";
    for (char c : text) result += c == '\'' ? "'\\''" : string(1, c);
    return result + "'";
}

string read_all(FILE* file) {
    string text;
    char buffer[4096];
    while (size_t count = file ? fread(buffer, 1, sizeof buffer, file) : 0) text.append(buffer, count);
    return text;
}

bool write_file(const string& path, const string& text) {
    FILE* file = fopen(path.c_str(), "w");
    if (!file) return false;
    bool written = fwrite(text.data(), 1, text.size(), file) == text.size();
    return fclose(file) == 0 && written;
}

bool shell(const string& command, string& output) {
    FILE* pipe = popen((command + " 2>&1").c_str(), "re");
    output = read_all(pipe);
    return pipe && pclose(pipe) == 0;
}

// An `Entry` for each `__global__ void [__launch_bounds__(...)] [__cluster_dims__(...)] name(` in preprocessed source.
string entries(const string& text) {
    string result;
    for (size_t at = 0; (at = text.find("__global__", at)) != string::npos;) {
        string name, attributes;
        for (;;) {
            size_t open = text.find('(', at);
            if (open == string::npos) return result;
            size_t end = text.find_last_not_of(" \t\n", open - 1) + 1, start = text.find_last_of(" \t\n)", end - 1) + 1;
            name = text.substr(start, end - start);
            at = open + 1;
            if (name != "__launch_bounds__" && name != "__cluster_dims__") break;
            for (int depth = 1; depth && at < text.size(); at++) depth += (text[at] == '(') - (text[at] == ')');
            attributes += "." + name.substr(2, name.size() - 4) + text.substr(open, at - open);
        }
        result += "extern \"C\" const emulator::Entry entry_" + name + " = emulator::Kernel<" + name + ">::entry()" + attributes + ";\n";
    }
    return result;
}

// Calling it makes the loader allocate the module's __shared__ variables for the calling thread.
const char ANCHOR[] = "extern \"C\" void* touch_shared() { static thread_local char anchor; return &anchor; }\n";

}  // namespace

string compile(const string& source, string& log) {
    static const string folder = own_folder();
    string stem = folder + "/modules/" + std::to_string(std::hash<string>()(VERSION + flags() + source));
    string library = stem + ".so";
    if (access(library.c_str(), R_OK) == 0) return library;

    // Others may be compiling the same source, so files get their final names only when complete.
    string draft = stem + "-" + std::to_string(gettid()), cu = draft + ".cu", so = draft + ".so", text;
    log = "cannot write " + cu;
    bool built = write_file(cu, "#line 1 \"" + stem + ".cu\"\n" + source + "\n");
    if (built) {
        built = shell("g++ -std=c++17 -w -E -x c++ -nostdinc -DNIBBLESMITH_EMULATED -include " + quoted(folder + "/ptx.h") + " " + quoted(cu), text);
        log = text;
    }
    // Kept for people, and for g++ to quote from.
    if (write_file(cu, source)) rename(cu.c_str(), (stem + ".cu").c_str());
    built = built && write_file(cu, text + entries(text) + ANCHOR) &&
            shell("g++" + flags() + " -D__global__= '-D__launch_bounds__(...)=' '-D__cluster_dims__(...)=' -shared -nostdlib -Wl,-Bsymbolic -o " + quoted(so) +
                  " -x c++ " + quoted(cu) + " -x none " + quoted(folder + "/libcuda.so") + " -lgcc", log) &&
            rename(so.c_str(), library.c_str()) == 0;
    remove(cu.c_str());
    return built ? library : "";
}

}  // namespace emulator
