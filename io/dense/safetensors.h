#pragma once

/// @file
/// Safetensors files and Hugging Face folders as DenseTensors. The loads also read .npz,
/// `torch.save` and DCP. These need no Context. They throw IoError if a file is missing or damaged,
/// or cannot be written.

#include <filesystem>
#include <map>
#include <string>

#include <stridemesh/dense/dense_tensor.h>
#include <stridemesh/io/format/file_info.h>

namespace stridemesh {

/// Tensors by name.
using DenseTensorMap = std::map<std::string, DenseTensor>;

/// Reads new tensors on `device` from a file, a folder or a folder's index.
DenseTensorMap load(const std::filesystem::path& path, Device device = {},
                    const LoadOptions& options = {});

/// Fills each tensor or view from the one of its name and shape, with a cast if the dtypes differ.
/// @return The names that only one side has.
SkippedKeys load_into(const std::filesystem::path& path, const DenseTensorMap& targets,
                      const Progress& progress = {});
SkippedKeys load_into(const std::filesystem::path& path, const DenseTensorMap& targets,
                      const LoadIntoOptions& options);

/// Saves the values, atomically and durably. The result is a folder if `path` is one, ends in a
/// slash or comes with `max_file_bytes`; otherwise one file.
void save(const std::filesystem::path& path, const DenseTensorMap& tensors,
          const SaveOptions& options = {});

}  // namespace stridemesh
