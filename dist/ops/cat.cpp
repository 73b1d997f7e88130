#include <algorithm>

#include <stridemesh/dist/ops/cat.h>
#include <stridemesh/dist/ops/views.h>
#include <stridemesh/dist/tensor/dist_access.h>
#include <stridemesh/dist/tensor/move.h>
#include <stridemesh/transform/ops/copies.h>

namespace stridemesh {
namespace {

using detail::DistAccess;
using detail::Distribution;
using detail::Split;

Distribution joined_layout(const std::vector<DistTensor>& tensors, const detail::Joined& joined) {
  const Distribution& largest = DistAccess::layout(*std::ranges::max_element(
      tensors, [](const DistTensor& a, const DistTensor& b) { return a.numel() < b.numel(); }));
  const auto all = [&](auto holds) { return std::ranges::all_of(tensors, holds); };
  const bool stays_partial = all([&](const DistTensor& x) {
    const Distribution& own = DistAccess::layout(x);
    return own.partial == largest.partial && own.reduce == largest.reduce &&
           x.dtype() == joined.dtype;
  });
  Distribution layout = stays_partial ? largest : largest.reduced();
  layout.shape = joined.shape;
  layout.splits.clear();
  for (const Split& split : largest.splits) {
    // Rows that were selected from different ranks must not all pile up on one.
    const auto held_alike = [&](const DistTensor& x) {
      const auto& splits = DistAccess::layout(x).splits;
      return std::ranges::any_of(splits,
                                 [&](const Split& own) { return same_owners(own, split, 1); });
    };
    const bool stays = split.dim == Split::kHeldByOne ? all(held_alike) : split.dim != joined.dim;
    if (stays) layout.splits.push_back(split);
  }
  detail::Axes reassign;
  for (const int axis : layout.replicated_axes()) {
    const auto names_it = [&](const Split& split) { return split.axes.contains(axis); };
    if (std::ranges::any_of(largest.splits, names_it)) reassign.push_back(axis);
  }
  if (!reassign.empty()) {
    layout.splits.push_back(
        Split::even(layout.mesh, reassign, joined.dim, joined.shape[joined.dim]));
  }
  return layout;
}

DistTensor concatenate(std::string_view op, const std::vector<DistTensor>& tensors,
                       std::int64_t dim) {
  const detail::Joined joined = detail::describe_cat(op, tensors, dim);
  for (const DistTensor& x : tensors) {
    if (x.mesh() != tensors.front().mesh()) {
      detail::fail<ValueError>(op, "the tensors are on both ", tensors.front().mesh(), " and ",
                               x.mesh(), "; call reshard() first");
    }
  }
  DistTensor result = detail::allocate(op, joined_layout(tensors, joined), joined.dtype,
                                       tensors.front().device(), joined.layout);
  const std::vector<DistTensor> places = split(result, joined.sizes, joined.dim);
  std::vector<detail::Move> moves;
  moves.reserve(tensors.size());
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    moves.push_back(detail::copy_move(op, places[i], tensors[i]));
    moves.back().target_is_new = true;
  }
  detail::run_moves(op, result.context(), moves);
  return result;
}

}  // namespace

DistTensor cat(const std::vector<DistTensor>& tensors, std::int64_t dim) {
  if (detail::any_recorded(tensors)) return detail::run_op(detail::kCatOp, tensors, dim);
  return concatenate("cat", tensors, dim);
}

DistTensor stack(const std::vector<DistTensor>& tensors, std::int64_t dim) {
  if (detail::any_recorded(tensors)) return detail::run_op(detail::kStackOp, tensors, dim);
  return concatenate("stack", detail::unsqueeze_all("stack", tensors, dim), dim);
}

}  // namespace stridemesh
