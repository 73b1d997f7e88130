// host PLUGIN FILE: uses the plug-in's kernel and allocator, and reads a safetensors file beside a
// Boost.JSON of its own. It prints what it saw.

#include <iostream>

#include <boost/json/src.hpp>
#include <dlfcn.h>

#include <stridemesh/stridemesh.h>

namespace sm = stridemesh;

int main(int /*argc*/, char** argv) {
  void* const plugin = dlopen(argv[1], RTLD_NOW | RTLD_LOCAL);
  if (plugin == nullptr) {
    std::cerr << dlerror() << '\n';
    return 1;
  }
  const auto bytes = reinterpret_cast<std::size_t (*)()>(dlsym(plugin, "plugin_bytes_allocated"));

  const sm::DenseTensor x = sm::empty({1024}, sm::DType::int32);
  boost::json::object seen{{"allocated", bytes()}};
  sm::call_kernel("plugin_answer", {x}, {});
  seen["answer"] = sm::item(x[0]).to<int>();

  sm::save(argv[2], {{"x", x}});
  seen["loaded"] = sm::item(sm::load(argv[2]).at("x")[0]).to<int>();
  seen["parsed"] = boost::json::parse("[1, 2]");

  seen["versions"] = {PACKAGE_VERSION, STRIDEMESH_VERSION,
                      std::to_string(STRIDEMESH_VERSION_MAJOR) + "." +
                          std::to_string(STRIDEMESH_VERSION_MINOR) + "." +
                          std::to_string(STRIDEMESH_VERSION_PATCH)};
  std::cout << seen << '\n';
}
