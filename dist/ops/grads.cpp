#include <algorithm>

#include <stridemesh/dense/geometry_views.h>
#include <stridemesh/dense/int_math.h>
#include <stridemesh/dist/layout/layout_views.h>
#include <stridemesh/dist/ops/as_strided.h>
#include <stridemesh/dist/ops/grads.h>
#include <stridemesh/dist/ops/reshard.h>
#include <stridemesh/dist/ops/unfold.h>
#include <stridemesh/dist/tensor/dist_access.h>
#include <stridemesh/dist/tensor/history.h>
#include <stridemesh/dist/tensor/move.h>
#include <stridemesh/transform/accumulate.h>

namespace stridemesh {
namespace {

using detail::accumulator_of;
using detail::aligned;
using detail::DistAccess;
using detail::Distribution;
using detail::Split;

/// `value` as x's gradient. It is new, so it is returned as it is if it fits.
DistTensor as_grad_of(std::string_view op, const DistTensor& x, const DistTensor& value) {
  if (value.dtype() == x.dtype() && value.memory_layout() == x.memory_layout() &&
      value.dist_attr() == x.dist_attr()) {
    return value;
  }
  DistTensor grad = detail::new_grad(x, value);
  detail::move_into_new(op, grad, value);
  return grad;
}

/// The layout of the local sums over the dims that `shape` lacks or has as 1. Mesh axes that shard
/// such a dim become Partial.
Distribution summed_layout(Distribution layout, const Dims& shape) {
  const int added = layout.shape.ndim() - shape.ndim();
  for (auto split = layout.splits.begin(); split != layout.splits.end();) {
    if (split->dim == Split::kHeldByOne) {
      ++split;
    } else if (split->dim >= added && shape[split->dim - added] == layout.shape[split->dim]) {
      (split++)->dim -= added;
    } else {
      layout.partial.insert(layout.partial.end(), split->axes.begin(), split->axes.end());
      split = layout.splits.erase(split);
    }
  }
  layout.shape = shape;
  layout.reduce = ReduceOp::sum;
  return layout;
}

/// Windows that reach past their rank's shard are summed there too, and the fetch of the halo then
/// runs backwards and adds those sums to the start of the next shards.
void sum_sharded_windows(std::string_view op, const DistTensor& grad, const DistTensor& windows,
                         const detail::Holdings& holdings) {
  const int d = holdings.windows->dim;
  const std::int64_t step = holdings.windows->step;
  const Distribution& layout = DistAccess::layout(grad);
  const Device device = grad.device();
  // Only the ends of these two buffers are touched.
  const DType carried = accumulator_of(grad.dtype());
  const DenseTensor covered = window_buffer(holdings, carried, device);
  const DistTensor sums = carried == grad.dtype()
                              ? grad
                              : detail::allocate(op, layout, carried, device, grad.memory_layout());

  // Narrow floats stay in float32 over this many indices, which earlier ranks still add to.
  std::int64_t shared = 0;
  if (grad.has_local()) {
    const detail::Range own = layout.held(layout.mesh.position(), d).bounds();
    const detail::Range reach = holdings.indices(layout.mesh.position(), d).bounds();
    // `buffer` starts at the index `origin`.
    const auto sum_into = [&](const DenseTensor& buffer, std::int64_t origin, detail::Range part) {
      if (part.empty()) return;
      detail::sum_windows_into(narrow(buffer, d, part.begin - origin, part.size()), windows.local(),
                               {d, step, part.begin - reach.begin});
    };
    const std::int64_t earlier =
        std::min(detail::ceil_div(own.begin, step), holdings.layout.shape[d]);
    if (carried != grad.dtype() && earlier > 0) {
      const std::int64_t end = (earlier - 1) * step + holdings.windows->size;
      shared = std::clamp<std::int64_t>(end - own.begin, 0, own.size());
    }
    sum_into(sums.local(), own.begin, {own.begin, own.begin + shared});
    sum_into(grad.local(), own.begin, {own.begin + shared, own.end});
    sum_into(covered, reach.begin, {own.end, reach.end});
  }

  detail::Move halo{{holdings, {layout}}, covered, sums.local(), {device.type}, {device.type}};
  halo.source_history = detail::HistoryRef(windows);
  detail::run_moves(op, grad.context(), {halo});
  if (shared > 0) copy_(narrow(grad.local(), d, 0, shared), narrow(sums.local(), d, 0, shared));
}

}  // namespace

DistTensor expand_grad(const DistTensor& x, const DistTensor& dout, const Dims& shape) {
  constexpr std::string_view kOp = "expand_grad";
  detail::check_grad_shape(kOp, expand(x, shape).shape(), dout.shape());
  detail::check_readable(kOp, dout);
  const Distribution& given = DistAccess::layout(dout);
  const bool adds_through = given.reduce == ReduceOp::sum && dout.dtype() == x.dtype();
  const DistTensor terms = adds_through ? dout : aligned(kOp, dout, given.reduced(), dout.dtype());

  const DistTensor sums =
      detail::allocate(kOp, summed_layout(DistAccess::layout(terms), x.shape()),
                       accumulator_of(x.dtype()), dout.device(), x.memory_layout());
  if (sums.has_local()) {
    detail::accumulate_(expand(fill_(sums.local(), 0), terms.local().shape()),
                        to(terms.local(), sums.dtype()));
  }
  return as_grad_of(kOp, x, detail::recorded(kOp, sums, terms));
}

DistTensor unfold_grad(const DistTensor& x, const DistTensor& dout, std::int64_t dim,
                       std::int64_t size, std::int64_t step) {
  constexpr std::string_view kOp = "unfold_grad";
  const int d = detail::wrap_dim(kOp, dim, x.ndim());
  detail::Geometry unfolded = detail::Geometry::dense(x.shape());
  unfold_dim(unfolded, d, size, step);
  detail::check_grad_shape(kOp, unfolded.shape, dout.shape());
  if (dout.numel() == 0) return fill_(detail::new_grad(x, dout), 0);
  detail::check_not_opaque(kOp, x.dtype());

  // Each rank sums its own windows over its own shard.
  const Distribution layout = without_stripes(DistAccess::layout(x).reduced(), d);
  const detail::Holdings holdings = detail::window_holdings(layout, {d, size, step});
  const DType dtype = dout.dtype() == x.dtype() ? x.dtype() : accumulator_of(x.dtype());
  const DistTensor windows = aligned(kOp, dout, unfolded_layout(holdings), dtype);
  const DistTensor grad = detail::allocate(kOp, layout, dtype, dout.device(), x.memory_layout());
  if (layout.is_sharded(d)) {
    sum_sharded_windows(kOp, grad, windows, holdings);
  } else if (grad.has_local()) {
    detail::sum_windows_into(grad.local(), windows.local(), {d, step});
  }
  return as_grad_of(kOp, x, detail::recorded(kOp, grad, windows, Scalar(d), Scalar(step)));
}

DistTensor as_strided_grad(const DistTensor& x, const DistTensor& dout, const Dims& shape,
                           const Dims& strides, std::optional<std::int64_t> offset) {
  constexpr std::string_view kOp = "as_strided_grad";
  if (detail::DistAccess::parts(x).mirrored_bytes < 0) {
    return detail::sharded_as_strided_grad(x, dout, shape, strides, offset);
  }
  const DistTensor viewed = as_strided(x, shape, strides, offset);
  detail::check_grad_shape(kOp, viewed.shape(), dout.shape());
  const DistTensor unsharded = aligned(kOp, dout, {x.mesh(), shape}, dout.dtype());
  const DenseTensor grad =
      x.has_local() ? as_strided_grad(x.local(), unsharded.local(), shape, strides, offset)
                    : DenseTensor({}, x.dtype(), {}, {});
  const DistTensor result =
      detail::from_dense_shards({x.mesh(), x.shape()}, grad, dout.device(), x.memory_layout());
  detail::Origin(kOp, x.mesh())
      .add(unsharded)
      .add_hash(detail::view_hash(viewed))
      .record_result(result);
  return as_grad_of(kOp, x, result);
}

}  // namespace stridemesh
