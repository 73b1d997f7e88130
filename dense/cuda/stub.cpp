// Stands in for the CUDA back end in a build without CUDA.

#include <stridemesh/dense/device_backend.h>
#include <stridemesh/dense/error.h>
#include <stridemesh/dense/fork.h>
#include <stridemesh/dense/gpu_sharing.h>

namespace stridemesh::detail {
namespace {

class MissingCuda final : public DeviceBackend {
 public:
  std::string name() override { return "cuda"; }
  int device_count() override { return 0; }
  std::string why_unavailable() override {
    return "this build has no CUDA; configure with -DSTRIDEMESH_CUDA=ON where the CUDA toolkit is";
  }
  Handle allocate(int /*index*/, std::size_t /*bytes*/) override { refuse(); }
  Handle allocate_pinned(std::size_t /*bytes*/) override { refuse(); }
  void release_cached(int /*index*/) override { refuse(); }
  void copy_to_host(int /*index*/, void* /*host*/, const void* /*source*/,
                    std::size_t /*bytes*/) override {
    refuse();
  }
  void copy_from_host(int /*index*/, void* /*target*/, const void* /*host*/,
                      std::size_t /*bytes*/) override {
    refuse();
  }

 private:
  [[noreturn]] void refuse() { fail<DeviceError>("cuda", why_unavailable()); }
};

}  // namespace

DeviceBackend& cuda_backend() {
  return lasting([] { return MissingCuda(); });
}

bool is_capturing(Device /*device*/) { return false; }
GpuSharing* gpu_sharing() { return nullptr; }

}  // namespace stridemesh::detail
