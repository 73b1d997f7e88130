#pragma once

/// @file
/// Adds a type of device from outside the library. docs/backends.md has each kernel's contract.

#include <memory>
#include <vector>

#include <stridemesh/dense/device_backend.h>
#include <stridemesh/kernels/reduce_op.h>
#include <stridemesh/kernels/registry.h>

namespace stridemesh {

/// The CPU's built-in kernels. They list the ops, dtypes and needs that a back end can serve, and
/// their functions, which take CPU tensors, are the reference for its own. The list does not grow:
/// a new op is made of these on a device for which it has no kernel.
std::vector<Kernel> reference_kernels();

/// Makes `backend` serve DeviceType::custom for the rest of the process.
/// @param kernels Its forms of reference_kernels(). Arithmetic may be left out, for all dtypes or
///     for some, but not in part. An op that needs it then throws TypeError.
/// @throws ValueError if there is a custom back end already, or a kernel that moves or indexes data
///     is missing.
void register_backend(std::unique_ptr<DeviceBackend> backend, std::vector<Kernel> kernels);

}  // namespace stridemesh
