// Turns CUDA source into a shared library, kept beside the emulator's own under a hash of the source.
#pragma once
#include <string>

namespace emulator {

// Returns the library's path, or nothing and g++'s messages in `log`.
std::string compile(const std::string& source, std::string& log);

}  // namespace emulator
