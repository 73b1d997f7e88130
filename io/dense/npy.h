#pragma once

/// @file
/// NumPy's .npy files as DenseTensors. These need no Context. They throw IoError if the file is
/// missing or damaged, or cannot be written.

#include <filesystem>

#include <stridemesh/dense/dense_tensor.h>
#include <stridemesh/io/format/file_info.h>

namespace stridemesh {

/// Reads a new row-major tensor on `device`, whatever the file's order and endianness.
DenseTensor load_npy(const std::filesystem::path& path, Device device = {},
                     const Progress& progress = {});

/// Fills a tensor or view of the file's shape, with a cast if the dtypes differ.
void load_npy_into(const std::filesystem::path& path, const DenseTensor& target,
                   const Progress& progress = {});

/// Saves the values, atomically and durably. The format lacks bfloat16 and float8.
void save_npy(const std::filesystem::path& path, const DenseTensor& x,
              const Progress& progress = {});

}  // namespace stridemesh
