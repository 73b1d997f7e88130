// as_strided names places in memory. Where every rank has that memory it is a view. Otherwise the
// places are turned into indices, and the elements are fetched into a snapshot.

#include <algorithm>
#include <cstdlib>
#include <limits>

#include <stridemesh/dist/ops/as_strided.h>
#include <stridemesh/dist/ops/creation.h>
#include <stridemesh/dist/ops/indexing/indexing.h>
#include <stridemesh/dist/ops/view_editor.h>
#include <stridemesh/dist/ops/views.h>
#include <stridemesh/transform/ops/elementwise.h>

namespace stridemesh {
namespace {

using detail::DistAccess;
using detail::Geometry;

/// A view of x whose row-major order is the order in memory of a tensor with geometry `model`.
DistTensor in_memory_order(DistTensor x, const Geometry& model) {
  Dims order = detail::memory_order(x.ndim(), MemoryLayout::nchw);
  std::stable_sort(order.begin(), order.end(), [&](std::int64_t a, std::int64_t b) {
    return std::abs(model.strides[a]) > std::abs(model.strides[b]);
  });
  for (int d = 0; d < x.ndim(); ++d) {
    if (model.strides[d] < 0) x = flip(x, {d});
  }
  return permute(x, order);
}

/// The index of each element of `view` among those of x, in memory order. Its longest dim is
/// sharded.
DistTensor indices_of_places(std::string_view op, const DistTensor& x, const Geometry& view) {
  detail::check_within(op, view, x.dtype(),
                       std::numeric_limits<std::int64_t>::max() / element_size(x.dtype()));
  const Geometry& model = DistAccess::parts(x).model;
  const Geometry::Reach own = model.reach(op);
  const Geometry::Reach wanted = view.reach(op);
  if (own.end - own.begin != x.numel() || model.overlaps_itself() ||
      (view.numel() > 0 && (wanted.begin < own.begin || wanted.end > own.end))) {
    detail::fail<ValueError>(op, "of sharded storage it reads only a tensor's own elements, which ",
                             "must fill one block, but shape ", view.shape, " with strides ",
                             view.strides, " reaches [", wanted.begin, ", ", wanted.end,
                             ") and the tensor has ", x.numel(), " elements in [", own.begin, ", ",
                             own.end, "); take it of the base tensor");
  }
  Placements placements(x.mesh().ndim(), Replicate());
  if (view.ndim() > 0) {
    const auto longest = std::max_element(view.shape.begin(), view.shape.end());
    placements.assign(x.mesh().ndim(), Shard(longest - view.shape.begin()));
  }
  DistTensor ids = full(view.shape, view.offset - own.begin, x.mesh(), placements, DType::int64);
  for (int d = 0; d < view.ndim() && view.numel() > 0; ++d) {
    Dims along = Dims::filled(view.ndim(), 1);
    along[d] = view.shape[d];
    Placements own_part(x.mesh().ndim(), Replicate());
    if (std::get<Shard>(placements[0]).dim == d) own_part.assign(x.mesh().ndim(), Shard(0));
    add_(ids, reshape(arange(along[d], x.mesh(), own_part) * view.strides[d], along));
  }
  return ids;
}

}  // namespace

DistTensor as_strided(const DistTensor& x, const Dims& shape, const Dims& strides,
                      std::optional<std::int64_t> offset) {
  constexpr std::string_view kOp = "as_strided";
  const detail::DistParts& parts = DistAccess::parts(x);
  const Geometry model{shape, strides, offset.value_or(parts.model.offset)};
  if (parts.mirrored_bytes < 0) {
    const DistTensor ids = indices_of_places(kOp, x, model);
    const DistTensor flat = reshape(in_memory_order(x, parts.model), {x.numel()});
    return detail::as_snapshot(
        detail::run_as<DistTensor>(kOp, detail::kEmbeddingOp, flat, ids, false), x, model);
  }
  detail::check_within(kOp, model, x.dtype(), parts.mirrored_bytes / element_size(x.dtype()));
  return detail::edited(x, [&](detail::ViewEditor& view) {
    view.model = model;
    view.layout.shape = shape;
    view.layout.splits.clear();
    view.strides = detail::ShardStrides::common_to(view.layout, {&view.model, 1});
    view.shard = view.model;
  });
}

DistTensor detail::sharded_as_strided_grad(const DistTensor& x, const DistTensor& dout,
                                           const Dims& shape, const Dims& strides,
                                           std::optional<std::int64_t> offset) {
  constexpr std::string_view kOp = "as_strided_grad";
  const Geometry& model = DistAccess::parts(x).model;
  const DistTensor ids = indices_of_places(kOp, x, {shape, strides, offset.value_or(model.offset)});
  DistTensor grad = new_grad(x, dout);
  const DistTensor block = in_memory_order(grad, model);
  const DistTensor sums =
      to(zeros({x.numel()}, x.mesh(), Placements(x.mesh().ndim(), Shard(0)), x.dtype()),
         grad.device().type);
  index_put_(sums, {ids}, dout, true);
  copy_(block, reshape(sums, block.shape()));
  return grad;
}

}  // namespace stridemesh
