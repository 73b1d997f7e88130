#include <utility>

#include <stridemesh/dense/error.h>
#include <stridemesh/dist/transport/nccl_notices.h>

namespace stridemesh::detail {
namespace {

/// Starts a notice. The context's own notes start with a small number.
constexpr std::string_view kNoticeMark = "NCCL abort";

struct NoticeHead {
  std::uint64_t finished;
  std::uint64_t loses_work;
};

}  // namespace

AbortNotices::AbortNotices(std::shared_ptr<Communicator> host)
    : host_(std::move(host)), any_thread_(host_->allows_background_thread()) {}

void AbortNotices::note_caller() {
  if (are_within_reach()) return;
  const std::lock_guard lock(mutex_);  // The thread before may still be reading.
  caller_ = std::this_thread::get_id();
}

void AbortNotices::send(std::span<const std::uint64_t> finished, bool loses_work,
                        const std::string& cause) {
  const std::lock_guard lock(mutex_);
  if (!are_within_reach()) return;
  for (int peer = 0; peer < host_->size(); ++peer) {
    if (peer == host_->rank()) continue;
    const NoticeHead head{finished[peer], loses_work};
    const std::string_view bytes(reinterpret_cast<const char*>(&head), sizeof head);
    try {
      host_->post_note({peer, concat(kNoticeMark, bytes, cause)});
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the abort must go on.
    }
  }
}

std::map<int, AbortNotice> AbortNotices::read() {
  const std::lock_guard lock(mutex_);
  if (are_within_reach()) sort_incoming();
  return notices_;
}

bool AbortNotices::post_note(const Note& note) {
  const std::lock_guard lock(mutex_);
  return host_->post_note(note);
}

std::optional<Note> AbortNotices::take_note() {
  const std::lock_guard lock(mutex_);
  if (other_notes_.empty()) sort_incoming();
  if (other_notes_.empty()) return std::nullopt;
  Note note = std::move(other_notes_.front());
  other_notes_.pop_front();
  return note;
}

void AbortNotices::abort_host(const std::string& cause) {
  const std::lock_guard lock(mutex_);
  host_->abort(cause);
}

void AbortNotices::sort_incoming() {
  while (std::optional<Note> note = host_->take_note()) {
    std::string_view text = note->text;
    if (!text.starts_with(kNoticeMark)) {
      other_notes_.push_back(std::move(*note));
      continue;
    }
    NoticeHead head{};
    text.remove_prefix(kNoticeMark.size());
    text.remove_prefix(text.copy(reinterpret_cast<char*>(&head), sizeof head));
    notices_[note->peer] = {head.finished, head.loses_work != 0, std::string(text)};
  }
}

}  // namespace stridemesh::detail
