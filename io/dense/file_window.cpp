#include <algorithm>
#include <cstring>
#include <utility>

#include <unistd.h>

#include <stridemesh/io/dense/file_window.h>

namespace stridemesh::detail {

FileWindow::~FileWindow() { cpu::simd().end_streaming(); }

void FileWindow::copy(std::span<const std::byte> bytes, std::byte* target, bool may_stream) {
  constexpr std::int64_t kShortestStreamed = 256;
  const std::int64_t length = std::ssize(bytes);
  const bool fills_lines =
      (reinterpret_cast<std::intptr_t>(target) | length) % cpu::kCacheLine == 0;
  if (!streams_ || !may_stream || (length < kShortestStreamed && !fills_lines)) {
    std::memcpy(target, bytes.data(), length);
    return;
  }
  // The hardware does not prefetch across gaps, so each run fetches the likely next one.
  const std::int64_t begin = bytes.data() - data_;
  const std::int64_t next = 2 * begin - std::exchange(last_streamed_, begin);
  const std::int64_t fetched =
      next > begin ? std::clamp<std::int64_t>(shown_.length - next, 0, length) : 0;
  const auto line_count = static_cast<std::size_t>(fetched / cpu::kCacheLine);
  while (lines_.size() < line_count) lines_.push_back(lines_.size() * cpu::kCacheLine);
  lines_.resize(line_count);
  cpu::Lookahead ahead(lines_, {fetched > 0 ? data_ + next : data_}, length);
  stream_(target, bytes.data(), length, ahead);
}

void FileWindow::check() const {
  if (!mapping_ || !mapping_->is_lost()) return;
  file_.check_unchanged(file_.stamp());
  file_.fail("cannot read: the system has lost a part of the file");
}

void FileWindow::move_to(std::int64_t offset, std::int64_t end) {
  check();
  mapping_.reset();
  shown_ = {offset, std::min(capacity_, end - offset)};
  if (shown_.length >= kLongRunBytes && !file_.is_decoded() && try_map(offset)) return;
  buffer_.resize(shown_.length);
  file_.read(offset, buffer_);
  data_ = buffer_.data();
}

bool FileWindow::try_map(std::int64_t offset) {
  const std::int64_t begin = offset - offset % ::sysconf(_SC_PAGESIZE);
  const std::int64_t length = shown_.end() - begin;
  data_ = mapping_.emplace(file_, begin, length).data();
  if (data_ == nullptr) return false;
  shown_ = {begin, length};
  return true;
}

}  // namespace stridemesh::detail
