// See Note [Histories] in history.h.

#include <algorithm>
#include <cmath>
#include <complex>
#include <cstdlib>

#include <boost/container_hash/hash.hpp>

#include <stridemesh/dist/execute/context_state.h>
#include <stridemesh/dist/sync/supervisor.h>
#include <stridemesh/dist/tensor/dist_access.h>
#include <stridemesh/dist/tensor/history.h>
#include <stridemesh/dist/tensor/lockstep.h>
#include <stridemesh/transform/blocks.h>
#include <stridemesh/transform/copy.h>

namespace stridemesh::detail {
namespace {

std::uint64_t mixed(std::size_t hash, std::uint64_t value) {
  boost::hash_combine(hash, value);
  return hash;
}

std::uint64_t hash_of_bytes(const void* data, std::size_t size) {
  return std::hash<std::string_view>()({static_cast<const char*>(data), size});
}

History& history_of(const DistTensor& x) { return *DistAccess::parts(x).history; }

/// In O(1), so it is false for some uneven shards of which none is empty.
bool every_rank_holds_some(const Distribution& layout) {
  std::uint64_t sharded_dims = 0;
  for (const Split& split : layout.splits) {
    const int last = split.shard_bounds.parts() - 1;
    if (last == 0) continue;
    if (split.dim == Split::kHeldByOne || split.period > 0 ||
        (sharded_dims >> split.dim & 1) != 0) {
      return false;
    }
    sharded_dims |= std::uint64_t{1} << split.dim;
    const std::int64_t smallest =
        split.shard_bounds.length() - last * split.shard_bounds.largest_part();
    if (smallest <= 0 || smallest * split.unit < std::abs(split.step) ||
        std::abs(split.owner(0) - split.owner(layout.shape[split.dim] - 1)) != last) {
      return false;
    }
  }
  return true;
}

/// The position of a rank that holds the first element.
int first_holder_of(const Distribution& layout) {
  int position = 0;
  for (const Split& split : layout.splits)
    position += split.axes.offset_of(layout.mesh, split.owner(0));
  return position;
}

/// The larger count for each holder.
WriteCounts merged(const WriteCounts& a, const WriteCounts& b) {
  if (!a || !b || a == b) return a ? a : b;
  auto counts = *a;
  for (const auto& [holder, count] : *b) counts[holder] = std::max(counts[holder], count);
  return std::make_shared<decltype(counts)>(std::move(counts));
}

WriteCounts with_one_more(const WriteCounts& before, int holder) {
  using Counts = std::remove_const_t<WriteCounts::element_type>;
  auto counts = before ? std::make_shared<Counts>(*before) : std::make_shared<Counts>();
  ++(*counts)[holder];
  return counts;
}

/// Over the mesh the weights add up to 0, and over only some of the holders they do not.
Residue weight_of_write(const Distribution& layout, std::int64_t own_elements) {
  const ProcessMesh& mesh = layout.mesh;
  int copies = mesh.size();
  for (const Split& split : layout.splits) copies /= split.axes.count(mesh);
  const Residue own(own_elements);
  if (mesh.position() != first_holder_of(layout)) return own;
  return own - Residue(layout.shape.product()) * Residue(copies);
}

}  // namespace

std::shared_ptr<History> new_history() { return std::make_shared<History>(); }

HistoryRef::HistoryRef(const DistTensor& x)
    : history(DistAccess::parts(x).history), view(view_hash(x)), bytes(x.nbytes()) {}

bool keeps_histories(const ProcessMesh& mesh) {
  return mesh.position() >= 0 && mesh.size() > 1 && mesh.context().state().options.fingerprints;
}

std::uint64_t view_hash(const DistTensor& x) {
  const DistParts& parts = DistAccess::parts(x);
  // A polynomial in a large odd number tells views apart, with one multiplication for each term.
  constexpr std::uint64_t kBase = 0x9e3779b97f4a7c15;
  std::uint64_t sizes = static_cast<std::uint64_t>(x.dtype()) + 1;
  std::uint64_t places = parts.copied_view + parts.model.offset;
  for (int d = 0; d < x.ndim(); ++d) {
    sizes = sizes * kBase + parts.model.shape[d];
    places = places * kBase + parts.model.strides[d];
  }
  return mixed(mixed(0, sizes), places);
}

Origin::Origin(std::string_view op, const ProcessMesh& mesh)
    : mesh_(mesh), is_kept_(keeps_histories(mesh)) {
  if (!is_kept_) return;
  op.copy(step_.op.data(), step_.op.size() - 1);
  step_.hash = hash_of_bytes(op.data(), op.size());
}

Origin& Origin::add_hash(std::uint64_t hash) {
  step_.hash = mixed(step_.hash, hash);
  return *this;
}

Origin& Origin::add_turn(const RankSet& rank_set, std::uint64_t turn) {
  step_.turn = turn;
  return add_hash(rank_set.digest()).add_hash(turn);
}

void Origin::add_operand(const History& history, std::uint64_t view, const ProcessMesh& mesh) {
  bool has_same_ranks = true;
  if (mesh != mesh_) {
    RankSet& own = rank_set_of(mesh_);
    RankSet& other = rank_set_of(mesh);
    // A rank outside the operand's mesh knows nothing of its history.
    if (&mesh.context().state().supervisor().rank_sets().union_of(own, other) != &other) return;
    has_same_ranks = &own == &other;
  }
  add_hash(history.last.hash).add_hash(view);
  if (step_.operand_count < step_.operands.size()) {
    step_.operands[step_.operand_count++] = history.last.hash;
  }
  if (history.partial_writes && has_same_ranks)
    partial_writes_ = merged(partial_writes_, history.partial_writes);
  if (!history.balance || !has_same_ranks) return;
  balance_ += Residue(step_.hash) * history.balance;
  partial_write_ = &history.last_partial_write;
}

Origin& Origin::add(const DistTensor& x) {
  if (is_kept_) add_operand(history_of(x), view_hash(x), x.mesh());
  return *this;
}

Origin& Origin::add(const HistoryRef& x, const ProcessMesh& mesh) {
  if (is_kept_ && x.history) add_operand(*x.history, x.view, mesh);
  return *this;
}

// By value, since one rank's 1 may be another's 1.0.
Origin& Origin::add(const Scalar& number) {
  if (!is_kept_) return *this;
  const auto value = number.to<std::complex<double>>();
  if (step_.number_count < step_.numbers.size()) step_.numbers[step_.number_count++] = value.real();
  const bool was_rounded = is_integer(number.dtype()) && std::abs(value.real()) >= 0x1p53;
  return add_hash(was_rounded ? hash_of_bytes(number.data(), sizeof(std::int64_t))
                              : hash_of_bytes(&value, sizeof value));
}

// In row-major order, since ranks may hold equal arrays with different strides.
Origin& Origin::add(const DenseTensor& array) {
  constexpr std::int64_t kBlockBytes = 1 << 18;
  if (!is_kept_ || !array.has_storage() || !array.device().is_cpu()) return *this;
  for_each_block(array, kBlockBytes / element_size(array.dtype()), 1, [&](const DenseTensor& part) {
    const DenseTensor block = contiguous(part);
    add_hash(hash_of_bytes(block.raw_data(), block.nbytes()));
  });
  return *this;
}

void Origin::record(History& history, std::uint64_t hash, Residue balance) const {
  history.last = step_;
  history.last.hash = hash;
  history.balance = balance;
  history.partial_writes = partial_writes_;
  if (partial_write_ != nullptr) history.last_partial_write = *partial_write_;
  mesh_.context().state().steps().add(history.last);
}

void Origin::record_result(const DistTensor& result) const {
  if (is_kept_) record(history_of(result), mixed(step_.hash, view_hash(result)), balance_);
}

void Origin::record_write(const DistTensor& target) const {
  write(history_of(target), view_hash(target), target.nbytes(), DistAccess::layout(target),
        target.has_local() ? target.local().numel() : 0, step_.turn != 0);
}

void Origin::record_write(const HistoryRef& target, const Distribution& layout,
                          std::int64_t own_elements, bool by_all) const {
  if (!target.history) return;
  write(*target.history, target.view, target.bytes, layout, own_elements, by_all);
}

void Origin::write(History& history, std::uint64_t view, std::int64_t bytes,
                   const Distribution& layout, std::int64_t own_elements, bool by_all) const {
  ++history.writes;
  if (!is_kept_ || bytes == 0) return;
  const std::uint64_t hash = mixed(step_.hash, view);
  if (!by_all && !every_rank_holds_some(layout)) {
    // The operands' balances stay out: without the ranks that skip this, they would not add up.
    history.balance +=
        Residue(mixed(hash, history.last.hash)) * weight_of_write(layout, own_elements);
    if (own_elements > 0) history.last_partial_write = step_;
    history.partial_writes =
        with_one_more(history.partial_writes, layout.mesh.ranks()[first_holder_of(layout)]);
  } else if (bytes == history.bytes) {
    record(history, hash, balance_);  // Nothing is left of what came before.
  } else {
    Origin edit = *this;
    edit.add_operand(history, view, mesh_);
    edit.record(history, edit.step_.hash, edit.balance_);
  }
}

void record_collective(std::string_view op, const DistTensor& target, std::string_view name,
                       std::span<const int> ranks) {
  const RankSet& rank_set = target.context().state().supervisor().rank_sets().of(ranks);
  Origin(name.empty() ? op : concat(op, " of '", name, "'"), target.mesh())
      .add_turn(rank_set, rank_set.last_turn())
      .record_write(target);
}

void record_failure(std::string_view op, const DistTensor& target, std::string_view cause) {
  Origin(concat(op, ", which threw"), target.mesh())
      .add(target)
      .add_hash(hash_of_bytes(cause.data(), cause.size()))
      .record_write(HistoryRef(target), DistAccess::layout(target), 0, true);
}

}  // namespace stridemesh::detail
