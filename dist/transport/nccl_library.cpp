#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <stridemesh/dense/error.h>
#include <stridemesh/dense/fork.h>
#include <stridemesh/dist/transport/nccl_communicator.h>
#include <stridemesh/dist/transport/nccl_library.h>

namespace stridemesh::detail {
namespace {

template <class... Parts>
[[noreturn]] void cannot_load_nccl(const Parts&... cause) {
  fail<DeviceError>("init", "cannot load NCCL 2.18 or later (", cause...,
                    "). Install it with `pip install nvidia-nccl-cu", CUDART_VERSION / 1000,
                    "`, or put its folder on LD_LIBRARY_PATH");
}

NcclLibrary load_nccl() {
  // This library's run path has the folder of pip's NCCL, and that of the build's.
  void* const handle = dlopen("libnccl.so.2", RTLD_LAZY);
  if (handle == nullptr) cannot_load_nccl(dlerror());
  NcclLibrary library;
  const auto bind = [&]<class Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(handle, name));
    if (function == nullptr) cannot_load_nccl("libnccl.so.2 lacks ", name);
  };
#define STRIDEMESH_NCCL_BIND(name) bind(library.name, #name);
  STRIDEMESH_NCCL_FUNCTIONS(STRIDEMESH_NCCL_BIND)
#undef STRIDEMESH_NCCL_BIND
  return library;
}

}  // namespace

const NcclLibrary& nccl_library() {
  return lasting([] { return load_nccl(); });
}

bool has_nccl() {
  try {
    nccl_library();
    return true;
  } catch (const DeviceError&) {
    return false;
  }
}

}  // namespace stridemesh::detail
