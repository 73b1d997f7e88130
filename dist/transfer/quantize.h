#pragma once

/// @file
/// Narrow copies of sharded weights. The FP8 formats store float8_e4m3fn, which times a float32
/// scale gives the weight. The last two dims are a matrix, and each index of the dims before them
/// has scales of its own.

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include <stridemesh/dist/execute/context.h>
#include <stridemesh/dist/transfer/transfer_side.h>

namespace stridemesh {

// The FP8 formats store float8_e4m3fn, which times a float32 scale gives the weight. The last two
// dims are a matrix, and each index of the dims before them has scales of its own.

/// One scale for the matrix, in `NAME_scale` of shape (...).
struct TensorFP8 {
  friend bool operator==(const TensorFP8&, const TensorFP8&) = default;
};

/// One scale for each row, in `NAME_scale` of shape (..., rows, 1).
struct ChannelFP8 {
  friend bool operator==(const ChannelFP8&, const ChannelFP8&) = default;
};

/// One scale for each block, in `NAME_scale_inv`. The last blocks of a dim may be smaller.
struct BlockFP8 {
  /// Square blocks, or blocks of any shape.
  explicit BlockFP8(std::int64_t size = 128) : BlockFP8(size, size) {}
  BlockFP8(std::int64_t block_rows, std::int64_t block_columns);
  friend bool operator==(const BlockFP8&, const BlockFP8&) = default;

  /// The `rows` and `columns` of a block.
  std::int64_t rows;
  std::int64_t columns;
};

/// How a weight is stored. A dtype is a plain cast of float16, bfloat16, float32 and float64, and
/// leaves other tensors as they are.
using QuantizeFormat = std::variant<DType, TensorFP8, ChannelFP8, BlockFP8>;
/// The format's name, for messages.
std::string to_string(const QuantizeFormat& format);

/// Glob patterns of names, with their formats. The first that matches a name applies to it.
using QuantizeRules = std::vector<std::pair<std::string, QuantizeFormat>>;

/// quantize() that is planned once and run many times. It keeps its sources alive.
/// @code
/// sm::Quantizer quantizer(ctx, {{"w", x}}, {{"w", sm::ChannelFP8()}});
/// const std::vector<sm::DenseTensor> buffers = quantizer.allocate();
/// quantizer.run(buffers);
/// assert(quantizer.outputs()[1].name == "w_scale");
/// @endcode
class Quantizer {
 public:
  /// A tensor that run() writes on this rank. A weight has its source's layout, with Partial axes
  /// replicated. Its scale is a block that covers the weight's shard, and ranks' blocks may
  /// overlap.
  struct Output {
    /// The `name`, `dtype` and `device` of the output.
    std::string name;
    DType dtype;
    Device device;
    /// The shape of its buffer.
    Dims local_shape;
    /// The shape of the global tensor.
    Dims shape;
    /// Where a block lies in the global tensor.
    Dims offset;
    /// The layout of a shard.
    std::optional<DistAttr> attr;
    /// The index of its source, in the order in which they were added.
    std::size_t source;
  };

  /// Plans. All ranks of the context call it with the same rules, each with the sources that it
  /// has. All throw if a pattern applies to no name on any rank, if a tensor does not suit its
  /// format, or if a source has the name of a new scale. Errors and traces call it `name`.
  Quantizer(const Context& context, const TransferSide& sources, const QuantizeRules& rules,
            const std::string& name = "Quantizer");

  /// Whether outputs stand in for the sources of this name. It is equal on all ranks.
  bool replaces(const std::string& name) const;
  /// What run() writes, in the order of the sources, with each scale after its weight.
  const std::vector<Output>& outputs() const;

  /// A new buffer for each output. Casts of tied sources share one.
  std::vector<DenseTensor> allocate() const;
  /// Adds the outputs to a side of a Transfer, as they lie in `buffers`.
  void add_outputs(TransferSide& side, const std::vector<DenseTensor>& buffers) const;

  /// Fills the buffers, which may have any strides, from the sources' current values. All ranks
  /// call it. Each first calls `check`, which must not communicate. If that throws on any rank, or
  /// a buffer does not fit its output, all throw and nothing is written.
  void run(const std::vector<DenseTensor>& buffers, const std::function<void()>& check = nullptr);

  /// The bytes of maxima that this rank sends in each run.
  std::int64_t bytes_sent() const;

 private:
  class State;
  std::shared_ptr<State> state_;
};

/// Quantizes the tensors whose names match a rule.
/// @return The tensors with those replaced, and the new scales.
/// @aliases The other tensors are not copied.
/// @throws ValueError if a pattern applies to no name.
std::map<std::string, DenseTensor> quantize(const std::map<std::string, DenseTensor>& tensors,
                                            const QuantizeRules& rules);

/// The same for sharded tensors, to the bits that the gathered ones would give. A scale is
/// replicated on its weight's mesh.
/// @communicates All ranks of the context call it. They exchange scales and the maxima of blocks
///     that they share, and no weights but to reduce Partial ones.
///
/// @code
/// const auto narrow = sm::quantize(sm::DistTensorMap{{"w", x}}, {{"w", sm::BlockFP8(2)}});
/// assert(narrow.at("w_scale_inv").shape() == sm::Dims({2, 3}));
/// @endcode
std::map<std::string, DistTensor> quantize(const std::map<std::string, DistTensor>& tensors,
                                           const QuantizeRules& rules);

}  // namespace stridemesh
