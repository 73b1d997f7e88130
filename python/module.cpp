#include <stridemesh/dense/parse.h>
#include <stridemesh/version.h>

#include "dlpack.h"
#include "families.h"
#include "torch_support.h"

namespace stridemesh::python {
namespace {

void bind_dtypes(nb::module_& module) {
  nb::enum_<DType> dtypes(module, "DType", "The type of a tensor's elements.");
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
  own.property<DType>("itemsize", "Bytes per element.", element_size);
  own.property<DType>("is_floating_point(self) -> _Bool", "", is_floating_point);
  own.property<DType>("is_complex(self) -> _Bool", "", is_complex);
  Scope{module}.def_with_gil<DType, DType>(
      "promote_types(a, b)", "The dtype that holds both, by PyTorch's rules.", promote_types);
}

void bind_module(nb::module_& module) {
  // A daemon thread or a traceback may hold tensors until the process ends, which is no fault.
  nb::set_leak_warnings(detail::environment_switch("STRIDEMESH_LEAK_WARNINGS"));
  module.attr("__version__") = STRIDEMESH_VERSION;

  nb::class_<DenseTensor> dense(
      module, "DenseTensor", nb::is_weak_referenceable(),
      "A strided tensor on one device. Views share its memory. Get one from from_dlpack().");
  const nb::class_<DistTensor> dist(
      module, "DistTensor", nb::is_weak_referenceable(),
      "A tensor spread over the ranks of a mesh, which all run the same ops on it in the same\n"
      "order. A rank outside the mesh may do so too, and holds only the metadata.");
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
