#include <stridemesh/kernels/builtins.h>
#include <stridemesh/kernels/compute_kernels.h>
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

std::vector<DType> dtypes_of_kinds(Kinds kinds) {
  std::vector<DType> dtypes;
  for (const DType dtype : kAllDTypes) {
    if ((kind_of(dtype) & kinds) != 0) dtypes.push_back(dtype);
  }
  return dtypes;
}

template <class Op>
KernelFunction member_of(FamilyFunction<Op> family, Op op) {
  return [family, op](std::span<const DenseTensor> tensors, std::span<const Scalar> attributes) {
    family(op, tensors, attributes);
  };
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

std::vector<Kernel> with_compute_kernels(std::vector<Kernel> kernels, DeviceType backend,
                                         const ComputeFunctions& functions) {
  std::vector<Kernel> added;
  const auto add = [&](std::string_view op, Kinds kinds, std::vector<ArgNeeds> args,
                       const KernelFunction& function) {
    added.push_back({std::string(op), backend, dtypes_of_kinds(kinds), std::move(args), function});
  };
  for (std::size_t i = 0; i < kElementOps.size(); ++i) {
    const auto op = static_cast<ElementOp>(i);
    std::vector<ArgNeeds> args(1 + info_of(op).inputs);
    args[0].access = Access::out;
    if (op == ElementOp::where) args[1].dtype = DType::bool_;
    add(info_of(op).name, info_of(op).kinds, args, member_of(functions.elementwise, op));
  }
  const ArgNeeds in{};
  const ArgNeeds out{.access = Access::out, .contiguous = true};
  const ArgNeeds indices{.access = Access::out, .contiguous = true, .dtype = DType::int64};
  add("sum", kAllKinds, {out, in}, member_of(functions.reduce, ReduceOp::sum));
  add("prod", kAllKinds, {out, in}, member_of(functions.reduce, ReduceOp::prod));
  add("amax", kOrdered, {out, in}, member_of(functions.reduce, ReduceOp::max));
  add("amin", kOrdered, {out, in}, member_of(functions.reduce, ReduceOp::min));
  add("argmax", kOrdered, {out, indices, in}, member_of(functions.arg_reduce, ReduceOp::max));
  add("argmin", kOrdered, {out, indices, in}, member_of(functions.arg_reduce, ReduceOp::min));
  add("matmul", kNumbers, {out, in, in}, functions.matmul);
  if (functions.matmul_wide) {
    const ArgNeeds wide{.access = Access::out, .contiguous = true, .dtype = DType::float32};
    const std::vector<DType> narrow{DType::float16, DType::bfloat16};
    added.push_back({"matmul_wide", backend, narrow, {wide, in, in}, functions.matmul_wide});
  }
  add("rand", kFloats, {out}, functions.rand);
  add("randn", kFloats, {out}, functions.randn);
  add("arange", kReals, {out}, functions.arange);
  for (Kernel& kernel : unchecked(std::move(added))) kernels.push_back(std::move(kernel));
  return kernels;
}

}  // namespace stridemesh::detail
