#pragma once

#include <string>
#include <string_view>
#include <vector>

#include <stridemesh/io/format/checkpoint.h>

namespace stridemesh::detail {

/// Where every byte of a save goes. It follows from metadata alone, so each rank makes its own.
struct SavePlan {
  struct Output {
    std::filesystem::path path;
    std::string header;
    std::int64_t size = 0;
  };

  std::string op;
  std::filesystem::path path;
  bool is_folder = false;
  std::vector<Output> files;
  std::vector<TensorInfo> tensors;  ///< In stored order.
};

/// Whether a save to `path` makes a Hugging Face folder. It looks at the file system.
bool saves_as_folder(const std::filesystem::path& path, Format format, const SaveOptions& options);

/// Places `tensors`, of which the names, dtypes and shapes are given. An .npy file takes one.
SavePlan plan_save(std::string_view op, const std::filesystem::path& path, Format format,
                   bool is_folder, std::vector<TensorInfo> tensors, const SaveOptions& options);

}  // namespace stridemesh::detail
