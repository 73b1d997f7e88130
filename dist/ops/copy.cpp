#include <algorithm>
#include <map>
#include <set>
#include <tuple>
#include <utility>

#include <stridemesh/dense/trace.h>
#include <stridemesh/dist/execute/context_state.h>
#include <stridemesh/dist/ops/copy.h>
#include <stridemesh/dist/ops/reshard.h>
#include <stridemesh/dist/ops/views.h>
#include <stridemesh/dist/tensor/dist_access.h>
#include <stridemesh/dist/tensor/history.h>
#include <stridemesh/dist/tensor/move.h>
#include <stridemesh/transform/autograd/graph.h>
#include <stridemesh/transform/ops/copies.h>

namespace stridemesh {
namespace {

using detail::DistAccess;

detail::Move assignment(std::string_view op, const DistTensor& target, const DistTensor& source) {
  detail::check_writable(op, target);
  return detail::copy_move(op, target, detail::broadcast_source(op, source, target.shape()));
}

/// A target that may share elements with an earlier one goes in a later wave, so that the last
/// write wins on every rank.
std::vector<detail::Move> assignments(std::string_view name, const std::vector<DistTensor>& targets,
                                      const std::vector<DistTensor>& sources) {
  struct Written {
    detail::Range bytes;  // Where it would lie in its base on one rank.
    int wave;
  };
  detail::check_pairs(targets.size(), sources.size());
  std::map<std::uint64_t, std::vector<Written>> by_base;
  std::vector<detail::Move> moves;
  for (std::size_t i = 0; i < targets.size(); ++i) {
    const std::string op = detail::concat(name, ", pair ", i);
    if (targets[i].context() != targets.front().context()) {
      detail::fail<ValueError>(op, "it belongs to another context than pair 0");
    }
    detail::Move& move = moves.emplace_back(assignment(op, targets[i], sources[i]));
    const detail::DistParts& parts = DistAccess::parts(targets[i]);
    const auto reach = parts.model.reach(op);
    const std::int64_t size = element_size(targets[i].dtype());
    const detail::Range bytes{reach.begin * size, reach.end * size};
    for (const Written& earlier : by_base[parts.base]) {
      if (earlier.bytes.begin < bytes.end && bytes.begin < earlier.bytes.end) {
        move.wave = std::max(move.wave, earlier.wave + 1);
      }
    }
    by_base[parts.base].push_back({bytes, move.wave});
  }
  return moves;
}

/// Two tensors can wrap one memory, as tied weights do, which only the ranks that hold both can
/// see. Such a rank receives all but the first into buffers, and then writes those in order.
class AliasedTargets {
 public:
  AliasedTargets(std::vector<detail::Move>& moves, const std::vector<DistTensor>& targets) {
    for (const std::size_t i : later_aliases(targets)) {
      const DenseTensor shard = moves[i].target;
      moves[i].target = empty(shard.shape(), shard.dtype(), shard.device());
      writes_.emplace_back(shard, moves[i].target);
    }
  }

  bool any() const { return !writes_.empty(); }
  void write() const {
    for (const auto& [shard, buffer] : writes_) detail::copy_disjoint(shard, buffer);
  }

 private:
  static std::set<std::size_t> later_aliases(const std::vector<DistTensor>& targets) {
    std::vector<std::tuple<std::int64_t, std::int64_t, std::size_t>> ranges;
    for (std::size_t i = 0; i < targets.size(); ++i) {
      if (!targets[i].has_local() || targets[i].local().numel() == 0) continue;
      const auto [begin, end] = detail::address_range(targets[i].local());
      ranges.emplace_back(begin, end, i);
    }
    std::ranges::sort(ranges);
    std::set<std::size_t> later;
    for (auto range = ranges.begin(); range != ranges.end();) {
      std::set<std::size_t> group;
      std::set<std::uint64_t> bases;  // Waves already order the views of one.
      std::int64_t end = std::get<1>(*range);
      for (; range != ranges.end() && std::get<0>(*range) < end; ++range) {
        end = std::max(end, std::get<1>(*range));
        group.insert(std::get<2>(*range));
        bases.insert(DistAccess::parts(targets[std::get<2>(*range)]).base);
      }
      if (bases.size() > 1) later.insert(std::next(group.begin()), group.end());
    }
    return later;
  }

  std::vector<std::pair<DenseTensor, DenseTensor>> writes_;
};

DistTensor copy_shards(std::string_view op, const DistTensor& x, Device device,
                       MemoryLayout order) {
  const detail::TraceScope span(op);
  detail::check_readable(op, x);
  DistTensor result = detail::allocate(op, DistAccess::layout(x), x.dtype(), device, order);
  if (x.has_local()) detail::copy_disjoint(result.local(), x.local());
  detail::share_shard_lod(result, x);
  return detail::with_gradient(op, detail::recorded(op, std::move(result), x), x);
}

}  // namespace

DistTensor detail::replicated(const DenseTensor& unsharded, const ProcessMesh& mesh) {
  DistParts parts{DistAttr(Distribution{mesh, unsharded.shape()}),
                  Geometry::dense(unsharded.shape(), unsharded.memory_layout()),
                  ShardStrides::unknown(unsharded.ndim()),
                  (unsharded.requires_grad() ? unsharded.detach() : unsharded).as_read_only(),
                  unsharded.device()};
  settle_shard(parts);
  return with_gradient("an array", recorded("an array", DistTensor(std::move(parts)), unsharded),
                       unsharded);
}

void detail::fill_shard(const DistTensor& x, const Scalar& element) {
  if (!x.has_local()) return;
  const Distribution& layout = DistAccess::layout(x);
  const bool takes_value = layout.partial.index_at(layout.mesh, layout.mesh.position()) == 0;
  fill_(x.local(), takes_value ? element : identity_of(layout.reduce, x.dtype()));
}

DistTensor copy_(const DistTensor& target, const DistTensor& source) {
  if (detail::is_recorded(target) || detail::is_recorded(source)) {
    return detail::run_op(detail::kCopyOp, target, source);
  }
  detail::run_moves("copy_", target.context(), {assignment("copy_", target, source)});
  return target;
}

DistTensor copy_(const DistTensor& target, const DenseTensor& source) {
  if (target.mesh().position() >= 0) detail::check_has_storage("copy_", source);
  return copy_(target, detail::replicated(source, target.mesh()));
}

void copy_many_(const std::vector<DistTensor>& targets, const std::vector<DistTensor>& sources) {
  if (detail::record_copies(targets, sources)) return;
  std::vector<detail::Move> moves = assignments("copy_many_", targets, sources);
  if (moves.empty()) return;
  const AliasedTargets aliased(moves, targets);
  detail::run_moves("copy_many_", targets.front().context(), moves);
  aliased.write();
}

CopyHandle copy_many_async_(const std::vector<DistTensor>& targets,
                            const std::vector<DistTensor>& sources) {
  constexpr std::string_view kOp = "copy_many_async_";
  if (detail::record_copies(targets, sources)) return {};
  std::vector<detail::Move> moves = assignments(kOp, targets, sources);
  if (moves.empty()) return {};
  const AliasedTargets aliased(moves, targets);
  CopyHandle handle = detail::start_moves(kOp, targets.front().context(), moves);
  if (aliased.any()) {
    handle.wait();
    aliased.write();
  }
  return handle;
}

DistTensor fill_(const DistTensor& target, const Scalar& value) {
  if (detail::is_recorded(target)) return detail::run_op(detail::kFillOp, target, value);
  detail::check_writable("fill_", target);
  const Scalar element = detail::checked_cast("fill_", value, target.dtype());
  detail::fill_shard(target, element);
  detail::record_write("fill_", target, value);
  return target;
}

DistTensor clone(const DistTensor& x) {
  return copy_shards("clone", x, x.device(), x.memory_layout());
}

DistTensor contiguous(const DistTensor& x, MemoryLayout layout) {
  detail::Geometry model = DistAccess::parts(x).model;
  if (!model.is_contiguous(layout)) return copy_shards("contiguous", x, x.device(), layout);
  model.layout = x.ndim() < 3 ? MemoryLayout::nchw : layout;
  if (!x.is_contiguous(layout)) {
    return detail::as_snapshot(copy_shards("contiguous", x, x.device(), layout), x, model);
  }
  DistTensor result = x;
  DistAccess::parts(result).model = model;
  DistAccess::parts(result).local = detail::retagged(DistAccess::parts(x).local, layout);
  return result;
}

DistTensor to(const DistTensor& x, DType dtype) {
  if (dtype == x.dtype()) return x;
  return detail::moved_to("to", x, DistAccess::layout(x).reduced(), dtype);
}

DistTensor to(const DistTensor& x, DeviceType type) {
  if (type == x.device().type) return x;
  return copy_shards("to", x, x.context().state().own_device(type), x.memory_layout());
}

}  // namespace stridemesh
