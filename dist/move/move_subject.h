#pragma once

// What the ranks of a list of moves must agree on.

#include <cstdint>
#include <string>
#include <vector>

#include <stridemesh/dist/comm/roster.h>
#include <stridemesh/dist/move/move.h>

namespace stridemesh::detail {

/// The ranks of all the meshes. There is at least one move.
Roster& roster_of(const std::vector<Move>& moves);

/// Covers all that decides the order and the size of the messages, and what their bytes mean.
std::uint64_t digest_of(const std::vector<Move>& moves);

/// A line for each move.
std::string describe_moves(const std::vector<Move>& moves);

}  // namespace stridemesh::detail
