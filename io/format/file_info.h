#pragma once

// What a file holds, and the options of loads and saves.

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include <stridemesh/dense/dims.h>
#include <stridemesh/dense/dtype.h>

namespace stridemesh {

/// The `__metadata__` of safetensors.
using Metadata = std::map<std::string, std::string>;

/// One tensor in a file.
struct TensorInfo {
  std::string name;  ///< Empty in an .npy file.
  DType dtype = DType::float32;
  Dims shape;
  std::size_t file = 0;     ///< Its place in FileInfo::files.
  std::int64_t offset = 0;  ///< Of its first byte, from the start of that file.
  bool fortran_order = false;
  bool big_endian = false;

  std::int64_t nbytes() const { return shape.product() * element_size(dtype); }
};

struct FileInfo {
  std::vector<std::filesystem::path> files;
  std::vector<TensorInfo> tensors;  ///< In the order in which they are stored.
  Metadata metadata;
};

/// Reads and checks the headers of an .npy file, a safetensors file, a Hugging Face folder or its
/// index. It reads no tensor data and does not communicate.
FileInfo inspect(const std::filesystem::path& path);

/// Hears how many bytes of all the tensors are done, judged by this rank's share of the work. Any
/// rank may pass one. If it throws, the load or save fails on every rank.
using Progress = std::function<void(std::int64_t done, std::int64_t total)>;

struct LoadOptions {
  /// The tensors to load; by default all.
  std::optional<std::vector<std::string>> names = std::nullopt;
  Progress progress = nullptr;
};

struct LoadIntoOptions {
  /// Whether a target whose name the checkpoint lacks is an error. If not, it is left as it is.
  bool strict = true;
  Progress progress = nullptr;
};

/// What load_into() left out, sorted. The names are those of PyTorch's load_state_dict().
struct SkippedKeys {
  std::vector<std::string> missing_keys;     ///< Targets that the checkpoint lacks.
  std::vector<std::string> unexpected_keys;  ///< Tensors of the checkpoint that have no target.
};

struct SaveOptions {
  Metadata metadata = {};
  /// Makes the path a folder, whose files hold at most this many bytes of tensors each. A larger
  /// tensor gets a file of its own.
  std::optional<std::int64_t> max_file_bytes = std::nullopt;
  Progress progress = nullptr;
};

}  // namespace stridemesh
