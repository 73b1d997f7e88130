#pragma once

// The kernels that every back end offers, for every dtype. Their tensors are on one device and,
// checksum aside, have one shape and any signed strides. An output never overlaps itself.
//
//   op         tensors     attributes           effect
//   copy       out, in                          out = in, for one dtype; they share no element
//   cast       out, in                          out = convert(in); they share no element
//   fill       out         value, in its dtype  out = value
//   combine    out, a, b   ReduceOp, as int     out = op(a, b); out may be exactly a or b
//   checksum   in, out                          see checksum.h; `in` is contiguous, and `out` is
//                                               one uint64

#include <vector>

#include <stridemesh/kernels/registry.h>

namespace stridemesh::detail {

// The registry calls these on first use: a static library would drop static registrars.
std::vector<Kernel> cpu_kernels();
std::vector<Kernel> cuda_kernels();

/// The functions of one back end, for builtin_kernels().
struct BuiltinFunctions {
  KernelFunction copy;
  KernelFunction cast;
  KernelFunction fill;
  KernelFunction combine;
  KernelFunction checksum;
};

/// Pairs each function with its op's name and needs.
std::vector<Kernel> builtin_kernels(DeviceType backend, const BuiltinFunctions& functions);

}  // namespace stridemesh::detail
