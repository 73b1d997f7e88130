#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace stridemesh {

/// The type of a tensor's elements, under PyTorch's name. uint16, uint32, uint64 and the float8
/// types have casts but no arithmetic. The last four have only views, copies and files.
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
  // These only move: they have views, copies and files, but no arithmetic and no casts.
  float8_e4m3fnuz,
  float8_e5m2fnuz,
  float8_e8m0fnu,
  float4_e2m1fn_x2,  ///< An element is a byte with two values.
};

namespace detail {

enum class DTypeKind : std::uint8_t {
  boolean,
  unsigned_integer,
  signed_integer,
  floating,
  complex
};

/// An element is the least that a stride can step over. It packs `lanes` values of `bits` each.
struct DTypeInfo {
  DType dtype;
  DTypeKind kind;
  std::uint8_t bits;
  std::uint8_t lanes;
  std::uint8_t dlpack;           ///< Its DLDataTypeCode.
  std::string_view name;         ///< In PyTorch, and in NumPy or ml_dtypes.
  std::string_view npy;          ///< Empty if NumPy itself lacks the dtype.
  std::string_view safetensors;  ///< Empty if the format lacks the dtype.

  constexpr std::int64_t bytes() const { return bits * lanes / 8; }
};

/// In the order of DType. A dtype that is not opaque also has its C++ type and casts in element.h.
inline constexpr auto kDTypeTable = std::to_array<DTypeInfo>({
    {DType::bool_, DTypeKind::boolean, 8, 1, 6, "bool", "b1", "BOOL"},
    {DType::uint8, DTypeKind::unsigned_integer, 8, 1, 1, "uint8", "u1", "U8"},
    {DType::uint16, DTypeKind::unsigned_integer, 16, 1, 1, "uint16", "u2", "U16"},
    {DType::uint32, DTypeKind::unsigned_integer, 32, 1, 1, "uint32", "u4", "U32"},
    {DType::uint64, DTypeKind::unsigned_integer, 64, 1, 1, "uint64", "u8", "U64"},
    {DType::int8, DTypeKind::signed_integer, 8, 1, 0, "int8", "i1", "I8"},
    {DType::int16, DTypeKind::signed_integer, 16, 1, 0, "int16", "i2", "I16"},
    {DType::int32, DTypeKind::signed_integer, 32, 1, 0, "int32", "i4", "I32"},
    {DType::int64, DTypeKind::signed_integer, 64, 1, 0, "int64", "i8", "I64"},
    {DType::float8_e4m3fn, DTypeKind::floating, 8, 1, 10, "float8_e4m3fn", "", "F8_E4M3"},
    {DType::float8_e5m2, DTypeKind::floating, 8, 1, 12, "float8_e5m2", "", "F8_E5M2"},
    {DType::float16, DTypeKind::floating, 16, 1, 2, "float16", "f2", "F16"},
    {DType::bfloat16, DTypeKind::floating, 16, 1, 4, "bfloat16", "", "BF16"},
    {DType::float32, DTypeKind::floating, 32, 1, 2, "float32", "f4", "F32"},
    {DType::float64, DTypeKind::floating, 64, 1, 2, "float64", "f8", "F64"},
    {DType::complex64, DTypeKind::complex, 64, 1, 5, "complex64", "c8", "C64"},
    {DType::complex128, DTypeKind::complex, 128, 1, 5, "complex128", "c16", ""},
    {DType::float8_e4m3fnuz, DTypeKind::floating, 8, 1, 11, "float8_e4m3fnuz", "", "F8_E4M3FNUZ"},
    {DType::float8_e5m2fnuz, DTypeKind::floating, 8, 1, 13, "float8_e5m2fnuz", "", "F8_E5M2FNUZ"},
    {DType::float8_e8m0fnu, DTypeKind::floating, 8, 1, 14, "float8_e8m0fnu", "", "F8_E8M0"},
    {DType::float4_e2m1fn_x2, DTypeKind::floating, 4, 2, 17, "float4_e2m1fn_x2", "", "F4"},
});

constexpr const DTypeInfo& info_of(DType dtype) {
  return kDTypeTable[static_cast<std::size_t>(dtype)];
}

/// The row that has `name` in one of the columns of names, or null.
constexpr const DTypeInfo* find_dtype(std::string_view DTypeInfo::*column, std::string_view name) {
  for (const DTypeInfo& row : kDTypeTable) {
    if (!name.empty() && row.*column == name) return &row;
  }
  return nullptr;
}

/// Whether the dtype only moves. No built-in kernel sees it: they get its bytes, as uint8.
constexpr bool is_opaque(DType dtype) { return dtype > DType::complex128; }

[[noreturn]] void refuse_opaque(std::string_view op, DType dtype);
[[noreturn]] void refuse_cast(std::string_view op, DType from, DType to);

inline void check_not_opaque(std::string_view op, DType dtype) {
  if (is_opaque(dtype)) refuse_opaque(op, dtype);
}
inline void check_cast(std::string_view op, DType from, DType to) {
  if (from != to && (is_opaque(from) || is_opaque(to))) refuse_cast(op, from, to);
}

}  // namespace detail

/// The dtypes that have casts and kernels, which leaves out those that only move.
inline constexpr auto kAllDTypes = [] {
  std::array<DType, static_cast<std::size_t>(DType::complex128) + 1> all{};
  for (std::size_t i = 0; i < all.size(); ++i) all[i] = detail::kDTypeTable[i].dtype;
  return all;
}();

/// Bytes per element.
constexpr std::int64_t element_size(DType dtype) { return detail::info_of(dtype).bytes(); }

/// is_integer(), is_floating_point() and is_complex() tell the kind of a dtype. Bool is none of
/// them.
constexpr bool is_integer(DType dtype) {
  const detail::DTypeKind kind = detail::info_of(dtype).kind;
  return kind == detail::DTypeKind::unsigned_integer || kind == detail::DTypeKind::signed_integer;
}
constexpr bool is_floating_point(DType dtype) {
  return detail::info_of(dtype).kind == detail::DTypeKind::floating;
}
constexpr bool is_complex(DType dtype) {
  return detail::info_of(dtype).kind == detail::DTypeKind::complex;
}

/// The dtype that holds both, by PyTorch's rules.
/// @throws TypeError for a float8 with another dtype, and for uint16, uint32 or uint64 with another
///     integer or bool.
DType promote_types(DType a, DType b);

/// PyTorch's name, such as "bfloat16".
std::string to_string(DType dtype);
/// The dtype of this name.
/// @throws TypeError if there is none.
DType parse_dtype(std::string_view name);

}  // namespace stridemesh
