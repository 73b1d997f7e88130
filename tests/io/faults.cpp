#include "io/faults.h"

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdio>

#include <sys/mman.h>
#include <sys/types.h>

namespace stridemesh::test {
namespace {

Faults active;
std::atomic<int> changes = 0;

void trace(const char* call, long long bytes) {
  if (!active.trace) return;
  std::printf("%s %lld\n", call, bytes);
  std::fflush(stdout);
}

bool fails(const char* call, long long bytes = 0) {
  trace(call, bytes);
  if (++changes != active.at_call) return false;
  if (active.kill) std::raise(SIGKILL);
  errno = ENOSPC;
  return true;
}

bool is_unsupported() {
  if (active.basic) errno = EOPNOTSUPP;
  return active.basic;
}

}  // namespace

void inject(const Faults& faults) { active = faults; }

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): the linker's names.
extern "C" {

ssize_t __real_pread(int file, void* data, size_t bytes, off_t offset);
ssize_t __wrap_pread(int file, void* data, size_t bytes, off_t offset) {
  trace("pread", static_cast<long long>(bytes));
  return __real_pread(file, data, bytes, offset);
}

void* __real_mmap(void* at, size_t bytes, int access, int flags, int file, off_t offset);
void* __wrap_mmap(void* at, size_t bytes, int access, int flags, int file, off_t offset) {
  trace("mmap", static_cast<long long>(bytes));
  return is_unsupported() ? MAP_FAILED : __real_mmap(at, bytes, access, flags, file, offset);
}

ssize_t __real_pwrite(int file, const void* data, size_t bytes, off_t offset);
ssize_t __wrap_pwrite(int file, const void* data, size_t bytes, off_t offset) {
  if (fails("pwrite", static_cast<long long>(bytes))) return -1;
  return __real_pwrite(file, data, bytes, offset);
}

int __real_fallocate(int file, int mode, off_t offset, off_t bytes);
int __wrap_fallocate(int file, int mode, off_t offset, off_t bytes) {
  return fails("fallocate") || is_unsupported() ? -1 : __real_fallocate(file, mode, offset, bytes);
}

int __real_flock(int file, int operation);
int __wrap_flock(int file, int operation) {
  return is_unsupported() ? -1 : __real_flock(file, operation);
}

int __real_fsync(int file);
int __wrap_fsync(int file) { return fails("fsync") ? -1 : __real_fsync(file); }

int __real_rename(const char* from, const char* to);
int __wrap_rename(const char* from, const char* to) {
  return fails("rename") ? -1 : __real_rename(from, to);
}

int __real_link(const char* from, const char* to);
int __wrap_link(const char* from, const char* to) {
  return fails("link") || is_unsupported() ? -1 : __real_link(from, to);
}

int __real_unlink(const char* path);
int __wrap_unlink(const char* path) { return fails("unlink") ? -1 : __real_unlink(path); }
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

}  // namespace stridemesh::test
