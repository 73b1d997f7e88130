#include <array>
#include <charconv>
#include <cmath>

#include <stridemesh/dense/text.h>
#include <stridemesh/io/format/json.h>
#include <stridemesh/io/format/value.h>

namespace stridemesh {
namespace {

[[noreturn]] void refuse_value(const std::string& json, std::string_view wanted) {
  detail::fail<TypeError>("StateValue", detail::in_quotes(json), " is not ", wanted);
}

template <class Number>
Number parse_number(const std::string& json, std::string_view wanted) {
  Number number{};
  const char* const end = json.data() + json.size();
  const std::from_chars_result parsed = std::from_chars(json.data(), end, number);
  if (parsed.ec != std::errc() || parsed.ptr != end) refuse_value(json, wanted);
  return number;
}

}  // namespace

StateValue::StateValue(double number) {
  if (!std::isfinite(number)) {
    json_ = std::isnan(number) ? "NaN" : (number > 0 ? "Infinity" : "-Infinity");
    return;
  }
  std::array<char, 32> text{};
  json_.assign(text.data(), std::to_chars(text.begin(), text.end(), number).ptr);
  if (json_.find_first_of(".e") == std::string::npos) json_ += ".0";  // It stays a float.
}

StateValue::StateValue(const std::string& text) {
  if (!detail::is_utf8(text)) {
    detail::fail<ValueError>("StateValue", detail::in_quotes(text), " is not UTF-8");
  }
  json_ = detail::json_string(text);
}

bool StateValue::to_bool() const {
  if (json_ != "true" && json_ != "false") refuse_value(json_, "a bool");
  return json_ == "true";
}

std::int64_t StateValue::to_int() const { return parse_number<std::int64_t>(json_, "an integer"); }
double StateValue::to_double() const { return parse_number<double>(json_, "a number"); }

std::string StateValue::to_text() const {
  std::optional<std::string> text = detail::parse_json_string(json_);
  if (!text) refuse_value(json_, "a string");
  return std::move(*text);
}

}  // namespace stridemesh
