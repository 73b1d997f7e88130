#pragma once

#include <concepts>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <utility>

namespace stridemesh {

/// An entry of a training state that is no tensor. It is JSON text, with Python's NaN and Infinity.
class StateValue {
 public:
  /// Null, which is Python's None.
  StateValue() = default;
  /// Converts from a bool or a number.
  template <std::integral T>
  StateValue(T number)
      : json_(std::same_as<T, bool> ? (number ? "true" : "false") : std::to_string(+number)) {}
  StateValue(double number);
  /// Converts from text, which must be UTF-8.
  StateValue(const std::string& text);
  StateValue(const char* text) : StateValue(std::string(text)) {}

  /// from_json() takes any JSON text, without checking it, and json() gives it back.
  static StateValue from_json(std::string json) {
    StateValue value;
    value.json_ = std::move(json);
    return value;
  }
  const std::string& json() const { return json_; }

  /// Whether it is JSON's null.
  bool is_null() const { return json_ == "null"; }

  /// to_bool(), to_int(), to_double() and to_text() give the value. An integer also counts as a
  /// double.
  /// @throws TypeError if it is of another kind.
  bool to_bool() const;
  std::int64_t to_int() const;
  double to_double() const;
  std::string to_text() const;

  friend bool operator==(const StateValue&, const StateValue&) = default;

 private:
  std::string json_ = "null";
};

/// Values by name.
using ValueMap = std::map<std::string, StateValue>;

}  // namespace stridemesh
