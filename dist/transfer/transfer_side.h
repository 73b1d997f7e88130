#pragma once

#include <initializer_list>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include <stridemesh/dist/tensor/dist_tensor.h>

namespace stridemesh {

/// A rank's own tensor as one box of a named global tensor. Blocks may overlap, repeat on several
/// ranks, or be missing on a rank.
struct Block {
  /// Any tensor or view. If it has fewer dims than `shape`, the box is one index wide in the first
  /// ones.
  DenseTensor local;
  /// The `name` and `shape` of the global tensor.
  std::string name;
  Dims shape;
  /// The global index of the box's first element.
  Dims offset;
};

namespace detail {

/// One block or shard of a TransferSide.
struct TransferEntry {
  std::string name;
  DenseTensor local;
  Dims shape;
  Dims offset{};
  std::shared_ptr<const DistAttr> attr{};  ///< Null for a block.
  // These three come from a DistTensor.
  std::shared_ptr<History> history{};
  std::uint64_t view = 0;
  std::shared_ptr<const DistTensor> snapshot{};  ///< Set if it goes stale when its base is written.
  const char* why_not_writable = nullptr;
  DeviceType absent_device =
      DeviceType::cpu;  ///< Where the other shards are, if `local` has no storage.
};

}  // namespace detail

/// The targets, or the sources, that one rank brings to a Transfer. Transfer checks them.
class TransferSide {
 public:
  TransferSide() = default;
  /// Converts from nothing, from DistTensors by name, or from blocks. It shares their memory.
  TransferSide(std::nullopt_t /*none*/) {}
  TransferSide(const std::map<std::string, DistTensor>& tensors);
  TransferSide(std::initializer_list<std::pair<const std::string, DistTensor>> tensors)
      : TransferSide(std::map(tensors)) {}
  TransferSide(const std::vector<Block>& blocks);
  TransferSide(std::initializer_list<Block> blocks) : TransferSide(std::vector(blocks)) {}

  /// Adds a box that this rank has or wants.
  void add(Block block);
  /// Every rank of the tensor's mesh must add it under the same name. Other ranks need not.
  void add(std::string name, const DistTensor& tensor);
  /// The same for a shard with any strides, which spares the exchange of from_local().
  void add(std::string name, const DistAttr& attr, const DenseTensor& shard);

  /// @private
  const std::vector<detail::TransferEntry>& entries() const { return entries_; }
  /// @private
  void add_entry(detail::TransferEntry entry) { entries_.push_back(std::move(entry)); }

 private:
  std::vector<detail::TransferEntry> entries_;
  // A model has few layouts and many tensors, which share them.
  std::unordered_multimap<std::size_t, std::shared_ptr<const DistAttr>> attrs_;
};

}  // namespace stridemesh
