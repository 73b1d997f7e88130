#include <algorithm>
#include <vector>

#include <stridemesh/dense/views.h>
#include <stridemesh/dist/ops/rule_engine.h>
#include <stridemesh/dist/tensor/move.h>

namespace stridemesh::detail {
namespace {

constexpr std::uint64_t bit_of(std::int64_t label) {
  return label == kNoLabel ? 0 : std::uint64_t{1} << label;
}

int dim_labelled(const Dims& labels, std::int64_t label) {
  const auto found = std::find(labels.begin(), labels.end(), label);
  return found == labels.end() ? -1 : static_cast<int>(found - labels.begin());
}

bool same_partial(const Distribution& a, const Distribution& b) {
  if (!a.is_pending() && !b.is_pending()) return true;
  return a.reduce == b.reduce && std::is_permutation(a.partial.begin(), a.partial.end(),
                                                     b.partial.begin(), b.partial.end());
}

/// The elements that would move, of which an expanded dim has one.
std::int64_t distinct_elements(const DistTensor& x) {
  std::int64_t count = 1;
  for (int d = 0; d < x.ndim(); ++d) count *= DistAccess::strides(x).repeats(d) ? 1 : x.shape()[d];
  return count;
}

/// The operand that costs the most to move comes first. Equal ones keep their order.
PerOperand<const Labelled*> by_size(std::span<const Labelled> operands) {
  const auto bytes = [](const Labelled* operand) {
    return distinct_elements(*operand->tensor) * element_size(operand->tensor->dtype());
  };
  PerOperand<const Labelled*> sorted;
  for (const Labelled& operand : operands) {
    const auto is_smaller = [&](const Labelled* other) { return bytes(other) < bytes(&operand); };
    sorted.insert(std::find_if(sorted.begin(), sorted.end(), is_smaller), &operand);
  }
  return sorted;
}

/// Whether what each rank wants is one block of the shard that it has.
bool can_slice(const Distribution& held, const Distribution& wanted) {
  const auto is_in = [&](const Distribution& layout, const Split& split) {
    const std::int64_t length = split.dim == Split::kHeldByOne ? 1 : held.shape[split.dim];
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
    if (split.dim == Split::kHeldByOne) continue;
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
      chosen_{
          (targets.empty() ? inputs : targets).front().tensor->mesh(), {}, {}, {}, ReduceOp::sum} {
  if (options.keeps_partial) {
    const Distribution& first = DistAccess::layout(*inputs.front().tensor);
    chosen_.partial = first.partial;
    reduce_ = chosen_.reduce = first.reduce;
  }
  std::uint64_t allowed = ~options.unsharded;
  // A target that the kernel can write where it lies is sharded no further.
  if (!targets.empty() && adopt_splits(targets.front(), allowed, true)) {
    allowed &= ~label_bits(targets.front().labels);
  }
  std::int64_t most = options.result_size;
  for (const Labelled& input : inputs) most = std::max(most, input.tensor->numel());

  const PerOperand<const Labelled*> sorted = by_size(inputs);
  for (const Labelled* input : sorted) {
    // An all-reduce of the result costs as much as gathering an operand of twice its size.
    const bool yields = distinct_elements(*input->tensor) / 2 <= options.result_size;
    // A small operand on a few ranks is sent to the others: it must not strand a large result.
    const bool may_hold_on_one = targets.empty() && input->tensor->numel() == most;
    adopt_splits(*input, yields ? allowed & ~options.contracted : allowed, may_hold_on_one);
  }
  if (options.contracted != 0) {
    for (const Labelled* input : sorted) adopt_splits(*input, allowed, false);
  }
  if (options.unsharded != 0 && !sorted.empty()) {
    reassign(*sorted.front(), options.unsharded, allowed & ~options.contracted);
  }
}

bool Alignment::is_free(const Axes& axes) const {
  return std::none_of(axes.begin(), axes.end(), [&](int axis) {
    return chosen_.partial.contains(axis) ||
           std::any_of(chosen_.splits.begin(), chosen_.splits.end(),
                       [&](const Split& taken) { return taken.axes.contains(axis); });
  });
}

// To shard one label as two operands do would leave all the work to a diagonal of the mesh.
std::uint64_t Alignment::unsharded(std::uint64_t labels) const {
  for (const Split& taken : chosen_.splits) {
    if (taken.dim == Split::kHeldByOne || taken.axes.count(chosen_.mesh) == 1) continue;
    labels &= ~bit_of(taken.dim);
  }
  return labels;
}

bool Alignment::adopt_splits(const Labelled& operand, std::uint64_t allowed, bool may_hold_on_one) {
  allowed = unsharded(allowed);
  bool took_all = true;
  for (const Split& split : DistAccess::layout(*operand.tensor).splits) {
    const std::int64_t label =
        split.dim == Split::kHeldByOne ? kNoLabel : operand.labels[split.dim];
    if (!is_free(split.axes) ||
        (label == kNoLabel ? !may_hold_on_one : (allowed & bit_of(label)) == 0)) {
      took_all = false;
      continue;
    }
    chosen_.splits.push_back(split);
    chosen_.splits.back().dim = label == kNoLabel ? Split::kHeldByOne : static_cast<int>(label);
  }
  return took_all;
}

void Alignment::reassign(const Labelled& operand, std::uint64_t kept, std::uint64_t allowed) {
  const Dims& shape = operand.tensor->shape();
  for (const Split& split : DistAccess::layout(*operand.tensor).splits) {
    if (split.dim == Split::kHeldByOne || (kept & bit_of(operand.labels[split.dim])) == 0) continue;
    int longest = -1;
    for (int d = 0; d < shape.ndim(); ++d) {
      const bool is_open = (unsharded(allowed) & bit_of(operand.labels[d])) != 0;
      if (is_open && (longest < 0 || shape[d] > shape[longest])) longest = d;
    }
    if (longest < 0 || !is_free(split.axes)) continue;
    const auto label = static_cast<int>(operand.labels[longest]);
    chosen_.splits.push_back(Split::even(chosen_.mesh, split.axes, label, shape[longest]));
  }
}

Distribution Alignment::operand_layout(const Dims& labels, const Dims& shape) const {
  Distribution layout{chosen_.mesh, shape, {}, chosen_.partial, chosen_.reduce};
  for (const Split& split : chosen_.splits) {
    const int dim = split.dim == Split::kHeldByOne ? split.dim : dim_labelled(labels, split.dim);
    if (dim < 0 && split.dim != Split::kHeldByOne) continue;
    layout.splits.push_back(split);
    layout.splits.back().dim = dim;
  }
  return layout;
}

Distribution Alignment::result_layout(const Dims& labels, const Dims& shape) const {
  Distribution layout = operand_layout(labels, shape);
  for (const Split& split : chosen_.splits) {
    if (split.dim == Split::kHeldByOne || dim_labelled(labels, split.dim) >= 0) continue;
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
    check_readable(op_, x);
    const Labelled* first = std::find_if(inputs_.data(), &input, [&](const Labelled& other) {
      return other.tensor == input.tensor && other.labels == input.labels;
    });
    const Distribution wanted = operand_layout(input.labels, x.shape());
    if (first != &input) {
      shards.push_back(DenseTensor(shards[first - inputs_.data()]));
    } else if (wanted == DistAccess::layout(x)) {
      shards.push_back(x.local());
    } else if (can_slice(DistAccess::layout(x), wanted)) {
      shards.push_back(sliced_shard(x, wanted));
    } else {
      const DistTensor copy = allocate_target(op_, x, wanted, x.dtype());
      moves.push_back(copy_move(op_, copy, x));
      shards.push_back(copy.local());
    }
  }
  if (!moves.empty()) run_moves(op_, chosen_.mesh.context(), moves);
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

}  // namespace stridemesh::detail
