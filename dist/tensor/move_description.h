#pragma once

// What the ranks of a list of moves must agree on.

#include <cstdint>
#include <string>
#include <vector>

#include <stridemesh/dist/sync/fingerprint.h>
#include <stridemesh/dist/tensor/move.h>

namespace stridemesh::detail {

/// The ranks of all the meshes. There is at least one move.
RankSet& rank_set_of(const std::vector<Move>& moves);

/// Covers all that decides the order and the size of the messages, and what their bytes mean.
std::uint64_t digest_of(const std::vector<Move>& moves);

/// Compares the sources. Targets need no check: ranks that mean different ones record the write in
/// different ones.
std::shared_ptr<const OperandCheck> check_of_sources(const std::vector<Move>& moves);

/// Records the moves in their targets' histories. `mismatch_check` is null if no data leaves its
/// rank.
void record_moves(std::string_view op, const std::vector<Move>& moves,
                  const MismatchCheck* mismatch_check);

/// A line for each move.
std::string describe_moves(const std::vector<Move>& moves);

}  // namespace stridemesh::detail
