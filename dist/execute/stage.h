#pragma once

// One rank's work in one step of a schedule, bound to memory.

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include <stridemesh/dist/execute/box.h>
#include <stridemesh/dist/execute/wire.h>
#include <stridemesh/kernels/reduce_op.h>

namespace stridemesh::detail {

/// A box on its way to or from a peer. Both ends list the flows between them in one order.
struct Flow {
  Box box;
  int peer;
  DType wire;
  /// Both ends have it contiguous in the wire's dtype, so it is one message of any size.
  bool is_unstaged = false;
  /// When it travels, if that is in rounds. See Note [Rounds] in rounds.h.
  Range time{};
  /// If not negative, the receiver adds or folds it, after the flows with a lower number.
  int adds_as = -1;
  /// If not negative, it is a partial value for that fold.
  int fold = -1;

  std::int64_t bytes() const { return box.size() * element_size(wire); }
};

/// Times for `bytes` that go between two ranks while no rank moves more than `total` bytes, in at
/// most `streams` such parts. A part takes all that time, unless it is far below its share.
inline std::int64_t duration_of(std::int64_t bytes, std::int64_t total, std::int64_t streams) {
  return total / streams / 16 < bytes ? total : bytes * streams * 16;
}

/// count * numerator / denominator, without overflow.
inline std::int64_t scaled(std::int64_t count, std::int64_t numerator, std::int64_t denominator) {
  return static_cast<std::int64_t>(static_cast<__int128_t>(count) * numerator / denominator);
}

struct LocalCopy {
  Box target;
  Box source;
};

/// The reduction of one box's partial values, in their order.
struct Fold {
  /// For `peers`: the value is this rank's own.
  static constexpr int kOwn = -1;

  Box target;
  ReduceOp op;
  DType dtype;
  Device device;  ///< The stage's.
  bool adds;
  std::vector<int> peers;
  Box own{};
};

struct Stage {
  Device device;  ///< Where packed messages lie.
  std::vector<std::pair<const DenseTensor*, Scalar>> fills{};
  std::vector<LocalCopy> copies{};
  // A finished schedule has these two sorted by peer.
  std::vector<Flow> sends{};
  std::vector<Flow> receives{};
  std::vector<Fold> folds{};  ///< In the order in which each peer sends its values.
  std::int64_t duration = 0;  ///< The time given out so far.
};

/// Runs one stage, any number of times.
class StageRunner {
 public:
  virtual ~StageRunner() = default;
  /// The memory that run() needs on the stage's device.
  virtual std::int64_t staging_bytes() const = 0;
  /// On a GPU, before the first run and whenever a storage has moved.
  virtual void bind(const Storage& /*staging*/) {}
  /// `wire` is null if the stage has no flows.
  virtual void run(std::string_view op, const Wire* wire, const Storage& staging) = 0;
};

}  // namespace stridemesh::detail
