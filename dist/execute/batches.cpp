#include <algorithm>

#include <stridemesh/dist/execute/batches.h>

namespace stridemesh::detail {
namespace {

BoxOp::Operand operand_of(const DenseTensor& view) {
  const std::int64_t size = element_size(view.dtype());
  BoxOp::Operand operand{view.storage().data() + view.offset() * size};
  for (const std::int64_t stride : view.strides()) operand.strides.push_back(stride * size);
  return operand;
}

}  // namespace

bool runs_in_batches(const Stage& stage) {
  const auto is_there = [&](const Box& box) { return box.tensor().device() == stage.device; };
  const auto suits_flow = [&](const Flow& flow) {
    return is_there(flow.box) && (flow.adds_as < 0 || flow.fold >= 0);
  };
  const auto suits_copy = [&](const LocalCopy& copy) {
    return is_there(copy.target) && is_there(copy.source);
  };
  const auto suits_fold = [&](const Fold& fold) {
    return !fold.adds && (fold.own.size() == 0 || is_there(fold.own));
  };
  return stage.device.type == DeviceType::cuda && std::ranges::all_of(stage.sends, suits_flow) &&
         std::ranges::all_of(stage.receives, suits_flow) &&
         std::ranges::all_of(stage.copies, suits_copy) &&
         std::ranges::all_of(stage.folds, suits_fold);
}

BoxOp op_into(const Place& to, const Box::Part& part, DType from, ReduceOp op) {
  const DenseTensor target = to.view(part);
  BoxOp result{to.dtype(), from, op, {target.shape().begin(), target.shape().end()}};
  result.operands.push_back(operand_of(target));
  return result;
}

void add_value(BoxOp& op, const Place& value, const Box::Part& part) {
  add_value(op, operand_of(value.view(part)));
}

void add_value(BoxOp& op, BoxOp::Operand value) {
  while (value.strides.size() < op.sizes.size()) value.strides.insert(value.strides.begin(), 0);
  op.operands.push_back(std::move(value));
}

void Batches::copy(const Place& to, const Place& from, Range range) {
  (to.box() != nullptr ? to : from).box()->for_each_part(range, [&](const Box::Part& part) {
    add_value(ops_.emplace_back(op_into(to, part, from.dtype())), from, part);
  });
}

void Batches::fold(const Fold& fold, std::span<const Place> values, Range range) {
  fold.target.for_each_part(range, [&](const Box::Part& part) {
    BoxOp& op = ops_.emplace_back(op_into(fold.target, part, fold.dtype, fold.op));
    for (const Place& value : values) add_value(op, value, part);
  });
}

void Batches::end_batch() {
  table_->add_batch(ops_);
  ops_.clear();
}

void Batches::upload() {
  ops_.shrink_to_fit();
  table_->upload();
}

}  // namespace stridemesh::detail
