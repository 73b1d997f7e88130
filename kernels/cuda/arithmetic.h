#pragma once

// Casts and reductions of elements.

#include <stridemesh/kernels/combine.h>
#include <stridemesh/kernels/cuda/elements.h>
#include <stridemesh/kernels/cuda/float8.h>
#include <stridemesh/kernels/cuda/packs.h>

namespace stridemesh::detail::cuda {

/// convert(), with the same results, but quick between float and the 16-bit floats, and to float8.
template <class To, class From>
STRIDEMESH_THREAD_CODE To quick_convert(From value) {
  if constexpr (kIsCastToFloat8<To, From>) {
    return same_bits<To>(static_cast<std::uint8_t>(float8_pair<To>(value, From{})));
  } else if constexpr (kIsSmallFloat<From> && !std::is_same_v<To, float>) {
    return quick_convert<To>(quick_convert<float>(value));
  } else if constexpr (std::is_same_v<From, BFloat16>) {
    return same_bits<float>(std::uint32_t{value.bits} << 16);
  } else if constexpr (std::is_same_v<From, float> && std::is_same_v<To, BFloat16>) {
    const auto bits = same_bits<std::uint32_t>(value);
    const bool is_nan = (bits & 0x7FFFFFFFU) > 0x7F800000U;
    const std::uint32_t rounded = bits + 0x7FFFU + ((bits >> 16) & 1U);
    return same_bits<To>(
        static_cast<std::uint16_t>((is_nan ? (bits & 0x80000000U) | 0x7FC00000U : rounded) >> 16));
#ifdef __CUDA_ARCH__
  } else if constexpr (std::is_same_v<From, float> && std::is_same_v<To, Float16>) {
    std::uint16_t half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
    const auto nan =
        static_cast<std::uint16_t>((same_bits<std::uint32_t>(value) >> 16 & 0x8000U) | 0x7E00U);
    return same_bits<To>(value != value ? nan : half);
#endif
  } else {
    return convert<To>(value);
  }
}

/// A cast between two given types, for packs and for single elements.
template <class To, class From>
struct Cast {
  using Value = From;

  template <int kLanes>
  STRIDEMESH_THREAD_CODE Pack<To, kLanes> operator()(const Pack<From, kLanes>* in) const {
    if constexpr (kIsCastToFloat8<To, From>) {
      Pack<std::uint16_t, kLanes / 2> pairs;
      STRIDEMESH_UNROLLED
      for (int i = 0; i < kLanes; i += 2) {
        pairs.lane[i / 2] = float8_pair<To>(in->lane[i], in->lane[i + 1]);
      }
      return same_bits<Pack<To, kLanes>>(pairs);
    } else {
      Pack<To, kLanes> result;
      STRIDEMESH_UNROLLED
      for (int i = 0; i < kLanes; ++i) result.lane[i] = quick_convert<To>(in->lane[i]);
      return result;
    }
  }

  STRIDEMESH_THREAD_CODE static From read(const std::byte* address) { return load<From>(address); }
  STRIDEMESH_THREAD_CODE static void write(std::byte* address, From value) {
    store(address, quick_convert<To>(value));
  }
};

/// visit_dtype for a thread. All threads take the same branch.
template <int kIndex = 0, class Visitor>
STRIDEMESH_THREAD_CODE void on_element_type(DType dtype, const Visitor& visitor) {
  if constexpr (kIndex < boost::mp11::mp_size<Elements>::value) {
    if (static_cast<int>(dtype) == kIndex) return visitor(boost::mp11::mp_at_c<Elements, kIndex>{});
    on_element_type<kIndex + 1>(dtype, visitor);
  }
}

/// Every other cast, without a kernel for each pair of dtypes: Wide holds the source's values
/// exactly, so there is still only one rounding.
template <class Wide>
struct AnyCast {
  using Value = Wide;
  DType to;
  DType from;

  template <class T>
  using WideOf =
      std::conditional_t<std::is_same_v<T, std::uint64_t>, T,
                         std::conditional_t<std::is_integral_v<T> || std::is_same_v<T, Bool>,
                                            std::int64_t, Complex<double>>>;

  STRIDEMESH_THREAD_CODE Wide read(const std::byte* address) const {
    Wide value{};
    on_element_type(from, [&](auto tag) {
      using From = decltype(tag);
      if constexpr (std::is_same_v<WideOf<From>, Wide>) value = convert<Wide>(load<From>(address));
    });
    return value;
  }

  STRIDEMESH_THREAD_CODE void write(std::byte* address, Wide value) const {
    on_element_type(to, [&](auto tag) { store(address, convert<decltype(tag)>(value)); });
  }
};

template <class T>
struct Combine {
  ReduceOp op;

  template <int kLanes>
  STRIDEMESH_THREAD_CODE Pack<T, kLanes> operator()(const Pack<T, kLanes>* in) const {
    Pack<T, kLanes> result;
    STRIDEMESH_UNROLLED
    for (int i = 0; i < kLanes; ++i) {
      if constexpr (kIsSmallFloat<T>) {
        result.lane[i] = quick_convert<T>(
            apply(quick_convert<float>(in[0].lane[i]), quick_convert<float>(in[1].lane[i])));
      } else {
        result.lane[i] = apply(in[0].lane[i], in[1].lane[i]);
      }
    }
    return result;
  }

  template <class U>
  STRIDEMESH_THREAD_CODE U apply(U a, U b) const {
    if constexpr (!kIsComplex<U>) {
      if (op == ReduceOp::max) return combine<ReduceOp::max>(a, b);
      if (op == ReduceOp::min) return combine<ReduceOp::min>(a, b);
    }
    return op == ReduceOp::sum ? combine<ReduceOp::sum>(a, b) : combine<ReduceOp::prod>(a, b);
  }
};

/// Launches the cast if it is from `From` to one of `Tos`.
template <class From, class... Tos, class Launcher>
bool launch_cast_from(LoopPlan plan, DType to, DType from, Launcher& launch) {
  const auto attempt = [&]<class To>(Cast<To, From> cast) {
    if (to != kElementDType<To> || from != kElementDType<From>) return false;
    if (arrange_for_tiles(plan)) {
      launch(ElementTileKernel(plan, cast));
    } else {
      launch(PackKernel<To, From, 1, Cast<To, From>>(plan, cast));
    }
    return true;
  };
  return (attempt(Cast<Tos, From>{}) || ...);
}

template <class Launcher>
void launch_cast(const LoopPlan& loops, DType to, DType from, Launcher& launch) {
  using E4M3 = Float8E4M3FN;
  using E5M2 = Float8E5M2;
  for_each_piece(loops, launch.max_elements, [&](const LoopPlan& plan) {
    if (launch_cast_from<float, BFloat16, Float16, E4M3, E5M2>(plan, to, from, launch) ||
        launch_cast_from<BFloat16, float, Float16, E4M3, E5M2>(plan, to, from, launch) ||
        launch_cast_from<Float16, float, BFloat16, E4M3, E5M2>(plan, to, from, launch)) {
      return;
    }
    if (from == DType::uint64) {
      launch(ElementKernel(plan, AnyCast<std::uint64_t>{to, from}));
    } else if (is_integer(from) || from == DType::bool_) {
      launch_elements(plan, AnyCast<std::int64_t>{to, from}, launch);
    } else {
      launch_elements(plan, AnyCast<Complex<double>>{to, from}, launch);
    }
  });
}

template <class Launcher>
void launch_cast(const DenseTensor& out, const DenseTensor& in, Launcher& launch) {
  launch_cast(plan_loops(std::array{out, in}), out.dtype(), in.dtype(), launch);
}

/// `tensors` are the output and the two inputs.
template <class Launcher>
void launch_combine(std::span<const DenseTensor> tensors, ReduceOp op, Launcher& launch) {
  check_reducible("combine", op, tensors[0].dtype());
  for_each_piece(plan_loops(tensors), launch.max_elements, [&](const LoopPlan& plan) {
    visit_dtype(tensors[0].dtype(),
                [&]<class T>(T /*tag*/) { launch(PackKernel<T, T, 2, Combine<T>>(plan, {op})); });
  });
}

}  // namespace stridemesh::detail::cuda
