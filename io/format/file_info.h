#pragma once

/// @file
/// What a file holds, and the options of loads and saves.

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <stridemesh/dense/dims.h>
#include <stridemesh/dense/dtype.h>
#include <stridemesh/io/format/value.h>

namespace stridemesh {

/// The `__metadata__` of safetensors.
using Metadata = std::map<std::string, std::string>;

/// One tensor in a file.
struct TensorInfo {
  /// It is empty in an .npy file.
  std::string name;
  /// Its `dtype` and `shape`.
  DType dtype = DType::float32;
  Dims shape;
  /// Its place in FileInfo::files.
  std::size_t file = 0;
  /// Where its data begins, in bytes from the start of that file.
  std::int64_t offset = 0;
  /// Whether it is stored in `fortran_order`, and whether as `big_endian`.
  bool fortran_order = false;
  bool big_endian = false;
  /// The checksum of its bytes, if stridemesh saved it.
  std::optional<std::uint64_t> checksum{};
  std::vector<std::string> aliases{};  ///< The other names of a tied weight.

  /// The size of its elements in memory.
  std::int64_t nbytes() const { return shape.product() * element_size(dtype); }
};

/// What inspect() finds in a file or folder.
struct FileInfo {
  /// The files that hold the data.
  std::vector<std::filesystem::path> files;
  /// The tensors, in the order in which they are stored.
  std::vector<TensorInfo> tensors;
  /// The text that was saved with them.
  Metadata metadata;
  /// The entries of a training state that are not tensors.
  ValueMap values{};
  /// The tensors that stridemesh cannot read, each with the cause. The others load all the same.
  std::map<std::string, std::string> unreadable{};
};

/// Reads and checks the headers of any file or folder that load() or load_npy() takes. It reads no
/// tensor data and does not communicate.
/// @throws IoError if a file is missing or damaged.
///
/// @code
/// sm::save("x.safetensors", sm::DistTensorMap{{"x", x}});
/// assert(sm::inspect("x.safetensors").tensors[0].shape == x.shape());
/// @endcode
FileInfo inspect(const std::filesystem::path& path);

/// The newest complete checkpoint among the files and folders in `folder`, if there is any. Of
/// names that differ only in their numbers the highest counts, and otherwise the latest written.
std::optional<std::filesystem::path> latest_checkpoint(const std::filesystem::path& folder);

/// Hears how many bytes of all the tensors are done, judged by this rank's share of the work. Any
/// rank may pass one. If it throws, the load or save fails on every rank.
using Progress = std::function<void(std::int64_t done, std::int64_t total)>;

/// The options of load().
struct LoadOptions {
  /// The tensors to load; by default all.
  std::optional<std::vector<std::string>> names = std::nullopt;
  /// Hears how far the load is.
  Progress progress = nullptr;
  /// Whether tensors that have a checksum are checked against it.
  bool verify = true;
};

/// The options of load_into().
struct LoadIntoOptions {
  /// Whether a target whose name the checkpoint lacks is an error. If not, it is left as it is.
  bool strict = true;
  /// Hears how far the load is.
  Progress progress = nullptr;
  /// Whether tensors that have a checksum are checked against it.
  bool verify = true;
  /// Leaves the PerRank entries as they are if another number of ranks saved them.
  bool skip_per_rank = false;
};

/// What load_into() left out, sorted. The names are those of PyTorch's load_state_dict().
class SkippedKeys {
 public:
  /// Names of tensors.
  using Names = std::vector<std::string>;

  /// @private
  SkippedKeys(Names missing, std::function<Names()> unexpected)
      : missing_(std::move(missing)), unexpected_(std::move(unexpected)) {}

  /// Targets that the checkpoint lacks.
  const Names& missing_keys() const { return missing_; }
  /// Tensors of the checkpoint that have no target. It lists them only now, so a load of a few
  /// names does not pay for all the others.
  Names unexpected_keys() const { return unexpected_(); }

 private:
  Names missing_;
  std::function<Names()> unexpected_;
};

/// The options of save() and save_async().
struct SaveOptions {
  /// Text to save with the tensors, which inspect() reads back.
  Metadata metadata = {};
  /// Makes the path a folder, whose files hold at most this many bytes of tensors each. A larger
  /// tensor gets a file of its own.
  std::optional<std::int64_t> max_file_bytes = std::nullopt;
  /// Hears how far the save is.
  Progress progress = nullptr;
  /// Floats of 16 bits or more are stored as this. The scales of quantized weights keep theirs.
  std::optional<DType> dtype = std::nullopt;
  /// Once this checkpoint is in place, removes all but so many of its series: those beside it whose
  /// names differ from its own only by a lower last number, and that stridemesh has saved.
  std::optional<int> keep_last = std::nullopt;
};

}  // namespace stridemesh
