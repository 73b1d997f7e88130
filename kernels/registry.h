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

enum class Access : std::uint8_t { in, out, in_out };

/// What a kernel needs of one tensor argument. What is left unset, it takes as it comes.
struct ArgNeeds {
  Access access = Access::in;
  bool contiguous = false;  ///< One block: row-major, or in the order of `layout` if that is set.
  std::optional<DType> dtype = std::nullopt;
  std::optional<Device> device = std::nullopt;
  std::optional<MemoryLayout> layout = std::nullopt;  ///< One block in this order.
};

/// Gets its tensors already fitted to its needs, and queues its work on the current stream.
using KernelFunction =
    std::function<void(std::span<const DenseTensor> tensors, std::span<const Scalar> attributes)>;

/// How a kernel's dims belong together, which lets it run on shards.
struct DimRule {
  /// A letter for each dim of the tensors that it reads, and after "->" of those that it writes, as
  /// in "bd,d->bd". A term may begin with "..." for any leading dims, the same in all that do.
  std::string dims{};
  /// The labels that the kernel must see unsharded, such as that of a row which it normalizes.
  std::string whole{};
  /// Set it if results from parts of a label that an output lacks add up to the right one under
  /// this op. That output is then Partial. Otherwise such a label is kept unsharded.
  std::optional<ReduceOp> reduce = std::nullopt;
};

struct Kernel {
  std::string op;
  DeviceType backend = DeviceType::cpu;
  std::vector<DType> dtypes;  ///< Of the first tensor argument.
  std::vector<ArgNeeds> args;
  KernelFunction function;
  /// Optional. call_kernel() runs it first, on the tensors as given, to throw on bad arguments.
  /// For a DistTensor it gets the global shape and no data.
  KernelFunction check = nullptr;
  DimRule rule{};
};

/// Adds a kernel for all threads. Refuses a second one for the same op, back end and dtype. The
/// library's own kernels are kept apart, so any name is free and no built-in op changes.
void register_kernel(Kernel kernel);

/// The user's kernel, or the library's if no user's has that name; else a TypeError that says what
/// there is. Never falls back to another back end.
const Kernel& find_kernel(std::string_view op, DeviceType backend, DType dtype);

namespace detail {
/// find_kernel() among those that every device supplies.
const Kernel& device_kernel(std::string_view op, DeviceType backend, DType dtype);
void set_custom_kernels(std::vector<Kernel> kernels);
}  // namespace detail

}  // namespace stridemesh
