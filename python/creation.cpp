#include <stridemesh/dist/ops/copy.h>
#include <stridemesh/dist/ops/creation.h>
#include <stridemesh/transform/autograd/autograd.h>
#include <stridemesh/transform/creation.h>
#include <stridemesh/transform/generate.h>
#include <stridemesh/transform/tensor_type.h>

#include "families.h"

namespace stridemesh::python {
namespace {

constexpr const char* kCreationDoc = R"(

shape: The global shape.
mesh: The ranks that will hold the tensor.
placements: One placement for each mesh axis, by default replicated.
dtype: The type of the elements, by default float32.
device: The device of a tensor without a mesh, by default the CPU.
requires_grad: Whether the tensor is a leaf of autograd.
Returns: A `DistTensor` on the context's device, or without a mesh a `DenseTensor`.
Communicates: Nothing. Each rank makes only its own shard.
TypeError: There are placements but no mesh, or both a mesh and a device.)";

constexpr const char* kLikeDoc = R"(

x: The tensor to imitate. Its elements are not read.
dtype: The type of the elements, by default that of `x`.
device: The device, by default that of `x`.
Returns: A `DistTensor` if `x` is one, and otherwise a `DenseTensor`.
Communicates: Nothing.)";

constexpr const char* kSeedDoc = R"(

An element depends only on the seed, the dtype and its global index, and not on the layout.
seed: The seed. Without one, each call takes the next of a fixed sequence, so all ranks of the
  mesh must make the call.)";

constexpr const char* kZerosDoc = R"(
Returns a new tensor that is filled with zeros.
>>> sm.zeros((2, 3), mesh, [sm.Shard(0)]).local().tolist()
[[0.0, 0.0, 0.0]])";

constexpr const char* kOnesDoc = R"(
Returns a new tensor that is filled with ones.
>>> sm.ones((2,), dtype=sm.int32).tolist()
[1, 1])";

constexpr const char* kRandDoc = R"(
Returns a new tensor of random floats that are uniform in [0, 1).
>>> sm.rand(4, mesh, 'S0', seed=7).tolist() == sm.rand(4, seed=7).tolist()
True)";

constexpr const char* kRandnDoc = R"(
Returns a new tensor of random floats from the standard normal distribution.
>>> sm.randn(4, mesh, 'S0', seed=7).tolist() == sm.randn(4, seed=7).tolist()
True)";

/// Calls `make` with the last arguments of a creation op's dense or sharded form.
template <class Type, class Make>
AnyTensor create(std::string_view op, const MaybeMesh& mesh,
                 const std::optional<Placements>& placements, Type dtype,
                 std::optional<Device> device, const Make& make) {
  check_destination(op, mesh, placements.has_value(), device);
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

void check_destination(std::string_view op, const MaybeMesh& mesh, bool has_placements,
                       std::optional<Device> device) {
  if (has_placements && !mesh) fail<TypeError>(op, "placements need a mesh");
  if (!mesh || !device) return;
  // Only what all ranks can judge alike: each has a GPU of its own.
  const Device own = mesh->context().device();
  if (own.is_cpu() && device->is_cpu()) return;
  fail<TypeError>(
      op, "with a mesh, the device is the context's, which is ", own,
      "; leave out device=, and choose it where the context is made, as in init(device=...)");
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
  const auto doc = [](const char* own) { return concat(own, kCreationDoc); };

  functions.def_with_gil<nb::handle, nb::handle, MaybePlacements, std::optional<DType>, MaybeDevice,
                         bool>(
      "empty(shape: _Dims | _LayoutFor[_Tensor], mesh: _MeshFor[_Tensor] | _DType | None=None, "
      "placements=None, dtype=None, device=None, requires_grad=False) -> _Tensor",
      doc(R"(
Returns a new tensor whose elements are not initialized. `empty(dist_attr, dtype)` makes one in
any layout, which on a rank outside the mesh takes no memory.
shape: The global shape, or a `DistAttr`.
>>> sm.empty((5, 3), mesh, 'S0').local().shape
(3, 3))")
          .c_str(),
      [](nb::handle shape, nb::handle mesh, const MaybePlacements& placements,
         std::optional<DType> dtype, MaybeDevice device, bool requires_grad) {
        return as_leaf_if(requires_grad, create_empty(shape, mesh, placements, dtype, device));
      });
  for (const int value : {0, 1}) {
    const char* name = value == 0 ? "zeros" : "ones";
    functions.def<Dims, MaybeMesh, MaybePlacements, DType, MaybeDevice, bool>(
        text(name, "shape", ""), doc(value == 0 ? kZerosDoc : kOnesDoc).c_str(),
        [=](const Dims& shape, const MaybeMesh& mesh, const MaybePlacements& placements,
            DType dtype, MaybeDevice device, bool requires_grad) {
          return as_leaf_if(requires_grad, create(name, mesh, placements, dtype, device,
                                                  [&](const auto&... where) {
                                                    return full(shape, value, where...);
                                                  }));
        });
  }
  functions.def<Dims, Scalar, MaybeMesh, MaybePlacements, DType, MaybeDevice, bool>(
      text("full", "shape, fill_value", ""),
      doc(R"(
Returns a new tensor in which every element has one value.
shape: The global shape.
fill_value: The value. Unlike in PyTorch, it does not choose the dtype.
>>> sm.full((2,), 7).tolist()
[7.0, 7.0])")
          .c_str(),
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
        concat(doc(is_normal ? kRandnDoc : kRandDoc), kSeedDoc).c_str(),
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
      R"(
Returns evenly spaced numbers: `start`, `start + step` and so on, short of `end`. The mesh and
the placements may follow the last number, as in `arange(n, mesh, placements)`.
start: The first value. If it is the only number, it is the end, and the values start at 0.
end: The bound, which is not included.
step: The distance between two values, by default 1.
mesh: The ranks that will hold the tensor. Without one it is a `DenseTensor`.
placements: One placement for each mesh axis, by default replicated.
dtype: The dtype, by default int64 for integers and float32 for floats.
device: The device of a `DenseTensor`, by default the CPU.
Returns: A new vector.
Communicates: Nothing. Each rank computes its own shard.
ValueError: The step is 0.
>>> sm.arange(1, 2, 0.25).tolist()
[1.0, 1.25, 1.5, 1.75]
>>> sm.arange(6, mesh, 'S0').local().tolist()
[0, 1, 2])",
      create_range);

  using MaybeDType = std::optional<DType>;
  const auto like = [](const char* own) { return concat(own, kLikeDoc); };
  using Filled = std::tuple<const char*, std::optional<int>, const char*>;
  for (const auto& [name, fill, own_doc] : {Filled("empty_like", std::nullopt, R"(
Returns a new tensor of the shape and layout of another, whose elements are not initialized.
>>> sm.empty_like(sm.arange(6, mesh, 'S0')[:4]).local().shape
(3,))"),
                                            Filled("zeros_like", 0, R"(
Returns a new tensor of zeros with the shape and layout of another.
>>> sm.zeros_like(sm.arange(3)).tolist()
[0, 0, 0])"),
                                            Filled("ones_like", 1, R"(
Returns a new tensor of ones with the shape and layout of another.
>>> sm.ones_like(sm.arange(3)).tolist()
[1, 1, 1])")}) {
    functions.def<Tensor, MaybeDType, MaybeDevice>(
        concat(name, "(x, dtype=None, device=None)"), like(own_doc).c_str(),
        [value = fill](const auto& x, MaybeDType dtype, MaybeDevice device) {
          return made_like(x, dtype, device, value);
        });
  }
  functions.def<Tensor, Scalar, MaybeDType, MaybeDevice>(
      "full_like(x, fill_value, dtype=None, device=None)",
      like(R"(
Returns a new tensor of one value with the shape and layout of another.
x: The tensor to imitate. Its elements are not read.
fill_value: The value of every element.
>>> sm.full_like(sm.arange(3), 7).tolist()
[7, 7, 7])")
          .c_str(),
      [](const auto& x, const Scalar& value, MaybeDType dtype, MaybeDevice device) {
        return made_like(x, dtype, device, value);
      });
}

}  // namespace stridemesh::python
