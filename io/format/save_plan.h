#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <stridemesh/io/format/checkpoint.h>

namespace stridemesh::detail {

/// Where every byte of a save goes. It follows from metadata alone, so each rank makes its own.
struct SavePlan {
  struct Output {
    std::filesystem::path path;
    std::string header;  ///< Without the checksums.
    std::int64_t size = 0;
  };

  std::string op;
  std::filesystem::path path;
  Format format = Format::named;
  bool is_folder = false;
  std::vector<Output> files;
  std::vector<TensorInfo> tensors;  ///< In stored order.
  Metadata metadata{};
  ValueMap values{};
  std::optional<int> keep_last{};

  std::int64_t data_bytes() const;
  /// The header of each file, given the checksum of each tensor.
  std::vector<std::string> headers(std::span<const std::uint64_t> checksums) const;
};

/// Whether a save to `path` makes a Hugging Face folder. It looks at the file system.
bool saves_as_folder(const std::filesystem::path& path, Format format, const SaveOptions& options);

/// Places `tensors`, of which the names, aliases, dtypes and shapes are given. An .npy file takes
/// one.
SavePlan plan_save(std::string_view op, const std::filesystem::path& path, Format format,
                   bool is_folder, std::vector<TensorInfo> tensors, ValueMap values,
                   const SaveOptions& options);

}  // namespace stridemesh::detail
