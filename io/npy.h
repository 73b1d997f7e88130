#pragma once

/// @file
/// NumPy's .npy files as DistTensors. Every rank of the context calls these, inside the mesh or
/// not, and all throw IoError if the file is missing or damaged, or cannot be written.

#include <filesystem>

#include <stridemesh/dist/tensor/dist_tensor.h>
#include <stridemesh/io/dense/npy.h>

namespace stridemesh {

/// Reads a new tensor, whose shards are row-major whatever the file's order and endianness.
/// @communicates Only metadata. Each rank reads its own shard from the file.
DistTensor load_npy(const std::filesystem::path& path, const ProcessMesh& mesh,
                    const Placements& placements, const Progress& progress = {});

/// Fills a tensor or view of the file's shape, with a cast if the dtypes differ.
void load_npy_into(const std::filesystem::path& path, const DistTensor& target,
                   const Progress& progress = {});

/// Saves the values of any view, atomically and durably, and returns once the file is in place.
/// @communicates Data moves if `x` is Partial, or its shards interleave finely in the file.
///
/// @code
/// sm::save_npy("x.npy", sm::transpose(x));
/// assert(sm::load_npy("x.npy", mesh, {sm::Shard(0)}).local().shape() == sm::Dims({3, 4}));
/// @endcode
void save_npy(const std::filesystem::path& path, const DistTensor& x,
              const Progress& progress = {});

}  // namespace stridemesh
