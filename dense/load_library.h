#pragma once

#include <filesystem>
#include <span>

namespace stridemesh::detail {

/// dlopen() for a library that reads the environment as it loads. It sees `settings`, which are
/// literals such as "NAME=value", ahead of the program's variables; null ones are skipped. The
/// program's environment stays as it was. Returns null on failure, and dlerror() says why.
void* load_library(const char* file, std::span<const char* const> settings);

/// Where libstridemesh.so lies. The wheel keeps there what the library loads later.
std::filesystem::path own_library_folder();

}  // namespace stridemesh::detail
