#pragma once

#include <algorithm>
#include <cstdint>

#include <stridemesh/io/format/file_info.h>

namespace stridemesh::detail {

/// Whether a shape from a header is past what a tensor's strides can hold. An empty tensor can be:
/// it needs no bytes, so the file's size does not bound it.
inline bool shape_overflows(const TensorInfo& tensor) {
  std::int64_t count = 1;
  for (const std::int64_t size : tensor.shape) {
    if (__builtin_mul_overflow(count, std::max<std::int64_t>(size, 1), &count)) return true;
  }
  return count > std::int64_t{1} << 56;
}

}  // namespace stridemesh::detail
