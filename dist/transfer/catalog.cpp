#include <algorithm>
#include <map>

#include <stridemesh/dist/execute/context_state.h>
#include <stridemesh/dist/layout/layout_spec.h>
#include <stridemesh/dist/sync/control.h>
#include <stridemesh/dist/tensor/dist_access.h>
#include <stridemesh/dist/transfer/catalog.h>
#include <stridemesh/dist/transfer/record.h>

namespace stridemesh::detail {

int Version::index_on(int rank) const {
  for (const Holder& holder : holders) {
    if (std::ranges::binary_search(holder.group->ranks, rank)) return holder.index;
  }
  return -1;
}

std::vector<Holder> all_holders(const NamedTensor::Holders& side) {
  std::vector<Holder> holders = side.blocks;
  for (const Version& version : side.versions) {
    holders.insert(holders.end(), version.holders.begin(), version.holders.end());
  }
  return holders;
}

std::optional<std::string_view> common_tie(std::span<const Holder> holders, Side side) {
  std::optional<std::string_view> name;
  for (const Holder& holder : holders) {
    if (holder.entry->is_empty) continue;
    if (holder.entry->tied_to < 0) return std::nullopt;
    const std::string_view own = holder.group->entries[side][holder.entry->tied_to].name;
    if (name.value_or(own) != own) return std::nullopt;
    name = own;
  }
  return name;
}

Catalog::Catalog(std::string_view op, const Context& context, const std::string& own_manifest)
    : op_(op), context_(context) {
  gather(own_manifest);
  index();
}

Catalog::Catalog(std::string_view op, const Context& context, std::vector<std::string> manifests)
    : op_(op), context_(context) {
  std::unordered_map<std::string_view, ManifestGroup*> by_bytes;
  for (int rank = 0; rank < std::ssize(manifests); ++rank) {
    auto known = by_bytes.find(manifests[rank]);
    if (known == by_bytes.end()) {
      ManifestGroup& group = groups_.emplace_back(ManifestGroup{std::move(manifests[rank]), {}});
      known = by_bytes.emplace(group.bytes, &group).first;
    }
    known->second->ranks.push_back(rank);
    if (rank != context.rank()) continue;
    known->second->is_own = true;
    own_ = known->second;
  }
  index();
}

void Catalog::index() {
  for (ManifestGroup& group : groups_) {
    group.entries = read_manifest(group.bytes);
    for (const Side side : {kTarget, kSource}) {
      const std::vector<ManifestEntry>& entries = group.entries[side];
      for (int i = 0; i < std::ssize(entries); ++i) add({&group, &entries[i], i}, side);
    }
  }
  for (const NamedTensor& tensor : tensors_) {
    for (const Side side : {kSource, kTarget}) {
      for (const Version& version : tensor.sides[side].versions) {
        check_complete(tensor, version, side);
      }
    }
  }
}

void Catalog::gather(const std::string& own_manifest) {
  Communicator& comm = context_.state().comm();
  const std::vector<std::string> digests = all_gather_bytes(
      comm, op_, concat(std::hash<std::string>()(own_manifest), " ", own_manifest.size()));
  std::map<std::string_view, ManifestGroup*> by_digest;
  for (int rank = 0; rank < comm.size(); ++rank) {
    ManifestGroup*& group = by_digest[digests[rank]];
    if (group == nullptr) group = &groups_.emplace_back();
    group->ranks.push_back(rank);
    if (rank != comm.rank()) continue;
    group->is_own = true;
    own_ = group;
  }
  const bool speaks = groups_.size() > 1 && own_->ranks.front() == comm.rank();
  std::vector<std::string> manifests =
      all_gather_bytes(comm, op_, speaks ? own_manifest : std::string_view());
  for (ManifestGroup& group : groups_) {
    group.bytes = std::move(manifests[group.ranks.front()]);
    if (group.is_own) group.bytes = own_manifest;
  }
}

const Distribution& Catalog::layout_of(std::string_view text) {
  if (const auto known = layouts_.find(text); known != layouts_.end()) return known->second;
  const LayoutSpec spec = LayoutSpec::parse(text);
  const DistAttr attr = spec.bind(ProcessMesh(context_, spec.mesh_shape(), {}, spec.ranks()));
  return layouts_.emplace(text, DistAccess::layout(attr)).first->second;
}

void Catalog::add(const Holder& holder, Side side) {
  const ManifestEntry& entry = *holder.entry;
  const int rank = holder.group->ranks.front();
  const Distribution* const layout = entry.layout.empty() ? nullptr : &layout_of(entry.layout);
  const Dims shape =
      layout != nullptr ? layout->shape : Dims(std::span(entry.shape.data(), entry.shape.size()));
  RecordReader::require(entry.memory.minor_dim < shape.ndim(), "a dim out of range");
  const auto is_on_mesh = [&](int holding) { return layout->mesh.contains(holding); };
  RecordReader::require(layout == nullptr || std::ranges::all_of(holder.group->ranks, is_on_mesh),
                        "a shard outside its mesh");
  NamedTensor*& tensor = by_name_[entry.name];
  if (tensor == nullptr)
    tensor = &tensors_.emplace_back(NamedTensor{entry.name, shape, {}, side, rank});
  if (tensor->shape != shape) {
    fail<ValueError>(op_, "'", entry.name, "' has shape ", tensor->shape, " in the ",
                     side_name(tensor->first_side), " of rank ", tensor->first_rank, ", but ",
                     shape, " in the ", side_name(side), " of rank ", rank);
  }

  NamedTensor::Holders& holders = tensor->sides[side];
  if (layout == nullptr) {
    holders.blocks.push_back(holder);
    const Holder& first = holders.blocks.front();
    if (side == kTarget || first.entry->dtype == entry.dtype) return;
    fail<TypeError>(op_, "the source '", entry.name, "' is ", first.entry->dtype, " on rank ",
                    first.group->ranks.front(), ", but ", entry.dtype, " on rank ", rank);
  }
  const auto version = std::ranges::find(holders.versions, layout, &Version::layout);
  if (version == holders.versions.end()) {
    holders.versions.push_back({layout, entry.dtype, entry.memory, entry.has_history, {holder}});
    return;
  }
  if (version->dtype != entry.dtype || version->memory.device != entry.memory.device) {
    fail<TypeError>(op_, "the ", side_name(side), " '", entry.name, "' is ", version->dtype, " on ",
                    version->memory.device, " on rank ", version->holders[0].group->ranks.front(),
                    ", but ", entry.dtype, " on ", entry.memory.device, " on rank ", rank);
  }
  RecordReader::require(version->holders.back().group != holder.group, "a shard twice");
  version->holders.push_back(holder);
  version->has_history = version->has_history && entry.has_history;
  version->memory.is_contiguous = version->memory.is_contiguous && entry.memory.is_contiguous;
  version->memory.minor_dim = std::max(version->memory.minor_dim, entry.memory.minor_dim);
}

void Catalog::check_complete(const NamedTensor& tensor, const Version& version, Side side) const {
  const std::vector<int>& ranks = version.layout->mesh.ranks();
  std::size_t count = 0;
  for (const Holder& holder : version.holders) count += holder.group->ranks.size();
  if (count == ranks.size()) return;
  const int absent =
      *std::ranges::find_if(ranks, [&](int rank) { return version.index_on(rank) < 0; });
  fail<ValueError>(op_, "rank ", version.holders[0].group->ranks.front(), " has the ",
                   side_name(side), " '", tensor.name, "' as ", *version.layout, ", but rank ",
                   absent, " passed no such tensor");
}

}  // namespace stridemesh::detail
