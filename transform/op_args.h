#pragma once

/// @file
/// The arguments of one call of an op.

#include <any>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <type_traits>
#include <variant>
#include <vector>

#include <boost/container/small_vector.hpp>

#include <stridemesh/transform/any_tensor.h>

namespace stridemesh {

struct OpDef;

/// The results of a call.
using OpResults = boost::container::small_vector<AnyTensor, 2>;

/// One argument: nothing, a tensor, a list of tensors, a number, dims, an advanced index, or any
/// other value in a std::any. Bools and enums are numbers.
class OpArg {
 public:
  // Not defaulted, or `{}` would zero all its room.
  /// Every such value converts to it.
  OpArg() {}  // NOLINT(modernize-use-equals-default)
  OpArg(std::nullopt_t /*nothing*/) {}
  OpArg(AnyTensor x) : value_(std::move(x)) {}
  template <TensorLike T>
  requires(!std::same_as<T, AnyTensor>) OpArg(const T& x) : OpArg(AnyTensor(x)) {}
  template <TensorLike T>
  OpArg(const std::vector<T>& list) : value_(std::vector<AnyTensor>(list.begin(), list.end())) {}
  OpArg(const Scalar& number) : value_(number) {}
  template <Element Number>
  OpArg(Number number) : value_(Scalar(number)) {}
  template <class Enum>
  requires std::is_enum_v<Enum> OpArg(Enum choice) : OpArg(static_cast<std::int64_t>(choice)) {}
  OpArg(const Dims& dims) : value_(dims) {}
  template <class... Entries>
  OpArg(const std::vector<std::variant<Entries...>>& indices)
      : value_(AdvancedIndices<AnyTensor>()) {
    for (const auto& entry : indices) std::visit([&](const auto& own) { add_entry(own); }, entry);
  }
  template <class T>
  OpArg(const std::optional<T>& value) : OpArg(value ? OpArg(*value) : OpArg()) {}
  template <std::same_as<std::any> Any>
  OpArg(Any value) : value_(std::in_place_type<std::any>, std::move(value)) {}

  /// OpArg(value), which only refers to a tensor.
  template <class T>
  static OpArg borrow(const T& value) {
    if constexpr (TensorLike<T>) {
      return AnyTensor::borrow(value);
    } else {
      return value;
    }
  }

  /// Whether the argument was left out.
  bool is_none() const { return value_.index() == 0; }
  /// Null if it holds something else.
  template <class T>
  const T* get_if() const {
    return std::get_if<T>(&value_);
  }

  /// Visits each tensor that it holds.
  template <class Visit>
  void for_each_tensor(Visit&& visit) const {
    if (const auto* x = get_if<AnyTensor>()) {
      visit(*x);
    } else if (const auto* list = get_if<std::vector<AnyTensor>>()) {
      for (const AnyTensor& item : *list) visit(item);
    } else if (const auto* indices = get_if<AdvancedIndices<AnyTensor>>()) {
      for (const auto& entry : *indices) {
        if (const auto* ids = std::get_if<AnyTensor>(&entry)) visit(*ids);
      }
    }
  }
  template <class Visit>
  void for_each_tensor(Visit&& visit) {
    std::as_const(*this).for_each_tensor(
        [&](const AnyTensor& x) { visit(const_cast<AnyTensor&>(x)); });
  }

 private:
  template <class Entry>
  void add_entry(const Entry& entry) {
    using Kept = std::conditional_t<TensorLike<Entry>, AnyTensor, Entry>;
    std::get<AdvancedIndices<AnyTensor>>(value_).emplace_back(std::in_place_type<Kept>, entry);
  }

  std::variant<std::monostate, AnyTensor, std::vector<AnyTensor>, Scalar, Dims,
               AdvancedIndices<AnyTensor>, std::any>
      value_;
};

/// The place or the name of a parameter.
struct ArgKey {
  /// Converts from either.
  ArgKey(int index) : place(index) {}
  ArgKey(std::size_t index) : place(index) {}
  ArgKey(const char* text) : name(text) {}

  /// The `place` counts only if `name` is null.
  std::size_t place = 0;
  const char* name = nullptr;
};

/// A call, with an argument for each parameter. The getters throw TypeError for another type.
struct OpArgs {
  /// The op that is called.
  const OpDef& op;
  /// The name in errors: the op's, or one like `add_`.
  std::string_view name;
  /// One for each parameter.
  std::span<const OpArg> values;
  std::span<const AnyTensor> outputs{};  ///< Those that the caller gave: all, or none.

  /// place_of() finds a parameter, `[]` gives its argument, and has() says whether that was given.
  std::size_t place_of(ArgKey key) const { return key.name ? find(key.name) : key.place; }
  const OpArg& operator[](ArgKey key) const { return values[place_of(key)]; }
  bool has(ArgKey key) const { return !(*this)[key].is_none(); }

  /// tensor(), tensors(), number(), integer(), real() and flag() give an argument of that ArgType.
  const AnyTensor& tensor(ArgKey key) const { return get<AnyTensor>(key); }
  const std::vector<AnyTensor>& tensors(ArgKey key) const {
    return get<std::vector<AnyTensor>>(key);
  }
  const Scalar& number(ArgKey key) const { return get<Scalar>(key); }
  std::int64_t integer(ArgKey key) const { return number(key).to<std::int64_t>(); }
  double real(ArgKey key) const { return number(key).to<double>(); }
  bool flag(ArgKey key) const { return number(key).to<bool>(); }
  /// An integer is one dim, and nothing is none.
  Dims dims(ArgKey key) const;
  /// indices() gives an advanced index, and object() the `T` in a std::any.
  const AdvancedIndices<AnyTensor>& indices(ArgKey key) const {
    return get<AdvancedIndices<AnyTensor>>(key);
  }
  template <class T>
  const T& object(ArgKey key) const {
    return std::any_cast<const T&>(get<std::any>(key));
  }

  /// Calls visit(place, tensor) for each tensor argument, in order.
  template <class Visit>
  void for_each_tensor(Visit&& visit) const {
    for (std::size_t place = 0; place < values.size(); ++place) {
      values[place].for_each_tensor([&](const AnyTensor& x) { visit(place, x); });
    }
  }

 private:
  template <class T>
  const T& get(ArgKey key) const {
    const T* value = (*this)[key].get_if<T>();
    if (value == nullptr) refuse(place_of(key));
    return *value;
  }
  std::size_t find(std::string_view parameter) const;
  [[noreturn]] void refuse(std::size_t place) const;
};

namespace detail {

template <TensorLike T, class List>
std::vector<T> typed_list(const List& tensors) {
  std::vector<T> list;
  list.reserve(tensors.size());
  for (const AnyTensor& x : tensors) list.push_back(x.as<T>());
  return list;
}

}  // namespace detail
}  // namespace stridemesh
