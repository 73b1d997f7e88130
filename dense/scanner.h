#pragma once

// Reads tokens and numbers from text.

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <optional>
#include <string_view>

namespace stridemesh::detail {

/// The number that `text` spells, and nothing else.
template <class Number = std::int64_t>
std::optional<Number> parse_number(std::string_view text) {
  Number number{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return number;
}

/// The base of a parser. Each function first skips white space.
class Scanner {
 public:
  explicit Scanner(std::string_view text) : text_(text), rest_(text) {}

 protected:
  /// The next character, or '\0' at the end.
  char peek() {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size()));
    return rest_.empty() ? '\0' : rest_.front();
  }

  bool at(std::string_view token) { return peek() != '\0' && rest_.starts_with(token); }

  bool accept(std::string_view token) {
    if (!at(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  /// Stays where it is unless it finds a 64-bit integer.
  std::errc accept_integer(std::int64_t& value) {
    peek();
    const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), value);
    if (error == std::errc()) rest_.remove_prefix(end - rest_.data());
    return error;
  }

  std::size_t offset() const { return text_.size() - rest_.size(); }

  std::string_view text_;
  std::string_view rest_;
};

}  // namespace stridemesh::detail
