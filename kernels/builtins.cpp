#include <stridemesh/kernels/builtins.h>

namespace stridemesh::detail {

std::vector<Kernel> builtin_kernels(DeviceType backend, const BuiltinFunctions& functions) {
  const std::vector<DType> all(kAllDTypes.begin(), kAllDTypes.end());
  const ArgNeeds in{};
  const ArgNeeds out{.access = Access::out};
  const ArgNeeds block{.contiguous = true};
  const ArgNeeds sum{.access = Access::out, .dtype = DType::uint64};
  return {{"copy", backend, all, {out, in}, functions.copy},
          {"cast", backend, all, {out, in}, functions.cast},
          {"fill", backend, all, {out}, functions.fill},
          {"combine", backend, all, {out, in, in}, functions.combine},
          {"checksum", backend, all, {block, sum}, functions.checksum}};
}

}  // namespace stridemesh::detail
