#pragma once

/// @file
/// GoogleTest matchers for DistTensor and DenseTensor, as in
/// `EXPECT_THAT(sum(x, {0}), near_tensor(expected, {.relative = 1e-5}))`.
///
/// On a DistTensor they communicate: the ranks of its mesh check together and get the same verdict,
/// so ASSERT_THAT leaves none of them behind. A rank outside the mesh checks only shape and dtype.

#include <memory>
#include <optional>
#include <ostream>
#include <string>

#include <gmock/gmock.h>

#include <stridemesh/dist/tensor/dist_tensor.h>

namespace stridemesh {

/// Lets GoogleTest print a tensor's metadata.
inline void PrintTo(const DenseTensor& x, std::ostream* out) { *out << to_string(x); }
inline void PrintTo(const DistTensor& x, std::ostream* out) { *out << to_string(x); }

namespace detail {
struct PlainArray;
}

namespace test {

/// A number passes if |found - expected| <= absolute + relative * |expected|. NaN equals NaN.
struct Tolerance {
  /// The `relative` and the `absolute` part of the bound.
  double relative = 0;
  double absolute = 0;
};

/// @private
class TensorMatcher {
 public:
  using is_gtest_matcher = void;

  /// Without a tolerance, the dtypes must be equal too.
  TensorMatcher(const DenseTensor& expected, std::optional<Tolerance> tolerance);

  // NOLINTBEGIN(readability-identifier-naming): GoogleTest's names.
  bool MatchAndExplain(const DenseTensor& x, std::ostream* why) const;
  bool MatchAndExplain(const DistTensor& x, std::ostream* why) const;
  void DescribeTo(std::ostream* out) const;
  void DescribeNegationTo(std::ostream* out) const;
  // NOLINTEND(readability-identifier-naming)

 private:
  std::string description() const;

  std::shared_ptr<const detail::PlainArray> expected_;
  std::optional<Tolerance> tolerance_;
};

/// The tensor has the shape, dtype and values of `expected`, which every rank holds in full. Each
/// rank checks its own shard, so every replica is checked and nothing is gathered, unless the
/// tensor is Partial. A failure names the first wrong global index and the ranks that hold it.
inline TensorMatcher equals_tensor(const DenseTensor& expected) { return {expected, std::nullopt}; }

/// The same within a tolerance. `expected` may have another dtype, such as a wider one.
inline TensorMatcher near_tensor(const DenseTensor& expected, Tolerance tolerance) {
  return {expected, tolerance};
}

/// Ranks that hold the same elements have the same bits, or values within the tolerance.
::testing::Matcher<const DistTensor&> replicas_agree();
::testing::Matcher<const DistTensor&> replicas_agree(Tolerance tolerance);

}  // namespace test
}  // namespace stridemesh
