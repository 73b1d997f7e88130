#pragma once

// The only door to Boost.JSON, which is slow to compile.

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include <stridemesh/io/format/file.h>

namespace stridemesh::detail {

/// The limit that safetensors sets for a header. An index has it too.
inline constexpr std::int64_t kLongestJson = 100'000'000;
inline constexpr int kDeepestJson = 16;

struct JsonValue {
  /// A `count` is an integer from 0 to 2^63 - 1.
  enum class Kind : std::uint8_t { object, array, string, count, null, other };

  Kind kind;
  std::string_view text = {};
  std::int64_t count = 0;
};

/// The keys that lead to a value. That of an array's element is empty.
using JsonPath = std::span<const std::string>;
using JsonVisitor = std::function<void(JsonPath, const JsonValue&)>;

/// Calls `visit` at the start of each value inside the object that the given bytes hold. It builds
/// no tree and reads piece by piece, so a hostile header costs little. Errors call it `what`.
void read_json_object(const File& file, std::string_view what, std::int64_t offset,
                      std::int64_t bytes, const JsonVisitor& visit);

/// Nothing unless `json` is one string.
std::optional<std::string> parse_json_string(std::string_view json);

}  // namespace stridemesh::detail
