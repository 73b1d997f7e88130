#include "results.h"

#include <complex>

#include <stridemesh/dist/tensor/dist_access.h>

#include "op_scope.h"

namespace stridemesh::python {
namespace {

/// nb::cast(), without its searches for the type and for an object that already holds x.
template <class T>
nb::object moved_into_object(T& x) {
  nb::object object = nb::inst_alloc(reinterpret_cast<PyObject*>(bound_type<T>()));
  new (nb::inst_ptr<T>(object)) T(std::move(x));
  nb::inst_mark_ready(object);
  return object;
}

}  // namespace

nb::object to_python(As<std::string>, const std::string& text) {
  return nb::steal(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "surrogateescape"));
}

nb::object to_python(As<Device>, Device device) { return to_python(to_string(device)); }

nb::object to_python(As<Dims>, const Dims& dims) {
  nb::object result = nb::steal(PyTuple_New(dims.ndim()));
  if (!result.is_valid()) throw nb::python_error();
  for (int d = 0; d < dims.ndim(); ++d) {
    NB_TUPLE_SET_ITEM(result.ptr(), d, nb::int_(dims[d]).release().ptr());
  }
  return result;
}

nb::object to_python(As<Scalar>, const Scalar& value) {
  const DType dtype = value.dtype();
  if (dtype == DType::bool_) return nb::bool_(value.to<std::uint8_t>() != 0);
  if (dtype == DType::uint64) return nb::int_(value.to<std::uint64_t>());
  if (is_integer(dtype)) return nb::int_(value.to<std::int64_t>());
  if (is_floating_point(dtype)) return nb::float_(value.to<double>());
  const auto number = value.to<std::complex<double>>();
  return nb::steal(PyComplex_FromDoubles(number.real(), number.imag()));
}

nb::object to_python(As<Placement>, const Placement& placement) {
  return std::visit([](const auto& kind) { return nb::cast(kind); }, placement);
}

nb::object to_python(As<DenseTensor>, DenseTensor&& x) { return moved_into_object(x); }
nb::object to_python(As<DistTensor>, DistTensor&& x) {
  if (detail::DistAccess::parts(x).snapshot_of.history) watch_base_of(x);
  return moved_into_object(x);
}
nb::object to_python(As<AnyTensor>, AnyTensor&& x) {
  x.own();
  const auto moved = [&]<class T>(As<T> type) {
    return to_python(type, std::move(*static_cast<T*>(x.handle())));
  };
  return x.is_distributed() ? moved(As<DistTensor>()) : moved(As<DenseTensor>());
}

}  // namespace stridemesh::python
