#pragma once

/// @file
/// The ranks of a table's mesh call an indexing op together. All ranks of the context do where the
/// result's shape depends on the data of a DistTensor: for a mask, nonzero(), merge_duplicates()
/// and embedding_sparse_grad().

#include <stridemesh/dist/ops/grads.h>
#include <stridemesh/dist/ops/prepare_data.h>
#include <stridemesh/transform/ops/sparse.h>

namespace stridemesh {

/// Sparse rows on a mesh.
using DistSelectedRows = SelectedRowsOf<DistTensor>;

/// The indices of the elements that are not 0.
/// @return An int64 tensor with a row for each, in ragged shards along dim 0.
/// @communicates Only counts, if `x` is sharded into intervals of dim 0. From any other layout, one
///     byte for each element moves to such a layout first.
///
/// @code
/// assert(sm::nonzero(x > 20).shape() == sm::Dims({3, 2}));
/// @endcode
DistTensor nonzero(const DistTensor& x);

/// distribute() along dim 0, with the shard boundaries of LoD::split(), so that no sequence spans
/// two shards. Each shard has the LoD of its own sequences. No data moves between ranks.
/// @param batch A tensor with a LoD, which is the same on every rank.
/// @param axis The mesh axis that shards it.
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
