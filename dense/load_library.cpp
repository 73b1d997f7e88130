#include <mutex>
#include <vector>

#include <dlfcn.h>
#include <unistd.h>

#include <stridemesh/dense/fork.h>
#include <stridemesh/dense/load_library.h>

namespace stridemesh::detail {

// Other threads may be reading the environment, so it is swapped for a longer list that is never
// freed; setenv() would free the old one.
void* load_library(const char* file, std::span<const char* const> settings) {
  auto& lists = lasting([] { return std::vector<std::vector<char*>>(); });
  const std::lock_guard lock(lasting([] { return ForkSafe<>(); }));
  std::vector<char*>& list = lists.emplace_back();
  for (const char* setting : settings) {
    if (setting != nullptr) list.push_back(const_cast<char*>(setting));
  }
  char** const usual = environ;
  for (char** entry = usual; entry != nullptr && *entry != nullptr; ++entry) list.push_back(*entry);
  list.push_back(nullptr);
  environ = list.data();
  // Lazy binding would reach a copy that the program loads later.
  void* const handle = dlopen(file, RTLD_NOW | RTLD_LOCAL);
  if (environ == list.data()) environ = usual;
  return handle;
}

std::filesystem::path own_library_folder() {
  static constexpr char kInLibrary = 0;
  Dl_info library{};
  dladdr(&kInLibrary, &library);
  return std::filesystem::path(library.dli_fname).parent_path();
}

}  // namespace stridemesh::detail
