#include <stridemesh/dist/ops/copy.h>
#include <stridemesh/dist/ops/reshard.h>
#include <stridemesh/dist/tensor/dist_access.h>
#include <stridemesh/dist/tensor/move.h>
#include <stridemesh/transform/autograd/graph.h>

namespace stridemesh {

using detail::Distribution;

DistTensor detail::moved_to(std::string_view op, const DistTensor& x, const Distribution& layout,
                            DType dtype) {
  DistTensor result = allocate_target(op, x, layout, dtype);
  move_into_new(op, result, x);
  if (x.local().lod() != nullptr && layout == DistAccess::layout(x)) share_shard_lod(result, x);
  return with_gradient(op, std::move(result), x);
}

DistTensor detail::aligned(std::string_view op, const DistTensor& x, const Distribution& layout,
                           DType dtype) {
  check_readable(op, x);
  const bool is_there = x.dtype() == dtype && x.dist_attr() == DistAttr(layout);
  return is_there ? x : moved_to(op, x, layout, dtype);
}

DistTensor reshard(const DistTensor& x, const Placements& placements,
                   const std::optional<ProcessMesh>& mesh) {
  constexpr std::string_view kOp = "reshard";
  return moved_to(kOp, x, Distribution::from(kOp, mesh.value_or(x.mesh()), x.shape(), placements),
                  x.dtype());
}

DistTensor reshard_into(const DistTensor& out, const DistTensor& x) {
  constexpr std::string_view kOp = "reshard_into";
  if (out.shape() != x.shape()) {
    detail::fail<ValueError>(kOp, "the output has shape ", out.shape(),
                             ", but the input has shape ", x.shape());
  }
  if (detail::is_recorded(out) || detail::is_recorded(x)) return copy_(out, x);
  detail::check_writable(kOp, out);
  detail::move_into(kOp, out, x);
  return out;
}

DistTensor rebalance(const DistTensor& x) {
  return moved_to("rebalance", x, detail::DistAccess::layout(x).balanced(), x.dtype());
}

ReshardHandle reshard_async(const DistTensor& x, const Placements& placements,
                            const std::optional<ProcessMesh>& mesh) {
  constexpr std::string_view kOp = "reshard_async";
  const DistTensor out = allocate_target(
      kOp, x, Distribution::from(kOp, mesh.value_or(x.mesh()), x.shape(), placements), x.dtype());
  detail::Move move = detail::copy_move(kOp, out, x);
  move.target_is_new = true;
  return {detail::with_gradient(kOp, out, x), detail::start_moves(kOp, x.context(), {move})};
}

}  // namespace stridemesh
