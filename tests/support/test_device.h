#pragma once

// A device that needs no hardware. As on a GPU, its pointers fault when host code touches them,
// its kernels and copies refuse other pointers, and fresh memory holds rubbish. It is written
// as a vendor would write it, with public names alone.

#include <cstddef>

#include <stridemesh/dense/device.h>

namespace stridemesh::test {

inline constexpr int kTestDeviceCount = 8;
/// Every byte of fresh memory.
inline constexpr std::byte kPoison{0xCD};

/// A DeviceType::custom device with all the CPU's built-in kernels. Any thread may call it.
Device test_device(int index = 0);

/// The same, but without arithmetic. A process may call only one of the two.
Device test_device_that_only_moves();

/// Where the bytes behind a pointer of test_device(index) lie. Throws for any other pointer.
std::byte* host_address(int index, const void* pointer);

}  // namespace stridemesh::test
