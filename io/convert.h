#pragma once

/// @file
/// Checkpoints from file to file. These need no Context, and hold only a few blocks in memory.

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include <stridemesh/io/format/file_info.h>

namespace stridemesh {

/// The options of convert().
struct ConvertOptions {
  /// Floats of 16 bits or more are stored as this. So are float8 weights, with their scales
  /// applied.
  std::optional<DType> dtype = std::nullopt;
  /// The most bytes of tensors in one file of a folder. A larger tensor gets a file of its own.
  std::optional<std::int64_t> max_file_bytes = std::nullopt;
  /// Keeps only the entries whose names begin with this, and takes it off their names.
  std::string prefix = {};
  /// Hears how far the work is.
  Progress progress = nullptr;
  /// Whether the source's checksums and CRCs are checked.
  bool verify = true;
};

/// Rewrites a checkpoint as safetensors, atomically, with its values and aliases.
/// @param from Any file or folder that inspect() takes.
/// @param to It becomes a Hugging Face folder unless it ends in ".safetensors". A folder also gets
///     the config and tokenizer files of a source folder.
/// @throws IoError if the source is missing or damaged, or the result cannot be written.
void convert(const std::filesystem::path& from, const std::filesystem::path& to,
             const ConvertOptions& options = {});

/// Reads each tensor that has a checksum or a CRC.
/// @return How many have one.
/// @throws IoError if one does not match.
std::size_t verify_checksums(const std::filesystem::path& path, const Progress& progress = {});

}  // namespace stridemesh
