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
  template <std::integral T>
  StateValue(T number)
      : json_(std::same_as<T, bool> ? (number ? "true" : "false") : std::to_string(+number)) {}
  StateValue(double number);
  /// Refuses text that is not UTF-8.
  StateValue(const std::string& text);
  StateValue(const char* text) : StateValue(std::string(text)) {}

  static StateValue from_json(std::string json) {
    StateValue value;
    value.json_ = std::move(json);
    return value;
  }
  const std::string& json() const { return json_; }

  bool is_null() const { return json_ == "null"; }
  // These throw TypeError for another kind of value. An integer also counts as a double.
  bool to_bool() const;
  std::int64_t to_int() const;
  double to_double() const;
  std::string to_text() const;

  friend bool operator==(const StateValue&, const StateValue&) = default;

 private:
  std::string json_ = "null";
};

using ValueMap = std::map<std::string, StateValue>;

}  // namespace stridemesh
