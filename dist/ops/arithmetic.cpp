// Elementwise ops and matmul: each labels its dims for the rule engine and runs the local op.

#include <algorithm>
#include <array>
#include <optional>

#include <stridemesh/dense/trace.h>
#include <stridemesh/dist/ops/compute.h>
#include <stridemesh/dist/ops/reshard.h>
#include <stridemesh/dist/ops/rule_engine.h>
#include <stridemesh/dist/tensor/history.h>
#include <stridemesh/dist/tensor/move.h>

namespace stridemesh::detail {

using DistOps = ComputeOps<DistTensor>;

namespace {

/// The operands' shards, if all are cut just as `layout` is and so need no rule: the usual case.
std::optional<PerInput<const DenseTensor*>> shards_if_alike(
    const Distribution& layout, std::span<const Operand<DistTensor>> operands) {
  if (!layout.partial.empty()) return std::nullopt;
  PerInput<const DenseTensor*> shards;
  for (const Operand<DistTensor>& operand : operands) {
    const DistTensor* x = operand.tensor;
    if (operand.whole != nullptr) return std::nullopt;
    if (x != nullptr && &DistAccess::layout(*x) != &layout && DistAccess::layout(*x) != layout) {
      return std::nullopt;
    }
    shards.push_back(x != nullptr ? &x->local() : nullptr);
  }
  return shards;
}

/// `lifted` stands for the operands that are DenseTensors.
void record_elementwise(std::string_view op, const DistTensor& result,
                        std::span<const Operand<DistTensor>> operands, bool is_given,
                        std::span<const DistTensor> lifted) {
  Origin origin(op, result.mesh());
  auto next = lifted.begin();
  for (const Operand<DistTensor>& operand : operands) {
    if (operand.shape == nullptr) {
      origin.add(operand.number);
    } else {
      origin.add(operand.whole != nullptr ? *next++ : *operand.tensor);
    }
  }
  is_given ? origin.record_write(result) : origin.record_result(result);
}

}  // namespace

DistTensor DistOps::elementwise(const ElementSpec& spec, std::span<const Operand<T>> operands,
                                const T* out) {
  const TraceScope span(spec.name);
  const std::string_view op = spec.name;
  const T* leader = out;
  for (const Operand<T>& operand : operands) {
    if (operand.tensor == nullptr) continue;
    if (leader == nullptr) leader = operand.tensor;
    check_together(op, *leader, *operand.tensor);
    check_readable(op, *operand.tensor);
  }
  if (leader == nullptr) fail<TypeError>(op, "at least one operand must be a DistTensor");
  ElementCall call(spec, operands, leader->device().type);
  if (out != nullptr) {
    check_writable(op, *out);
    call.set_output(out->shape(), out->dtype());
  }

  const auto is_tensor = [](const Operand<T>& operand) { return operand.shape != nullptr; };
  if (std::none_of(operands.begin(), operands.end(), is_tensor)) {
    fail<TypeError>(op, "at least one operand must be a tensor");
  }
  if (const auto local = shards_if_alike(DistAccess::layout(*leader), operands)) {
    T result = out != nullptr ? *out : allocate_like(op, *leader, call.dtype());
    if (result.has_local()) call.run(result.local(), {local->data(), local->size()});
    record_elementwise(op, result, operands, out != nullptr, {});
    return result;
  }

  PerInput<T> lifted;
  PerInput<Labelled> labelled;
  for (const Operand<T>& operand : operands) {
    if (operand.shape == nullptr) continue;
    if (operand.whole != nullptr) lifted.push_back(beside(op, *leader, *operand.whole));
    labelled.push_back({operand.whole != nullptr ? &lifted.back() : operand.tensor,
                        broadcast_labels(*operand.shape, call.shape())});
  }
  const Labelled target{leader, broadcast_labels(call.shape(), call.shape())};
  const std::span<const Labelled> inputs(labelled.data(), labelled.size());
  // A tensor that is added to a Partial one becomes addends where it lies, which moves nothing.
  if (out != nullptr && out == operands[0].tensor && labelled.size() == 2 &&
      shared_partial(inputs.first(1)) == ReduceOp::sum && call.commutes_with(ReduceOp::sum) &&
      !shared_partial(inputs)) {
    const T partial_values = allocate_like(op, *out, out->dtype());
    move_into_new(op, partial_values, expand(*labelled[1].tensor, out->shape()));
    return elementwise(spec, std::array<Operand<T>, 2>{*out, partial_values}, out);
  }
  const std::optional<ReduceOp> pending = shared_partial(inputs);
  const bool keeps_partial =
      pending && call.commutes_with(*pending) &&
      (out == nullptr ||
       (out->dtype() == call.dtype() && shared_partial(std::array{target, inputs.front()})));
  const Alignment alignment(
      op, inputs, {&target, out != nullptr ? 1U : 0U},
      {.keeps_partial = keeps_partial, .result_size = call.shape().product()});

  // The addends of a Partial target cannot take a value one by one.
  const bool writes_directly =
      out != nullptr && (keeps_partial || !DistAccess::layout(*out).is_pending());
  T result = writes_directly ? *out
                             : allocate(op, alignment.result_layout(target.labels, call.shape()),
                                        call.dtype(), leader->device(), leader->memory_layout());
  const PerOperand<DenseTensor> shards = alignment.fetch();
  if (result.has_local()) {
    PerInput<const DenseTensor*> local;
    const DenseTensor* next = shards.data();
    for (const Operand<T>& operand : operands) {
      local.push_back(operand.shape != nullptr ? next++ : nullptr);
    }
    call.run(result.local(), {local.data(), local.size()});
  }
  record_elementwise(op, result, operands, writes_directly, {lifted.data(), lifted.size()});
  if (out == nullptr || writes_directly) return result;
  move_into(op, *out, result);
  return *out;
}

DistTensor DistOps::matmul(std::string_view op, const T& a, const T& b, const Dims& shape) {
  const TraceScope span(op);
  find_kernel("matmul", a.device().type, a.dtype());
  const int row = shape.ndim() - 2;
  const int column = row + 1;
  const int inner = row + 2;
  const auto labelled = [&](const T& x, int first, int second) {
    Labelled operand{&x, broadcast_labels(x.shape(), shape)};
    operand.labels[x.ndim() - 2] = first;
    operand.labels[x.ndim() - 1] = second;
    return operand;
  };
  const std::array inputs{labelled(a, row, inner), labelled(b, inner, column)};
  const Alignment alignment(op, inputs, {},
                            {.contracted = label_bits({inner}), .result_size = shape.product()});
  const Distribution layout = alignment.result_layout(broadcast_labels(shape, shape), shape);
  // Partial values that cancel could each overflow a narrow float, or lose the total's digits.
  const DType carried = layout.is_pending() ? accumulator_of(a.dtype()) : a.dtype();
  T result = allocate(op, layout, carried, a.device());
  const PerOperand<DenseTensor> shards = alignment.fetch();
  if (result.has_local())
    matmul_into(result.local(), to(shards[0], carried), to(shards[1], carried));
  Origin(op, a.mesh()).add(a).add(b).record_result(result);
  return carried == a.dtype() ? result : moved_to(op, result, layout.reduced(), a.dtype());
}

}  // namespace stridemesh::detail
