#pragma once

// Text that comes from a file is not trusted to be printable.

#include <string>
#include <string_view>

namespace stridemesh::detail {

bool is_utf8(std::string_view text);

/// `text` with backslashes, control characters and bytes that are not UTF-8 escaped.
std::string printable(std::string_view text);

/// The same JSON, with the control characters that JSON allows as they are escaped too.
std::string printable_json(std::string_view json);

/// UTF-8 text as a JSON string.
std::string json_string(std::string_view text);

/// printable(), in quotes and shortened to a length that suits an error message.
std::string in_quotes(std::string_view text);

}  // namespace stridemesh::detail
