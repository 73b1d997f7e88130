#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <stridemesh/dense/dense_tensor.h>
#include <stridemesh/kernels/reduce_op.h>

namespace stridemesh {

/// Whether a kernel reads a tensor, writes it, or does both.
enum class Access : std::uint8_t { in, out, in_out };

/// What a kernel needs of one tensor argument. What is left unset, it takes as it comes.
struct ArgNeeds {
  /// What the kernel does with it.
  Access access = Access::in;
  /// It must fill one block: row-major, or in the order of `layout` if that is set.
  bool contiguous = false;
  /// It must have this `dtype`, and be on this `device`.
  std::optional<DType> dtype = std::nullopt;
  std::optional<Device> device = std::nullopt;
  /// It must fill one block in this order.
  std::optional<MemoryLayout> layout = std::nullopt;
};

/// Gets its tensors already fitted to its needs, and queues its work on the current stream.
using KernelFunction =
    std::function<void(std::span<const DenseTensor> tensors, std::span<const Scalar> attributes)>;

/// How a kernel's dims belong together, which lets it run on shards.
struct DimRule {
  /// A letter for each dim of the tensors that it reads, and after `->` of those that it writes, as
  /// in `bd,d->bd`. A term may begin with `...` for any leading dims, the same in all that do.
  std::string dims{};
  /// The labels that the kernel must see unsharded, such as that of a row which it normalizes.
  std::string whole{};
  /// Set it if results from parts of a label that an output lacks add up to the right one under
  /// this op. That output is then Partial. Otherwise such a label is kept unsharded.
  std::optional<ReduceOp> reduce = std::nullopt;
};

/// A function on local tensors, with what it needs of them.
struct Kernel {
  /// The name of the `op`, and the `backend` that it runs on.
  std::string op;
  DeviceType backend = DeviceType::cpu;
  /// The dtypes that it takes for its first tensor.
  std::vector<DType> dtypes;
  /// What it needs of each tensor.
  std::vector<ArgNeeds> args;
  /// The kernel itself.
  KernelFunction function;
  /// Optional. call_kernel() runs it first, on the tensors as given, to throw on bad arguments.
  /// For a DistTensor it gets the global shape and no data.
  KernelFunction check = nullptr;
  /// It is needed for call_op(), and for sharded tensors.
  DimRule rule{};
};

/// Adds a kernel for all threads. The library's own kernels are kept apart, so any name is free and
/// no built-in op changes.
/// @throws ValueError if there is one already for the same op, back end and dtype.
void register_kernel(Kernel kernel);

/// The user's kernel, or the library's if no user's has that name. It never falls back to another
/// back end.
/// @throws TypeError if there is none. The message says what there is.
const Kernel& find_kernel(std::string_view op, DeviceType backend, DType dtype);

namespace detail {
/// find_kernel() among those that every device supplies.
const Kernel& device_kernel(std::string_view op, DeviceType backend, DType dtype);
void set_custom_kernels(std::vector<Kernel> kernels);
}  // namespace detail

}  // namespace stridemesh
