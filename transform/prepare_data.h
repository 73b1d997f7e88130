#pragma once

// Fits tensors to a kernel's needs. Nothing here communicates.

#include <optional>
#include <span>
#include <vector>

#include <stridemesh/dense/dense_tensor.h>
#include <stridemesh/kernels/registry.h>

namespace stridemesh {

/// Which needs prepare_data may meet. The switches are independent: turning dtype, device or
/// layout off never turns contiguization off.
struct TransformFlag {
  bool contiguous = true;
  bool dtype = true;
  bool device = true;
  bool layout = true;

  static constexpr TransformFlag contiguous_only() { return {true, false, false, false}; }
};

/// A tensor that meets `needs`. One that already does, or has no storage, comes back as it is.
/// For Access::out a replacement is left uninitialised.
DenseTensor prepare_data(const DenseTensor& x, const ArgNeeds& needs, TransformFlag flag = {});
std::optional<DenseTensor> prepare_data(const std::optional<DenseTensor>& x, const ArgNeeds& needs,
                                        TransformFlag flag = {});
std::vector<DenseTensor> prepare_data(const std::vector<DenseTensor>& list, const ArgNeeds& needs,
                                      TransformFlag flag = {});

/// All the arguments of one call, each with its own needs. An input that shares memory with an
/// output is copied, so that the kernel reads it as it was.
std::vector<DenseTensor> prepare_data(std::span<const DenseTensor> args,
                                      std::span<const ArgNeeds> needs, TransformFlag flag = {});

/// Copies what a kernel wrote to `prepared` into `original`, unless they are one tensor.
void write_back(const DenseTensor& original, const DenseTensor& prepared);

namespace detail {

/// What `needs` asks of a tensor, less what `flag` switches off.
struct Fit {
  DType dtype;
  Device device;
  std::optional<MemoryLayout> order;  ///< Unset: any strides will do.

  Fit(DType own_dtype, Device own_device, MemoryLayout own_layout, const ArgNeeds& needs,
      TransformFlag flag);
};

}  // namespace detail
}  // namespace stridemesh
