// The pool's policy, on sizes alone.

#include <random>
#include <vector>

#include <gtest/gtest.h>

#include <stridemesh/dense/block_pool.h>

namespace stridemesh::test {
namespace {

using detail::BlockPool;
constexpr std::size_t kMebibyte = 1 << 20;

struct Heap {
  BlockPool::Block allocate(std::size_t size) {
    if (const auto kept = pool.take(size)) {
      EXPECT_GE(kept->size, size);
      EXPECT_LE(kept->size, size + size / 2);
      return *kept;
    }
    pool.add(size);
    held += size;
    faulted += size;
    return {nullptr, size};
  }
  void use_once(std::size_t size) { pool.give_back(allocate(size)); }

  std::size_t held = 0;
  std::size_t faulted = 0;
  BlockPool pool{[this](BlockPool::Block block) { held -= block.size; }};
};

TEST(BlockPool, HoldsThreeTimesTheMostThatWasLive) {
  std::mt19937 random(1);
  for (const bool grows : {true, false}) {
    Heap heap;
    std::size_t largest = 0;
    for (std::size_t step = 1; step <= 2000; ++step) {
      const std::size_t size = (grows ? step : 1 + random() % 2000) * kMebibyte / 40;
      heap.use_once(size);
      largest = std::max(largest, size);
      ASSERT_LE(heap.held, 3 * largest);
    }
  }
}

TEST(BlockPool, SteadyLoopsStopAllocating) {
  for (unsigned seed = 0; seed < 300; ++seed) {
    std::mt19937 random(seed);
    std::vector<std::size_t> sizes(1 + random() % 60);
    for (std::size_t& size : sizes) size = (8 + random() % 8) << (14 + random() % 8);
    const std::size_t live_at_once = 1 + random() % 6;
    Heap heap;
    for (int pass = 0; pass < 30; ++pass) {
      if (pass == 10) heap.faulted = 0;
      std::list<BlockPool::Block> live;
      for (const std::size_t size : sizes) {
        if (live.size() == live_at_once) {
          heap.pool.give_back(live.front());
          live.pop_front();
        }
        live.push_back(heap.allocate(size));
      }
      for (const BlockPool::Block block : live) heap.pool.give_back(block);
    }
    EXPECT_EQ(heap.faulted, 0) << seed;
  }
}

TEST(BlockPool, LetsGoOfWhatAnEarlierPhaseUsed) {
  Heap heap;
  heap.use_once(500 * kMebibyte);
  for (int step = 0; step < 2000; ++step) heap.use_once(10 * kMebibyte);
  EXPECT_EQ(heap.held, 10 * kMebibyte);
  EXPECT_EQ(heap.faulted, 510 * kMebibyte);
}

TEST(BlockPool, KeepsNoMoreThanItsCap) {
  Heap heap;
  const std::vector blocks{heap.allocate(BlockPool::kMostKept + 1), heap.allocate(1 << 30),
                           heap.allocate(1 << 30), heap.allocate(1 << 30)};
  for (const BlockPool::Block block : blocks) heap.pool.give_back(block);
  EXPECT_EQ(heap.held, BlockPool::kMostKept);
}

}  // namespace
}  // namespace stridemesh::test
