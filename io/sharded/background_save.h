#pragma once

#include <atomic>
#include <chrono>
#include <future>
#include <memory>
#include <thread>
#include <vector>

#include <stridemesh/dense/device_backend.h>
#include <stridemesh/io/format/pending_save.h>
#include <stridemesh/io/sharded/shares.h>

namespace stridemesh::detail {

/// What a save needs once the ranks have agreed on it. It holds no Context.
struct AgreedSave {
  std::unique_ptr<const SavePlan> plan;
  std::unique_ptr<PendingSave> pending{};  ///< On rank 0.
  std::filesystem::path drafts{};
  int rank = 0;
  int ranks = 1;
  std::chrono::duration<double> timeout{};

  File::Mode mode() const { return ranks > 1 ? File::Mode::write_shared : File::Mode::write; }
};

/// A thread that writes a snapshot, and on rank 0 commits it. It never communicates.
class BackgroundSave {
 public:
  /// `memory` holds the values of `shares`.
  BackgroundSave(AgreedSave save, std::vector<Share> shares, Handle memory);
  BackgroundSave(const BackgroundSave&) = delete;
  BackgroundSave& operator=(const BackgroundSave&) = delete;
  ~BackgroundSave();

  /// Collective the first time. Every call throws if the save has failed.
  void wait(const Context& context);
  bool was_awaited() const { return was_awaited_; }
  /// Waits for the thread. In a forked child, which has none, it does nothing.
  void join() const;
  /// join(), and prints an error that no wait() has thrown, which fails the program's exit.
  void finish_unheard();

 private:
  std::string op_;
  int fork_depth_;
  std::shared_ptr<std::atomic<bool>> is_cancelled_;
  std::shared_future<void> written_;
  std::shared_future<void> ended_;
  std::atomic<bool> was_awaited_ = false;
  std::exception_ptr error_;
};

/// What a context keeps between its saves in the background.
struct SaveHistory {
  std::shared_ptr<BackgroundSave> last;
  /// Fresh pages cost several times a copy into them, so the next snapshot uses these again.
  Handle memory;
  std::int64_t bytes = 0;

  static SaveHistory& of(const Context& context);
  /// The end of the program will wait for it.
  void set_last(std::shared_ptr<BackgroundSave> save);
};

/// Collective if the context has a save that nobody has waited for. It throws that one's error.
void wait_for_save(const Context& context);

}  // namespace stridemesh::detail
