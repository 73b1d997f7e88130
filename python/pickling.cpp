// pickle and copy. What belongs to a running job can be copied, but not pickled.

#include <array>

#include <stridemesh/dense/lod.h>
#include <stridemesh/dist/ops/prepare_data.h>
#include <stridemesh/transform/copy.h>

#include "families.h"
#include "op_scope.h"

namespace stridemesh::python {
namespace {

/// The elements in row-major order, and what makes a tensor of them.
nb::object state_of(const DenseTensor& x) {
  const nb::object bytes = nb::steal(PyBytes_FromStringAndSize(nullptr, x.nbytes()));
  if (!bytes.is_valid()) throw nb::python_error();
  const DenseTensor packed = from_blob(PyBytes_AsString(bytes.ptr()), x.dtype(), x.shape());
  {
    const WithoutGil released;
    copy_(packed, x);
  }
  return nb::make_tuple(bytes, to_python(x.shape()), to_python(to_string(x.dtype())),
                        to_python(x.device()), to_python(to_string(x.memory_layout())),
                        x.lod() != nullptr ? nb::cast(*x.lod()) : nb::none());
}

DenseTensor from_state(const nb::tuple& state) {
  constexpr std::string_view kOp = "unpickle";
  const DenseTensor x =
      empty(convert<Dims>(kOp, "shape", state[1]), convert<DType>(kOp, "dtype", state[2]),
            convert<Device>(kOp, "device", state[3]),
            convert<MemoryLayout>(kOp, "memory_layout", state[4]));
  const auto bytes = nb::cast<nb::bytes>(state[0]);
  if (static_cast<Int>(bytes.size()) != x.nbytes()) {
    fail<ValueError>(kOp, x, " needs ", x.nbytes(), " bytes, not ", bytes.size());
  }
  copy_(x, from_blob(const_cast<char*>(bytes.c_str()), x.dtype(), x.shape()));
  const auto lod = convert<std::optional<LoD>>(kOp, "lod", state[5]);
  return lod ? x.with_lod(*lod) : x;
}

/// For a class whose constructor takes these attributes, in this order.
template <class T, std::size_t N>
void pickle_as_call(std::array<const char*, N> attributes) {
  Scope{nb::type<T>()}.template def_metadata<nb::handle>(
      "__reduce__", "", [attributes](nb::handle self) {
        nb::list arguments;
        for (const char* name : attributes) arguments.append(self.attr(name));
        return nb::make_tuple(self.type(), nb::tuple(arguments));
      });
}

void refuse_pickle(nb::handle type, const char* remedy) {
  Scope{type}.def_metadata<nb::handle>("__reduce__(self) -> NoReturn", "",
                                       [remedy](nb::handle self) {
                                         fail<TypeError>("pickle", "a ", class_name(self.type()),
                                                         " belongs to a running job; ", remedy);
                                       });
}

}  // namespace

void bind_pickling(const Scopes& in) {
  in.dense.def_with_gil<DenseTensor>("__getstate__", "", state_of);
  nb::borrow<nb::class_<DenseTensor>>(nb::type<DenseTensor>())
      .def(
          "__setstate__",
          [](DenseTensor* self, const nb::tuple& state) {
            OpScope::run(true, [&] {
              new (self) DenseTensor(from_state(state));
              return nb::none();
            });
          },
          nb::sig("def __setstate__(self, state: tuple[Any, ...], /) -> None"));
  pickle_as_call<LoD>(std::array{"offsets"});
  pickle_as_call<SparseRows>(std::array{"rows", "values", "height"});
  pickle_as_call<ArgNeeds>(std::array{"contiguous", "dtype", "device", "layout", "access"});
  pickle_as_call<TransformFlag>(std::array{"contiguous", "dtype", "device", "layout"});

  // They never change, so each is its own copy.
  const Scope of_a_job{nb::type<Context>(), nb::type<ProcessMesh>(), nb::type<DistAttr>()};
  of_a_job.def_metadata<nb::handle>("__copy__(self) -> Self", "",
                                    [](nb::handle self) { return nb::borrow(self); });
  of_a_job.def_metadata<nb::handle, nb::handle>(
      "__deepcopy__(self, memo) -> Self", "",
      [](nb::handle self, nb::handle) { return nb::borrow(self); });
  refuse_pickle(nb::type<DistTensor>(), "pickle its gather(), or call save()");
  refuse_pickle(nb::type<DistAttr>(), "pickle a LayoutSpec of it");
  refuse_pickle(nb::type<ProcessMesh>(), "pickle its shape, names and ranks");
  refuse_pickle(nb::type<Context>(), "each process calls init() for its own");
}

}  // namespace stridemesh::python
