#include <stridemesh/kernels/builtins.h>
#include <stridemesh/kernels/index_ops.h>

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

std::vector<Kernel> with_index_kernels(std::vector<Kernel> kernels, DeviceType backend,
                                       const IndexFunctions& functions) {
  const std::vector<DType> all(kAllDTypes.begin(), kAllDTypes.end());
  const std::vector<DType> int64{DType::int64};
  const ArgNeeds in{};
  const ArgNeeds out{.access = Access::out};
  const ArgNeeds table{.access = Access::in_out};
  const ArgNeeds mask{.contiguous = true, .dtype = DType::bool_};
  const ArgNeeds list{.contiguous = true, .dtype = DType::int64};
  const ArgNeeds new_list{.access = Access::out, .contiguous = true};
  const ArgNeeds edited_list{.access = Access::in_out, .contiguous = true};
  kernels.insert(
      kernels.end(),
      {{"index_get", backend, all, {out, in, list}, functions.get},
       {"index_put", backend, all, {table, in, list}, functions.put},
       {"index_add", backend, all, {table, in, list}, functions.add},
       {"index_keys", backend, int64, {edited_list, list}, functions.keys},
       {"index_digits", backend, int64, {new_list, list}, functions.digits},
       {"mask_counts", backend, int64, {new_list, mask}, functions.mask_counts},
       {"mask_positions", backend, int64, {new_list, mask, list}, functions.mask_positions}});
  return kernels;
}

}  // namespace stridemesh::detail
