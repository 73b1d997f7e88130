#pragma once

#include <concepts>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <span>
#include <string_view>
#include <variant>
#include <vector>

namespace stridemesh {

/// Python's start:stop:step. `Slice({}, {}, -1)` is `::-1`.
struct Slice {
  /// An empty `start` or `stop` means the end of the dim, and the `step` may be negative.
  std::optional<std::int64_t> start;
  std::optional<std::int64_t> stop;
  std::int64_t step = 1;

  Slice() = default;
  /// `from:to:by`.
  Slice(std::optional<std::int64_t> from, std::optional<std::int64_t> to, std::int64_t by = 1)
      : start(from), stop(to), step(by) {}
};

/// Python's None: a new dim of size 1.
struct NewAxis {};
/// Python's `...`: all the dims that the other entries leave.
struct Ellipsis {};

/// One entry of `x[...]`.
using Index = std::variant<std::int64_t, Slice, NewAxis, Ellipsis>;

class DenseTensor;

/// One entry of an advanced index into a T. Its tensors are integer indices or boolean masks. A
/// DistTensor takes a DenseTensor as an index that every rank has.
template <class T>
using AdvancedIndex =
    std::conditional_t<std::same_as<T, DenseTensor>,
                       std::variant<std::int64_t, Slice, NewAxis, Ellipsis, DenseTensor>,
                       std::variant<std::int64_t, Slice, NewAxis, Ellipsis, DenseTensor, T>>;

/// The entries of `x[...]`, as a parameter. It owns nothing.
class IndexList : public std::span<const Index> {
 public:
  /// Refers to `entries`, which must outlive it.
  IndexList(std::initializer_list<Index> entries) : span(entries.begin(), entries.size()) {}
  IndexList(const std::vector<Index>& entries) : span(entries) {}
};

namespace detail {

/// The indices start, start + step, ...: `length` of them, all in range.
struct Progression {
  std::int64_t start = 0;
  std::int64_t length = 0;
  std::int64_t step = 1;  ///< 1 when length <= 1, so that products of steps cannot overflow.
};

/// Applies Python's rules to a dim of `size` elements.
Progression resolve(std::string_view op, const Slice& slice, std::int64_t size);

/// How many dims an Ellipsis in `entries` stands for. Refuses too many entries.
int ellipsis_dims(IndexList entries, int ndim);

}  // namespace detail
}  // namespace stridemesh
