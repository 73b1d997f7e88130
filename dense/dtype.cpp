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

DType parse_dtype(std::string_view name) {
  for (const DType dtype : kAllDTypes) {
    if (to_string(dtype) == name) return dtype;
  }
  detail::fail<TypeError>("dtype", "unknown dtype '", name, "'; use one of ", detail::join(kNames));
}

}  // namespace stridemesh
