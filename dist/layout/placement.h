#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include <stridemesh/kernels/reduce_op.h>

namespace stridemesh {

/// Shards a dim of the tensor along a mesh axis. A later axis on the same dim splits each part
/// again, and its `sizes` then list all the smaller parts.
/// @code
/// const sm::DistTensor ragged = sm::reshard(x, {sm::Shard(1, {5, 1})});
/// assert(ragged.local().size(1) == (ctx.rank() == 0 ? 5 : 1));
/// @endcode
struct Shard {
  /// The tensor's `dim`, with the `sizes` of the parts or the `block` size if either was given.
  std::int64_t dim;
  std::optional<std::vector<std::int64_t>> sizes;
  std::optional<std::int64_t> block;

  /// Parts of ceil(n / ranks), as in PyTorch. The last may be short or empty.
  explicit Shard(std::int64_t tensor_dim) : dim(tensor_dim) {}
  /// Parts of the given sizes, which add up to that of the dim.
  Shard(std::int64_t tensor_dim, std::vector<std::int64_t> part_sizes)
      : dim(tensor_dim), sizes(std::move(part_sizes)) {}
  /// Block-cyclic, as in ScaLAPACK: index i belongs to part (i / block_size) mod parts. Several
  /// axes on one dim all give the same block size, and count as one longer axis.
  static Shard cyclic(std::int64_t tensor_dim, std::int64_t block_size);
  friend bool operator==(const Shard&, const Shard&) = default;
};

/// Every rank along the axis holds the same values.
struct Replicate {
  friend bool operator==(const Replicate&, const Replicate&) = default;
};

/// Each rank along the axis holds a partial value, and the tensor is their reduction.
struct Partial {
  /// How the partial values are combined.
  ReduceOp op;
  /// Partial("avg"): a sum over the number of ranks. It describes the shards given to from_local().
  bool averages = false;

  /// Takes the op, or its name: "sum", "prod", "max", "min" or "avg".
  explicit Partial(ReduceOp reduce = ReduceOp::sum) : op(reduce) {}
  explicit Partial(std::string_view name)
      : op(name == "avg" ? ReduceOp::sum : parse_reduce_op(name)), averages(name == "avg") {}
  /// The name that the constructor takes.
  std::string name() const { return averages ? "avg" : to_string(op); }
  friend bool operator==(const Partial&, const Partial&) = default;
};

/// How a tensor lies along one mesh axis.
using Placement = std::variant<Shard, Replicate, Partial>;

/// One Placement for each mesh axis.
using Placements = std::vector<Placement>;

/// The short form: "S0,R", "S1[3,0,4]" with sizes, "S0b32" with a block size, "P" for a sum,
/// "Pmax".
std::string to_string(const Placement& placement);
std::string to_string(const Placements& placements);
/// Reads placements such as "S0,R".
/// @throws ValueError if the text is malformed.
Placements parse_placements(std::string_view text);

namespace detail {
/// Refuses a block size that is not positive, or that comes with sizes.
void check_block(std::string_view op, const Shard& shard);
}  // namespace detail

}  // namespace stridemesh
