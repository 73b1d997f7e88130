// The keys stay in their layout, and each rank attends with its own queries. Along a mesh axis that
// shards
//
//   the batch or the heads of both   nothing moves
//   only the queries                 nothing moves, and the keys' gradients are Partial
//   the keys' sequence and queries   the shards of keys pass round a ring, one at a time
//   only the keys' sequence          the ranks join their results; see Note [Attention in blocks]

#include <algorithm>

#include <stridemesh/dist/ops/attention.h>
#include <stridemesh/dist/ops/dist_type.h>
#include <stridemesh/dist/ops/reshard.h>
#include <stridemesh/dist/tensor/dist_access.h>
#include <stridemesh/dist/tensor/lockstep.h>
#include <stridemesh/dist/tensor/move.h>
#include <stridemesh/transform/ops/elementwise.h>

namespace stridemesh::detail {
namespace {

bool shards_along(const Distribution& layout, int axis) {
  return std::ranges::any_of(layout.splits,
                             [&](const Split& split) { return split.axes.contains(axis); });
}

bool shards_along_any(const Distribution& layout, const Axes& axes) {
  return std::any_of(axes.begin(), axes.end(),
                     [&](int axis) { return shards_along(layout, axis); });
}

/// x's Splits, such that each shard is an interval of each dim and has all of the width.
std::vector<Split> attention_splits(const DistTensor& x) {
  const Distribution& own = DistAccess::layout(x);
  const Distribution layout = has_stripes(x) ? own.balanced() : own;
  const int sequence = x.ndim() - 2;
  std::vector<Split> splits;
  for (const Split& split : layout.splits) {
    if (split.dim == Split::kHeldByOne || split.axes.count(x.mesh()) == 1) continue;
    if (split.dim <= sequence) {
      splits.push_back(split);
    } else if (!layout.is_sharded(sequence)) {
      splits.push_back(Split::even(x.mesh(), split.axes, sequence, x.size(sequence)));
    }
  }
  return splits;
}

/// The Split of the query heads that go with these key heads.
Split for_query_heads(Split split, std::int64_t key_heads, std::int64_t group) {
  if (group == 1) return split;
  split = split.tabulated(key_heads);
  split.offset = split.offset * group + (split.step < 0 ? group - 1 : 0);
  split.unit = group;
  split.simplify(key_heads * group);
  return split;
}

class ShardedAttention {
 public:
  explicit ShardedAttention(const AttentionCall& call)
      : call_(call),
        query_(call.query.as<DistTensor>()),
        key_(call.key.as<DistTensor>()),
        value_(call.value.as<DistTensor>()),
        origin_(call.op, mesh_) {
    choose_layouts();
    origin_.add(query_).add(key_).add(value_).add(Scalar(call.scale)).add(Scalar(call.diagonal));
    block_ = {fetch(query_, queries_), {}, {}, {}, call.scale, call.diagonal};
    if (call.mask != nullptr) {
      origin_.add(call.mask->as<DistTensor>());
      block_.mask = fetch(call.mask->as<DistTensor>(), mask_layout());
    }
    key_ = aligned(call.op, key_, keys_, key_.dtype());
    value_ = aligned(call.op, value_, sized(keys_, value_.size(-1)), value_.dtype());
    block_.key = key_.local();
    block_.value = value_.local();
  }

  OpResults forward() {
    compute([&] { start_forward(block_); });
    for_each_key_shard([&](const DistTensor& key, const DistTensor& value) {
      compute([&] { attend_to(block_, key, value); });
    });
    const Distribution of_out = sized(queries_, value_.size(-1));
    const Distribution of_rows = sized(queries_, 1);
    if (partial(queries_).is_pending()) {
      const DenseTensor largest = joined(of_rows, block_.largest, ReduceOp::max);
      compute([&] {
        const DenseTensor factor = exp(block_.largest - largest);
        block_.out *= factor;
        block_.total *= factor;
      });
      block_.largest = largest;
      block_.out = joined(of_out, block_.out, ReduceOp::sum);
      block_.total = joined(of_rows, block_.total, ReduceOp::sum);
    }
    compute([&] { finish_forward(block_); });
    return {AnyTensor(result(of_out, block_.out)), AnyTensor(result(of_rows, block_.largest)),
            AnyTensor(result(of_rows, block_.total))};
  }

  OpResults backward() {
    std::vector<DenseTensor> saved;
    for (const AnyTensor& x : call_.saved) {
      origin_.add(x.as<DistTensor>());
      saved.push_back(fetch(x.as<DistTensor>(), sized(queries_, x.size(-1))));
    }
    compute([&] { start_backward(block_, saved, call_.wants_dmask); });
    OpResults of_keys;
    for_each_key_shard([&](const DistTensor& key, const DistTensor& value) {
      AttentionBlock block = block_;
      compute([&] {
        block.key = key.local();
        block.value = value.local();
        start_key_gradients(block);
        attend_to(block, key, value);
      });
      if (of_keys.empty()) {
        of_keys = {AnyTensor(result(partial(DistAccess::layout(key)), block.dkey)),
                   AnyTensor(result(partial(DistAccess::layout(value)), block.dvalue))};
      } else {
        send_home(of_keys[0].as<DistTensor>(), key.mesh(), block.dkey);
        send_home(of_keys[1].as<DistTensor>(), key.mesh(), block.dvalue);
      }
    });
    OpResults grads{AnyTensor(result(partial(queries_), block_.dquery)), of_keys[0], of_keys[1]};
    if (call_.wants_dmask) grads.emplace_back(result(partial(mask_layout()), block_.dmask));
    return grads;
  }

 private:
  void choose_layouts() {
    for (const Split& split : attention_splits(key_)) {
      if (split.dim == heads_dim_ && group_ == 0) continue;
      keys_.splits.push_back(split);
      if (split.dim == sequence_dim_) continue;
      const std::int64_t group = split.dim == heads_dim_ ? group_ : 1;
      queries_.splits.push_back(for_query_heads(split, key_.size(split.dim), group));
    }
    const Distribution shared = queries_;
    // As in decoding, where it is cheaper to join the results than to pass the keys round.
    const bool has_few_queries = 2 * query_.numel() < key_.numel();
    for (const Split& split : attention_splits(query_)) {
      if (shared.is_sharded(split.dim) || shards_along_any(shared, split.axes)) continue;
      if (!has_few_queries || !shards_along_any(keys_, split.axes))
        queries_.splits.push_back(split);
    }
    for (int axis = 0; axis < mesh_.ndim(); ++axis) {
      if (shards_along(keys_, axis) && shards_along(queries_, axis) &&
          !shards_along(shared, axis)) {
        ring_.push_back(axis);
      }
    }
  }

  static Distribution sized(Distribution layout, std::int64_t width) {
    layout.shape.back() = width;
    return layout;
  }

  Distribution mask_layout() const {
    Distribution layout{mesh_, call_.mask->shape()};
    for (const Split& split : queries_.splits) {
      if (layout.shape[split.dim] == query_.size(split.dim)) layout.splits.push_back(split);
    }
    return layout;
  }

  /// Partial along the axes that share out the work, but not this tensor.
  Distribution partial(Distribution layout, ReduceOp reduce = ReduceOp::sum) const {
    for (int axis = 0; axis < mesh_.ndim(); ++axis) {
      const bool shares_work = shards_along(queries_, axis) || shards_along(keys_, axis);
      if (shares_work && !shards_along(layout, axis)) layout.partial.push_back(axis);
    }
    layout.reduce = reduce;
    return layout;
  }

  DenseTensor fetch(const DistTensor& x, const Distribution& layout) const {
    return aligned(call_.op, x, layout, x.dtype()).local();
  }

  /// Outside the mesh there is no shard.
  DistTensor wrapped(const Distribution& layout, const DenseTensor& shard) const {
    const DenseTensor absent({}, accumulator_of(query_.dtype()), {}, {});
    return from_dense_shards(layout, mesh_.position() >= 0 ? shard : absent, query_.device());
  }

  DistTensor result(const Distribution& layout, const DenseTensor& shard) {
    DistTensor x = wrapped(layout, shard);
    origin_.add_hash(1).record_result(x);
    return x;
  }

  DenseTensor joined(const Distribution& layout, const DenseTensor& shard, ReduceOp reduce) {
    return fetch(result(partial(layout, reduce), shard), layout);
  }

  /// Local work. If it fails, no peer is left waiting for this rank.
  template <class Work>
  void compute(const Work& work) const {
    try {
      if (mesh_.position() >= 0) work();
    } catch (...) {
      if (keys_.is_sharded(sequence_dim_)) abandon_op(call_.op, mesh_.context());
      throw;
    }
  }

  /// The mesh on which each rank has the place of the one that is `steps` before it in the ring.
  ProcessMesh rotated(int steps) const {
    std::vector<int> ranks;
    for (int position = 0; position < mesh_.size(); ++position) {
      const int later = (ring_.index_at(mesh_, position) + steps) % ring_.count(mesh_);
      const int first = position - ring_.offset_at(mesh_, position);
      ranks.push_back(mesh_.ranks()[first + ring_.offset_of(mesh_, later)]);
    }
    return {mesh_.context(), mesh_.shape(), mesh_.names(), ranks};
  }

  /// Visits the rank's own keys and values, and then those of the others in its ring. The next ones
  /// travel meanwhile.
  template <class Visit>
  void for_each_key_shard(const Visit& visit) const {
    std::vector<DistTensor> current{key_, value_};
    for (int step = 1; step < ring_.count(mesh_); ++step) {
      std::vector<DistTensor> next;
      std::vector<Move> moves;
      for (const DistTensor* x : {&key_, &value_}) {
        Distribution layout = DistAccess::layout(*x);
        layout.mesh = rotated(step);
        next.push_back(allocate_target(call_.op, *x, layout, x->dtype()));
        moves.push_back(copy_move(call_.op, next.back(), *x));
        moves.back().target_is_new = true;
      }
      CopyHandle arrival = start_moves(call_.op, mesh_.context(), std::move(moves));
      visit(current[0], current[1]);
      arrival.wait();
      current = std::move(next);
    }
    visit(current[0], current[1]);
  }

  /// Adds the gradient of the keys that this rank has on `mesh` to that on their own ranks.
  void send_home(const DistTensor& total, const ProcessMesh& mesh, const DenseTensor& shard) const {
    Distribution layout = DistAccess::layout(total);
    layout.mesh = mesh;
    const DistTensor terms =
        moved_to(call_.op, wrapped(layout, shard), DistAccess::layout(total), total.dtype());
    compute([&] { total.local() += terms.local(); });
  }

  void attend_to(AttentionBlock block, const DistTensor& key, const DistTensor& value) const {
    if (block.largest.numel() == 0 || value.local().numel() == 0) return;
    const auto own = [&](int dim) { return queries_.held(mesh_.position(), dim).bounds(); };
    const auto held = [&](int dim) {
      return DistAccess::layout(key).held(key.mesh().position(), dim).bounds();
    };
    block.key = key.local();
    block.value = value.local();
    const Range keys = held(sequence_dim_);
    block.diagonal += own(sequence_dim_).begin - keys.begin;
    for (DenseTensor* mask : {&block.mask, &block.dmask}) {
      if (!mask->has_storage() || mask->size(-1) == 1) continue;
      *mask = narrow(*mask, -1, keys.begin, keys.size());
    }
    for (int d = 0; d < heads_dim_; ++d) {
      narrow_keys(block, d, own(d).begin - held(d).begin, own(d).size());
    }
    // The first and the last key head may serve fewer of this rank's heads than the others.
    const Range heads = own(heads_dim_);
    for (std::int64_t head = heads.begin; head < heads.end;) {
      const std::int64_t groups = head % group_ == 0 ? (heads.end - head) / group_ : 0;
      const std::int64_t count =
          groups > 0 ? groups * group_ : std::min(group_ - head % group_, heads.end - head);
      AttentionBlock part = block;
      narrow_queries(part, heads_dim_, head - heads.begin, count);
      narrow_keys(part, heads_dim_, head / group_ - held(heads_dim_).begin,
                  std::max<std::int64_t>(groups, 1));
      attend(std::move(part));
      head += count;
    }
  }

  const AttentionCall& call_;
  const DistTensor& query_;
  DistTensor key_;
  DistTensor value_;
  const ProcessMesh& mesh_ = query_.mesh();
  int sequence_dim_ = query_.ndim() - 2;
  int heads_dim_ = query_.ndim() - 3;
  std::int64_t group_ = query_.size(heads_dim_) / std::max<std::int64_t>(key_.size(heads_dim_), 1);
  Distribution queries_{mesh_, query_.shape()};
  Distribution keys_{mesh_, key_.shape()};
  Axes ring_;
  Origin origin_;
  AttentionBlock block_;
};

}  // namespace

OpResults attend_on_shards(const AttentionCall& call) {
  ShardedAttention attention(call);
  return call.saved.empty() ? attention.forward() : attention.backward();
}

}  // namespace stridemesh::detail
