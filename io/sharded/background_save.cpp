#include <cstdio>
#include <cstdlib>
#include <mutex>

#include <stridemesh/dense/fork.h>
#include <stridemesh/dense/interrupt.h>
#include <stridemesh/dist/execute/context_state.h>
#include <stridemesh/dist/sync/control.h>
#include <stridemesh/dist/sync/supervisor.h>
#include <stridemesh/io/dense/writer.h>
#include <stridemesh/io/format/folder.h>
#include <stridemesh/io/sharded/background_save.h>
#include <stridemesh/io/sharded/reports.h>

namespace stridemesh::detail {
namespace {

/// A context may never be destroyed, as under exit() or Python.
struct SavesAtExit {
  ForkSafe<> mutex;
  std::vector<std::weak_ptr<BackgroundSave>> saves;
  bool is_registered = false;
  std::atomic<int> failed_at_depth = -1;  ///< The fork_depth() of a failure that nobody has heard.

  static SavesAtExit& get() {
    return lasting([] { return SavesAtExit(); });
  }
  static void finish_all() {
    std::unique_lock lock(get().mutex);
    const std::vector<std::weak_ptr<BackgroundSave>> saves = get().saves;
    lock.unlock();
    for (const std::weak_ptr<BackgroundSave>& weak : saves) {
      if (const std::shared_ptr<BackgroundSave> save = weak.lock()) save->finish_unheard();
    }
    // A scheduler must not take the job for a success. glibc goes on with the other handlers.
    if (get().failed_at_depth == fork_depth()) std::exit(EXIT_FAILURE);
  }
};

/// What the thread owns. So a forked child, which lacks the thread, leaves the drafts alone.
struct SaveWork {
  AgreedSave save;
  std::vector<Share> shares;
  Handle memory;
  std::shared_ptr<std::atomic<bool>> is_cancelled;
  std::promise<void> written{};

  std::vector<std::uint64_t> write() {
    DraftWriter writer(*save.plan, save.drafts, save.mode());
    for (const Share& share : shares) writer.write(share.tensor, share.part, share.values);
    std::vector<std::uint64_t> checksums = writer.finish();
    if (save.rank > 0) leave_report(*save.plan, save.drafts, save.rank, checksums);
    return checksums;
  }

  void run() {
    std::vector<std::uint64_t> checksums;
    try {
      checksums = write();
    } catch (...) {
      // Rank 0 removes the drafts when another rank fails, whose error is then the one to tell.
      refresh_name(save.drafts);
      is_taken(save.drafts) ? written.set_exception(std::current_exception()) : written.set_value();
      leave_failure_notice(save.drafts);
      throw;
    }
    written.set_value();
    if (!save.pending) return;
    collect_reports(
        *save.plan, save.drafts, save.ranks, save.timeout, [&] { return is_cancelled->load(); },
        checksums);
    save.pending->commit(checksums);
  }
};

void await_interruptibly(const std::shared_future<void>& future) {
  while (future.wait_for(kWaitSlice) != std::future_status::ready) poll_interrupt();
}

}  // namespace

BackgroundSave::BackgroundSave(AgreedSave save, std::vector<Share> shares, Handle memory)
    : op_(save.plan->op),
      fork_depth_(fork_depth()),
      is_cancelled_(std::make_shared<std::atomic<bool>>(false)) {
  auto work = std::make_unique<SaveWork>(
      SaveWork{std::move(save), std::move(shares), std::move(memory), is_cancelled_});
  written_ = work->written.get_future();
  std::packaged_task<void(std::unique_ptr<SaveWork>)> task([](std::unique_ptr<SaveWork> given) {
    const std::unique_ptr<SaveWork> own = std::move(given);  // The drafts go before the task ends.
    ignore_interrupts_on_this_thread();
    own->run();
  });
  ended_ = task.get_future();
  std::thread(std::move(task), std::move(work)).detach();
}

BackgroundSave::~BackgroundSave() { finish_unheard(); }

void BackgroundSave::wait(const Context& context) {
  if (!was_awaited_) {
    context.state().supervisor().check_usable(op_);
    // A rank's own error comes first, since rank 0 only learns that there was one.
    for (const std::shared_future<void>* step : {&written_, &ended_}) {
      await_interruptibly(*step);
      try {
        agree(context.state().comm(), op_, [&] { step->get(); });
      } catch (const CommError&) {
        throw;  // The others may yet finish their parts.
      } catch (const Error&) {
        if (!error_) error_ = std::current_exception();
        *is_cancelled_ = true;
      }
    }
    was_awaited_ = true;
  }
  if (error_) std::rethrow_exception(error_);
}

void BackgroundSave::join() const {
  if (fork_depth() == fork_depth_) ended_.wait();
}

void BackgroundSave::finish_unheard() {
  join();
  if (fork_depth() != fork_depth_ || was_awaited_.exchange(true)) return;
  try {
    ended_.get();
  } catch (const std::exception& error) {
    error_ = std::current_exception();
    std::fprintf(stderr, "stridemesh: a save in the background has failed: %s\n", error.what());
    SavesAtExit::get().failed_at_depth = fork_depth_;
  }
}

SaveHistory& SaveHistory::of(const Context& context) {
  std::shared_ptr<void>& kept = context.state().saves;
  if (!kept) kept = std::make_shared<SaveHistory>();
  return *static_cast<SaveHistory*>(kept.get());
}

void SaveHistory::set_last(std::shared_ptr<BackgroundSave> save) {
  last = std::move(save);
  SavesAtExit& all = SavesAtExit::get();
  const std::lock_guard lock(all.mutex);
  std::erase_if(all.saves, [](const auto& weak) { return weak.expired(); });
  all.saves.push_back(last);
  if (!std::exchange(all.is_registered, true)) std::atexit(SavesAtExit::finish_all);
}

void wait_for_save(const Context& context) {
  const std::shared_ptr<BackgroundSave>& last = SaveHistory::of(context).last;
  if (last && !last->was_awaited()) last->wait(context);
}

}  // namespace stridemesh::detail
