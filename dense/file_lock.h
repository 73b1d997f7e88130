#pragma once

#include <cerrno>
#include <cstdint>

#include <fcntl.h>

namespace stridemesh::detail {

/// Sets, tests or drops an fcntl() lock. A length of 0 means all that follows. On failure, see
/// errno.
inline bool lock_bytes(int descriptor, int command, short type, std::int64_t offset,
                       std::int64_t length) {
  struct flock lock {};
  lock.l_type = type;
  lock.l_start = offset;
  lock.l_len = length;
  while (::fcntl(descriptor, command, &lock) != 0) {
    if (errno != EINTR) return false;
  }
  return true;
}

}  // namespace stridemesh::detail
