#include <stridemesh/dense/interrupt.h>
#include <stridemesh/dist/execute/background.h>

namespace stridemesh::detail {

Background::~Background() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_one();
  if (thread_.joinable()) thread_.join();
}

std::shared_future<void> Background::submit(std::function<void()> job) {
  const std::lock_guard lock(mutex_);
  if (!thread_.joinable()) thread_ = std::thread([this] { work(); });
  last_ = jobs_.emplace_back(std::move(job)).get_future();
  changed_.notify_one();
  return last_;
}

std::shared_future<void> Background::last() const {
  const std::lock_guard lock(mutex_);
  return last_;
}

void Background::work() {
  ignore_interrupts_on_this_thread();
  while (true) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return stopping_ || !jobs_.empty(); });
    if (jobs_.empty()) return;
    std::packaged_task<void()> task = std::move(jobs_.front());
    jobs_.pop_front();
    lock.unlock();
    task();
  }
}

}  // namespace stridemesh::detail
