#pragma once

#include <optional>
#include <vector>

#include <stridemesh/dist/transfer/catalog.h>
#include <stridemesh/io/dense/file_runs.h>
#include <stridemesh/io/sharded/file_job.h>
#include <stridemesh/io/state_dict.h>

namespace stridemesh::detail {

/// Who holds which tensors of a state: one side of a transfer, whose other end is a file. PerRank
/// entries have their stored names here.
class StateSide {
 public:
  /// Collective. All throw if the ranks' entries do not fit together. `state` must outlive it.
  StateSide(FileJob& job, const StateDict& state, Side side);
  StateSide(const StateSide&) = delete;
  StateSide& operator=(const StateSide&) = delete;

  const Catalog& catalog() const { return *catalog_; }
  const NamedTensor::Holders& holders(const NamedTensor& tensor) const {
    return tensor.sides[side_];
  }
  /// This rank's entries, by Holder::index.
  const std::vector<const TransferEntry*>& own() const { return held_[side_]; }
  /// The tensor to which this one is tied on all that hold it, if there is one.
  const NamedTensor* tie_of(const NamedTensor& tensor) const;

 private:
  Side side_;
  TransferSide renamed_;
  std::array<std::vector<const TransferEntry*>, 2> held_;
  std::optional<Catalog> catalog_;
};

/// Which elements of its tensor an entry has.
TensorPart part_of(const TransferEntry& entry);
/// Those elements, with as many dims as the tensor. It has none where the rank is absent.
DenseTensor values_of(const TransferEntry& entry);

bool is_whole(const Holder& block, const Dims& shape);

}  // namespace stridemesh::detail
