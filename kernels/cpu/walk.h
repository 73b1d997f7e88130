#pragma once

// Visits the positions of a LoopPlan.

#include <cstring>

#include <stridemesh/kernels/loop_plan.h>

namespace stridemesh::detail::cpu {

using Loop = LoopPlan::Loop;
using Pointers = std::array<std::byte*, kMaxOperands>;

inline constexpr std::int64_t kCacheLine = 64;

template <class T>
T load(const std::byte* from) {
  T value;
  std::memcpy(&value, from, sizeof(T));
  return value;
}

template <class T>
void store(std::byte* to, const T& value) {
  std::memcpy(to, &value, sizeof(T));
}

/// Loop `d`, or a loop of size 1 if there are fewer.
inline Loop loop_or_unit(const LoopPlan& plan, std::size_t d) {
  return d < plan.loops.size() ? plan.loops[d] : Loop{};
}

inline void step(Pointers& at, const Loop& loop, std::int64_t count) {
  for (int k = 0; k < kMaxOperands; ++k) at[k] += count * loop.strides[k];
}

using Position = std::array<std::int64_t, kMaxDims + 1>;

/// Steps `index` and `at` on in the loops from `first` outwards. After the last position it goes
/// back to the first, and returns false.
inline bool next_position(const LoopPlan& plan, std::size_t first, Position& index, Pointers& at) {
  for (std::size_t d = first; d < plan.loops.size(); ++d) {
    if (++index[d] < plan.loops[d].size) {
      step(at, plan.loops[d], 1);
      return true;
    }
    step(at, plan.loops[d], 1 - index[d]);
    index[d] = 0;
  }
  return false;
}

/// Calls `visit(pointers)` at each position of the loops from `first` outwards.
template <class Visit>
void for_each_position(const LoopPlan& plan, std::size_t first, const Visit& visit) {
  Position index{};
  Pointers at = plan.data;
  do {
    visit(at);
  } while (next_position(plan, first, index, at));
}

}  // namespace stridemesh::detail::cpu
