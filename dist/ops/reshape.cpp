#include <stridemesh/dense/geometry_views.h>
#include <stridemesh/dist/layout/layout_views.h>
#include <stridemesh/dist/layout/reshape_groups.h>
#include <stridemesh/dist/ops/copy.h>
#include <stridemesh/dist/ops/reshard.h>
#include <stridemesh/dist/ops/view_editor.h>
#include <stridemesh/dist/ops/views.h>
#include <stridemesh/dist/tensor/history.h>
#include <stridemesh/dist/tensor/move.h>
#include <stridemesh/transform/autograd/graph.h>

namespace stridemesh {
namespace {

using detail::DistAccess;
using detail::Distribution;
using detail::Geometry;

/// x under `shape`, which only merges dims. A copy is made if need be, and moved as a last resort.
DistTensor merged(std::string_view op, const DistTensor& x, const Dims& shape) {
  if (std::optional<DistTensor> alias = detail::try_view(x, shape)) return *alias;
  const Distribution& layout = DistAccess::layout(x);
  const DistTensor copy = detail::allocate(
      op, try_reshape(layout, shape) ? layout : layout.balanced(), x.dtype(), x.device());
  detail::move_into_new(op, copy, x);
  return detail::try_view(copy, shape).value();
}

DistTensor reshaped_copy(std::string_view op, const DistTensor& x, const Dims& shape) {
  if (detail::is_recorded(x)) {
    return detail::with_gradient(
        op, reshaped_copy(op, x.detach(), shape), x,
        [](const AnyTensor& input, const AnyTensor& dout) { return reshape(dout, input.shape()); });
  }
  detail::check_readable(op, x);
  const Distribution& layout = DistAccess::layout(x);
  if (std::optional<Distribution> same_owners = try_reshape(layout, shape)) {
    DistTensor result = detail::allocate(op, *same_owners, x.dtype(), x.device());
    if (result.has_local()) {
      detail::copy_disjoint(view(result.local(), x.local().shape()), x.local());
    }
    return detail::recorded(op, std::move(result), x);
  }
  // Both layouts can be seen in the shape that merges every group, and the move happens there.
  Dims common;
  for (const auto& group : detail::reshape_groups(x.shape(), shape)) common.push_back(group.size);
  DistTensor result = detail::allocate(op, nearest_reshape(layout, shape), x.dtype(), x.device());
  detail::move_into_new(op, detail::try_view(result, common).value(), merged(op, x, common));
  return result;
}

/// Turns `alias`, a handle on x, into its view of `shape`. One that fails leaves `alias` unusable.
bool try_alias(DistTensor& alias, const DistTensor& x, const Dims& shape) {
  detail::ViewEditor view(alias);
  if (!try_view_in_place(view.model, shape) || !try_reshape_in_place(view.layout, shape) ||
      !view.strides.try_view(x.shape(), view.layout)) {
    return false;
  }
  if (view.stays_present()) view_in_place(view.shard, view.local_shape());
  settle_shard(DistAccess::parts(alias));
  return true;
}

}  // namespace

std::optional<DistTensor> detail::try_view(const DistTensor& x, const Dims& shape) {
  std::optional<DistTensor> alias = x;
  if (!try_alias(*alias, x, shape)) alias.reset();
  return alias;
}

DistTensor view(const DistTensor& x, const Dims& shape) {
  const Dims wanted = detail::infer_shape("view", x.shape(), shape);
  DistTensor alias = x;
  // With one object to return, it is not moved.
  if (!try_alias(alias, x, wanted)) {
    Geometry model = DistAccess::parts(x).model;
    view_in_place(model, wanted);  // Throws if one rank has no such view either.
    alias = detail::as_snapshot(reshaped_copy("view", x, wanted), x, model);
  }
  return alias;
}

DistTensor reshape(const DistTensor& x, const Dims& shape) {
  constexpr std::string_view kOp = "reshape";
  const Dims wanted = detail::infer_shape(kOp, x.shape(), shape);
  DistTensor result = x;
  if (try_alias(result, x, wanted)) return result;
  result = reshaped_copy(kOp, x, wanted);
  if (const std::optional<Geometry> one_rank_view = try_view(DistAccess::parts(x).model, wanted)) {
    result = detail::as_snapshot(std::move(result), x, *one_rank_view);
  }
  return result;
}

}  // namespace stridemesh
