#include <algorithm>

#include <stridemesh/dense/text.h>
#include <stridemesh/io/format/folder_index.h>
#include <stridemesh/io/format/npy_header.h>
#include <stridemesh/io/format/safetensors_header.h>
#include <stridemesh/io/format/save_plan.h>

namespace stridemesh::detail {
namespace {

constexpr std::int64_t kDefaultFileBytes = 5'000'000'000;  // As Hugging Face's writer.

/// Fills one file after the other, and returns how many there are.
std::size_t assign_files(std::vector<TensorInfo>& tensors, std::int64_t limit) {
  std::size_t file = 0;
  std::int64_t used = 0;
  for (TensorInfo& tensor : tensors) {
    if (used > 0 && tensor.nbytes() > limit - used) {
      ++file;
      used = 0;
    }
    tensor.file = file;
    used += tensor.nbytes();
  }
  return file + 1;
}

void check_total_size(std::string_view op, const std::vector<TensorInfo>& tensors) {
  std::int64_t room = std::int64_t{1} << 62;  // Expanded views can be of any size.
  for (const TensorInfo& tensor : tensors) {
    room -= tensor.nbytes();
    if (room < 0)
      fail<ValueError>(op, describe(tensor), " of shape ", tensor.shape, " is too large");
  }
}

void plan_safetensors(SavePlan& plan, const SaveOptions& options) {
  const std::int64_t limit = options.max_file_bytes.value_or(kDefaultFileBytes);
  if (limit <= 0) fail<ValueError>(plan.op, "max_file_bytes must be positive, but it is ", limit);
  if (options.max_file_bytes && plan.path.extension() == ".safetensors") {
    fail<ValueError>(plan.op, "max_file_bytes needs a folder, but ", printable(plan.path.native()),
                     " names one file");
  }
  Metadata metadata = options.metadata;
  if (plan.is_folder) metadata.emplace("format", "pt");  // Hugging Face's loaders insist.

  std::vector<TensorInfo>& tensors = plan.tensors;
  const std::size_t count = plan.is_folder ? assign_files(tensors, limit) : 1;
  auto first = tensors.begin();
  for (std::size_t file = 0; file < count; ++file) {
    const auto last =
        std::find_if(first, tensors.end(), [&](const TensorInfo& t) { return t.file != file; });
    // With wider dtypes first, every tensor is aligned.
    std::stable_sort(first, last, [](const TensorInfo& a, const TensorInfo& b) {
      return element_size(a.dtype) > element_size(b.dtype);
    });
    std::filesystem::path path = plan.path;
    if (plan.is_folder) path /= count == 1 ? kOnlyFileName : numbered_file_name(file, count);
    plan.files.push_back({path, make_safetensors_header(plan.op, {first, last}, metadata)});
    first = last;
  }
}

}  // namespace

bool saves_as_folder(const std::filesystem::path& path, Format format, const SaveOptions& options) {
  std::error_code ignored;
  return format == Format::safetensors && (options.max_file_bytes || !path.has_filename() ||
                                           std::filesystem::is_directory(path, ignored));
}

SavePlan plan_save(std::string_view op, const std::filesystem::path& path, Format format,
                   bool is_folder, std::vector<TensorInfo> tensors, const SaveOptions& options) {
  check_path(op, path);
  check_total_size(op, tensors);
  SavePlan plan{std::string(op), path, is_folder, {}, std::move(tensors)};
  if (format == Format::npy) {
    TensorInfo& tensor = plan.tensors.front();
    plan.files.push_back({path, make_npy_header(op, tensor.dtype, tensor.shape)});
    tensor.offset = std::ssize(plan.files.front().header);
  } else {
    if (!is_folder && path.extension() == ".json") {
      fail_file(op, path, "a .json file would be read as an index; save to its folder instead");
    }
    plan_safetensors(plan, options);
  }
  for (SavePlan::Output& file : plan.files) file.size = std::ssize(file.header);
  for (const TensorInfo& tensor : plan.tensors) plan.files[tensor.file].size += tensor.nbytes();
  return plan;
}

}  // namespace stridemesh::detail
