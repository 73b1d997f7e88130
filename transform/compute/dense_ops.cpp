#include <algorithm>
#include <array>

#include <stridemesh/dense/trace.h>
#include <stridemesh/kernels/compute_ops.h>
#include <stridemesh/transform/compute/reductions.h>
#include <stridemesh/transform/creation.h>
#include <stridemesh/transform/prepare_data.h>

namespace stridemesh::detail {
namespace {

using DenseOps = ComputeOps<DenseTensor>;

/// As in PyTorch, a 0-d tensor on the host may stand beside tensors on any device.
bool follows_any_device(const DenseTensor& x) { return x.ndim() == 0 && x.device().is_cpu(); }

/// A matrix that BLAS can read: x itself if flags can describe it.
DenseTensor for_blas(const DenseTensor& x, Device device) {
  return prepare_data(x, {.contiguous = !blas_form(x), .device = device});
}

DenseTensor with_batch_of(const DenseTensor& out, const DenseTensor& x) {
  Dims shape = out.shape();
  std::copy(x.shape().end() - 2, x.shape().end(), shape.end() - 2);
  return expand(x, shape);
}

}  // namespace

std::string_view reduction_name(ReduceOp how) {
  constexpr std::array<std::string_view, 4> kNames{"sum", "prod", "amax", "amin"};
  return kNames[static_cast<std::size_t>(how)];
}

std::string_view search_name(ReduceOp how) { return how == ReduceOp::max ? "argmax" : "argmin"; }

DType reduced_dtype(ReduceOp how, DType dtype) {
  return how == ReduceOp::sum || how == ReduceOp::prod ? sum_dtype_of(dtype) : dtype;
}

Dims reduced_shape(Dims shape, const Dims& dims) {
  for (const std::int64_t d : dims) shape[d] = 1;
  return shape;
}

void check_kind(std::string_view op, DType dtype, Kinds kinds) {
  if ((kind_of(dtype) & kinds) == 0) {
    fail<TypeError>(op, "there is no kernel for ", dtype, "; cast it with to() first");
  }
}

void reduce_into(const DenseTensor& out, const DenseTensor& x, ReduceOp how) {
  if (out.numel() == 0) return;
  find_kernel(reduction_name(how), x.device().type, x.dtype()).function(std::array{out, x}, {});
}

std::pair<DenseTensor, DenseTensor> best_of(const DenseTensor& x, ReduceOp how,
                                            std::optional<int> dim) {
  const DenseTensor searched = dim ? x : reshape(x, {-1});
  const Dims shape = reduced_shape(searched.shape(), {dim.value_or(0)});
  const DenseTensor values = empty(shape, x.dtype(), x.device());
  const DenseTensor indices = empty(shape, DType::int64, x.device());
  find_kernel(search_name(how), x.device().type, x.dtype())
      .function(std::array{values, indices, searched}, std::array{Scalar(dim.value_or(0))});
  const Dims kept = dim ? shape : Dims::filled(x.ndim(), 1);
  return {view(values, kept), view(indices, kept)};
}

void matmul_into(const DenseTensor& out, const DenseTensor& a, const DenseTensor& b) {
  if (out.numel() == 0) return;
  if (a.size(-1) == 0) {
    fill_(out, 0);
    return;
  }
  const Kernel& kernel = find_kernel("matmul", out.device().type, out.dtype());
  const DenseTensor left = for_blas(a, out.device());
  const DenseTensor right = for_blas(b, out.device());
  // A batch against one matrix is one large product, if the batch's rows line up.
  if (out.ndim() > 2 && b.ndim() == 2) {
    const std::optional<DenseTensor> rows = try_view(left, {a.numel() / a.size(-1), a.size(-1)});
    if (rows && blas_form(*rows)) {
      kernel.function(std::array{view(out, {-1, b.size(1)}), *rows, right}, {});
      return;
    }
  }
  kernel.function(std::array{out, with_batch_of(out, left), with_batch_of(out, right)}, {});
}

void DenseOps::check_together(std::string_view op, const T& a, const T& b) {
  check_has_storage(op, a);
  check_has_storage(op, b);
  if (a.device() != b.device() && !follows_any_device(b)) {
    fail<ValueError>(op, "an operand of shape ", a.shape(), " is on ", a.device(),
                     ", but one of shape ", b.shape(), " is on ", b.device(),
                     "; move it with to()");
  }
}

DenseTensor DenseOps::beside(std::string_view op, const T& leader, const T& x) {
  check_together(op, leader, x);
  return to(x, leader.device());
}

DenseTensor DenseOps::elementwise(const ElementSpec& spec, std::span<const Operand<T>> operands,
                                  const T* out) {
  const TraceScope span(spec.name);
  PerInput<const T*> inputs;
  const T* leader = out;
  for (const Operand<T>& operand : operands) {
    const T* x = inputs.emplace_back(operand.tensor);
    if (out == nullptr && x != nullptr &&
        (leader == nullptr || x->ndim() > leader->ndim() || follows_any_device(*leader))) {
      leader = x;
    }
  }
  if (leader == nullptr) fail<TypeError>(spec.name, "at least one operand must be a tensor");
  for (const T* x : inputs) {
    if (x != nullptr) check_together(spec.name, *leader, *x);
  }
  ElementCall call(spec, operands, leader->device().type);
  if (out != nullptr) {
    check_writable(spec.name, *out);
    call.set_output(out->shape(), out->dtype());
  }
  T result = out != nullptr
                 ? *out
                 : empty(call.shape(), call.dtype(), leader->device(), leader->memory_layout());
  if (leader->lod() != nullptr && leader->shape()[0] == result.shape()[0]) {
    DenseAccess::share_lod(result, *leader);
  }
  call.run(result, {inputs.data(), inputs.size()});
  return result;
}

DenseTensor DenseOps::reduce(std::string_view op, const T& x, ReduceOp how, const Dims& dims) {
  const TraceScope span(op);
  check_has_storage(op, x);
  T result = empty(reduced_shape(x.shape(), dims), reduced_dtype(how, x.dtype()), x.device());
  reduce_into(result, x, how);
  return result;
}

DenseTensor DenseOps::find_best(std::string_view op, const T& x, ReduceOp how,
                                std::optional<int> dim) {
  const TraceScope span(op);
  check_has_storage(op, x);
  if (x.numel() > 0) return best_of(x, how, dim).second;
  return empty(reduced_shape(x.shape(), {dim.value_or(0)}), DType::int64, x.device());
}

DenseTensor DenseOps::matmul(std::string_view op, const T& a, const T& b, const Dims& shape) {
  const TraceScope span(op);
  T result = empty(shape, a.dtype(), a.device());
  matmul_into(result, a, b);
  if (a.ndim() == result.ndim() && a.shape()[0] == shape[0]) DenseAccess::share_lod(result, a);
  return result;
}

DenseTensor DenseOps::positions(const T& x, int dim) {
  Dims shape = Dims::filled(x.ndim(), 1);
  shape[dim] = x.shape()[dim];
  return view(arange(shape[dim], DType::int64, x.device()), shape);
}

void DenseOps::check_classes(std::string_view op, const T& classes, std::int64_t count,
                             std::int64_t ignored) {
  for (const std::int64_t id : to_vector<std::int64_t>(classes)) {
    if (id != ignored && (id < 0 || id >= count)) {
      fail<IndexError>(op, "the target ", id, " is out of range for ", count, " classes");
    }
  }
}

DenseTensor DenseOps::as_grad(std::string_view /*op*/, const T& x, const T& value, bool is_new) {
  const bool fits = is_new && value.dtype() == x.dtype() && value.is_contiguous(x.memory_layout());
  T grad = fits ? retagged(value, x.memory_layout())
                : copy_(empty(x.shape(), x.dtype(), value.device(), x.memory_layout()), value);
  DenseAccess::share_lod(grad, x);
  return grad;
}

}  // namespace stridemesh::detail
