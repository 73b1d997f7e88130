#pragma once

// The manifests of all ranks, by name. It is equal on all of them.

#include <array>
#include <deque>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include <stridemesh/dist/transfer/manifest.h>

namespace stridemesh::detail {

/// Ranks with one manifest, as all of a mesh have where its shards are alike.
struct ManifestGroup {
  std::string bytes;
  std::vector<int> ranks;  ///< Sorted.
  std::array<std::vector<ManifestEntry>, 2> entries{};
  bool is_own = false;
};

/// An entry that some ranks have.
struct Holder {
  const ManifestGroup* group;
  const ManifestEntry* entry;
  int index;  ///< Of the entry, in its side.
};

/// A sharded tensor. A name has several if several meshes hold it.
struct Version {
  const Distribution* layout;
  DType dtype;
  Memory memory;
  bool has_history;
  boost::container::small_vector<Holder, 1> holders;

  /// The index of the entry of `rank`, or -1.
  int index_on(int rank) const;
};

struct NamedTensor {
  struct Holders {
    std::vector<Version> versions;
    std::vector<Holder> blocks;

    bool empty() const { return versions.empty() && blocks.empty(); }
  };

  std::string_view name;
  Dims shape;
  std::array<Holders, 2> sides;  ///< By Side.
  // Who gave the shape.
  Side first_side;
  int first_rank;
};

std::vector<Holder> all_holders(const NamedTensor::Holders& side);
/// The name to which all of `holders` that have elements are tied, if there is one.
std::optional<std::string_view> common_tie(std::span<const Holder> holders, Side side);

class Catalog {
 public:
  /// All ranks call it together. Each distinct manifest travels once. If the manifests do not fit
  /// together, all throw.
  Catalog(std::string_view op, const Context& context, const std::string& own_manifest);
  /// For a made-up job, from each rank's manifest. It does not communicate.
  Catalog(std::string_view op, const Context& context, std::vector<std::string> manifests);

  /// In the order in which the ranks first list them.
  const std::deque<NamedTensor>& tensors() const { return tensors_; }
  const NamedTensor& find(std::string_view name) const { return *by_name_.at(name); }
  const std::vector<ManifestEntry>& own_entries(Side side) const { return own_->entries[side]; }

 private:
  void gather(const std::string& own_manifest);
  void index();
  void add(const Holder& holder, Side side);
  const Distribution& layout_of(std::string_view text);
  void check_complete(const NamedTensor& tensor, const Version& version, Side side) const;

  std::string_view op_;
  const Context& context_;
  std::deque<ManifestGroup> groups_;
  const ManifestGroup* own_ = nullptr;
  std::unordered_map<std::string_view, Distribution> layouts_;
  std::deque<NamedTensor> tensors_;
  std::unordered_map<std::string_view, NamedTensor*> by_name_;
};

}  // namespace stridemesh::detail
