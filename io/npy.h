#pragma once

// NumPy's .npy files as DistTensors. Every rank of the context calls these, inside the mesh or not.

#include <filesystem>

#include <stridemesh/dist/tensor/dist_tensor.h>
#include <stridemesh/io/dense/npy.h>

namespace stridemesh {

/// Each rank reads its own shard, which is row-major whatever the file's order and endianness.
DistTensor load_npy(const std::filesystem::path& path, const ProcessMesh& mesh,
                    const Placements& placements, const Progress& progress = {});

/// Fills a tensor or view of the file's shape, with a cast if the dtypes differ.
void load_npy_into(const std::filesystem::path& path, const DistTensor& target,
                   const Progress& progress = {});

/// Saves the values, atomically and durably, and returns once the file is in place. Moves data if
/// `x` is Partial or its shards interleave finely in the file.
void save_npy(const std::filesystem::path& path, const DistTensor& x,
              const Progress& progress = {});

}  // namespace stridemesh
