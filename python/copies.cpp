#include <stridemesh/dist/ops/cat.h>
#include <stridemesh/dist/ops/copy.h>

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
  ops.def<Tensor, MemoryLayout>(
      "contiguous(x, layout='nchw')", "x if it is one block in that order, else a copy that is.",
      [](const auto& x, MemoryLayout layout) { return contiguous(x, layout); });
  const auto cloned = [](const auto& x) { return clone(x); };
  ops.def<Tensor>("clone(x)", "A writable copy with the same layout.", cloned);
  in.methods.def<Tensor>("__copy__", "", cloned);
  in.methods.def<Tensor, nb::handle>("__deepcopy__(self, memo)", "",
                                     [](const auto& x, nb::handle) { return clone(x); });
  ops.def_with_gil<Tensor, nb::handle, std::optional<DType>>(
      "to(x, device: _Device | _DType | None=None, dtype=None)",
      "x with another dtype, device or both; no copy if nothing changes. A dtype may come first.",
      [](const auto& x, nb::handle device, std::optional<DType> dtype) {
        return converted(x, device, dtype);
      });
  in.functions.def<std::vector<Tensor>, Int>(
      "cat(tensors, dim=0)", "Joins tensors along `dim`. The result is sharded like the largest.",
      [](const auto& tensors, Int dim) { return cat(tensors, dim); });
  in.functions.def<std::vector<Tensor>, Int>(
      "stack(tensors, dim=0)", "Joins tensors of one shape along a new `dim`.",
      [](const auto& tensors, Int dim) { return stack(tensors, dim); });

  ops.def<Target, Operand>(
      "copy_(target, source)",
      "Writes `source` into `target`, with broadcasting and a cast, from any layout and mesh.\n"
      "If they overlap, the source is read first. Returns the target.",
      [](const auto& target, const Operand& source) { return assign(target, source); });
  ops.def<Target, Operand>("fill_(target, value)",
                           "Sets every element to a number. Returns the target.",
                           [](const auto& target, const Operand& value) {
                             if (value.ndim() > 0)
                               fail<ValueError>("fill_", "the value must be one number; use copy_");
                             return assign(target, value);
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
