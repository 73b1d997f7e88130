#pragma once

// Note [Sharing out a save]
//
// Every byte has one writer. A shard that lies in the file in long runs is written by its holder,
// and replicas divide it. Column shards would take a system call for each row, partial values must
// be reduced, and blocks may overlap. So such a tensor is divided into pieces that are consecutive
// in the file, and a Transfer brings each piece to one of the holders.

#include <span>
#include <vector>

#include <stridemesh/io/format/save_plan.h>
#include <stridemesh/io/sharded/state_side.h>

namespace stridemesh::detail {

/// What this rank writes of one of the plan's tensors.
struct Share {
  std::size_t tensor;
  TensorPart part;
  DenseTensor values;
};

/// A box of one of the plan's tensors, which `rank` must first fetch.
struct GatheredPiece {
  std::size_t tensor;
  int rank;
  Bounds box;
  std::int64_t bytes;
};

/// The names, aliases, dtypes and shapes to save.
std::vector<TensorInfo> tensors_to_save(std::string_view op, const StateSide& sources,
                                        bool stores_ties_once);

/// Both lists are in stored order. It does not communicate.
struct Shares {
  Shares(const FileJob& job, const StateSide& sources, const SavePlan& plan);

  std::vector<Share> own;             ///< Views of this rank's sources.
  std::vector<GatheredPiece> pieces;  ///< Of all ranks.
};

/// Hands out consecutive parts of some host memory, which it does not own.
class HostArena {
 public:
  explicit HostArena(std::byte* memory) : next_(memory) {}

  /// What take() uses up for so many bytes.
  static std::int64_t room_for(std::int64_t bytes) { return (bytes + 63) / 64 * 64; }
  DenseTensor take(DType dtype, const Dims& shape);

 private:
  std::byte* next_;
};

/// Collective. Fetches this rank's ones among `pieces` into the arena.
std::vector<Share> gather_pieces(const FileJob& job, const StateSide& sources, const SavePlan& plan,
                                 std::span<const GatheredPiece> pieces, HostArena& arena);

}  // namespace stridemesh::detail
