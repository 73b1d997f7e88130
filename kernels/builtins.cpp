#include <stridemesh/kernels/builtins.h>
#include <stridemesh/kernels/index_ops.h>

namespace stridemesh::detail {
namespace {

/// Marks kernels that trust their arguments, which only the library's ops may therefore call.
std::vector<Kernel> unchecked(std::vector<Kernel> kernels) {
  for (Kernel& kernel : kernels) {
    kernel.check = [op = kernel.op](std::span<const DenseTensor>, std::span<const Scalar>) {
      fail<ValueError>(op, "this kernel is internal; call an op such as copy_() or index_put_()");
    };
  }
  return kernels;
}

void check_checksum(std::span<const DenseTensor> tensors, std::span<const Scalar> /*attributes*/) {
  for (const DenseTensor& x : tensors) check_has_storage("checksum", x);
  if (tensors[1].numel() != 1) {
    fail<ValueError>("checksum", "the output must have one element, but its shape is ",
                     tensors[1].shape());
  }
}

}  // namespace

std::vector<Kernel> builtin_kernels(DeviceType backend, const BuiltinFunctions& functions) {
  const std::vector<DType> all(kAllDTypes.begin(), kAllDTypes.end());
  const ArgNeeds in{};
  const ArgNeeds out{.access = Access::out};
  const ArgNeeds block{.contiguous = true};
  const ArgNeeds sum{.access = Access::out, .dtype = DType::uint64};
  std::vector<Kernel> kernels =
      unchecked({{"copy", backend, all, {out, in}, functions.copy},
                 {"cast", backend, all, {out, in}, functions.cast},
                 {"fill", backend, all, {out}, functions.fill},
                 {"combine", backend, all, {out, in, in}, functions.combine}});
  kernels.push_back({"checksum", backend, all, {block, sum}, functions.checksum, check_checksum});
  return kernels;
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
  const std::vector<Kernel> added = unchecked(
      {{"index_get", backend, all, {out, in, list}, functions.get},
       {"index_put", backend, all, {table, in, list}, functions.put},
       {"index_add", backend, all, {table, in, list}, functions.add},
       {"index_keys", backend, int64, {edited_list, list}, functions.keys},
       {"index_digits", backend, int64, {new_list, list}, functions.digits},
       {"mask_counts", backend, int64, {new_list, mask}, functions.mask_counts},
       {"mask_positions", backend, int64, {new_list, mask, list}, functions.mask_positions}});
  kernels.insert(kernels.end(), added.begin(), added.end());
  return kernels;
}

}  // namespace stridemesh::detail
