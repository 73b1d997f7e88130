#pragma once

// Checkpoints from file to file. These need no Context, and hold only a few blocks in memory.

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include <stridemesh/io/format/file_info.h>

namespace stridemesh {

struct ConvertOptions {
  /// Floats of 16 bits or more are stored as this. So are float8 weights, with their scales
  /// applied.
  std::optional<DType> dtype = std::nullopt;
  /// The most bytes of tensors in one file of a folder. A larger tensor gets a file of its own.
  std::optional<std::int64_t> max_file_bytes = std::nullopt;
  /// Keeps only the entries whose names begin with this, and takes it off their names.
  std::string prefix = {};
  Progress progress = nullptr;
  /// Whether the source's checksums and CRCs are checked.
  bool verify = true;
};

/// Writes whatever inspect() takes as safetensors, atomically, with its values and aliases. `to`
/// becomes a Hugging Face folder unless it ends in ".safetensors", and then also gets the config
/// and tokenizer files of a source folder.
void convert(const std::filesystem::path& from, const std::filesystem::path& to,
             const ConvertOptions& options = {});

/// Reads each tensor that has a checksum or a CRC, and throws IoError for one that does not match.
/// Returns how many have one.
std::size_t verify_checksums(const std::filesystem::path& path, const Progress& progress = {});

}  // namespace stridemesh
