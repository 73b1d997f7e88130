#pragma once

// Advanced indexing on DistTensor. transform/indexing defines the ops for both tensor types.
//
// The ranks of the table's mesh call an op together. Where the result's shape depends on the data
// of a DistTensor (a mask, nonzero, merge_duplicates, embedding_sparse_grad), all ranks of the
// context do.

#include <stridemesh/dist/ops/grads.h>
#include <stridemesh/dist/ops/prepare_data.h>
#include <stridemesh/transform/ops/sparse.h>

namespace stridemesh {

using DistSelectedRows = SelectedRowsOf<DistTensor>;

/// The result has ragged shards along dim 0. Only counts are exchanged if x is sharded into
/// intervals of dim 0; from any other layout, one byte for each element moves to such a one first.
DistTensor nonzero(const DistTensor& x);

/// distribute() along dim 0 and mesh axis `axis`, with shard boundaries between the batch's
/// sequences, from LoD::split. Each local() has the LoD of its own. It does not communicate.
DistTensor distribute_sequences(const DenseTensor& batch, const ProcessMesh& mesh, int axis = 0);

template <>
struct detail::CountedMask<DistTensor> {
  /// Of the mask: on the table's mesh, in shards that are intervals of dim 0.
  Distribution layout;
  Distribution items;
  std::optional<MaskKeys> own;  ///< Of this rank's shard, if it has one.
  std::int64_t first_key;       ///< Where that shard begins in the whole mask.

  std::int64_t count() const { return items.shape[0]; }
};

/// As for DenseTensor, in dense_ops.h.
template <>
struct detail::IndexOps<DistTensor> {
  using T = DistTensor;

  static T operand(std::string_view op, const T& x, const T& value);
  static T operand(std::string_view op, const T& x, const DenseTensor& value);
  static T operand(std::string_view op, const T& x, const Scalar& value);
  static T scaled(std::string_view op, const T& values, const Scalar& alpha, DType dtype);
  static T stand_in(const SelectedRowsOf<T>& sparse);

  static CountedMask<T> count_mask(std::string_view op, const T& x, const T& mask);
  static CountedMask<T> count_mask(std::string_view op, const T& x, const DenseTensor& mask);
  static Selection<T> resolve(std::string_view op, const T& x,
                              std::span<const AdvancedIndex<T>> entries,
                              const Dims* assigned = nullptr);
  static void check(const Selection<T>& selection);
  static T read(const Selection<T>& selection, Items items = Items::all);
  static void write(const Selection<T>& selection, const T& values, bool accumulate);
  static SelectedRowsOf<T> collect(const Selection<T>& selection, const T& values);
};

}  // namespace stridemesh
