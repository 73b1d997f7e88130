#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include <boost/container/static_vector.hpp>

#include <stridemesh/dense/geometry.h>
#include <stridemesh/dense/index.h>
#include <stridemesh/dist/layout/dist_attr.h>

namespace stridemesh::detail {

struct Diagonal;

/// What every rank knows about the strides of every shard, so that all decide alike whether a view
/// exists. Shards differ in extent, so a stride is kept as a known factor times a named unknown,
/// and two dims merge on all ranks when one's stride is spelled like the other's span.
///
/// Edits that take a Distribution expect it as it is after the view.
class ShardStrides {
 public:
  /// Every shard is one block in the given order.
  static ShardStrides dense(const Distribution& layout, MemoryLayout order);
  /// Nothing is known.
  static ShardStrides unknown(int ndim);
  /// What these shards have in common. None is empty.
  static ShardStrides common_to(const Distribution& layout, std::span<const Geometry> shards);

  /// `old_grain` is Distribution::grain before the view.
  void slice_dim(const Distribution& layout, int dim, std::int64_t old_length,
                 std::int64_t old_grain, const Progression& indices);
  void select_index(int dim, std::int64_t index, std::int64_t old_grain);
  void insert_repeated_dim(int dim);
  void permute_dims(const Dims& order);
  void take_diagonal(const Distribution& layout, const Diagonal& line);
  void unfold_dim(const Distribution& layout, int dim, std::int64_t step);
  /// False, with nothing changed, if some shard may have no such view.
  bool try_view(const Dims& old_shape, const Distribution& layout);
  /// Turns each element into a last dim of `factor` smaller ones.
  void split_elements(std::int64_t factor);
  /// Undoes split_elements, unless some shard's strides or offset may not allow it.
  bool try_join_elements(const Dims& old_shape);
  /// Takes the offsets from these shards.
  void set_offsets(std::span<const Geometry> shards);
  /// For shards that may each have moved in memory, by a multiple of `elements`.
  void blur_offset(std::int64_t elements = 1) { offset_uncertainty_ |= elements; }

  bool is_contiguous(const Dims& shape, MemoryLayout order) const;
  bool repeats(int dim) const { return dims_[dim].stride.factor == 0; }
  bool merges(int outer, int inner) const { return dims_[outer].stride == dims_[inner].span; }
  bool has_unit_stride(int dim) const { return dims_[dim].stride == Term{1}; }

 private:
  struct Term {
    std::int64_t factor = 0;
    std::uint32_t unknown = 0;  // 0 stands for the number 1.

    Term operator*(std::int64_t scale) const { return {factor * scale, unknown}; }
    bool operator==(const Term& other) const {
      return factor == other.factor && (factor == 0 || unknown == other.unknown);
    }
  };
  struct Dim {
    Term stride;
    Term span;  // The stride times the shard's extent.
  };

  Term multiple_of(std::int64_t factor) { return {factor, ++last_unknown_}; }
  Dim dim_with(Term stride, const Distribution& layout, int dim, bool exact = false);
  /// Moves the offset by `count` strides, give or take a multiple of `grain` that differs by rank.
  void advance(Term stride, std::int64_t count, std::int64_t grain);

  boost::container::static_vector<Dim, kMaxDims> dims_;
  std::uint32_t last_unknown_ = 0;
  // Offsets equal offset_ modulo the lowest set bit of offset_uncertainty_; exactly, if it is 0.
  std::int64_t offset_ = 0;
  std::int64_t offset_uncertainty_ = 0;
};

}  // namespace stridemesh::detail
