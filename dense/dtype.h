#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

namespace stridemesh {

enum class DType : std::uint8_t {
  bool_,
  uint8,
  uint16,
  uint32,
  uint64,
  int8,
  int16,
  int32,
  int64,
  float8_e4m3fn,
  float8_e5m2,
  float16,
  bfloat16,
  float32,
  float64,
  complex64,
  complex128,
};

inline constexpr std::array kAllDTypes{
    DType::bool_,       DType::uint8,     DType::uint16,   DType::uint32,  DType::uint64,
    DType::int8,        DType::int16,     DType::int32,    DType::int64,   DType::float8_e4m3fn,
    DType::float8_e5m2, DType::float16,   DType::bfloat16, DType::float32, DType::float64,
    DType::complex64,   DType::complex128};

/// Bytes per element.
constexpr std::int64_t element_size(DType dtype) {
  constexpr std::array<std::int8_t, kAllDTypes.size()> kSizes{1, 1, 2, 4, 8, 1, 2, 4, 8,
                                                              1, 1, 2, 2, 4, 8, 8, 16};
  return kSizes[static_cast<std::size_t>(dtype)];
}

constexpr bool is_integer(DType dtype) { return dtype >= DType::uint8 && dtype <= DType::int64; }
constexpr bool is_floating_point(DType dtype) {
  return dtype >= DType::float8_e4m3fn && dtype <= DType::float64;
}
constexpr bool is_complex(DType dtype) { return dtype >= DType::complex64; }

/// The dtype that holds both, by PyTorch's rules. Like PyTorch, it refuses to mix a float8 with
/// another dtype, or uint16, uint32 or uint64 with another integer or bool.
DType promote_types(DType a, DType b);

/// PyTorch's name, such as "bfloat16".
std::string to_string(DType dtype);
DType parse_dtype(std::string_view name);

}  // namespace stridemesh
