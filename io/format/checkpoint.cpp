#include <algorithm>
#include <chrono>
#include <mutex>

#include <stridemesh/dense/fork.h>
#include <stridemesh/dense/text.h>
#include <stridemesh/io/format/checkpoint.h>
#include <stridemesh/io/format/folder.h>
#include <stridemesh/io/format/npy_header.h>

namespace stridemesh {

namespace fs = std::filesystem;

namespace detail {
namespace {

using WallClock = std::chrono::system_clock;

/// The headers of the last checkpoint of which only a few tensors were loaded. Without them, a load
/// of one name at a time would be quadratic.
struct LastContents {
  ForkSafe<> mutex;
  fs::path path;
  std::shared_ptr<const Contents> contents;
};

LastContents& last_contents() {
  return lasting([] { return LastContents(); });
}

/// A file that is written again within one tick of its file system's clock keeps its stamp. So the
/// stamp only vouches for what was read after that tick.
bool was_settled(const FileStamp& stamp, WallClock::time_point read_at) {
  using namespace std::chrono_literals;
  const auto [seconds, nanoseconds] = stamp.inode_changed;
  const auto changed = std::chrono::seconds(seconds) + std::chrono::nanoseconds(nanoseconds);
  return read_at.time_since_epoch() - changed > (nanoseconds == 0 ? 2000ms : 20ms);
}

bool can_keep(const Contents& contents, WallClock::time_point read_at) {
  return std::ranges::all_of(contents.stamps,
                             [&](const FileStamp& own) { return was_settled(own, read_at); }) &&
         std::ranges::all_of(contents.guides,
                             [&](const auto& guide) { return was_settled(guide.second, read_at); });
}

}  // namespace

Checkpoint::Checkpoint(std::string_view op, const fs::path& path, Format format,
                       const std::optional<Names>& names)
    : op_(op), path_(path) {
  check_path(op, path);
  refresh_name(without_slash(path));
  LastContents& last = last_contents();
  if (names && format == Format::named) {
    std::unique_lock lock(last.mutex);
    std::shared_ptr<const Contents> kept = last.path == path ? last.contents : nullptr;
    lock.unlock();
    if (kept && try_reuse(std::move(kept), *names)) return;
  }
  const WallClock::time_point read_at = WallClock::now();
  contents_ = read_contents(op, path, format, files_);
  if (names && 2 * names->size() < info().tensors.size() && can_keep(*contents_, read_at)) {
    const std::lock_guard lock(last.mutex);
    last.path = path;
    last.contents = contents_;
  }
}

bool Checkpoint::try_reuse(std::shared_ptr<const Contents> kept, const Names& names) try {
  files_.assign(kept->stamps.size(), nullptr);
  const auto holds = [&](std::size_t k) {
    if (files_[k]) return true;
    File file(op_, kept->info.files[k]);
    if (file.stamp() != kept->stamps[k]) return false;
    files_[k] = kept_open(std::move(file));
    return true;
  };
  if (!holds(0)) return false;  // It has the values.
  for (const std::string_view name : names) {
    const std::optional<std::size_t> tensor = kept->find(name);
    if (tensor && !holds(kept->info.tensors[*tensor].file)) return false;
  }
  for (const auto& [guide, stamp] : kept->guides) {
    if (stamp_of(guide) != stamp) return false;
  }
  contents_ = std::move(kept);
  return true;
} catch (const IoError&) {
  return false;  // A fresh read finds out what has become of the file.
}

std::optional<std::size_t> Checkpoint::find(std::string_view name) const {
  const std::optional<std::size_t> found = contents_->find(name);
  if (found || info().unreadable.empty()) return found;
  const auto odd = info().unreadable.find(std::string(name));
  if (odd == info().unreadable.end()) return std::nullopt;
  fail_file(op_, path_, concat("tensor ", in_quotes(name), " ", odd->second));
}

std::size_t Checkpoint::at(std::string_view name) const {
  const std::optional<std::size_t> found = find(name);
  if (!found) fail<ValueError>(op_, printable(path_.native()), " has no tensor ", in_quotes(name));
  return *found;
}

std::map<std::string, const TensorInfo*> Checkpoint::select(
    const std::optional<Names>& names) const {
  std::map<std::string, const TensorInfo*> chosen;
  if (names) {
    for (const std::string_view name : *names) chosen.emplace(name, &info().tensors[at(name)]);
    return chosen;
  }
  if (!info().unreadable.empty()) {
    const auto& [name, cause] = *info().unreadable.begin();
    fail_file(op_, path_, concat("tensor ", in_quotes(name), " ", cause, "; `names` loads others"));
  }
  for (const auto& [name, tensor] : contents_->by_name) {
    chosen.emplace_hint(chosen.end(), name, &info().tensors[tensor]);
  }
  return chosen;
}

const std::vector<Chunk>* Checkpoint::chunks_of(std::size_t tensor) const {
  if (contents_->chunks.empty()) return nullptr;
  const auto found = contents_->chunks.find(info().tensors[tensor].name);
  return found == contents_->chunks.end() ? nullptr : &found->second;
}

void Checkpoint::for_each_box(std::size_t tensor, const Bounds& bounds,
                              const std::function<void(const StoredBox&)>& visit) const {
  const TensorInfo& stored = info().tensors[tensor];
  const std::vector<Chunk>* const chunks = chunks_of(tensor);
  if (chunks == nullptr) return visit(stored_box(stored, open(stored.file)));
  for (const Chunk& chunk : *chunks) {
    if (is_empty(intersection(chunk.bounds, bounds))) continue;
    if (last_located_.first != &chunk) {
      last_located_ = {&chunk, chunk.locate(open(chunk.file), stored, chunk.bounds)};
    }
    visit(last_located_.second);
  }
}

bool Checkpoint::check_crcs(std::size_t tensor, bool also_deflated) const {
  if (is_plain(tensor)) return false;
  const TensorInfo& stored = info().tensors[tensor];
  bool has_all = true;
  for_each_box(tensor, bounds_of_shape(stored.shape), [&](const StoredBox& box) {
    has_all = has_all && box.entry && box.entry->has_crc();
    if (!box.entry || (box.entry->is_deflated && !also_deflated)) return;
    if (checked_entries_.emplace(box.file->stamp().inode, box.entry->offset).second) {
      check_crc(*box.file, *box.entry, describe(stored));
    }
  });
  return has_all;
}

std::shared_ptr<const File> Checkpoint::open(std::size_t file) const {
  if (files_[file]) return files_[file];
  auto opened = std::make_shared<const File>(op_, info().files[file]);
  opened->check_unchanged(contents_->stamps[file]);
  return opened;
}

Format format_of(std::string_view op, const fs::path& path) {
  refresh_name(path);
  std::error_code ignored;
  const bool is_npy = !fs::is_directory(path, ignored) &&
                      (has_npy_magic(File(op, path)) || path.extension() == ".npy");
  return is_npy ? Format::npy : Format::named;
}

std::optional<Checkpoint::Names> as_names(const std::optional<std::vector<std::string>>& names) {
  if (!names) return std::nullopt;
  return Checkpoint::Names(names->begin(), names->end());
}

std::string describe(const TensorInfo& tensor) {
  return tensor.name.empty() ? "the array" : "tensor " + in_quotes(tensor.name);
}

}  // namespace detail

FileInfo inspect(const fs::path& path) {
  constexpr std::string_view kOp = "inspect";
  return detail::Checkpoint(kOp, path, detail::format_of(kOp, path)).info();
}

}  // namespace stridemesh
