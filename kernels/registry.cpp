#include <algorithm>
#include <list>
#include <mutex>
#include <shared_mutex>
#include <unordered_map>

#include <stridemesh/dense/fork.h>
#include <stridemesh/kernels/builtins.h>
#include <stridemesh/kernels/dim_rule.h>
#include <stridemesh/kernels/registry.h>

namespace stridemesh {
namespace {

using detail::fail;

bool serves(const Kernel& kernel, DeviceType backend, DType dtype) {
  return kernel.backend == backend &&
         std::find(kernel.dtypes.begin(), kernel.dtypes.end(), dtype) != kernel.dtypes.end();
}

/// Finds a name without making a string of it.
struct NameHash : std::hash<std::string_view> {
  using is_transparent = void;
};

class Registry {
 public:
  static Registry& instance() {
    static Registry registry;
    return registry;
  }

  void add(Kernel kernel) {
    if (!kernel.function || kernel.args.empty() || kernel.dtypes.empty()) {
      fail<ValueError>("register_kernel", "'", kernel.op,
                       "' needs a function, a dtype and a tensor argument");
    }
    if (!kernel.rule.dims.empty()) detail::check_rule(kernel);
    const std::lock_guard lock(mutex_);
    std::list<Kernel>& kernels = by_op_[kernel.op];
    for (const Kernel& other : kernels) {
      for (const DType dtype : kernel.dtypes) {
        if (serves(other, kernel.backend, dtype)) {
          fail<ValueError>("register_kernel", "'", kernel.op, "' already has a ", kernel.backend,
                           " kernel for ", dtype);
        }
      }
    }
    kernels.push_back(std::move(kernel));
  }

  const Kernel& find(std::string_view op, DeviceType backend, DType dtype) const {
    const std::shared_lock lock(mutex_);
    const auto entry = by_op_.find(op);
    if (entry == by_op_.end()) fail<TypeError>(op, "no kernel is registered under this name");
    for (const Kernel& kernel : entry->second) {
      if (serves(kernel, backend, dtype)) return kernel;
    }
    std::vector<std::string> offers;
    for (const Kernel& kernel : entry->second) {
      offers.push_back(detail::concat(kernel.backend, " (", detail::join(kernel.dtypes), ")"));
    }
    fail<TypeError>(op, "there is no ", backend, " kernel for ", dtype, ", only for ",
                    detail::join(offers));
  }

 private:
  Registry() {
    for (Kernel& kernel : detail::cpu_kernels()) add(std::move(kernel));
    for (Kernel& kernel : detail::cuda_kernels()) add(std::move(kernel));
  }

  mutable detail::ForkSafe<std::shared_mutex> mutex_;
  // A list keeps references valid.
  std::unordered_map<std::string, std::list<Kernel>, NameHash, std::equal_to<>> by_op_;
};

}  // namespace

void register_kernel(Kernel kernel) { Registry::instance().add(std::move(kernel)); }

const Kernel& find_kernel(std::string_view op, DeviceType backend, DType dtype) {
  return Registry::instance().find(op, backend, dtype);
}

}  // namespace stridemesh
