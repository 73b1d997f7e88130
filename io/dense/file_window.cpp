#include <algorithm>
#include <cstring>
#include <utility>

#include <unistd.h>

#include <stridemesh/io/dense/file_window.h>
#include <stridemesh/kernels/cpu/simd.h>

namespace stridemesh::detail {

FileWindow::~FileWindow() { cpu::simd().end_streaming(); }

void FileWindow::read(Run run, std::byte* target, bool streamed) {
  constexpr std::int64_t kShortestStreamed = 256;
  while (run.length > 0) {
    if (run.begin >= shown_.end()) move_to(run.begin);
    const std::int64_t count = std::min(run.length, shown_.end() - run.begin);
    if (streamed && count >= kShortestStreamed) {
      stream({run.begin, count}, target);
    } else {
      std::memcpy(target, data_ + (run.begin - shown_.begin), count);
    }
    target += count;
    run = {run.begin + count, run.length - count};
  }
}

void FileWindow::check() const {
  if (!mapping_ || !mapping_->is_lost()) return;
  file_.check_unchanged(file_.stamp());
  file_.fail("cannot read: the system has lost a part of the file");
}

void FileWindow::stream(Run run, std::byte* target) {
  // The hardware does not prefetch across gaps, so each run fetches the likely next one.
  const std::int64_t next = 2 * run.begin - std::exchange(last_streamed_, run.begin);
  const std::int64_t fetched = std::clamp<std::int64_t>(shown_.end() - next, 0, run.length);
  const auto line_count = static_cast<std::size_t>(fetched / cpu::kCacheLine);
  while (lines_.size() < line_count) lines_.push_back(lines_.size() * cpu::kCacheLine);
  lines_.resize(line_count);
  cpu::Lookahead ahead(lines_, {fetched > 0 ? data_ + (next - shown_.begin) : data_}, run.length);
  cpu::simd().stream(target, data_ + (run.begin - shown_.begin), run.length, ahead);
}

void FileWindow::move_to(std::int64_t offset) {
  check();
  mapping_.reset();
  shown_ = {offset, std::min(capacity_, end_ - offset)};
  if (shown_.length >= kLongRunBytes && try_map(offset)) return;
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
