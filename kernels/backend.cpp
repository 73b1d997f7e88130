#include <algorithm>
#include <array>
#include <mutex>
#include <set>
#include <string>
#include <utility>

#include <stridemesh/dense/in_flight.h>
#include <stridemesh/kernels/backend.h>
#include <stridemesh/kernels/builtins.h>
#include <stridemesh/kernels/element_op.h>

namespace stridemesh {
namespace {

constexpr std::string_view kRegisterBackend = "register_backend";

constexpr auto kMovingOps = std::to_array<std::string_view>(
    {"copy", "cast", "fill", "combine", "index_get", "index_put", "index_add", "index_keys",
     "index_digits", "mask_counts", "mask_positions"});

bool moves_data(const Kernel& kernel) {
  return std::count(kMovingOps.begin(), kMovingOps.end(), kernel.op) > 0;
}

bool is_arithmetic(const Kernel& kernel) { return !moves_data(kernel) && kernel.op != "checksum"; }

using Offers = std::set<std::pair<std::string, DType>>;

/// The dtypes that have some arithmetic, and those that ops on them work in.
std::set<DType> computed_dtypes(const std::vector<Kernel>& reference, const Offers& offered) {
  std::set<DType> dtypes;
  for (const Kernel& kernel : reference) {
    for (const DType dtype : kernel.dtypes) {
      if (!is_arithmetic(kernel) || !offered.contains({kernel.op, dtype})) continue;
      dtypes.insert(
          {dtype, detail::real_dtype_of(dtype), DType::bool_, DType::int64, DType::float32});
    }
  }
  return dtypes;
}

/// An op looks up its first kernel before it sends anything. The others run in the middle of
/// exchanges, where only some ranks would miss them, so they must all be there.
void check_kernels_suffice(const std::string& name, const std::vector<Kernel>& kernels) {
  Offers offered;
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
  std::vector<Kernel> reference = reference_kernels();
  const std::set<DType> computed = computed_dtypes(reference, offered);
  for (Kernel& kernel : reference) {
    const std::size_t spared = std::erase_if(kernel.dtypes, [&](DType dtype) {
      const bool needed = moves_data(kernel) || (is_arithmetic(kernel) && computed.contains(dtype));
      return !needed || offered.contains({kernel.op, dtype});
    });
    if (kernel.dtypes.empty()) continue;
    missing.push_back(spared == 0
                          ? kernel.op
                          : detail::concat(kernel.op, " (", detail::join(kernel.dtypes), ")"));
  }
  if (!missing.empty()) {
    detail::fail<ValueError>(kRegisterBackend, name,
                             " lacks kernels that it needs: ", detail::join(missing));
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
  const std::vector<Kernel> reference = reference_kernels();
  std::vector<Kernel> supplied;
  for (Kernel& kernel : kernels) {
    kernel.backend = DeviceType::custom;
    kernel.function = [run = std::move(kernel.function)](std::span<const DenseTensor> tensors,
                                                         std::span<const Scalar> attributes) {
      detail::begin_reads(tensors);
      run(tensors, attributes);
    };
    if (std::ranges::count(reference, kernel.op, &Kernel::op) > 0) {
      supplied.push_back(std::move(kernel));
    } else {
      register_kernel(std::move(kernel));
    }
  }
  detail::set_custom_kernels(std::move(supplied));
  detail::set_custom_backend(std::move(backend));
}

}  // namespace stridemesh
