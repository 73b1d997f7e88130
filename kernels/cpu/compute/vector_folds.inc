// Part of vector_loops.cpp: reductions of float32 and float64.

HWY_BEFORE_NAMESPACE();
namespace stridemesh::detail::cpu::HWY_NAMESPACE::folds {

namespace hn = hwy::HWY_NAMESPACE;

/// AVX-512 keeps to the width of AVX2, so that both add in one order, and short rows fill vectors.
template <class T>
using Lanes = hn::CappedTag<T, 32 / sizeof(T)>;

template <ReduceOp kOp, class Vector>
HWY_INLINE Vector join(Vector a, Vector b) {
  if constexpr (kOp == ReduceOp::sum || kOp == ReduceOp::prod) {
    return kOp == ReduceOp::sum ? hn::Add(a, b) : hn::Mul(a, b);
  } else if constexpr (HWY_ARCH_X86 != 0) {
    // These give their second operand in a tie, and if either is NaN.
    return hn::IfThenElse(hn::Eq(b, b), kOp == ReduceOp::max ? hn::Max(b, a) : hn::Min(b, a), b);
  } else {
    const auto b_wins = kOp == ReduceOp::max ? hn::Gt(b, a) : hn::Lt(b, a);
    return hn::IfThenElse(hn::Or(b_wins, hn::IsNaN(b)), b, a);
  }
}

template <ReduceOp kOp, class Tag>
HWY_INLINE hn::TFromD<Tag> join_lanes(Tag tag, hn::Vec<Tag> x) {
  if constexpr (hn::MaxLanes(Tag()) == 1) {
    return hn::GetLane(x);
  } else {
    const hn::Half<decltype(tag)> half;
    return join_lanes<kOp>(half, join<kOp>(hn::LowerHalf(half, x), hn::UpperHalf(half, x)));
  }
}

template <ReduceOp kOp, class T>
HWY_INLINE T fold_row(const std::byte* row, std::int64_t length) {
  const Lanes<T> d;
  constexpr std::int64_t kLanes = hn::MaxLanes(d);
  const T* const in = reinterpret_cast<const T*>(row);
  T result = element<T>(row, 0);
  std::int64_t i = 1;
  if (length >= kLanes) {
    auto total = hn::LoadU(d, in);
    for (i = kLanes; i + 4 * kLanes <= length; i += 4 * kLanes) {
      const auto a = join<kOp>(hn::LoadU(d, in + i), hn::LoadU(d, in + i + kLanes));
      const auto b =
          join<kOp>(hn::LoadU(d, in + i + 2 * kLanes), hn::LoadU(d, in + i + 3 * kLanes));
      total = join<kOp>(total, join<kOp>(a, b));
    }
    for (; i + kLanes <= length; i += kLanes) total = join<kOp>(total, hn::LoadU(d, in + i));
    result = join_lanes<kOp>(d, total);
  }
  for (; i < length; ++i) result = combine<kOp>(result, element<T>(row, i));
  return result;
}

template <ReduceOp kOp, class T>
void each_row(std::byte* out, const Rows& rows) {
  for (std::int64_t r = 0; r < rows.count; ++r) {
    set_element(out, r, fold_row<kOp, T>(rows.data + r * rows.stride, rows.length));
  }
}

template <ReduceOp kOp, class T>
void each_column(std::byte* out, const Rows& rows) {
  const Lanes<T> d;
  constexpr std::int64_t kLanes = hn::MaxLanes(d);
  const Rows in = rows;
  const std::int64_t whole = in.length - in.length % kLanes;
  const auto row = [&](std::int64_t r) {
    return reinterpret_cast<const T*>(in.data + r * in.stride);
  };
  T* const totals = reinterpret_cast<T*>(out);
  std::memcpy(out, in.data, in.length * sizeof(T));
  std::int64_t r = 1;
  // Four rows at a time keep more reads in flight, and save passes over the output.
  for (; r + 4 <= in.count; r += 4) {
    for (std::int64_t i = 0; i < whole; i += kLanes) {
      const auto a = join<kOp>(hn::LoadU(d, row(r) + i), hn::LoadU(d, row(r + 1) + i));
      const auto b = join<kOp>(hn::LoadU(d, row(r + 2) + i), hn::LoadU(d, row(r + 3) + i));
      hn::StoreU(join<kOp>(hn::LoadU(d, totals + i), join<kOp>(a, b)), d, totals + i);
    }
  }
  for (; r < in.count; ++r) {
    for (std::int64_t i = 0; i < whole; i += kLanes) {
      hn::StoreU(join<kOp>(hn::LoadU(d, totals + i), hn::LoadU(d, row(r) + i)), d, totals + i);
    }
  }
  for (std::int64_t i = whole; i < in.length; ++i) {
    T total = element<T>(out, i);
    for (r = 1; r < in.count; ++r)
      total = combine<kOp>(total, element<T>(in.data + r * in.stride, i));
    set_element(out, i, total);
  }
}

}  // namespace stridemesh::detail::cpu::HWY_NAMESPACE::folds
HWY_AFTER_NAMESPACE();
