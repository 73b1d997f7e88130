#pragma once

// Checks that what should be the same on all ranks is. Each is collective, and throws on all.

#include <stridemesh/io/format/checkpoint.h>
#include <stridemesh/io/sharded/state_side.h>

namespace stridemesh::detail {

/// Ranks may read copies of a checkpoint, and a save may have replaced it while they opened it.
/// Refuses files that differ in their metadata or in the values of `tensors`; a load that
/// `verifies` checksums need only compare those. Returns a number for each rank, equal for the same
/// files.
std::vector<std::size_t> check_same_files(FileJob& job, const Checkpoint& checkpoint,
                                          std::span<const std::size_t> tensors, bool verifies);

/// Refuses sources that differ from their copies: plain tensors and equal boxes on several ranks,
/// and tensors on several meshes. It also compares the histories of DistTensors.
void check_same_sources(FileJob& job, const StateSide& sources);

/// The values of all ranks, with the stored names of PerRank ones. Refuses a name whose values
/// differ.
ValueMap joined_values(FileJob& job, const StateDict& state);

}  // namespace stridemesh::detail
