#include <atomic>
#include <shared_mutex>
#include <thread>

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <stridemesh/dense/fork.h>

namespace stridemesh::test {
namespace {

TEST(Fork, AChildFindsLocksFreeAndTheirDataIntact) {
  detail::ForkSafe<> inner;
  detail::ForkSafe<std::shared_mutex> outer;
  std::atomic<int> changes = 0;  // They come by the thousand.
  const std::jthread writer([&](const std::stop_token& stop) {
    for (; !stop.stop_requested(); std::this_thread::yield()) {
      const std::lock_guard first(outer);
      const std::lock_guard second(inner);
      for (int i = 0; i < 1000; ++i) ++changes;
    }
  });
  while (changes == 0) std::this_thread::yield();
  for (int i = 0; i < 30; ++i) {
    const pid_t child = fork();
    if (child == 0) {
      const bool is_intact = inner.try_lock() && outer.try_lock_shared() && changes % 1000 == 0;
      _exit(is_intact && detail::fork_depth() == 1 && detail::thread_was_forked() ? 0 : 1);
    }
    int status = -1;
    waitpid(child, &status, 0);
    ASSERT_EQ(status, 0);
  }
  EXPECT_FALSE(detail::thread_was_forked());
}

}  // namespace
}  // namespace stridemesh::test
