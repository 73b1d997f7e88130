#include <algorithm>

#include <stridemesh/dense/text.h>
#include <stridemesh/io/format/folder.h>
#include <stridemesh/io/format/folder_index.h>
#include <stridemesh/io/format/json.h>

namespace stridemesh::detail {
namespace {

using Kind = JsonValue::Kind;

std::string five_digits(std::size_t number) {
  std::string text = std::to_string(number);
  if (text.size() < 5) text.insert(0, 5 - text.size(), '0');
  return text;
}

}  // namespace

bool holds_model_files(const std::filesystem::path& folder) {
  return is_taken(folder / kOnlyFileName) || is_taken(folder / kIndexName);
}

std::string numbered_file_name(std::size_t file, std::size_t count, std::string_view tag) {
  return concat("model-", five_digits(file + 1), "-of-", five_digits(count), tag.empty() ? "" : ".",
                tag, ".safetensors");
}

bool is_numbered_file_name(std::string_view name) {
  // Passes `prefix` and at least five digits.
  const auto take = [&](std::string_view prefix) {
    const std::size_t end = name.find_first_not_of("0123456789", prefix.size());
    if (!name.starts_with(prefix) || end == std::string_view::npos || end < prefix.size() + 5) {
      return false;
    }
    name.remove_prefix(end);
    return true;
  };
  if (!take("model-") || !take("-of-")) return false;
  if (name.size() == 1 + kTagDigits + std::string_view(".safetensors").size()) take(".");
  return name == ".safetensors";
}

std::set<std::string> FolderIndex::file_names() const {
  std::set<std::string> names;
  for (const auto& entry : files) names.insert(entry.second);
  return names;
}

bool FolderIndex::outranks_only_file() const {
  return supersedes || std::ranges::any_of(
                           files, [](const auto& entry) { return entry.second == kOnlyFileName; });
}

// Links are followed, since Hugging Face's cache is made of them.
std::string_view flaw_of_listed_path(std::string_view text) {
  constexpr std::size_t kLongestPath = 4096;
  if (text.empty() || text.size() > kLongestPath || text.find('\0') != std::string_view::npos) {
    return "which is not a file name";
  }
  const std::filesystem::path path(text);
  const bool leaves = path.is_absolute() || std::find(path.begin(), path.end(), "..") != path.end();
  return leaves ? "which is outside the folder" : "";
}

FolderIndex read_index(const File& file) {
  FolderIndex index;
  bool has_map = false;
  read_json_object(file, "the index", 0, file.size(), [&](JsonPath path, const JsonValue& value) {
    if (path.size() == 2 && path[0] == "metadata" && path[1] == "supersedes") {
      index.supersedes = value.text == kOnlyFileName;
    }
    if (path[0] != "weight_map") return;
    if (value.kind != (path.size() == 1 ? Kind::object : Kind::string)) {
      file.fail("'weight_map' must map tensor names to file names");
    }
    has_map = true;
    if (path.size() == 1) return;
    const auto refuse = [&](std::string_view cause) {
      file.fail("tensor ", in_quotes(path[1]), " is put in ", in_quotes(value.text), ", ", cause);
    };
    if (const std::string_view flaw = flaw_of_listed_path(value.text); !flaw.empty()) refuse(flaw);
    const std::string name = std::filesystem::path(value.text).lexically_normal();
    if (!index.files.emplace(path[1], name).second) refuse("but it was listed before");
  });
  if (!has_map) file.fail("the index lacks 'weight_map'");
  return index;
}

std::string make_index(std::span<const TensorInfo> tensors, std::span<const std::string> files,
                       bool supersedes) {
  std::int64_t total = 0;
  std::vector<std::string> entries;
  for (const TensorInfo& tensor : tensors) {
    total += tensor.nbytes();
    entries.push_back(concat(json_string(tensor.name), ": ", json_string(files[tensor.file])));
  }
  std::sort(entries.begin(), entries.end());
  const std::string mark = supersedes ? ",\n    \"supersedes\": " + json_string(kOnlyFileName) : "";
  return concat("{\n  \"metadata\": {\n    \"total_size\": ", total, mark,
                "\n  },\n  \"weight_map\": {\n    ", join(entries, ",\n    "), "\n  }\n}\n");
}

}  // namespace stridemesh::detail
