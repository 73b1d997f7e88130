#pragma once

#include <cstddef>
#include <functional>
#include <memory>

#include <stridemesh/dense/device.h>

namespace stridemesh {

/// Returns `bytes` (never 0) on `device`, aligned to 16 and ready for use on
/// current_stream(device), or null if there is no room. Any thread may call it, and any may drop
/// the block. Work on the block may then still be queued on that same stream, but on no other.
using Allocator = std::function<std::shared_ptr<void>(Device device, std::size_t bytes)>;

/// Makes all threads take the memory of new tensors from `allocator`, in place of the library's
/// pool.
/// @param type The type of device that it serves.
/// @param allocator The new allocator, or null to bring the pool back.
/// @return The previous allocator.
Allocator set_allocator(DeviceType type, Allocator allocator);

namespace detail {

/// For a thread of the library's own: the caller's allocator may need a lock, such as Python's.
void use_own_pool_on_this_thread();

/// Whether this thread's blocks come from a caller's allocator.
bool uses_callers_allocator(DeviceType type);

/// From the caller's allocator, or else from the back end.
std::shared_ptr<void> allocate_block(Device device, std::size_t bytes);

}  // namespace detail
}  // namespace stridemesh
