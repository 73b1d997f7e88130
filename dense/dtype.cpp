#include <stridemesh/dense/dtype.h>
#include <stridemesh/dense/error.h>

namespace stridemesh {
namespace {

constexpr std::array<std::string_view, kAllDTypes.size()> kNames{
    "bool",     "uint8",   "uint16",  "uint32",        "uint64",      "int8",
    "int16",    "int32",   "int64",   "float8_e4m3fn", "float8_e5m2", "float16",
    "bfloat16", "float32", "float64", "complex64",     "complex128"};

}  // namespace

std::string to_string(DType dtype) { return std::string(kNames.at(static_cast<int>(dtype))); }

DType promote_types(DType a, DType b) {
  if (a == b) return a;
  if (a > b) std::swap(a, b);  // The enum runs from bool through integers and floats to complex.
  const auto is_float8 = [](DType t) { return is_floating_point(t) && element_size(t) == 1; };
  const auto is_wide_unsigned = [](DType t) { return t >= DType::uint16 && t <= DType::uint64; };
  if (is_float8(a) || is_float8(b) ||
      (is_integer(b) && (is_wide_unsigned(a) || is_wide_unsigned(b)))) {
    detail::fail<TypeError>("promote_types", a, " and ", b,
                            " have no common dtype; cast one with to()");
  }
  if (a == DType::uint8 && b == DType::int8) return DType::int16;
  if (a == DType::float16 && b == DType::bfloat16) return DType::float32;
  if (a == DType::float64 && b == DType::complex64) return DType::complex128;
  return b;
}

DType parse_dtype(std::string_view name) {
  for (const DType dtype : kAllDTypes) {
    if (to_string(dtype) == name) return dtype;
  }
  detail::fail<TypeError>("dtype", "unknown dtype '", name, "'; use one of ", detail::join(kNames));
}

}  // namespace stridemesh
