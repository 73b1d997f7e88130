#pragma once

#include <filesystem>

namespace stridemesh::detail::cpu {

/// Loads the wheel's OpenBLAS, or else `file`, or else the system's, and returns its handle for
/// dlsym(). It runs the kernels for this CPU's instruction set, and shares no symbol or setting
/// with any OpenBLAS that the program has loaded. It is never unloaded.
void* load_openblas(std::filesystem::path file);

}  // namespace stridemesh::detail::cpu
