#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace stridemesh::detail {

using TextTable = std::vector<std::vector<std::string>>;

/// Aligned columns, each line indented.
std::string format_table(const TextTable& rows, std::string_view indent = "");

}  // namespace stridemesh::detail
