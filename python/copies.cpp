#include <stridemesh/dist/ops/copy.h>
#include <stridemesh/transform/autograd/autograd.h>

#include "docstrings.h"
#include "families.h"

namespace stridemesh::python {
namespace {

DenseTensor moved(const DenseTensor& x, DeviceName name) {
  return name.index || name.type != x.device().type ? to(x, name.device()) : x;
}

DistTensor moved(const DistTensor& x, DeviceName name) {
  if (name.index && name.device() != x.context().device() && name.device() != x.device()) {
    fail<ValueError>("to", "each rank has its own GPU, so pass 'cuda' and not '", name.device(),
                     "'");
  }
  return to(x, name.type);
}

template <class T>
T converted(const T& x, nb::handle device, std::optional<DType> dtype) {
  const std::optional<DeviceName> name = as_device(device);
  if (!name && !device.is_none()) {
    if (dtype) convert<Device>("to", "device", device);
    dtype = convert<DType>("to", "the argument", device);
  }
  const WithoutGil released;
  return to(name ? moved(x, *name) : x, dtype.value_or(x.dtype()));
}

}  // namespace

void bind_copies(const Scopes& in) {
  const Scope& ops = in.ops;
  const auto copied = [](const auto& x, nb::handle /*memo*/) {
    auto twin = clone(x.detach()).requires_grad_(x.requires_grad());
    if (x.requires_grad() && x.has_grad()) {
      *detail::grad_of_leaf(AnyTensor::borrow(twin)) = AnyTensor(clone(x.grad()));
    }
    return twin;
  };
  const auto cloned = [](const auto& x) { return clone(x); };
  ops.def<Tensor>("clone(x)", op_doc(detail::builtin_op("clone")).c_str(), cloned);
  in.methods.def<Tensor>("__copy__", "", cloned);
  in.methods.def<Tensor>("__pos__", "", cloned);
  in.methods.def<Tensor, nb::handle>("__deepcopy__(self, memo)", "", copied);
  ops.def_with_gil<Tensor, nb::handle, std::optional<DType>>(
      "to(x, device: _Device | _DType | None=None, dtype=None)",
      concat(op_doc(detail::builtin_op("to")), R"(
It also moves a tensor to another device.
device: The device, such as 'cpu' or 'cuda'. A dtype may stand here, as in `x.to(sm.int8)`.
DeviceError: The device is missing or full.
ValueError: `x` is a `DistTensor`, and `device` names another GPU than its rank's.)")
          .c_str(),
      [](const auto& x, nb::handle device, std::optional<DType> dtype) {
        return converted(x, device, dtype);
      });
  ops.def<Target>("zero_(target)", R"(
Sets every element of a tensor or view to 0.
target: The tensor or view to write.
Returns: The target.
Aliases: It writes the target in place, and so every view of that.
Communicates: Nothing.
ValueError: The target is read-only or overlaps itself.
>>> sm.ones(2).zero_().tolist()
[0.0, 0.0])",
                  [](const auto& target) { return fill_(target, 0); });
  in.functions.def<std::vector<Target>, std::vector<Tensor>>(
      "copy_many_(targets, sources)",
      R"(
Performs `copy_()` for many pairs of tensors, with shared messages. Every source is read as it
was before any target is written. For a copy that repeats, a `Transfer` is quicker.
targets: The tensors or views to write. Where they overlap, the later one wins.
sources: A tensor for each target, in any layout and on any mesh.
Aliases: It writes the targets in place.
Communicates: Each rank receives what its targets lack. The ranks of all the meshes pass the
  same lists.
ValueError: The lists differ in length, or a pair does not fit.
>>> a, b = sm.zeros(2, mesh, 'S0'), sm.ones(2, mesh, 'R')
>>> sm.copy_many_([a, b], [b, a])
>>> a.tolist(), b.tolist()
([1.0, 1.0], [0.0, 0.0]))",
      [](const auto& targets, const auto& sources) { copy_many_(targets, sources); });
}

}  // namespace stridemesh::python
