#pragma once

#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <stridemesh/dense/inline_vector.h>

namespace stridemesh {

/// The most dims that a tensor can have.
inline constexpr int kMaxDims = 12;

namespace detail {
[[noreturn]] void refuse_ndim(std::string_view op, std::size_t count);
[[noreturn]] void refuse_dim(std::string_view op, std::int64_t dim, int ndim);

/// Throws unless a tensor can have `count` dims.
inline void check_ndim(std::string_view op, std::size_t count) {
  if (count > kMaxDims) refuse_ndim(op, count);
}
}  // namespace detail

/// A shape, strides or a list of dims. It has the indexing, iterators, `size` and `push_back` of a
/// vector, and needs no heap memory.
class Dims : public detail::InlineVector<std::int64_t, kMaxDims> {
 public:
  Dims() = default;
  /// Copies the values.
  /// @throws ValueError if there are more than kMaxDims.
  Dims(std::initializer_list<std::int64_t> values)
      : Dims(std::span(values.begin(), values.size())) {}
  Dims(const std::vector<std::int64_t>& values) : Dims(std::span(values)) {}
  explicit Dims(std::span<const std::int64_t> values) {
    detail::check_ndim("Dims", values.size());
    for (const std::int64_t value : values) push_back(value);
  }

  /// `count` copies of `value`.
  static Dims filled(int count, std::int64_t value);

  /// The number of entries.
  int ndim() const { return static_cast<int>(size()); }
  /// The product of the entries, which for a shape is its number of elements.
  std::int64_t product() const {
    std::uint64_t result = 1;  // Unsigned, so that a wrap before a zero is harmless.
    for (const std::int64_t value : *this) result *= static_cast<std::uint64_t>(value);
    return static_cast<std::int64_t>(result);
  }
};

/// Python's spelling: "(4, 2)", "(3,)" or "()".
std::string to_string(const Dims& dims);

namespace detail {

/// Maps a dim in [-ndim, ndim) to [0, ndim), or throws IndexError.
inline int wrap_dim(std::string_view op, std::int64_t dim, int ndim) {
  if (dim < -ndim || dim >= ndim) refuse_dim(op, dim, ndim);
  return static_cast<int>(dim < 0 ? dim + ndim : dim);
}

/// wrap_dim on each entry; also refuses a dim that is named twice.
Dims wrap_dims(std::string_view op, const Dims& dims, int ndim);

/// Maps an index in [-size, size) to [0, size), or throws IndexError.
std::int64_t wrap_index(std::string_view op, std::int64_t index, int dim, std::int64_t size);

/// Refuses negative sizes, and shapes whose bytes would not fit in 63 bits.
void check_shape(std::string_view op, const Dims& shape, std::int64_t element_bytes = 1);

/// Replaces the one -1 that `asked` may hold, and checks that it has as many elements as `from`.
Dims infer_shape(std::string_view op, const Dims& from, const Dims& asked);

/// `shape` with the dims from `start_dim` to `end_dim` merged.
Dims flattened_shape(const Dims& shape, std::int64_t start_dim, std::int64_t end_dim);

}  // namespace detail
}  // namespace stridemesh
