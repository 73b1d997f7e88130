#include <algorithm>
#include <map>
#include <unordered_map>

#include <stridemesh/dense/int_math.h>
#include <stridemesh/dense/text.h>
#include <stridemesh/dense/views.h>
#include <stridemesh/dist/ops/views.h>
#include <stridemesh/dist/tensor/dist_access.h>
#include <stridemesh/dist/transfer/transfer.h>
#include <stridemesh/io/sharded/shares.h>

namespace stridemesh::detail {
namespace {

/// Whether the shard at `position` lies in the file in one run, or in long ones.
bool has_long_runs(const Distribution& layout, int position, std::int64_t element_bytes) {
  if (!layout.is_present(position)) return true;
  const Dims local = layout.local_shape(position);
  if (local.product() == 0) return true;
  std::int64_t count = 1;  // Elements in a run.
  for (int d = local.ndim() - 1; d >= 0; --d) {
    if (local[d] == layout.shape[d]) {
      count *= local[d];
      continue;
    }
    const IndexSet held = layout.held(position, d);
    const Range first = held.next_run();
    count *= std::max(first.size(), held.next_run(first.end).size());  // The first may be clipped.
    break;
  }
  return count == local.product() || count * element_bytes >= kLongRunBytes;
}

class ShareMaker {
 public:
  ShareMaker(const FileJob& job, const StateSide& sources, const SavePlan& plan, Shares& shares)
      : job_(job), sources_(sources), plan_(plan), shares_(shares) {}

  void add(std::size_t number) {
    tensor_ = number;
    ++turn_;  // So that small tensors do not all fall to the first replica.
    if (stored().nbytes() == 0) return;
    const NamedTensor::Holders& holders = sources_.catalog().find(stored().name).sides[kSource];
    if (!holders.versions.empty()) {
      return add_version(holders.versions[turn_ % holders.versions.size()]);
    }
    std::vector<int> ranks;
    int own = -1;
    const auto whole = [&](const Holder& block) { return is_whole(block, stored().shape); };
    const bool has_whole = std::ranges::any_of(holders.blocks, whole);
    for (const Holder& block : holders.blocks) {
      if (has_whole && !whole(block)) continue;
      ranks.insert(ranks.end(), block.group->ranks.begin(), block.group->ranks.end());
      if (block.group->is_own) own = block.index;
    }
    std::ranges::sort(ranks);
    ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
    if (!has_whole) return add_pieces(ranks, 1);
    if (own < 0) return;
    add_replica(*sources_.own()[own], std::ranges::find(ranks, job_.rank()) - ranks.begin(),
                std::ssize(ranks));
  }

 private:
  const TensorInfo& stored() const { return plan_.tensors[tensor_]; }

  void add_version(const Version& version) {
    const Distribution& layout = *version.layout;
    const ProcessMesh& mesh = layout.mesh;
    const std::int64_t size = element_size(stored().dtype);
    const auto [is_direct, is_new] = direct_.try_emplace({&layout, size}, !layout.is_pending());
    for (int position = 0; is_new && is_direct->second && position < mesh.size(); ++position) {
      is_direct->second = has_long_runs(layout, position, size);
    }
    if (!is_direct->second) return add_pieces(mesh.ranks(), layout.partial.count(mesh));
    const int entry = version.index_on(job_.rank());
    if (entry < 0) return;
    const Axes replicated = layout.replicated_axes();
    add_replica(*sources_.own()[entry], replicated.index_at(mesh, mesh.position()),
                replicated.count(mesh));
  }

  /// This rank is number `index` of the `count` that have the same elements.
  void add_replica(const TransferEntry& entry, std::int64_t index, std::int64_t count) {
    Share share{tensor_, part_of(entry), values_of(entry)};
    if (share.values.numel() == 0) return;
    const Dims shape = share.values.shape();
    const int dim = static_cast<int>(
        std::ranges::find_if(shape, [](std::int64_t size) { return size > 1; }) - shape.begin());
    const std::int64_t bytes = shape.product() * element_size(stored().dtype);
    const bool divides = dim < shape.ndim() && share.part[dim].is_interval();
    const std::int64_t parts =
        divides ? std::clamp<std::int64_t>(bytes / kLongRunBytes, 1, std::min(count, shape[dim]))
                : 1;
    const std::int64_t own = (index + turn_) % count;
    if (own >= parts) return;
    if (parts > 1) {
      const Range rows{shape[dim] * own / parts, shape[dim] * (own + 1) / parts};
      const std::int64_t first = share.part[dim].bounds().begin;
      share.part[dim] = IndexSet({first + rows.begin, first + rows.end});
      share.values = narrow(share.values, dim, rows.begin, rows.size());
    }
    shares_.own.push_back(std::move(share));
  }

  void add_pieces(const std::vector<int>& ranks, int partial_values) {
    const std::int64_t fair =
        std::max(ceil_div(stored().nbytes(), std::ssize(ranks)), kLongRunBytes);
    // A rank holds a share of every piece that is being reduced.
    const std::int64_t bytes = std::min(fair, job_.block_bytes() / partial_values);
    divide(bounds_of_shape(stored().shape), 0, stored().nbytes(), bytes, ranks);
  }

  /// `box` has `bytes`, and is one index wide before `dim`.
  void divide(Bounds box, std::size_t dim, std::int64_t bytes, std::int64_t most,
              const std::vector<int>& ranks) {
    const auto add_piece = [&](std::int64_t own_bytes) {
      shares_.pieces.push_back({tensor_, ranks[next_writer_++ % ranks.size()], box, own_bytes});
    };
    if (bytes <= most || dim == box.size()) return add_piece(bytes);
    const std::int64_t rows = box[dim].size();
    const std::int64_t row_bytes = bytes / rows;
    const std::int64_t count = row_bytes > most ? rows : ceil_div(rows, ceil_div(most, row_bytes));
    const std::int64_t step = ceil_div(rows, count);
    for (std::int64_t row = 0; row < rows; row += step) {
      box[dim] = {row, std::min(row + step, rows)};
      row_bytes > most ? divide(box, dim + 1, row_bytes, most, ranks)
                       : add_piece(box[dim].size() * row_bytes);
    }
  }

  const FileJob& job_;
  const StateSide& sources_;
  const SavePlan& plan_;
  Shares& shares_;
  std::size_t tensor_ = 0;
  std::int64_t turn_ = 0;
  std::size_t next_writer_ = 0;
  std::map<std::pair<const Distribution*, std::int64_t>, bool> direct_;
};

/// A Transfer reduces all of a Partial source, so it gets only the piece.
void add_piece_of(const TransferEntry& entry, const Bounds& box, std::string name,
                  TransferSide& sources) {
  DistTensor piece =
      from_dense_shards(DistAccess::layout(*entry.attr), entry.local, entry.local.device());
  for (int d = 0; d < piece.ndim(); ++d) piece = narrow(piece, d, box[d].begin, box[d].size());
  sources.add(std::move(name), piece.dist_attr(), DistAccess::parts(piece).local);
}

}  // namespace

std::vector<TensorInfo> tensors_to_save(std::string_view op, const StateSide& sources,
                                        bool stores_ties_once) {
  std::vector<TensorInfo> tensors;
  tensors.reserve(sources.catalog().tensors().size());
  std::unordered_map<const NamedTensor*, std::size_t> places;
  for (const NamedTensor& tensor : sources.catalog().tensors()) {
    const NamedTensor::Holders& holders = tensor.sides[kSource];
    const DType dtype = holders.blocks.empty() ? holders.versions.front().dtype
                                               : holders.blocks.front().entry->dtype;
    for (const Version& version : holders.versions) {
      if (version.dtype == dtype) continue;
      fail<TypeError>(op, "the copies of ", in_quotes(tensor.name), " are ", dtype, " and ",
                      version.dtype);
    }
    const auto tied = places.find(stores_ties_once ? sources.tie_of(tensor) : nullptr);
    if (tied != places.end()) {
      tensors[tied->second].aliases.emplace_back(tensor.name);
      continue;
    }
    if (stores_ties_once) places.emplace(&tensor, tensors.size());
    tensors.push_back({std::string(tensor.name), dtype, tensor.shape});
  }
  return tensors;
}

Shares::Shares(const FileJob& job, const StateSide& sources, const SavePlan& plan) {
  own.reserve(plan.tensors.size());
  ShareMaker maker(job, sources, plan, *this);
  for (std::size_t tensor = 0; tensor < plan.tensors.size(); ++tensor) maker.add(tensor);
}

DenseTensor HostArena::take(DType dtype, const Dims& shape) {
  DenseTensor taken = from_blob(next_, dtype, shape);
  next_ += room_for(taken.nbytes());
  return taken;
}

std::vector<Share> gather_pieces(const FileJob& job, const StateSide& sources, const SavePlan& plan,
                                 std::span<const GatheredPiece> pieces, HostArena& arena) {
  if (pieces.empty()) return {};
  TransferSide from;
  TransferSide to;
  std::vector<Share> shares;
  for (std::size_t k = 0; k < pieces.size(); ++k) {
    const GatheredPiece& piece = pieces[k];
    const TensorInfo& stored = plan.tensors[piece.tensor];
    const NamedTensor::Holders& holders = sources.catalog().find(stored.name).sides[kSource];
    const bool is_partial = !holders.versions.empty() && holders.versions[0].layout->is_pending();
    const std::string name = is_partial ? concat(stored.name, ", piece ", k) : stored.name;
    if (is_partial || k == 0 || pieces[k - 1].tensor != piece.tensor) {
      for (const Holder& holder : all_holders(holders)) {
        if (!holder.group->is_own) continue;
        TransferEntry entry = *sources.own()[holder.index];
        entry.history = nullptr;  // They have been compared.
        is_partial ? add_piece_of(entry, piece.box, name, from) : from.add_entry(std::move(entry));
      }
    }
    if (piece.rank != job.rank()) continue;
    TensorPart part;
    for (const Range& range : piece.box) part.emplace_back(range);
    const Dims shape = shape_of(part);
    Dims origin;
    for (const Range& range : piece.box) origin.push_back(is_partial ? 0 : range.begin);
    shares.push_back({piece.tensor, std::move(part), arena.take(stored.dtype, shape)});
    to.add({shares.back().values, name, is_partial ? shape : stored.shape, origin});
  }
  Transfer(job.context(), to, from, {.name = std::string(job.op())}).run();
  return shares;
}

}  // namespace stridemesh::detail
