#include <algorithm>
#include <map>

#include <stridemesh/dense/trace.h>
#include <stridemesh/dist/context_state.h>
#include <stridemesh/dist/dist_access.h>
#include <stridemesh/dist/history.h>
#include <stridemesh/dist/move/move.h>
#include <stridemesh/dist/ops/copy.h>
#include <stridemesh/dist/ops/views.h>
#include <stridemesh/dist/reshard.h>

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

DistTensor copy_shards(std::string_view op, const DistTensor& x, Device device,
                       MemoryLayout order) {
  const detail::TraceScope span(op);
  detail::check_readable(op, x);
  DistTensor result = detail::allocate(op, DistAccess::layout(x), x.dtype(), device, order);
  if (x.has_local()) detail::copy_disjoint(result.local(), x.local());
  return detail::recorded(op, std::move(result), x);
}

}  // namespace

DistTensor detail::replicated(const DenseTensor& whole, const ProcessMesh& mesh) {
  DistParts parts{DistAttr(Distribution{mesh, whole.shape()}),
                  Geometry::dense(whole.shape(), whole.memory_layout()),
                  ShardStrides::unknown(whole.ndim()), whole.as_read_only(), whole.device()};
  settle_shard(parts);
  return recorded("an array", DistTensor(std::move(parts)), whole);
}

void detail::fill_shard(const DistTensor& x, const Scalar& element) {
  if (!x.has_local()) return;
  const Distribution& layout = DistAccess::layout(x);
  const bool takes_value = layout.partial.index_at(layout.mesh, layout.mesh.position()) == 0;
  fill_(x.local(), takes_value ? element : identity_of(layout.reduce, x.dtype()));
}

DistTensor copy_(const DistTensor& target, const DistTensor& source) {
  detail::run_moves("copy_", target.context(), {assignment("copy_", target, source)});
  return target;
}

DistTensor copy_(const DistTensor& target, const DenseTensor& source) {
  if (target.mesh().position() >= 0) detail::check_has_storage("copy_", source);
  return copy_(target, detail::replicated(source, target.mesh()));
}

void copy_many_(const std::vector<DistTensor>& targets, const std::vector<DistTensor>& sources) {
  const std::vector<detail::Move> moves = assignments("copy_many_", targets, sources);
  if (!moves.empty()) detail::run_moves("copy_many_", targets.front().context(), moves);
}

CopyHandle copy_many_async_(const std::vector<DistTensor>& targets,
                            const std::vector<DistTensor>& sources) {
  constexpr std::string_view kOp = "copy_many_async_";
  const std::vector<detail::Move> moves = assignments(kOp, targets, sources);
  return moves.empty() ? CopyHandle() : detail::start_moves(kOp, targets.front().context(), moves);
}

DistTensor fill_(const DistTensor& target, const Scalar& value) {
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
