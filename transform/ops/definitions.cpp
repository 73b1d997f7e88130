#include <cmath>
#include <numbers>

#include <stridemesh/transform/creation.h>
#include <stridemesh/transform/ops/definitions.h>
#include <stridemesh/transform/ops/elementwise.h>

namespace stridemesh::detail {
namespace {

/// Multiples of the golden ratio spread evenly over [0, 1), and never repeat.
template <class Element, class Map>
DenseTensor spread_values(const Dims& shape, Map map) {
  static thread_local int taken = 0;
  std::vector<Element> values;
  while (std::ssize(values) < shape.product()) {
    values.push_back(map(std::fmod(++taken * std::numbers::phi, 1.0)));
  }
  return from_vector(values, shape);
}

}  // namespace

void check_kind(std::string_view op, DType dtype, Kinds kinds) {
  if ((kind_of(dtype) & kinds) == 0) {
    fail<TypeError>(op, "there is no kernel for ", dtype, "; cast it with to() first");
  }
}

AnyTensor conjugate(const AnyTensor& x) {
  if (!is_complex(x.dtype())) return x;
  AnyTensor copy = x.type().as_grad("conjugate", x, x, x.device(), GradLayout::reduced, true);
  neg_(imag(copy));
  return copy;
}

AnyTensor sign_of(const AnyTensor& x) {
  if (is_complex(x.dtype())) return where(x == 0, 0, x / abs(x));
  return to(x > 0, x.dtype()) - to(x < 0, x.dtype());
}

OpGradient holomorphic(OpGradient gradient) {
  gradient.formula = [real = gradient.formula](const AnyTensor& dout, const GradientArgs& args) {
    if (!is_complex(dout.dtype())) return real(dout, args);
    return GradientValue(conjugate(std::get<AnyTensor>(real(conjugate(dout), args))));
  };
  return gradient;
}

DenseTensor sample(const Dims& shape) {
  return spread_values<double>(shape, [](double u) { return 3 * u - (u < 0.5 ? 1.75 : 1.25); });
}

DenseTensor positive_sample(const Dims& shape) {
  return spread_values<double>(shape, [](double u) { return 0.5 + 1.5 * u; });
}

DenseTensor id_sample(const Dims& shape, std::int64_t count) {
  return spread_values<std::int64_t>(
      shape, [&](double u) { return static_cast<std::int64_t>(u * static_cast<double>(count)); });
}

DenseTensor mask_sample(const Dims& shape) { return to(id_sample(shape, 2), DType::bool_); }

}  // namespace stridemesh::detail
