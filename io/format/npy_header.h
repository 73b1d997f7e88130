#pragma once

#include <string>
#include <string_view>

#include <stridemesh/io/format/file.h>
#include <stridemesh/io/format/file_info.h>

namespace stridemesh::detail {

bool has_npy_magic(const File& file);

/// Reads a header of version 1.0 to 3.0, and checks that the file holds all the data.
TensorInfo read_npy_header(const File& file);

/// All that comes before row-major, little-endian data. Refuses a dtype that NumPy lacks.
std::string make_npy_header(std::string_view op, DType dtype, const Dims& shape);

}  // namespace stridemesh::detail
