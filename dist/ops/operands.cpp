// Checks and places the operands of arithmetic.

#include <algorithm>
#include <array>
#include <vector>

#include <stridemesh/dist/execute/context_state.h>
#include <stridemesh/dist/ops/compute.h>
#include <stridemesh/dist/ops/reshard.h>
#include <stridemesh/dist/ops/rule_engine.h>
#include <stridemesh/dist/sync/control.h>
#include <stridemesh/dist/tensor/move.h>

namespace stridemesh::detail {

using DistOps = ComputeOps<DistTensor>;

void DistOps::check_together(std::string_view op, const T& a, const T& b) {
  if (a.mesh() != b.mesh()) {
    fail<ValueError>(
        op, "an operand of shape ", a.shape(), " is on ", a.mesh(), ", but one of shape ",
        b.shape(), " is on ", b.mesh(),
        a.context() != b.context() ? " of another context" : "; move it with reshard()");
  }
  if (a.device().type != b.device().type) {
    fail<ValueError>(op, "an operand of shape ", a.shape(), " is on ", a.device().type,
                     ", but one of shape ", b.shape(), " is on ", b.device().type,
                     "; move it with to()");
  }
}

DistTensor DistOps::beside(std::string_view op, const T& leader, const DenseTensor& whole) {
  if (leader.mesh().position() >= 0) check_has_storage(op, whole);
  // prepare_data copies only the part that this rank reads to the leader's device.
  T result = replicated(whole, leader.mesh());
  DistAccess::parts(result).device = leader.device();
  return result;
}

DistTensor DistOps::settled(std::string_view op, const T& x) {
  return aligned(op, x, DistAccess::layout(x).reduced(), x.dtype());
}

DistTensor DistOps::placed_like(std::string_view op, const T& x, const T& value) {
  const std::array target{Labelled{&x, broadcast_labels(x.shape(), x.shape())}};
  const Dims labels = broadcast_labels(value.shape(), x.shape());
  return aligned(op, value, Alignment(op, {}, target, {}).operand_layout(labels, value.shape()),
                 value.dtype());
}

void DistOps::check_classes(std::string_view op, const T& classes, std::int64_t count,
                            std::int64_t ignored) {
  if (classes.mesh().position() < 0) return;
  const auto check = [&] {
    if (!classes.has_local()) return;
    ComputeOps<DenseTensor>::check_classes(op, classes.local(), count, ignored);
  };
  if (DistAccess::layout(classes).splits.empty()) return check();
  std::vector<int> ranks = classes.mesh().ranks();
  std::sort(ranks.begin(), ranks.end());
  agree(classes.context().state().comm(), op, check, ranks);
}

DistTensor DistOps::as_grad(std::string_view op, const T& x, const T& value, bool is_new) {
  const DistAttr wanted(DistAccess::layout(x).reduced());
  if (is_new && value.dtype() == x.dtype() && value.memory_layout() == x.memory_layout() &&
      value.dist_attr() == wanted) {
    return value;
  }
  T grad =
      allocate(op, DistAccess::layout(x).reduced(), x.dtype(), value.device(), x.memory_layout());
  move_into_new(op, grad, value);
  return grad;
}

}  // namespace stridemesh::detail
