#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <mutex>
#include <thread>

namespace stridemesh::detail {

/// Runs jobs in order on one thread, which starts with the first job.
class Background {
 public:
  Background() = default;
  Background(const Background&) = delete;
  Background& operator=(const Background&) = delete;
  ~Background();

  std::shared_future<void> submit(std::function<void()> job);
  /// Of the job that ends last. It is not valid before the first.
  std::shared_future<void> last() const;

 private:
  void work();

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::packaged_task<void()>> jobs_;
  bool stopping_ = false;
  std::shared_future<void> last_;
  std::thread thread_;
};

}  // namespace stridemesh::detail
