#include <stridemesh/dense/parse.h>
#include <stridemesh/version.h>

#include "dlpack.h"
#include "docstrings.h"
#include "families.h"
#include "torch_support.h"

namespace stridemesh::python {
namespace {

void bind_dtypes(nb::module_& module) {
  nb::enum_<DType> dtypes(module, "DType",
                          docstring(R"(
The type of a tensor's elements. Each member is also a name of the package, such as
`sm.float32`. Wherever a dtype is wanted, its name or the dtype of NumPy or PyTorch will do too.

The unsigned integers of more than 8 bits and the floats of 8 bits or fewer have no arithmetic.
>>> sm.zeros(2, dtype='bfloat16').dtype, sm.bfloat16.itemsize
(stridemesh.bfloat16, 2))")
                              .c_str());
  for (const detail::DTypeInfo& row : detail::kDTypeTable) {
    const std::string name(row.name);
    dtypes.value(name.c_str(), row.dtype);
    // In the stub, `bool` must stay Python's.
    if (row.dtype != DType::bool_) module.attr(name.c_str()) = row.dtype;
    // Like kAllDTypes, a loop over DType gives those that have casts.
    if (detail::is_opaque(row.dtype)) dtypes.attr("_member_names_").attr("remove")(name.c_str());
  }
  const Scope own{dtypes};
  own.def_with_gil<DType>("__str__", "", [](DType dtype) { return to_string(dtype); });
  own.def_with_gil<DType>("__repr__", "", [](DType dtype) { return concat("stridemesh.", dtype); });
  own.property<DType>("itemsize", "The number of bytes that one element takes.", element_size);
  own.property<DType>("is_floating_point(self) -> _Bool",
                      "Whether it is a real floating-point type, of any width.", is_floating_point);
  own.property<DType>("is_complex(self) -> _Bool", "Whether it is complex64 or complex128.",
                      is_complex);
  Scope{module}.def_with_gil<DType, DType>("promote_types(a, b)", R"(
Returns the dtype in which an op on two dtypes computes, by PyTorch's rules.
a: One dtype.
b: The other.
Returns: The smallest dtype of the wider kind that serves both.
>>> sm.promote_types(sm.float16, sm.bfloat16)
stridemesh.float32)",
                                           promote_types);
}

void bind_module(nb::module_& module) {
  // A daemon thread or a traceback may hold tensors until the process ends, which is no fault.
  nb::set_leak_warnings(detail::environment_switch("STRIDEMESH_LEAK_WARNINGS"));
  module.attr("__version__") = STRIDEMESH_VERSION;

  nb::class_<DenseTensor> dense(module, "DenseTensor", nb::is_weak_referenceable(),
                                docstring(R"(
A strided tensor on one device, such as a rank's shard of a `DistTensor`.

`from_dlpack()` makes one on the memory of an array, and `zeros()` and its kin make a new one if
they get no mesh. Views share its memory, and keep that alive.
>>> array = np.zeros((2, 3))
>>> sm.from_dlpack(array)[:, 1] = 7
>>> array
array([[0., 7., 0.],
       [0., 7., 0.]]))")
                                    .c_str());
  const nb::class_<DistTensor> dist(module, "DistTensor", nb::is_weak_referenceable(),
                                    docstring(R"(
A tensor whose elements are spread over the ranks of a mesh.

All ranks of the mesh run the same ops on it in the same order. A rank outside the mesh may do
so too, and holds only the metadata. Get one from `distribute()`, `from_local()`, `load()`, or
`zeros()` and its kin.
>>> x = sm.distribute(np.arange(6), mesh, [sm.Shard(0)])
>>> x[::-2] = 0
>>> x.local().tolist(), x.tolist()
([0, 0, 2], [0, 0, 2, 0, 4, 0]))")
                                        .c_str());
  const Scopes in{module, {module}, {dense, dist}, {module, dense, dist}, {dense}, {dist}};

  bind_errors(module);
  bind_dtypes(module);
  bind_dlpack(module, dense);
  // A class is bound before the functions that take or return it.
  for (const auto bind :
       {bind_context,  bind_launch,    bind_layouts,   bind_tensors,     bind_views,
        bind_copies,   bind_moves,     bind_transfers, bind_creation,    bind_indexing,
        bind_sparse,   bind_grads,     bind_layers,    bind_ops,         bind_user_ops,
        bind_autograd, bind_transform, bind_quantize,  bind_weight_sync, bind_checkpoints,
        bind_files,    bind_pickling,  bind_pictures}) {
    bind(in);
  }
  bind_torch_support(module);
}

}  // namespace
}  // namespace stridemesh::python

NB_MODULE(_core, module) {  // NOLINT(performance-unnecessary-value-param)
  stridemesh::python::bind_module(module);
}
