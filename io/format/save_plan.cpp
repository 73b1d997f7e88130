#include <algorithm>
#include <set>

#include <stridemesh/dense/text.h>
#include <stridemesh/dist/transfer/scales.h>
#include <stridemesh/io/format/folder_index.h>
#include <stridemesh/io/format/npy_header.h>
#include <stridemesh/io/format/safetensors_header.h>
#include <stridemesh/io/format/save_plan.h>
#include <stridemesh/io/format/series.h>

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

void cast_floats(std::string_view op, std::vector<TensorInfo>& tensors, DType dtype) {
  const auto is_wide_float = [](DType own) {
    return is_floating_point(own) && element_size(own) > 1;
  };
  if (!is_wide_float(dtype)) {
    fail<TypeError>(op, "dtype must be float16, bfloat16, float32 or float64, not ", dtype);
  }
  std::set<std::string> quantized;
  for (const TensorInfo& tensor : tensors) {
    if (element_size(tensor.dtype) == 1) quantized.insert(scale_owner(tensor.name));
  }
  for (TensorInfo& tensor : tensors) {
    const bool is_scale =
        is_scale_name(tensor.name) && quantized.contains(scale_owner(tensor.name));
    if (is_wide_float(tensor.dtype) && !is_scale) tensor.dtype = dtype;
  }
}

/// It gives `tensors` their offsets. The values go into the first file.
std::vector<std::string> make_headers(const SavePlan& plan, std::vector<TensorInfo>& tensors) {
  std::vector<std::string> headers;
  auto first = tensors.begin();
  do {
    const std::size_t file = headers.size();
    const auto last =
        std::find_if(first, tensors.end(), [&](const TensorInfo& t) { return t.file != file; });
    headers.push_back(make_safetensors_header(plan.op, {first, last}, plan.metadata,
                                              file == 0 ? plan.values : ValueMap()));
    first = last;
  } while (first != tensors.end());
  return headers;
}

void plan_safetensors(SavePlan& plan, const SaveOptions& options) {
  const std::int64_t limit = options.max_file_bytes.value_or(kDefaultFileBytes);
  if (limit <= 0) fail<ValueError>(plan.op, "max_file_bytes must be positive, but it is ", limit);
  if (options.max_file_bytes && plan.path.extension() == ".safetensors") {
    fail<ValueError>(plan.op, "max_file_bytes needs a folder, but ", printable(plan.path.native()),
                     " names one file");
  }
  if (options.keep_last) check_keep_last(plan.op, plan.path, *options.keep_last);
  plan.keep_last = options.keep_last;
  plan.metadata = options.metadata;
  if (plan.is_folder) plan.metadata.emplace("format", "pt");  // Hugging Face's loaders insist.

  std::vector<TensorInfo>& tensors = plan.tensors;
  if (options.dtype) cast_floats(plan.op, tensors, *options.dtype);
  const std::size_t count = plan.is_folder ? assign_files(tensors, limit) : 1;
  // With wider dtypes first, every tensor is aligned.
  const auto place_of = [](const TensorInfo& t) {
    return std::pair(t.file, -element_size(t.dtype));
  };
  if (!std::ranges::is_sorted(tensors, {}, place_of))
    std::ranges::stable_sort(tensors, {}, place_of);
  for (std::string& header : make_headers(plan, tensors)) {
    std::filesystem::path path = plan.path;
    if (plan.is_folder) {
      path /= count == 1 ? kOnlyFileName : numbered_file_name(plan.files.size(), count);
    }
    plan.files.push_back({path, std::move(header)});
  }
}

}  // namespace

std::int64_t SavePlan::data_bytes() const {
  std::int64_t bytes = 0;
  for (const Output& file : files) bytes += file.size - std::ssize(file.header);
  return bytes;
}

std::vector<std::string> SavePlan::headers(std::span<const std::uint64_t> checksums) const {
  if (format == Format::npy) return {files.front().header};
  std::vector<TensorInfo> summed = tensors;
  for (std::size_t i = 0; i < summed.size(); ++i) summed[i].checksum = checksums[i];
  return make_headers(*this, summed);
}

bool saves_as_folder(const std::filesystem::path& path, Format format, const SaveOptions& options) {
  std::error_code ignored;
  return format == Format::named && (options.max_file_bytes || !path.has_filename() ||
                                     std::filesystem::is_directory(path, ignored));
}

SavePlan plan_save(std::string_view op, const std::filesystem::path& path, Format format,
                   bool is_folder, std::vector<TensorInfo> tensors, ValueMap values,
                   const SaveOptions& options) {
  check_path(op, path);
  check_total_size(op, tensors);
  SavePlan plan{std::string(op), path, format, is_folder, {}, std::move(tensors)};
  plan.values = std::move(values);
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
