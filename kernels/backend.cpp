#include <algorithm>
#include <array>
#include <mutex>
#include <set>
#include <string>
#include <utility>

#include <stridemesh/kernels/backend.h>
#include <stridemesh/kernels/builtins.h>

namespace stridemesh {
namespace {

constexpr std::string_view kRegisterBackend = "register_backend";

/// These run in the middle of exchanges, where only some ranks would miss them.
constexpr auto kRequiredOps = std::to_array<std::string_view>(
    {"copy", "cast", "fill", "combine", "index_get", "index_put", "index_add", "index_keys",
     "index_digits", "mask_counts", "mask_positions"});

void check_kernels_suffice(const std::string& name, const std::vector<Kernel>& kernels) {
  std::set<std::pair<std::string, DType>> offered;
  for (const Kernel& kernel : kernels) {
    if (!kernel.function || kernel.args.empty() || kernel.dtypes.empty()) {
      detail::fail<ValueError>(kRegisterBackend, "'", kernel.op,
                               "' needs a function, a dtype and a tensor argument");
    }
    for (const DType dtype : kernel.dtypes) {
      if (!offered.emplace(kernel.op, dtype).second) {
        detail::fail<ValueError>(kRegisterBackend, name, " has two '", kernel.op, "' kernels for ",
                                 dtype);
      }
    }
  }
  std::vector<std::string> missing;
  for (Kernel& kernel : reference_kernels()) {
    if (std::count(kRequiredOps.begin(), kRequiredOps.end(), kernel.op) == 0) continue;
    const std::size_t served = std::erase_if(kernel.dtypes, [&](DType dtype) {
      return offered.contains({kernel.op, dtype});
    });
    if (kernel.dtypes.empty()) continue;
    missing.push_back(served == 0
                          ? kernel.op
                          : detail::concat(kernel.op, " (", detail::join(kernel.dtypes), ")"));
  }
  if (!missing.empty()) {
    detail::fail<ValueError>(kRegisterBackend, name,
                             " lacks kernels that every back end needs: ", detail::join(missing));
  }
}

}  // namespace

std::vector<Kernel> reference_kernels() { return detail::cpu_kernels(); }

void register_backend(std::unique_ptr<DeviceBackend> backend, std::vector<Kernel> kernels) {
  if (!backend) detail::fail<ValueError>(kRegisterBackend, "the back end is null");
  const std::string name = backend->name();
  if (name.empty() || name == "cpu" || name == "cuda") {
    detail::fail<ValueError>(kRegisterBackend, "a back end needs a name of its own, not '", name,
                             "'");
  }
  check_kernels_suffice(name, kernels);

  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  if (detail::custom_backend() != nullptr) {
    detail::fail<ValueError>(kRegisterBackend, "cannot add ", name, ": a process has one custom ",
                             "back end, and ", DeviceType::custom, " is already registered");
  }
  for (Kernel& kernel : kernels) {
    kernel.backend = DeviceType::custom;
    register_kernel(std::move(kernel));
  }
  detail::set_custom_backend(std::move(backend));
}

}  // namespace stridemesh
