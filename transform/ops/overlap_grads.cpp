#include <algorithm>

#include <stridemesh/dense/views.h>
#include <stridemesh/transform/accumulate.h>
#include <stridemesh/transform/creation.h>
#include <stridemesh/transform/ops/view_grads.h>

namespace stridemesh {

using detail::accumulator_of;
using detail::DenseAccess;

void detail::check_grad_shape(std::string_view op, const Dims& result, const Dims& dout) {
  if (result != dout) {
    fail<ValueError>(op, "dout has shape ", dout, ", but the forward result has shape ", result);
  }
}

DenseTensor expand_grad(const DenseTensor& x, const DenseTensor& dout, const Dims& shape) {
  constexpr std::string_view kOp = "expand_grad";
  detail::check_grad_shape(kOp, expand(x, shape).shape(), dout.shape());
  const DType carried = accumulator_of(x.dtype());
  DenseTensor sums = fill_(empty(x.shape(), carried, dout.device(), x.memory_layout()), 0);
  DenseAccess::share_lod(sums, x);
  detail::check_has_storage(kOp, dout);
  detail::accumulate_(expand(sums, shape), to(dout, carried));
  return to(sums, x.dtype());
}

DenseTensor unfold_grad(const DenseTensor& x, const DenseTensor& dout, std::int64_t dim,
                        std::int64_t size, std::int64_t step) {
  constexpr std::string_view kOp = "unfold_grad";
  detail::check_grad_shape(kOp, unfold(x, dim, size, step).shape(), dout.shape());
  detail::check_has_storage(kOp, dout);
  detail::check_not_opaque(kOp, x.dtype());
  DenseTensor grad = detail::new_grad(x, dout);
  detail::sum_windows_into(grad, dout, {detail::wrap_dim(kOp, dim, x.ndim()), step});
  return grad;
}

DenseTensor as_strided_grad(const DenseTensor& x, const DenseTensor& dout, const Dims& shape,
                            const Dims& strides, std::optional<std::int64_t> offset) {
  constexpr std::string_view kOp = "as_strided_grad";
  const DenseTensor result = as_strided(x, shape, strides, offset);
  detail::check_grad_shape(kOp, result.shape(), dout.shape());
  detail::check_has_storage(kOp, dout);
  DenseTensor grad = fill_(detail::new_grad(x, dout), 0);
  if (x.numel() == 0 || result.numel() == 0) return grad;

  // Both tensors are laid over a stand-in for the part of the storage that they reach.
  const auto own = DenseAccess::geometry(x).reach(kOp);
  const auto viewed = DenseAccess::geometry(result).reach(kOp);
  const std::int64_t first = std::min(own.begin, viewed.begin);
  const DenseTensor sums =
      zeros({std::max(own.end, viewed.end) - first}, accumulator_of(x.dtype()), dout.device());
  const auto laid_over = [&](const DenseTensor& t) {
    return as_strided(sums, t.shape(), t.strides(), t.offset() - first);
  };
  detail::accumulate_(laid_over(result), to(dout, sums.dtype()));
  detail::for_each_untangled(laid_over(x), grad,
                             [](const DenseTensor& sum, const DenseTensor& part) {
                               copy_(part, sum);
                               fill_(sum, 0);
                             });
  return grad;
}

}  // namespace stridemesh
