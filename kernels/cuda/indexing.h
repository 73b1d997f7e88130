#pragma once

// From a thread's flat index to byte offsets.
//
// Indices have 32 bits, so that division is a multiply and a shift; work with more elements is
// split into several launches, which also keeps every grid within its limit. Offsets always have 64
// bits, so a view may span any number of bytes.

#include <algorithm>
#include <bit>
#include <cstdlib>

#include <stridemesh/dense/int_math.h>
#include <stridemesh/kernels/cuda/thread.h>
#include <stridemesh/kernels/loop_plan.h>

// NOLINTBEGIN(modernize-avoid-c-arrays): device code cannot call the members of std::array.
namespace stridemesh::detail::cuda {

using Loop = LoopPlan::Loop;

/// Leaves room below 2^31 for the items that pad rows and blocks.
inline constexpr std::int64_t kMaxElementsPerLaunch = std::int64_t{1} << 30;

/// Exact for dividends and divisors below 2^31 (Granlund and Montgomery, 1994).
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(std::int64_t value)
      : value_(static_cast<std::uint32_t>(value)), shift_(std::bit_width(value_ - 1)) {
    const std::uint64_t excess = (std::uint64_t{1} << shift_) - value_;
    multiplier_ = static_cast<std::uint32_t>((excess << 32) / value_ + 1);
  }

  /// Divides `index` in place, and returns the remainder.
  STRIDEMESH_THREAD_CODE std::uint32_t take(std::uint32_t& index) const {
    const auto high = static_cast<std::uint32_t>((std::uint64_t{index} * multiplier_) >> 32);
    const std::uint32_t quotient = (high + index) >> shift_;
    const std::uint32_t remainder = index - quotient * value_;
    index = quotient;
    return remainder;
  }

 private:
  std::uint32_t value_ = 1;
  std::uint32_t shift_ = 0;
  std::uint32_t multiplier_ = 1;
};

/// A Divisor that falls back to 64-bit division where it must.
class WideDivisor {
 public:
  WideDivisor() = default;
  explicit WideDivisor(std::int64_t value)
      : value_(value), narrow_(value <= INT32_MAX ? value : 1) {}

  STRIDEMESH_HOST_DEVICE std::int64_t value() const { return value_; }

  /// Divides `index` in place, and returns the remainder.
  STRIDEMESH_THREAD_CODE std::int64_t take(std::int64_t& index) const {
    if ((index | value_) <= INT32_MAX) {
      auto quotient = static_cast<std::uint32_t>(index);
      const std::uint32_t remainder = narrow_.take(quotient);
      index = quotient;
      return remainder;
    }
    const std::int64_t quotient = divide(index, value_);
    const std::int64_t remainder = index - quotient * value_;
    index = quotient;
    return remainder;
  }

 private:
  /// Rare, and too long to have a copy at each use.
  STRIDEMESH_CALLED_CODE static std::int64_t divide(std::int64_t a, std::int64_t b) {
    return a / b;
  }

  std::int64_t value_ = 1;
  Divisor narrow_;
};

/// Nested loops over the first kOperands operands of a plan, innermost first.
template <int kOperands, class Count = std::uint32_t>
class LoopNest {
 public:
  struct Offsets {
    std::int64_t of[kOperands];
  };

  LoopNest() = default;
  LoopNest(const LoopPlan& plan, std::size_t first_loop) {
    for (std::size_t i = first_loop; i < plan.loops.size(); ++i) add(plan.loops[i]);
  }

  void add(const Loop& loop) {
    count_ *= static_cast<Count>(loop.size);
    if (loop.size <= 1) return;
    Level& level = levels_[depth_++];
    level.size = decltype(level.size)(loop.size);
    std::copy_n(loop.strides.begin(), kOperands, level.strides);
  }

  STRIDEMESH_HOST_DEVICE Count count() const { return count_; }

  STRIDEMESH_THREAD_CODE Offsets at(Count index) const {
    Offsets offsets{};
    int level = 0;
    STRIDEMESH_ROLLED
    for (; level + 1 < depth_; ++level) advance(offsets, level, levels_[level].size.take(index));
    advance(offsets, level, index);
    return offsets;
  }

 private:
  struct Level {
    std::conditional_t<sizeof(Count) == 4, Divisor, WideDivisor> size;
    std::int64_t strides[kOperands] = {};
  };

  STRIDEMESH_THREAD_CODE void advance(Offsets& offsets, int level, Count steps) const {
    STRIDEMESH_UNROLLED
    for (int k = 0; k < kOperands; ++k) offsets.of[k] += levels_[level].strides[k] * steps;
  }

  Level levels_[kMaxDims + 1];
  int depth_ = 0;
  Count count_ = 1;
};

/// For work that cannot be split into launches at will.
template <int kOperands>
using WideNest = LoopNest<kOperands, std::int64_t>;

/// Calls `work` on pieces of the plan that are not empty and have at most `limit` elements.
template <class Plan, class Work>
void for_each_piece(Plan plan, std::int64_t limit, const Work& work) {
  while (plan.count() > limit) {
    const auto longest =
        std::max_element(plan.loops.begin(), plan.loops.end(),
                         [](const Loop& a, const Loop& b) { return a.size < b.size; });
    const std::int64_t size = longest->size;
    // A power of two, so that the rest is aligned as well as the whole.
    const auto head = static_cast<std::int64_t>(std::bit_floor<std::uint64_t>(size - 1));
    longest->size = head;
    for_each_piece(plan, limit, work);
    longest->size = size - head;
    for (int k = 0; k < plan.operands; ++k) plan.data[k] += head * longest->strides[k];
  }
  if (plan.count() > 0) work(plan);
}

/// The largest power of two, up to a word, that divides all of an operand's addresses when the
/// loops before `first_loop` stand still.
inline int alignment_of(const LoopPlan& plan, int operand, std::size_t first_loop = 0) {
  std::uint64_t bits = reinterpret_cast<std::uintptr_t>(plan.data[operand]) | kWordBytes;
  for (std::size_t i = first_loop; i < plan.loops.size(); ++i) {
    bits |= static_cast<std::uint64_t>(plan.loops[i].strides[operand]);
  }
  return 1 << std::countr_zero(bits);
}

/// Walks a loop the other way if the input runs backwards along it.
inline void read_forwards(LoopPlan& plan, Loop& loop) {
  if (loop.strides[1] >= 0) return;
  for (int k = 0; k < plan.operands; ++k) {
    plan.data[k] += (loop.size - 1) * loop.strides[k];
    loop.strides[k] = -loop.strides[k];
  }
}

}  // namespace stridemesh::detail::cuda
// NOLINTEND(modernize-avoid-c-arrays)
