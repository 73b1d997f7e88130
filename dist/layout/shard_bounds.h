#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include <stridemesh/dense/dims.h>

namespace stridemesh::detail {

/// The indices [begin, end).
struct Range {
  std::int64_t begin = 0;
  std::int64_t end = 0;

  std::int64_t size() const { return end - begin; }
  bool empty() const { return end <= begin; }
  friend bool operator==(const Range&, const Range&) = default;
};

/// A division of [0, length) into consecutive parts, some of which may be empty. A shared handle.
class ShardBounds {
 public:
  /// Parts of ceil(n / factors[0]), each split again by the next factor. It needs no table.
  static ShardBounds even(std::int64_t length, const Dims& factors);
  static ShardBounds ragged(std::span<const std::int64_t> sizes);

  std::int64_t length() const { return data_->length; }
  int parts() const { return data_->parts; }
  bool is_even() const { return data_->bounds.empty(); }

  /// The part that holds `index`, which is clamped into range.
  int part_of(std::int64_t index) const;
  Range range_of(int part) const;

  /// The largest number that divides every boundary inside (0, length); 0 if there is none.
  std::int64_t alignment() const { return data_->alignment; }
  std::int64_t largest_part() const { return data_->largest_part; }

  /// Equal for bounds that were made from equal arguments.
  std::size_t hash() const { return data_->hash; }
  /// Whether all parts are equal, however they were made.
  friend bool operator==(const ShardBounds& a, const ShardBounds& b);

 private:
  struct Data {
    std::int64_t length = 0;
    int parts = 1;
    Dims factors;                      // Even parts only.
    std::vector<std::int64_t> bounds;  // Ragged parts only: parts + 1 of them.
    std::int64_t alignment = 0;
    std::int64_t largest_part = 0;
    std::size_t hash = 0;
  };
  explicit ShardBounds(Data data) : data_(std::make_shared<const Data>(std::move(data))) {}

  std::shared_ptr<const Data> data_;
};

}  // namespace stridemesh::detail
