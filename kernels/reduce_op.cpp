#include <array>
#include <limits>

#include <stridemesh/dense/element.h>
#include <stridemesh/dense/error.h>
#include <stridemesh/dense/parse.h>
#include <stridemesh/kernels/reduce_op.h>

namespace stridemesh {
namespace {

constexpr std::array<std::string_view, 4> kNames{"sum", "prod", "max", "min"};

Scalar extreme_of(DType dtype, bool largest) {
  return detail::visit_dtype(dtype, [&]<class T>(T /*tag*/) -> Scalar {
    if constexpr (std::is_integral_v<T>) {
      return largest ? std::numeric_limits<T>::max() : std::numeric_limits<T>::min();
    } else if constexpr (std::is_same_v<T, detail::Bool>) {
      return largest;
    } else {
      constexpr double kLargestE4M3 = 448;  // That format has no infinity.
      const double size =
          dtype == DType::float8_e4m3fn ? kLargestE4M3 : std::numeric_limits<double>::infinity();
      return Scalar(largest ? size : -size).to(dtype);
    }
  });
}

}  // namespace

std::string to_string(ReduceOp op) { return std::string(kNames.at(static_cast<int>(op))); }

ReduceOp parse_reduce_op(std::string_view name) {
  const std::string plain = detail::folded(name);
  if (plain == "product") return ReduceOp::prod;  // DTensor's name.
  for (std::size_t i = 0; i < kNames.size(); ++i) {
    if (kNames[i] == plain) return static_cast<ReduceOp>(i);
  }
  detail::fail<ValueError>("Partial", "unknown reduce op '", name, "'; use one of ",
                           detail::join(kNames));
}

namespace detail {

void check_reducible(std::string_view op, ReduceOp reduce, DType dtype) {
  check_not_opaque(op, dtype);
  if (is_complex(dtype) && (reduce == ReduceOp::max || reduce == ReduceOp::min)) {
    fail<TypeError>(op, dtype, " has no order, so it cannot be reduced with ", reduce);
  }
}

Scalar identity_of(ReduceOp reduce, DType dtype) {
  if (reduce == ReduceOp::prod) return Scalar(1).to(dtype);
  if (reduce != ReduceOp::sum) return extreme_of(dtype, reduce == ReduceOp::min);
  const Complex<double> negative_zero{-0.0, -0.0};
  return Scalar(DType::complex128, &negative_zero).to(dtype);
}

}  // namespace detail
}  // namespace stridemesh
