#pragma once

#include <cstdint>
#include <initializer_list>
#include <numeric>
#include <utility>
#include <vector>

namespace stridemesh::command::cases {

/// SplitMix64. Unlike <random>'s distributions, it draws the same with every standard library.
class Random {
 public:
  explicit Random(std::uint64_t seed) : state_(seed) {}

  std::uint64_t bits() {
    std::uint64_t mixed = state_ += 0x9E3779B97F4A7C15;
    mixed = (mixed ^ (mixed >> 30)) * 0xBF58476D1CE4E5B9;
    mixed = (mixed ^ (mixed >> 27)) * 0x94D049BB133111EB;
    return mixed ^ (mixed >> 31);
  }

  std::int64_t below(std::int64_t count) { return static_cast<std::int64_t>(bits() % count); }
  /// Both ends are included.
  std::int64_t between(std::int64_t low, std::int64_t high) { return low + below(high - low + 1); }
  bool one_in(std::int64_t count) { return below(count) == 0; }

  template <class T>
  T among(std::initializer_list<T> choices) {
    return choices.begin()[below(std::ssize(choices))];
  }

  std::vector<std::int64_t> permutation(std::int64_t count) {
    std::vector<std::int64_t> order(count);
    std::iota(order.begin(), order.end(), 0);
    for (std::int64_t i = count - 1; i > 0; --i) std::swap(order[i], order[below(i + 1)]);
    return order;
  }

  /// `count` sizes that add up to `total`.
  std::vector<std::int64_t> partition(std::int64_t total, std::int64_t count) {
    std::vector<std::int64_t> sizes(count);
    while (total > 0) {
      const std::int64_t share = between(1, (total + 1) / 2);
      sizes[below(count)] += share;
      total -= share;
    }
    return sizes;
  }

 private:
  std::uint64_t state_;
};

}  // namespace stridemesh::command::cases
