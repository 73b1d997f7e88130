#include <algorithm>
#include <cmath>

#include <stridemesh/kernels/combine.h>
#include <stridemesh/kernels/cpu/arithmetic.h>
#include <stridemesh/kernels/cpu/simd.h>

namespace stridemesh::detail::cpu {
namespace {

/// Narrow floats are computed in a wider float, this many at a time.
constexpr std::int64_t kBatch = 256;
using Batch = std::array<std::byte, kBatch * sizeof(double)>;

constexpr bool is_small_float(DType dtype) { return accumulator_of(dtype) != dtype; }

constexpr bool is_exact_in_float32(DType dtype) {
  return element_size(dtype) <= 2 || dtype == DType::float32 || dtype == DType::complex64;
}

template <class To, class From>
void cast_row(const Pointers& rows, std::int64_t count) {
  std::byte* __restrict const out = rows[0];
  const std::byte* __restrict const in = rows[1];
  for (std::int64_t i = 0; i < count; ++i) {
    store(out + i * sizeof(To), convert<To>(load<From>(in + i * sizeof(From))));
  }
}

/// Values that fit in an int32 need none of convert()'s special cases, and convert as vectors.
template <class To, class From>
void truncate_row(const Pointers& rows, std::int64_t count) {
  for (std::int64_t begin = 0; begin < count; begin += kBatch) {
    std::byte* __restrict const out = rows[0] + begin * sizeof(To);
    std::byte* __restrict const in = rows[1] + begin * sizeof(From);
    const std::int64_t n = std::min(kBatch, count - begin);
    int misfits = 0;
    for (std::int64_t i = 0; i < n; ++i) {
      misfits |= !(std::fabs(static_cast<float>(load<From>(in + i * sizeof(From)))) < 0x1p31F);
    }
    if (misfits != 0) {
      cast_row<To, From>({out, in}, n);
      continue;
    }
    for (std::int64_t i = 0; i < n; ++i) {
      const auto whole = static_cast<std::int32_t>(load<From>(in + i * sizeof(From)));
      store(out + i * sizeof(To), static_cast<To>(whole));
    }
  }
}

template <class T, ReduceOp kOp>
void combine_row(const Pointers& rows, std::int64_t count) {
  const Pointers at = rows;
  for (std::int64_t i = 0; i < count; ++i) {
    const std::size_t offset = i * sizeof(T);
    store(at[0] + offset, combine<kOp>(load<T>(at[1] + offset), load<T>(at[2] + offset)));
  }
}

/// Null for the casts that convert() defines by way of float32 or float64.
RowFunction direct_cast(DType to, DType from) {
  if (to == DType::float32 && is_small_float(from)) return simd().widen(from);
  if (from == DType::float32 && is_small_float(to)) return simd().narrow(to);
  return visit_dtype(to, [&]<class To>(To) {
    return visit_dtype(from, []<class From>(From) -> RowFunction {
      constexpr bool kDirect = std::is_same_v<To, From> || std::is_same_v<From, double> ||
                               (!kIsSmallFloat<To> && !kIsSmallFloat<From>);
      if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To>) {
        return truncate_row<To, From>;
      } else if constexpr (kDirect) {
        return cast_row<To, From>;
      } else {
        return nullptr;
      }
    });
  });
}

RowFunction direct_combine(DType dtype, ReduceOp op) {
  return visit_dtype(dtype, [&]<class T>(T) -> RowFunction {
    if constexpr (is_floating_point(kElementDType<T>)) {
      return simd().combine(dtype, op);
    } else {
      constexpr std::array kRows{combine_row<T, ReduceOp::sum>, combine_row<T, ReduceOp::prod>,
                                 combine_row<T, ReduceOp::max>, combine_row<T, ReduceOp::min>};
      return kRows.at(static_cast<std::size_t>(op));
    }
  });
}

}  // namespace

RowKernel cast_rows(DType to, DType from) {
  if (const RowFunction direct = direct_cast(to, from)) return direct;
  const DType middle = is_exact_in_float32(from) ? DType::float32 : DType::float64;
  return [first = direct_cast(middle, from), second = direct_cast(to, middle), to, from](
             const Pointers& rows, std::int64_t count) {
    alignas(kCacheLine) Batch batch;
    for (std::int64_t i = 0; i < count; i += kBatch) {
      const std::int64_t n = std::min(kBatch, count - i);
      first({batch.data(), rows[1] + i * element_size(from)}, n);
      second({rows[0] + i * element_size(to), batch.data()}, n);
    }
  };
}

RowKernel combine_rows(DType dtype, ReduceOp op) {
  if (!is_small_float(dtype)) return direct_combine(dtype, op);
  return [widen = simd().widen(dtype), reduce = simd().combine(DType::float32, op),
          narrow = simd().narrow(dtype),
          size = element_size(dtype)](const Pointers& rows, std::int64_t count) {
    alignas(kCacheLine) Batch a;
    alignas(kCacheLine) Batch b;
    for (std::int64_t i = 0; i < count; i += kBatch) {
      const std::int64_t n = std::min(kBatch, count - i);
      widen({a.data(), rows[1] + i * size}, n);
      widen({b.data(), rows[2] + i * size}, n);
      reduce({a.data(), a.data(), b.data()}, n);
      narrow({rows[0] + i * size, a.data()}, n);
    }
  };
}

}  // namespace stridemesh::detail::cpu
