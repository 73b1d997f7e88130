#include <utility>

#include <stridemesh/dist/dist_access.h>
#include <stridemesh/dist/move/move.h>
#include <stridemesh/dist/reshard.h>

namespace stridemesh {
namespace {

using detail::Distribution;

DistTensor output_for(std::string_view op, const DistTensor& x, const Placements& placements,
                      const std::optional<ProcessMesh>& mesh) {
  return detail::allocate(op,
                          Distribution::from(op, mesh.value_or(x.mesh()), x.shape(), placements),
                          x.dtype(), x.device(), x.memory_layout());
}

detail::Move checked_move(std::string_view op, const DistTensor& x, const DistTensor& out) {
  if (out.shape() != x.shape()) {
    detail::fail<ValueError>(op, "the output has shape ", out.shape(), ", but the input has shape ",
                             x.shape());
  }
  detail::check_writable(op, out);
  return detail::copy_move(op, out, x);
}

}  // namespace

DistTensor detail::moved_to(std::string_view op, const DistTensor& x, Distribution layout,
                            DType dtype) {
  DistTensor result = allocate(op, std::move(layout), dtype, x.device(), x.memory_layout());
  move_into(op, result, x);
  return result;
}

DistTensor reshard(const DistTensor& x, const Placements& placements,
                   const std::optional<ProcessMesh>& mesh) {
  return reshard(x, output_for("reshard", x, placements, mesh));
}

DistTensor reshard(const DistTensor& x, const DistTensor& out) {
  detail::run_moves("reshard", x.context(), {checked_move("reshard", x, out)});
  return out;
}

DistTensor rebalance(const DistTensor& x) {
  return detail::moved_to("rebalance", x, detail::DistAccess::layout(x).balanced(), x.dtype());
}

ReshardHandle reshard_async(const DistTensor& x, const Placements& placements,
                            const std::optional<ProcessMesh>& mesh) {
  return reshard_async(x, output_for("reshard_async", x, placements, mesh));
}

ReshardHandle reshard_async(const DistTensor& x, const DistTensor& out) {
  constexpr std::string_view kOp = "reshard_async";
  return {out, detail::start_moves(kOp, x.context(), {checked_move(kOp, x, out)})};
}

ReshardHandle::ReshardHandle(ReshardHandle&& other) noexcept
    : result_(std::move(other.result_)), finish_(std::exchange(other.finish_, nullptr)) {}

ReshardHandle& ReshardHandle::operator=(ReshardHandle&& other) noexcept {
  std::swap(result_, other.result_);
  std::swap(finish_, other.finish_);
  return *this;
}

ReshardHandle::~ReshardHandle() {
  try {
    if (finish_) finish_();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): nobody reads the result.
  }
}

DistTensor ReshardHandle::wait() {
  if (finish_) finish_();
  finish_ = nullptr;
  return result_;
}

}  // namespace stridemesh
