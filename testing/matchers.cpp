#include <cmath>
#include <complex>

#include <stridemesh/dist/ops/differences.h>
#include <stridemesh/testing/matchers.h>

namespace stridemesh::test {
namespace {

using detail::concat;
using detail::Finding;

detail::Allowance allowance_of(Tolerance tolerance) {
  return [tolerance](std::int64_t /*position*/, const Scalar& expected) {
    const double size = std::abs(expected.to<std::complex<double>>());
    return std::isfinite(size) ? tolerance.absolute + tolerance.relative * size : 0;
  };
}

std::string describe(const std::optional<Tolerance>& tolerance) {
  if (!tolerance) return "";
  return concat(" within ", Scalar(tolerance->absolute), " + ", Scalar(tolerance->relative),
                " * |expected|");
}

bool passes(const Finding& finding, std::ostream* why) {
  if (finding && why != nullptr) *why << "where " << finding->text;
  return !finding;
}

Finding agreed_on_mesh(const DistTensor& x, const Finding& own) {
  if (x.mesh().position() < 0) return own;
  return detail::first_among(x.context(), own, x.mesh().ranks());
}

Finding compare_dtypes(DType dtype, DType expected) {
  if (dtype == expected) return std::nullopt;
  return detail::Difference{-1, concat("the dtype is ", dtype, ", not ", expected)};
}

class ReplicaMatcher : public ::testing::MatcherInterface<const DistTensor&> {
 public:
  explicit ReplicaMatcher(std::optional<Tolerance> tolerance) : tolerance_(tolerance) {}

  bool MatchAndExplain(const DistTensor& x, ::testing::MatchResultListener* why) const override {
    const Finding own =
        detail::compare_replicas(x, tolerance_ ? allowance_of(*tolerance_) : nullptr);
    return passes(agreed_on_mesh(x, own), why->stream());
  }

  void DescribeTo(std::ostream* out) const override {
    *out << "has replicas that agree" << describe(tolerance_);
  }

 private:
  std::optional<Tolerance> tolerance_;
};

}  // namespace

TensorMatcher::TensorMatcher(const DenseTensor& expected, std::optional<Tolerance> tolerance)
    : expected_(std::make_shared<detail::PlainArray>(detail::PlainArray::of(expected))),
      tolerance_(tolerance) {}

bool TensorMatcher::MatchAndExplain(const DenseTensor& x, std::ostream* why) const {
  if (!x.has_storage()) return passes(detail::Difference{-1, "there is no storage"}, why);
  if (!tolerance_ && !passes(compare_dtypes(x.dtype(), expected_->dtype), why)) return false;
  return passes(
      detail::compare_unsharded(x, *expected_, allowance_of(tolerance_.value_or(Tolerance{}))),
      why);
}

bool TensorMatcher::MatchAndExplain(const DistTensor& x, std::ostream* why) const {
  const bool gathers = x.dist_attr().pending() && x.mesh().position() >= 0;
  const auto compare = gathers ? detail::compare_gathered : detail::compare_shard;
  const Finding values = compare(x, *expected_, allowance_of(tolerance_.value_or(Tolerance{})));
  const Finding dtypes = tolerance_ ? std::nullopt : compare_dtypes(x.dtype(), expected_->dtype);
  return passes(agreed_on_mesh(x, dtypes ? dtypes : values), why);
}

void TensorMatcher::DescribeTo(std::ostream* out) const { *out << "equals " << description(); }

void TensorMatcher::DescribeNegationTo(std::ostream* out) const {
  *out << "differs from " << description();
}

std::string TensorMatcher::description() const {
  return concat("the given ", expected_->dtype, " tensor of shape ", expected_->shape,
                describe(tolerance_));
}

::testing::Matcher<const DistTensor&> replicas_agree() {
  return ::testing::MakeMatcher(new ReplicaMatcher(std::nullopt));
}

::testing::Matcher<const DistTensor&> replicas_agree(Tolerance tolerance) {
  return ::testing::MakeMatcher(new ReplicaMatcher(tolerance));
}

}  // namespace stridemesh::test
