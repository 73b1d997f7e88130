#pragma once

// Safetensors files and Hugging Face folders as DenseTensors. These need no Context.

#include <filesystem>
#include <map>
#include <string>

#include <stridemesh/dense/dense_tensor.h>
#include <stridemesh/io/format/file_info.h>

namespace stridemesh {

using DenseTensorMap = std::map<std::string, DenseTensor>;

/// New tensors from a file, a folder or a folder's index.
DenseTensorMap load(const std::filesystem::path& path, Device device = {},
                    const LoadOptions& options = {});

/// Fills each tensor or view from the one of its name and shape, with a cast if the dtypes differ.
SkippedKeys load_into(const std::filesystem::path& path, const DenseTensorMap& targets,
                      const Progress& progress = {});
SkippedKeys load_into(const std::filesystem::path& path, const DenseTensorMap& targets,
                      const LoadIntoOptions& options);

/// Saves the values, atomically and durably. The result is a folder if `path` is one, ends in a
/// slash or comes with `max_file_bytes`; otherwise one file.
void save(const std::filesystem::path& path, const DenseTensorMap& tensors,
          const SaveOptions& options = {});

}  // namespace stridemesh
