#pragma once

#include <span>
#include <string>
#include <string_view>

#include <stridemesh/io/format/file.h>
#include <stridemesh/io/format/file_info.h>

namespace stridemesh::detail {

/// Reads the tensors and the metadata, and checks that the tensors fill the file exactly.
FileInfo read_safetensors_header(const File& file);

/// All that comes before the data of `tensors`, which are stored in this order and get their
/// offsets. Refuses names and dtypes that the format cannot hold.
std::string make_safetensors_header(std::string_view op, std::span<TensorInfo> tensors,
                                    const Metadata& metadata, const ValueMap& values);

}  // namespace stridemesh::detail
