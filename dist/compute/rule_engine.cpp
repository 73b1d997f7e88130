#include <algorithm>
#include <vector>

#include <stridemesh/dense/views.h>
#include <stridemesh/dist/compute/rule_engine.h>
#include <stridemesh/dist/lockstep.h>
#include <stridemesh/dist/move/move.h>

namespace stridemesh::detail {
namespace {

constexpr std::uint64_t bit_of(std::int64_t label) { return std::uint64_t{1} << label; }

int dim_labelled(const Dims& labels, std::int64_t label) {
  const auto found = std::find(labels.begin(), labels.end(), label);
  return found == labels.end() ? -1 : static_cast<int>(found - labels.begin());
}

bool same_partial(const Distribution& a, const Distribution& b) {
  if (!a.is_pending() && !b.is_pending()) return true;
  return a.reduce == b.reduce && std::is_permutation(a.partial.begin(), a.partial.end(),
                                                     b.partial.begin(), b.partial.end());
}

/// Whether what each rank wants is one block of the shard that it has.
bool can_slice(const Distribution& held, const Distribution& wanted) {
  const auto is_in = [&](const Distribution& layout, const Split& split) {
    const std::int64_t length = split.dim == Split::kPinned ? 1 : held.shape[split.dim];
    return split.axes.count(held.mesh) == 1 ||
           std::any_of(layout.splits.begin(), layout.splits.end(),
                       [&](const Split& other) { return same_owners(split, other, length); });
  };
  return same_partial(held, wanted) &&
         std::all_of(held.splits.begin(), held.splits.end(),
                     [&](const Split& split) { return is_in(wanted, split); }) &&
         std::all_of(wanted.splits.begin(), wanted.splits.end(),
                     [&](const Split& split) { return split.period == 0 || is_in(held, split); });
}

DenseTensor sliced_shard(const DistTensor& x, const Distribution& wanted) {
  const int position = wanted.mesh.position();
  if (!wanted.is_present(position)) return {};
  DenseTensor shard = x.local();
  for (const Split& split : wanted.splits) {
    if (split.dim == Split::kPinned) continue;
    const IndexSet part = wanted.held(position, split.dim);
    if (part.size() == shard.shape()[split.dim]) continue;
    const IndexSet held = DistAccess::layout(x).held(position, split.dim);
    shard = narrow(shard, split.dim, held.count_below(part.bounds().begin), part.size());
  }
  return shard;
}

}  // namespace

Alignment::Alignment(std::string_view op, std::span<const Labelled> inputs,
                     std::span<const Labelled> targets, const RuleOptions& options)
    : op_(op),
      inputs_(inputs),
      reduce_(options.reduce),
      chosen_{(targets.empty() ? inputs : targets).front().tensor->mesh(), {}} {
  if (options.keeps_partial) {
    const Distribution& first = DistAccess::layout(*inputs.front().tensor);
    chosen_.partial = first.partial;
    reduce_ = chosen_.reduce = first.reduce;
  }
  std::uint64_t allowed = ~options.whole;
  if (!targets.empty()) {
    adopt_splits(targets.front(), allowed, true);
    for (const std::int64_t label : targets.front().labels) {
      if (label != kNoLabel) allowed &= ~bit_of(label);
    }
  }
  // The largest operand stays where it is. Of equal ones the first does.
  PerOperand<const Labelled*> by_size;
  for (const Labelled& input : inputs) {
    const auto is_smaller = [&](const Labelled* other) {
      return other->tensor->nbytes() < input.tensor->nbytes();
    };
    by_size.insert(std::find_if(by_size.begin(), by_size.end(), is_smaller), &input);
  }
  for (const Labelled* input : by_size) {
    // A small operand on a few ranks is sent to the others: it must not strand a large result.
    const bool is_largest = input->tensor->numel() >= by_size.front()->tensor->numel();
    adopt_splits(*input, allowed, targets.empty() && is_largest);
  }
}

void Alignment::adopt_splits(const Labelled& operand, std::uint64_t allowed, bool may_pin) {
  const ProcessMesh& mesh = chosen_.mesh;
  // Cuts from two operands on one label would leave all the work to a diagonal of the mesh.
  for (const Split& taken : chosen_.splits) {
    if (taken.dim != Split::kPinned && taken.axes.count(mesh) > 1) allowed &= ~bit_of(taken.dim);
  }
  const auto is_taken = [&](int axis) {
    return chosen_.partial.contains(axis) ||
           std::any_of(chosen_.splits.begin(), chosen_.splits.end(),
                       [&](const Split& taken) { return taken.axes.contains(axis); });
  };
  for (const Split& split : DistAccess::layout(*operand.tensor).splits) {
    if (std::any_of(split.axes.begin(), split.axes.end(), is_taken)) continue;
    const std::int64_t label = split.dim == Split::kPinned ? kNoLabel : operand.labels[split.dim];
    if (label == kNoLabel ? !may_pin : (allowed & bit_of(label)) == 0) continue;
    chosen_.splits.push_back(split);
    chosen_.splits.back().dim = label == kNoLabel ? Split::kPinned : static_cast<int>(label);
  }
}

Distribution Alignment::operand_layout(const Dims& labels, const Dims& shape) const {
  Distribution layout{chosen_.mesh, shape, {}, chosen_.partial, chosen_.reduce};
  for (const Split& split : chosen_.splits) {
    const int dim = split.dim == Split::kPinned ? split.dim : dim_labelled(labels, split.dim);
    if (dim < 0 && split.dim != Split::kPinned) continue;
    layout.splits.push_back(split);
    layout.splits.back().dim = dim;
  }
  return layout;
}

Distribution Alignment::result_layout(const Dims& labels, const Dims& shape) const {
  Distribution layout = operand_layout(labels, shape);
  for (const Split& split : chosen_.splits) {
    if (split.dim == Split::kPinned || dim_labelled(labels, split.dim) >= 0) continue;
    layout.partial.insert(layout.partial.end(), split.axes.begin(), split.axes.end());
    layout.reduce = reduce_;
  }
  std::sort(layout.partial.begin(), layout.partial.end());
  return layout;
}

PerOperand<DenseTensor> Alignment::fetch() const {
  PerOperand<DenseTensor> shards;
  std::vector<Move> moves;
  for (const Labelled& input : inputs_) {
    const DistTensor& x = *input.tensor;
    const Labelled* first = std::find_if(inputs_.data(), &input, [&](const Labelled& other) {
      return other.tensor == input.tensor && other.labels == input.labels;
    });
    const Distribution wanted = operand_layout(input.labels, x.shape());
    if (first != &input) {
      shards.push_back(DenseTensor(shards[first - inputs_.data()]));
    } else if (can_slice(DistAccess::layout(x), wanted)) {
      shards.push_back(sliced_shard(x, wanted));
    } else {
      const DistTensor copy = allocate_target(op_, x, wanted, x.dtype());
      moves.push_back(copy_move(op_, copy, x));
      shards.push_back(copy.local());
    }
  }
  moves.empty() ? count_local_op(op_, chosen_.mesh) : run_moves(op_, chosen_.mesh.context(), moves);
  return shards;
}

std::optional<ReduceOp> shared_partial(std::span<const Labelled> operands) {
  const Distribution& first = DistAccess::layout(*operands.front().tensor);
  const auto is_alike = [&](const Labelled& operand) {
    return same_partial(first, DistAccess::layout(*operand.tensor));
  };
  if (first.is_pending() && std::all_of(operands.begin(), operands.end(), is_alike)) {
    return first.reduce;
  }
  return std::nullopt;
}

Dims broadcast_labels(const Dims& shape, const Dims& joint) {
  const int added = joint.ndim() - shape.ndim();
  Dims labels;
  for (int d = 0; d < shape.ndim(); ++d) {
    labels.push_back(shape[d] == joint[added + d] ? added + d : kNoLabel);
  }
  return labels;
}

}  // namespace stridemesh::detail
