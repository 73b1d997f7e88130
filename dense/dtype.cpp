#include <algorithm>

#include <stridemesh/dense/dtype.h>
#include <stridemesh/dense/error.h>

namespace stridemesh {

static_assert(std::ranges::all_of(detail::kDTypeTable,
                                  [](const detail::DTypeInfo& row) {
                                    return detail::info_of(row.dtype).name == row.name &&
                                           row.bits * row.lanes % 8 == 0 &&
                                           (!detail::is_opaque(row.dtype) || row.bytes() == 1);
                                  }),
              "the rows follow the order of DType, and an element is a whole number of bytes, or "
              "one if opaque");

std::string to_string(DType dtype) {
  return std::string(detail::kDTypeTable.at(static_cast<std::size_t>(dtype)).name);
}

void detail::refuse_opaque(std::string_view op, DType dtype) {
  fail<TypeError>(op, dtype, " only moves, and has no arithmetic; view(uint8) gives its bytes");
}

void detail::refuse_cast(std::string_view op, DType from, DType to) {
  fail<TypeError>(op, "there is no cast from ", from, " to ", to, ", as ",
                  is_opaque(from) ? from : to, " only moves; view(uint8) gives its bytes");
}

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

}  // namespace stridemesh
