#include <optional>

#include <stridemesh/dense/error.h>
#include <stridemesh/dist/sync/failure_notices.h>
#include <stridemesh/dist/transport/deadline.h>

namespace stridemesh::detail {
namespace {

enum class NoteKind : std::uint64_t { failed, where_are_you, here, elsewhere };

struct NoteHead {
  NoteKind kind;
  std::uint64_t number;  // The messages delivered, or the mismatch check that was asked about.
};

std::string note_of(NoteHead head, std::string_view text = {}) {
  return std::string(reinterpret_cast<const char*>(&head), sizeof head).append(text);
}

}  // namespace

void FailureNotices::read(std::string_view op, std::uint64_t mismatch_check) {
  while (const std::optional<Note> note = back_end_.take_note()) {
    NoteHead head{};
    const std::string text =
        note->text.substr(note->text.copy(reinterpret_cast<char*>(&head), sizeof head));
    if (head.kind == NoteKind::failed) {
      failures_.try_emplace(note->peer, Failure{head.number, text});
    } else if (head.kind == NoteKind::where_are_you) {
      const NoteKind answer = head.number == mismatch_check ? NoteKind::here : NoteKind::elsewhere;
      back_end_.post_note({note->peer, note_of({answer, head.number}, op)});
    } else if (head.number == called_for_ && head.kind == NoteKind::here) {
      absent_.erase(note->peer);
    } else if (head.number == called_for_) {
      absent_[note->peer] = text;
    }
  }
}

void FailureNotices::report_failure(int peer, const Failure& failure) {
  back_end_.post_note({peer, note_of({NoteKind::failed, failure.delivered}, failure.cause)});
}

void FailureNotices::poll_ranks(std::uint64_t mismatch_check, std::span<const int> ranks) {
  called_for_ = mismatch_check;
  absent_.clear();
  const std::string question = note_of({NoteKind::where_are_you, mismatch_check});
  for (const int rank : ranks) {
    if (rank != back_end_.rank() && back_end_.post_note({rank, question})) absent_[rank] = "";
  }
}

std::vector<int> FailureNotices::absent_from(std::uint64_t mismatch_check) const {
  std::vector<int> ranks;
  if (mismatch_check != called_for_) return ranks;
  for (const auto& [rank, op] : absent_) {
    // A rank that gave up before the poll cannot answer, but it is not the one to blame.
    if (!failures_.contains(rank)) ranks.push_back(rank);
  }
  return ranks;
}

std::string FailureNotices::whereabouts(std::uint64_t mismatch_check) const {
  std::map<std::string, std::vector<int>> by_op;
  for (const int rank : absent_from(mismatch_check)) by_op[absent_.at(rank)].push_back(rank);
  by_op.erase("");
  std::string text;
  for (const auto& [op, ranks] : by_op) {
    text += concat("; ", name_ranks(ranks), ranks.size() == 1 ? " is" : " are", " waiting in ", op,
                   " with other ranks");
  }
  return text;
}

}  // namespace stridemesh::detail
