#pragma once

// Reading options and printing reports.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <stridemesh/dense/text_table.h>

namespace stridemesh {
class DistAttr;
}

namespace stridemesh::command {

std::vector<std::string_view> split_text(std::string_view text, char separator);

/// "512 B" or "1.5 MiB".
std::string format_bytes(std::int64_t bytes);

/// The indices that `rank` holds, such as "[0:4, 2:3]", or "nothing".
std::string format_held(const DistAttr& attr, int rank);

using Table = detail::TextTable;
using detail::format_table;  // NOLINT(misc-unused-using-decls)

}  // namespace stridemesh::command
