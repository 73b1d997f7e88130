#pragma once

#include <array>
#include <cstdint>
#include <span>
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

/// In the order of DType. A new dtype also needs its C++ type and its casts, in element.h.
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
});

constexpr const DTypeInfo& info_of(DType dtype) {
  return kDTypeTable[static_cast<std::size_t>(dtype)];
}

/// The row that has `name` in one of the columns of names, or null.
constexpr const DTypeInfo* find_dtype(std::string_view DTypeInfo::*column, std::string_view name,
                                      std::span<const DTypeInfo> table = kDTypeTable) {
  for (const DTypeInfo& row : table) {
    if (!name.empty() && row.*column == name) return &row;
  }
  return nullptr;
}

}  // namespace detail

inline constexpr auto kAllDTypes = [] {
  std::array<DType, detail::kDTypeTable.size()> all{};
  for (std::size_t i = 0; i < all.size(); ++i) all[i] = detail::kDTypeTable[i].dtype;
  return all;
}();

/// Bytes per element.
constexpr std::int64_t element_size(DType dtype) { return detail::info_of(dtype).bytes(); }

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

/// The dtype that holds both, by PyTorch's rules. Like PyTorch, it refuses to mix a float8 with
/// another dtype, or uint16, uint32 or uint64 with another integer or bool.
DType promote_types(DType a, DType b);

/// PyTorch's name, such as "bfloat16".
std::string to_string(DType dtype);
DType parse_dtype(std::string_view name);

}  // namespace stridemesh
