#pragma once

// Checks that what should be the same on all ranks is. Each is collective, and throws on all.

#include <stridemesh/io/format/checkpoint.h>
#include <stridemesh/io/sharded/file_job.h>

namespace stridemesh::detail {

/// Ranks may read copies of a checkpoint, and a save may have replaced it while they opened it.
/// Refuses files that differ in their metadata or in the values of `tensors`.
void check_same_files(FileJob& job, const Checkpoint& checkpoint,
                      std::span<const TensorInfo> tensors);

/// Refuses replicated tensors, on one mesh, whose values differ by rank. Every rank of the context
/// gives its own value for each name, or a tensor without storage.
void check_same_values(FileJob& job, const DenseTensorMap& tensors, const ProcessMesh& mesh);

}  // namespace stridemesh::detail
