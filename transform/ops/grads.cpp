#include <algorithm>

#include <stridemesh/transform/autograd/gradient_sum.h>
#include <stridemesh/transform/creation.h>
#include <stridemesh/transform/ops/definitions.h>
#include <stridemesh/transform/ops/grads.h>
#include <stridemesh/transform/ops/overlap_grads.h>

namespace stridemesh::detail {
namespace {

const OpGradient* gradient_for(const OpDef& op, std::size_t place) {
  const auto found = std::ranges::find(op.gradients, op.params[place].name, &OpGradient::of);
  return found != op.gradients.end() ? &*found : nullptr;
}

/// Makes each argument that has a gradient a tensor of dout's type.
std::vector<OpArg> as_inputs(const OpArgs& args, const AnyTensor& dout) {
  std::vector<OpArg> values(args.values.begin(), args.values.end());
  for (std::size_t place = 0; place < values.size(); ++place) {
    if (gradient_for(args.op, place) == nullptr) continue;
    if (const auto* number = values[place].get_if<Scalar>()) {
      values[place] = full({}, *number, dout.dtype(), dout.device());
    }
    values[place].for_each_tensor([&](AnyTensor& x) {
      x = beside(args.name, dout, x);
      if (args.op.traits.only_moves_data) return;
      check_kind(args.name, x.dtype(), kInexact);
      x.type().check_together(args.name, x, dout);
    });
  }
  return values;
}

/// Moves dout once, to where an input of its shape is.
AnyTensor checked_dout(const OpArgs& args, const AnyTensor& dout) {
  const OpRule rule = args.op.rule ? args.op.rule(args) : OpRule();
  if (args.op.rule) check_grad_shape(args.name, rule.outputs[0].shape, dout.shape());
  if (args.op.traits.only_moves_data) return dout;
  check_kind(args.name, dout.dtype(), kInexact);
  const AnyTensor* alike = nullptr;
  args.for_each_tensor([&](std::size_t place, const AnyTensor& x) {
    const bool counts = rule.labels.empty() && gradient_for(args.op, place) != nullptr;
    if (alike == nullptr && counts && x.shape() == dout.shape()) alike = &x;
  });
  if (alike != nullptr) return placed_like(args.name, *alike, dout);
  return args.op.gradients.size() > 1 ? settled(args.name, dout) : dout;
}

}  // namespace

OpResults gradients_of(const OpDef& op, std::span<const OpArg> values, const AnyTensor& dout) {
  const GradMode off(false);
  const std::string name = concat(op.name, op.name.ends_with('_') ? "grad" : "_grad");
  const std::vector<OpArg> inputs = as_inputs({op, name, values}, dout);
  const AnyTensor incoming = checked_dout({op, name, inputs}, dout);

  // A result is worked out again, without the rounding of narrow floats.
  OpResults results;
  const auto result = [&](std::size_t index) -> const AnyTensor& {
    if (!results.empty()) return results[index];
    std::vector<OpArg> wide = inputs;
    for (OpArg& arg : wide) arg.for_each_tensor([&](AnyTensor& x) { x = widened(name, x); });
    return (results = dispatch({op, name, wide}))[index];
  };
  std::any cache;
  GradientArgs args{{op, name, inputs}, {&incoming, 1}, result, cache};

  OpResults grads;
  const GradLayout layout = op.traits.only_moves_data ? GradLayout::same : GradLayout::reduced;
  for (std::size_t place = 0; place < inputs.size(); ++place) {
    const OpGradient* gradient = gradient_for(op, place);
    if (gradient == nullptr) continue;
    args.item = 0;
    inputs[place].for_each_tensor([&](const AnyTensor& x) {
      const GradientValue found = gradient->formula(incoming, args);
      const auto* terms = std::get_if<AnyTensor>(&found);
      if (terms == nullptr) fail<ValueError>(name, "call embedding_sparse_grad() for sparse rows");
      const AnyTensor value = summed_for(name, x, *terms);
      const bool is_new = value.type().storage_id(value) != incoming.type().storage_id(incoming);
      grads.push_back(own_gradient(name, x, {value, is_new}, dout.device(), layout));
      ++args.item;
    });
  }
  return grads;
}

}  // namespace stridemesh::detail
