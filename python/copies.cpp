#include <stridemesh/dist/ops/copy.h>
#include <stridemesh/transform/autograd/autograd.h>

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
  ops.def<Tensor>("clone(x)", find_op("clone").doc.c_str(), cloned);
  in.methods.def<Tensor>("__copy__", "", cloned);
  in.methods.def<Tensor>("__pos__", "", cloned);
  in.methods.def<Tensor, nb::handle>("__deepcopy__(self, memo)", "", copied);
  ops.def_with_gil<Tensor, nb::handle, std::optional<DType>>(
      "to(x, device: _Device | _DType | None=None, dtype=None)",
      concat(find_op("to").doc, "\nIt also takes a device, or both. A dtype may come first.")
          .c_str(),
      [](const auto& x, nb::handle device, std::optional<DType> dtype) {
        return converted(x, device, dtype);
      });
  ops.def<Target>("zero_(target)", "Sets every element to 0. Returns the target.",
                  [](const auto& target) { return fill_(target, 0); });
  in.functions.def<std::vector<Target>, std::vector<Tensor>>(
      "copy_many_(targets, sources)",
      "copy_ for each pair, in shared rounds. The ranks of all the meshes give the same lists.\n"
      "Every source is read as it was before any target is written.",
      [](const auto& targets, const auto& sources) { copy_many_(targets, sources); });
}

}  // namespace stridemesh::python
