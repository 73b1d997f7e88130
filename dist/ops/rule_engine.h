#pragma once

// The one place that decides where an op runs. An op labels the dims of its tensors, as in
// "mk,kn->mn". The engine picks a Split for each mesh axis, brings the operands to it, and gives
// the layouts of the results. It reads only metadata that is equal on all ranks.

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include <boost/container/small_vector.hpp>

#include <stridemesh/dist/tensor/dist_access.h>
#include <stridemesh/kernels/dim_rule.h>

namespace stridemesh::detail {

template <class T>
using PerOperand = boost::container::small_vector<T, 3>;

/// Labels are numbers below 64, one for each dim.
struct Labelled {
  const DistTensor* tensor;
  Dims labels;
};

struct RuleOptions {
  /// A bit for each label that the kernel must see all of.
  std::uint64_t unsharded = 0;
  /// Joins the results of ranks that share out a label which the result lacks.
  ReduceOp reduce = ReduceOp::sum;
  /// The op commutes with the reduction that shared_partial() found, so the result stays Partial.
  bool keeps_partial = false;
  /// A bit for each label that the largest result lacks, and that result's number of elements.
  std::uint64_t contracted = 0;
  std::int64_t result_size = 0;
};

class Alignment {
 public:
  /// `targets` are given outputs, whose layouts come first. Both lists must outlive it.
  Alignment(std::string_view op, std::span<const Labelled> inputs,
            std::span<const Labelled> targets, const RuleOptions& options);

  /// Whether this rank runs the kernel.
  bool is_present() const { return chosen_.is_present(chosen_.mesh.position()); }

  /// The layout in which an operand is read.
  Distribution operand_layout(const Dims& labels, const Dims& shape) const;
  /// The same for a result. The axes that share out a label which it lacks are Partial.
  Distribution result_layout(const Dims& labels, const Dims& shape) const;

  /// This rank's part of each input. A part that it holds is a view; the rest move in shared
  /// rounds.
  PerOperand<DenseTensor> fetch() const;

 private:
  /// `allowed` has a bit for each label that may be sharded. Returns whether all Splits were taken.
  bool adopt_splits(const Labelled& operand, std::uint64_t allowed, bool may_hold_on_one);
  /// Shards another dim of `operand` along the axes that shard a label which must be unsharded.
  void reassign(const Labelled& operand, std::uint64_t kept, std::uint64_t allowed);
  bool is_free(const Axes& axes) const;
  std::uint64_t unsharded(std::uint64_t labels) const;

  std::string_view op_;
  std::span<const Labelled> inputs_;
  ReduceOp reduce_;
  Distribution chosen_;  // The dim of each Split is a label.
};

/// The reduce op, if all the tensors are Partial in the same way.
std::optional<ReduceOp> shared_partial(std::span<const Labelled> operands);

}  // namespace stridemesh::detail
