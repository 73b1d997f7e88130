#pragma once

#include <stridemesh/io/format/chunk.h>

namespace stridemesh::detail {

/// The box of a tensor whose elements lie `strides` apart, from byte `tensor.offset` on. Where they
/// are not packed, as in a slice of columns, the box's file gathers them.
StoredBox strided_box(const TensorInfo& tensor, const Dims& strides,
                      const std::shared_ptr<const File>& file);

}  // namespace stridemesh::detail
