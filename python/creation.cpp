#include <stridemesh/dist/ops/copy.h>
#include <stridemesh/dist/ops/creation.h>
#include <stridemesh/transform/autograd/autograd.h>
#include <stridemesh/transform/creation.h>
#include <stridemesh/transform/generate.h>
#include <stridemesh/transform/tensor_type.h>

#include "families.h"

namespace stridemesh::python {
namespace {

/// Calls `make` with the last arguments of a creation op's dense or sharded form.
template <class Type, class Make>
AnyTensor create(std::string_view op, const MaybeMesh& mesh,
                 const std::optional<Placements>& placements, Type dtype,
                 std::optional<Device> device, const Make& make) {
  check_destination(op, mesh.has_value(), placements.has_value(), device.has_value());
  if (mesh) return AnyTensor(make(*mesh, or_replicated(placements, *mesh), dtype));
  return AnyTensor(make(dtype, device.value_or(Device())));
}

/// empty(shape, mesh, placements, dtype, device), or empty(dist_attr, dtype).
AnyTensor create_empty(nb::handle shape, nb::handle mesh,
                       const std::optional<Placements>& placements, std::optional<DType> dtype,
                       std::optional<Device> device) {
  constexpr std::string_view kOp = "empty";
  if (const DistAttr* attr = instance_of<DistAttr>(shape)) {
    if (placements || device || nb::isinstance<ProcessMesh>(mesh) || (dtype && !mesh.is_none())) {
      fail<TypeError>(kOp, "a DistAttr takes only a dtype");
    }
    if (!mesh.is_none()) dtype = convert<DType>(kOp, "dtype", mesh);
    const WithoutGil released;
    return AnyTensor(empty(*attr, dtype.value_or(DType::float32)));
  }
  const auto sizes = convert<Dims>(kOp, "shape", shape);
  return create(kOp, convert<MaybeMesh>(kOp, "mesh", mesh), placements,
                dtype.value_or(DType::float32), device, [&](const auto&... where) {
                  const WithoutGil released;
                  return AnyTensor(empty(sizes, where...));
                });
}

AnyTensor create_range(const Scalar& first, nb::handle end, nb::handle step, nb::handle mesh,
                       nb::handle placements, nb::handle dtype, std::optional<Device> device) {
  constexpr std::string_view kOp = "arange";
  const auto either = [](nb::handle a, nb::handle b) { return a.is_none() ? b : a; };
  if (nb::isinstance<ProcessMesh>(end)) {
    return create_range(first, nb::none(), nb::none(), end, either(step, placements),
                        either(dtype, mesh), device);
  }
  if (nb::isinstance<ProcessMesh>(step)) {
    return create_range(first, end, nb::none(), step, either(mesh, placements),
                        mesh.is_none() ? dtype : either(dtype, placements), device);
  }
  const auto last = convert<std::optional<Scalar>>(kOp, "end", end);
  const Scalar by = convert<std::optional<Scalar>>(kOp, "step", step).value_or(1);
  return create(kOp, convert<MaybeMesh>(kOp, "mesh", mesh),
                convert<std::optional<Placements>>(kOp, "placements", placements),
                convert<std::optional<DType>>(kOp, "dtype", dtype), device,
                [&](const auto&... where) {
                  const WithoutGil released;
                  return arange(last ? first : Scalar(0), last.value_or(first), by, where...);
                });
}

template <class T>
T made_like(const T& x, std::optional<DType> dtype, std::optional<Device> device,
            const std::optional<Scalar>& value) {
  const AnyTensor like = AnyTensor::borrow(x);
  const auto retyped = [&] {
    const T made = like.type().empty_as("empty_like", like, x.shape(), *dtype).template as<T>();
    return value ? fill_(made, *value) : made;
  };
  T made = dtype && dtype != x.dtype() ? retyped() : value ? full_like(x, *value) : empty_like(x);
  if constexpr (std::same_as<T, DistTensor>) {
    return device ? to(made, device->type) : made;
  } else {
    return device ? to(made, *device) : made;
  }
}

AnyTensor as_leaf_if(bool requires_grad, AnyTensor x) {
  if (requires_grad) detail::set_leaf(x, true);
  return x;
}

}  // namespace

void check_destination(std::string_view op, bool has_mesh, bool has_placements, bool has_device) {
  if (has_placements && !has_mesh) fail<TypeError>(op, "placements need a mesh");
  if (has_mesh && has_device) fail<TypeError>(op, "with a mesh, the device is the context's");
}

Placements or_replicated(const std::optional<Placements>& placements, const ProcessMesh& mesh) {
  return placements.value_or(Placements(mesh.ndim(), Replicate()));
}

void bind_creation(const Scopes& in) {
  using MaybePlacements = std::optional<Placements>;
  using MaybeDevice = std::optional<Device>;
  const Scope& functions = in.functions;
  const auto text = [](const char* name, const char* first, const char* last) {
    return concat(name, "(", first, ", mesh=None, placements=None, dtype=float32, device=None",
                  last, ", requires_grad=False) -> _Tensor");
  };
  const auto doc = [](const char* what) {
    return concat(what, ": a DistTensor on `mesh`, or else a DenseTensor on `device`.");
  };

  functions.def_with_gil<nb::handle, nb::handle, MaybePlacements, std::optional<DType>, MaybeDevice,
                         bool>(
      "empty(shape: _Dims | _LayoutFor[_Tensor], mesh: _MeshFor[_Tensor] | _DType | None=None, "
      "placements=None, dtype=None, device=None, requires_grad=False) -> _Tensor",
      concat(doc("Uninitialised elements"),
             "\nempty(dist_attr, dtype) gives a DistTensor in any layout. The default dtype is "
             "float32.")
          .c_str(),
      [](nb::handle shape, nb::handle mesh, const MaybePlacements& placements,
         std::optional<DType> dtype, MaybeDevice device, bool requires_grad) {
        return as_leaf_if(requires_grad, create_empty(shape, mesh, placements, dtype, device));
      });
  for (const int value : {0, 1}) {
    const char* name = value == 0 ? "zeros" : "ones";
    functions.def<Dims, MaybeMesh, MaybePlacements, DType, MaybeDevice, bool>(
        text(name, "shape", ""), doc(value == 0 ? "Zeros" : "Ones").c_str(),
        [=](const Dims& shape, const MaybeMesh& mesh, const MaybePlacements& placements,
            DType dtype, MaybeDevice device, bool requires_grad) {
          return as_leaf_if(requires_grad, create(name, mesh, placements, dtype, device,
                                                  [&](const auto&... where) {
                                                    return full(shape, value, where...);
                                                  }));
        });
  }
  functions.def<Dims, Scalar, MaybeMesh, MaybePlacements, DType, MaybeDevice, bool>(
      text("full", "shape, fill_value", ""), doc("One value").c_str(),
      [](const Dims& shape, const Scalar& value, const MaybeMesh& mesh,
         const MaybePlacements& placements, DType dtype, MaybeDevice device, bool requires_grad) {
        return as_leaf_if(requires_grad, create("full", mesh, placements, dtype, device,
                                                [&](const auto&... where) {
                                                  return full(shape, value, where...);
                                                }));
      });
  for (const bool is_normal : {false, true}) {
    const char* name = is_normal ? "randn" : "rand";
    functions.def<Dims, MaybeMesh, MaybePlacements, DType, MaybeDevice,
                  std::optional<std::uint64_t>, bool>(
        text(name, "shape", ", seed=None"),
        concat(doc(is_normal ? "Standard normal values" : "Uniform values in [0, 1)"),
               "\nThey depend on the seed and not on the layout. Without a seed, each call gives\n"
               "other values, which are equal on ranks that make the same calls.")
            .c_str(),
        [=](const Dims& shape, const MaybeMesh& mesh, const MaybePlacements& placements,
            DType dtype, MaybeDevice device, std::optional<std::uint64_t> given,
            bool requires_grad) {
          const std::uint64_t seed = given  ? *given
                                     : mesh ? detail::next_seed(*mesh)
                                            : detail::next_seed();
          return as_leaf_if(
              requires_grad,
              create(name, mesh, placements, dtype, device, [&](const auto&... where) {
                return is_normal ? randn(shape, seed, where...) : rand(shape, seed, where...);
              }));
        });
  }
  using Any = nb::handle;
  functions.def_with_gil<Scalar, Any, Any, Any, Any, Any, MaybeDevice>(
      "arange(start, end: _Number | _MeshFor[_Tensor] | None=None, "
      "step: _Number | _MeshFor[_Tensor] | _Placements | None=None, "
      "mesh: _MeshFor[_Tensor] | _Placements | _DType | None=None, "
      "placements: _Placements | _DType | None=None, dtype: _DType | None=None, device=None) -> "
      "_Tensor",
      "start, start + step, ... short of `end`; one number alone is the end. The mesh may follow\n"
      "the last number: arange(n, mesh, placements). Integers give int64, and floats float32.",
      create_range);

  using MaybeDType = std::optional<DType>;
  const char* like = "With x's layout, and by default its dtype and device.";
  using Filled = std::pair<const char*, std::optional<int>>;
  for (const Filled& entry :
       {Filled("empty_like", std::nullopt), Filled("zeros_like", 0), Filled("ones_like", 1)}) {
    functions.def<Tensor, MaybeDType, MaybeDevice>(
        concat(entry.first, "(x, dtype=None, device=None)"), like,
        [value = entry.second](const auto& x, MaybeDType dtype, MaybeDevice device) {
          return made_like(x, dtype, device, value);
        });
  }
  functions.def<Tensor, Scalar, MaybeDType, MaybeDevice>(
      "full_like(x, fill_value, dtype=None, device=None)", like,
      [](const auto& x, const Scalar& value, MaybeDType dtype, MaybeDevice device) {
        return made_like(x, dtype, device, value);
      });
}

}  // namespace stridemesh::python
