#include <algorithm>
#include <cstdio>
#include <map>

#include <stridemesh/dense/text.h>
#include <stridemesh/io/foreign/folder_names.h>
#include <stridemesh/io/format/checkpoint.h>
#include <stridemesh/io/format/draft_folder.h>
#include <stridemesh/io/format/folder.h>
#include <stridemesh/io/format/folder_index.h>
#include <stridemesh/io/format/series.h>

namespace stridemesh {

namespace fs = std::filesystem;

namespace detail {
namespace {

constexpr std::string_view kDigits = "0123456789";

/// What comes before the last number of a name, and what comes after it.
std::pair<std::string, std::string> around_last_number(const std::string& name) {
  const std::size_t end = name.find_last_of(kDigits) + 1;
  const std::string head = name.substr(0, end);
  return {head.substr(0, head.find_last_not_of(kDigits) + 1), name.substr(end)};
}

/// Numbers compare by their values, whatever zeros they start with.
bool has_higher_numbers(const std::string& a, const std::string& b) {
  const auto key_of = [](std::string_view name) {
    std::vector<std::pair<std::size_t, std::string_view>> numbers;
    while (name.find_first_of(kDigits) != std::string_view::npos) {
      name.remove_prefix(name.find_first_of(kDigits));
      name.remove_prefix(std::min(name.find_first_not_of('0'), name.size()));
      const std::string_view digits = name.substr(0, name.find_first_not_of(kDigits));
      numbers.emplace_back(digits.size(), digits);
      name.remove_prefix(digits.size());
    }
    return numbers;
  };
  return key_of(a) > key_of(b);
}

/// Null unless the headers are sound and every file has its full size.
std::shared_ptr<const Contents> contents_if_complete(std::string_view op,
                                                     const fs::path& path) try {
  return Checkpoint(op, path, Format::named).contents();
} catch (const IoError&) {
  return nullptr;
}

/// No save of ours leaves such a checkpoint, so the user may not know that a resume passes it over.
void tell_if_damaged(const fs::path& path) {
  if (path.extension() == ".safetensors" || holds_model_files(path)) {
    std::fprintf(stderr, "stridemesh: latest_checkpoint skips %s, which is damaged or incomplete\n",
                 printable(path.native()).c_str());
  }
}

bool was_saved_by_us(const Contents& contents) {
  const std::vector<TensorInfo>& tensors = contents.info.tensors;
  return !contents.is_foreign &&
         std::ranges::all_of(tensors, [](const TensorInfo& t) { return t.checksum.has_value(); });
}

/// Runs leave files such as rng.pt and samples-3.npz beside their checkpoints. So a file of those
/// formats counts only where there is nothing else, and one with a number first.
int standing_of(const fs::path& path, const Contents& contents) {
  std::error_code ignored;
  if (!contents.is_foreign || fs::is_directory(path, ignored)) {
    return contents.info.values.empty() ? 2 : 3;  // Weights alone cannot resume a run.
  }
  return path.filename().native().find_first_of(kDigits) != std::string::npos ? 1 : 0;
}

}  // namespace

std::string without_numbers(std::string_view name) {
  std::string pattern;
  for (const char letter : name) {
    const bool is_digit = letter >= '0' && letter <= '9';
    if (!is_digit || !pattern.ends_with('\0')) pattern += is_digit ? '\0' : letter;
  }
  return pattern;
}

void check_keep_last(std::string_view op, const fs::path& path, int count) {
  if (count < 1) fail<ValueError>(op, "keep_last must be at least 1, but it is ", count);
  if (without_slash(path).filename().native().find_first_of(kDigits) == std::string::npos) {
    fail<ValueError>(op, "keep_last needs a name with a number, such as step-100, but the path is ",
                     printable(path.native()));
  }
}

void remove_older(std::string_view op, const fs::path& newest, int keep_last) {
  const fs::path folder = without_slash(newest).parent_path();
  const std::string own = without_slash(newest).filename();
  std::vector<std::string> names = names_in(folder);
  std::erase_if(names, [&](const std::string& name) {
    return around_last_number(name) != around_last_number(own) || !has_higher_numbers(own, name);
  });
  std::ranges::sort(names, has_higher_numbers);
  std::optional<DraftFolder> bin;  // A kill leaves what is in it to the next save.
  for (const std::string& name : names) {
    std::error_code ignored;
    if (fs::is_symlink(folder / name, ignored)) continue;
    const std::shared_ptr<const Contents> contents = contents_if_complete(op, folder / name);
    if (!contents || !was_saved_by_us(*contents) || --keep_last > 0) continue;
    if (!bin) bin.emplace(op, folder, folder / name);
    if (::rename((folder / name).c_str(), (bin->path() / name).c_str()) != 0) {
      fail_system(op, folder / name, "remove this older checkpoint, though the new one is saved");
    }
  }
}

}  // namespace detail

std::optional<fs::path> latest_checkpoint(const fs::path& folder) {
  constexpr std::string_view kOp = "latest_checkpoint";
  detail::check_path(kOp, folder);
  detail::refresh_name(folder / "");
  std::error_code error;
  if (fs::directory_iterator(folder, error);
      error && error != std::errc::no_such_file_or_directory) {
    detail::fail_file(kOp, folder, "cannot list the folder: " + error.message());
  }
  std::map<std::string, std::vector<std::string>> by_pattern;
  for (const std::string& name : detail::names_in(folder)) {
    // The files of a folder that is itself a checkpoint are only parts of one.
    if (name.starts_with('.') || name.ends_with(".json") || detail::is_part_name(name)) {
      continue;
    }
    by_pattern[detail::without_numbers(name)].push_back(name);
  }
  std::optional<fs::path> latest;
  std::pair<int, detail::FileStamp::Time> best;
  const auto consider = [&](const fs::path& path) {
    const auto contents = detail::contents_if_complete(kOp, path);
    if (!contents) detail::tell_if_damaged(path);
    if (!contents || contents->stamps.empty()) return false;
    const std::pair own(detail::standing_of(path, *contents), contents->stamps.front().modified);
    if (!latest || own > best) {
      latest = path;
      best = own;
    }
    return true;
  };
  for (auto& [pattern, names] : by_pattern) {
    std::ranges::sort(names, detail::has_higher_numbers);
    for (const std::string& name : names) {
      if (consider(folder / name)) break;
    }
  }
  // A run may save to one folder again and again, and outgrow a single file there.
  if (fs::exists(folder / detail::kIndexName, error)) consider(folder);
  return latest;
}

}  // namespace stridemesh
