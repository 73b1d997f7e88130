#include <array>
#include <bit>

#include <stridemesh/dense/text.h>

namespace stridemesh::detail {
namespace {

struct Character {
  char32_t code = 0;
  std::size_t bytes = 0;  ///< 0 if the text does not start with UTF-8.
};

Character first_character(std::string_view text) {
  constexpr std::array<char32_t, 5> kSmallest{0, 0, 0x80, 0x800, 0x10000};
  const auto lead = static_cast<unsigned char>(text.front());
  const auto bytes = static_cast<std::size_t>(std::countl_one(lead));
  if (bytes == 0) return {lead, 1};
  if (bytes == 1 || bytes > 4 || bytes > text.size()) return {};
  char32_t code = lead & (0x7fU >> bytes);
  for (const char next : text.substr(1, bytes - 1)) {
    if ((next & 0xc0) != 0x80) return {};
    code = code << 6 | (next & 0x3f);
  }
  if (code < kSmallest[bytes] || code > 0x10ffff || (code >= 0xd800 && code <= 0xdfff)) return {};
  return {code, bytes};
}

/// What a terminal obeys: C0, DEL and C1, line separators, and changes of writing direction.
bool is_control(char32_t code) {
  return code < 0x20 || (code >= 0x7f && code <= 0x9f) || (code >= 0x2028 && code <= 0x202e) ||
         (code >= 0x2066 && code <= 0x2069);
}

std::string escape(char letter, char32_t code, int digits) {
  std::string text{'\\', letter};
  while (digits-- > 0) text += "0123456789abcdef"[code >> (4 * digits) & 15];
  return text;
}

}  // namespace

bool is_utf8(std::string_view text) {
  while (!text.empty()) {
    const std::size_t bytes = first_character(text).bytes;
    if (bytes == 0) return false;
    text.remove_prefix(bytes);
  }
  return true;
}

std::string printable(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const auto [code, bytes] = first_character(text);
    if (bytes == 0 || (bytes == 1 && is_control(code))) {
      result += escape('x', static_cast<unsigned char>(text.front()), 2);
    } else if (is_control(code)) {
      result += escape('u', code, 4);
    } else {
      result += code == '\\' ? "\\\\" : text.substr(0, bytes);
    }
    text.remove_prefix(bytes == 0 ? 1 : bytes);
  }
  return result;
}

std::string printable_json(std::string_view json) {
  std::string result;
  while (!json.empty()) {
    const auto [code, bytes] = first_character(json);
    result += is_control(code) ? escape('u', code, 4) : std::string(json.substr(0, bytes));
    json.remove_prefix(bytes == 0 ? 1 : bytes);
  }
  return result;
}

std::string json_string(std::string_view text) {
  std::string escaped;
  for (const char letter : text) {
    if (letter == '"' || letter == '\\') escaped += '\\';
    escaped += letter;
  }
  return '"' + printable_json(escaped) + '"';
}

std::string in_quotes(std::string_view text) {
  constexpr std::size_t kLongest = 200;
  return '\'' + printable(text.substr(0, kLongest)) + (text.size() > kLongest ? "...'" : "'");
}

}  // namespace stridemesh::detail
