#include <set>
#include <unordered_map>

#include <stridemesh/dist/execute/context_state.h>
#include <stridemesh/dist/layout/layout_spec.h>
#include <stridemesh/dist/tensor/dist_access.h>
#include <stridemesh/dist/transfer/manifest.h>
#include <stridemesh/dist/transfer/record.h>

namespace stridemesh::detail {
namespace {

/// The shape of a block's box.
Dims extent_of(const TransferEntry& block) {
  Dims extent = block.local.shape();
  extent.insert(extent.begin(), block.shape.size() - extent.size(), 1);
  return extent;
}

class EntryCheck {
 public:
  EntryCheck(std::string_view op, const Context& context, Side side)
      : op_(op), context_(context), side_(side) {}

  /// Returns false for a tensor on other ranks.
  bool is_held(const TransferEntry& entry) {
    if (entry.attr && entry.attr->mesh().context() != context_) {
      refuse(entry, "belongs to another context");
    }
    if (entry.attr && entry.attr->mesh().position() < 0) return false;
    if (entry.name.size() > kLongestTensorName) {
      fail<ValueError>(op_, "the name '", entry.name.substr(0, 40), "...' is longer than ",
                       kLongestTensorName, " bytes");
    }
    entry.attr ? check_shard(entry) : check_block(entry);
    if (side_ == kTarget && entry.why_not_writable != nullptr)
      refuse(entry, entry.why_not_writable);
    const Device device = entry.local.device();
    if (entry.snapshot) check_readable(op_, *entry.snapshot);
    const bool is_present = !entry.attr || entry.attr->is_present(context_.rank());
    if (is_present && entry.local.numel() > 0 && !entry.local.has_storage()) {
      refuse(entry, "has no storage");
    }
    if (!device.is_cpu() && device != context_.state().own_device(device.type)) {
      refuse(entry, "is on ", device, ", but the rank's device is ",
             context_.state().own_device(device.type));
    }
    return true;
  }

 private:
  template <class... Parts>
  [[noreturn]] void refuse(const TransferEntry& entry, const Parts&... cause) const {
    fail<ValueError>(op_, "the ", side_name(side_), " '", entry.name, "' of rank ", context_.rank(),
                     " ", cause...);
  }

  void check_shard(const TransferEntry& entry) {
    if (!names_.insert(entry.name).second) refuse(entry, "is given twice");
    const Distribution& layout = DistAccess::layout(*entry.attr);
    if (!layout.partial.empty()) check_reducible(op_, layout.reduce, entry.local.dtype());
    const int position = layout.mesh.position();
    if (layout.is_present(position) && entry.local.shape() != layout.local_shape(position)) {
      refuse(entry, "has a shard of shape ", entry.local.shape(), ", but ", layout, " gives it ",
             layout.local_shape(position));
    }
  }

  void check_block(const TransferEntry& entry) const {
    check_shape(concat(op_, ", '", entry.name, "'"), entry.shape,
                element_size(entry.local.dtype()));
    if (entry.offset.size() != entry.shape.size() || entry.local.ndim() > entry.shape.ndim()) {
      refuse(entry, "has the global shape ", entry.shape, ", which does not go with the offset ",
             entry.offset, " and a box of shape ", entry.local.shape());
    }
    const Dims extent = extent_of(entry);
    for (int d = 0; d < extent.ndim(); ++d) {
      if (entry.offset[d] >= 0 && entry.offset[d] <= entry.shape[d] - extent[d]) continue;
      refuse(entry, "is a box of shape ", extent, " at offset ", entry.offset,
             ", which leaves the global shape ", entry.shape, " on dim ", d);
    }
  }

  std::string_view op_;
  const Context& context_;
  Side side_;
  std::set<std::string_view> names_;
};

bool has_elements(const TransferEntry& entry) {
  return entry.local.has_storage() && entry.local.numel() > 0;
}

/// ManifestEntry::tied_to for each entry.
std::vector<int> find_ties(const std::vector<const TransferEntry*>& entries, Side side) {
  const auto count = static_cast<int>(entries.size());
  std::vector<int> ties(count, -1);
  std::unordered_map<std::string, int> seen;
  for (int k = 0; k < count; ++k) {
    const int index = side == kSource ? k : count - 1 - k;
    const TransferEntry& entry = *entries[index];
    if (!has_elements(entry)) continue;
    RecordWriter key;
    key.number(address_range(entry.local).begin);
    key.number(entry.local.dtype());
    key.number(entry.local.device().type);
    key.dims(entry.local.shape());
    key.dims(entry.local.strides());
    if (side == kSource) {
      key.number(reinterpret_cast<std::intptr_t>(entry.attr.get()));
      key.dims(entry.shape);
      key.dims(entry.offset);
    }
    const auto [first, is_new] = seen.try_emplace(key.bytes(), index);
    if (!is_new) ties[index] = first->second;
  }
  return ties;
}

Memory memory_of(const TransferEntry& entry) {
  const int leading = entry.shape.ndim() - entry.local.ndim();
  const int minor = has_elements(entry) ? minor_dim_of(DenseAccess::geometry(entry.local)) : -1;
  return {entry.local.has_storage() ? entry.local.device().type : entry.absent_device,
          entry.local.is_contiguous(), minor < 0 ? -1 : minor + leading};
}

void read_box(RecordReader& in, ManifestEntry& entry) {
  const Dims shape = in.shape();
  const Dims offset = in.dims();
  const Dims extent = in.shape();
  RecordReader::require(offset.size() == shape.size() && extent.size() == shape.size(),
                        "a box with other dims than its tensor");
  entry.shape.assign(shape.begin(), shape.end());
  for (int d = 0; d < shape.ndim(); ++d) {
    RecordReader::require(offset[d] >= 0 && offset[d] <= shape[d] - extent[d],
                          "a box outside its tensor");
    entry.box.push_back({offset[d], offset[d] + extent[d]});
  }
  RecordReader::require(entry.is_empty == (extent.product() == 0), "a box that is wrongly empty");
}

}  // namespace

HistoryRef history_of(const TransferEntry& entry, bool written_in_part) {
  const std::int64_t bytes = entry.shape.product() * element_size(entry.local.dtype());
  HistoryRef ref;
  ref.history = entry.history;
  ref.view = entry.view;
  ref.bytes = written_in_part ? std::min<std::int64_t>(bytes, 1) : bytes;
  return ref;
}

std::string_view side_name(Side side) { return side == kSource ? "source" : "target"; }

std::string write_manifest(std::string_view op, const Context& context,
                           const std::array<const TransferSide*, 2>& sides,
                           std::array<std::vector<const TransferEntry*>, 2>& held) {
  RecordWriter out;
  for (const Side side : {kSource, kTarget}) {
    EntryCheck check(op, context, side);
    for (const TransferEntry& entry : sides[side]->entries()) {
      if (check.is_held(entry)) held[side].push_back(&entry);
    }
    const std::vector<int> ties = find_ties(held[side], side);
    std::unordered_map<const DistAttr*, std::size_t> layouts{{nullptr, 0}};
    out.number(held[side].size());
    for (std::size_t i = 0; i < held[side].size(); ++i) {
      const TransferEntry& entry = *held[side][i];
      const Memory memory = memory_of(entry);
      out.text(entry.name);
      out.number(entry.local.dtype());
      out.number(memory.device);
      out.number(memory.is_contiguous);
      out.number(memory.minor_dim + 1);
      out.number(entry.history != nullptr);
      out.number(!has_elements(entry));
      out.number(ties[i] + 1);
      // A layout's text follows its first use.
      const auto [layout, is_new] = layouts.try_emplace(entry.attr.get(), layouts.size());
      out.number(layout->second);
      if (is_new) out.text(to_string(LayoutSpec(*entry.attr)));
      if (entry.attr) continue;
      for (const Dims& dims : {entry.shape, entry.offset, extent_of(entry)}) out.dims(dims);
    }
    if (held[side].size() > kMostManifestEntries || out.bytes().size() > kMostManifestBytes) {
      fail<ValueError>(op, "rank ", context.rank(), " has ", held[side].size(), " ",
                       side_name(side), "s in a manifest of ", out.bytes().size(),
                       " bytes; the limits are ", kMostManifestEntries, " and ",
                       kMostManifestBytes);
    }
  }
  return out.bytes();
}

std::array<std::vector<ManifestEntry>, 2> read_manifest(std::string_view bytes) {
  constexpr std::size_t kShortestEntry = 9;
  RecordReader::require(bytes.size() <= kMostManifestBytes, "too many bytes");
  RecordReader in(bytes);
  std::array<std::vector<ManifestEntry>, 2> sides;
  for (std::vector<ManifestEntry>& entries : sides) {
    std::vector<std::string_view> layouts{""};
    entries.resize(in.number_up_to(std::min(kMostManifestEntries, bytes.size() / kShortestEntry)));
    for (ManifestEntry& entry : entries) {
      entry.name = in.text(kLongestTensorName);
      entry.dtype = in.dtype();
      entry.memory = {in.number_up_to(DeviceType::custom), in.number<bool>(),
                      in.number_up_to(kMaxDims) - 1};
      entry.has_history = in.number<bool>();
      entry.is_empty = in.number<bool>();
      entry.tied_to = in.number_up_to(static_cast<int>(entries.size())) - 1;
      const std::size_t layout = in.number_up_to(layouts.size());
      if (layout == layouts.size()) layouts.push_back(in.text());
      entry.layout = layouts[layout];
      RecordReader::require(entry.layout.empty() == (layout == 0), "an empty layout");
      if (layout == 0) read_box(in, entry);
    }
  }
  RecordReader::require(in.has_ended(), "bytes after its end");
  return sides;
}

}  // namespace stridemesh::detail
