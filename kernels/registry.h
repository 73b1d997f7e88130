#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <stridemesh/dense/dense_tensor.h>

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

struct Kernel {
  std::string op;
  DeviceType backend = DeviceType::cpu;
  std::vector<DType> dtypes;  ///< Of the first tensor argument.
  std::vector<ArgNeeds> args;
  KernelFunction function;
  /// Optional. call_kernel() runs it first, on the tensors as given, to throw on bad arguments.
  KernelFunction check = nullptr;
};

/// Adds a kernel for all threads. Refuses a second one for the same op, back end and dtype.
void register_kernel(Kernel kernel);

/// The kernel, or a TypeError that says what there is. Never falls back to another back end.
const Kernel& find_kernel(std::string_view op, DeviceType backend, DType dtype);

}  // namespace stridemesh
