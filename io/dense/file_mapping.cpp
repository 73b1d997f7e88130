#include <atomic>
#include <cerrno>
#include <mutex>
#include <utility>

#include <sys/mman.h>

#include <stridemesh/dense/fork.h>
#include <stridemesh/dense/int_math.h>
#include <stridemesh/io/dense/file_mapping.h>

namespace stridemesh::detail {
namespace {

constexpr std::int64_t kHugeFolioBytes = 2 << 20;

thread_local FileMapping* innermost_mapping = nullptr;

ForkSafe<> handler_mutex;
int live_mappings = 0;
struct sigaction previous_handler {};

}  // namespace

FileMapping::FileMapping(const File& file, std::int64_t offset, std::int64_t bytes) {
  // A huge folio of the page cache takes one entry of the page table, if it is mapped whole.
  const std::int64_t before = offset % kHugeFolioBytes;
  bytes_ = ceil_div(before + bytes, kHugeFolioBytes) * kHugeFolioBytes;
  void* const mapping =
      ::mmap(nullptr, bytes_, PROT_READ, MAP_SHARED, file.descriptor(), offset - before);
  if (mapping == MAP_FAILED) return;
  std::byte* const wanted = static_cast<std::byte*>(mapping) + before;
  // What must come from the disk then comes in such folios.
  ::madvise(mapping, bytes_, MADV_SEQUENTIAL);
  if (bytes >= kHugeFolioBytes) ::madvise(mapping, bytes_, MADV_HUGEPAGE);
  // One call maps every page. Kernels before 5.14 refuse the advice, and fault them in one by one.
  if (::madvise(wanted, bytes, MADV_POPULATE_READ) != 0 && errno != EINVAL) {
    ::munmap(mapping, bytes_);
    return;
  }
  base_ = static_cast<std::byte*>(mapping);
  data_ = wanted;
  outer_ = std::exchange(innermost_mapping, this);

  struct sigaction handler {};
  handler.sa_sigaction = on_bus_error;
  handler.sa_flags = SA_SIGINFO | SA_ONSTACK;
  ::sigaddset(&handler.sa_mask, SIGBUS);
  ::pthread_sigmask(SIG_UNBLOCK, &handler.sa_mask, &blocked_before_);
  const std::lock_guard lock(handler_mutex);
  if (live_mappings++ == 0) ::sigaction(SIGBUS, &handler, &previous_handler);
}

FileMapping::~FileMapping() {
  if (data_ == nullptr) return;
  innermost_mapping = outer_;
  ::munmap(base_, bytes_);
  if (::sigismember(&blocked_before_, SIGBUS) == 1) {
    ::pthread_sigmask(SIG_SETMASK, &blocked_before_, nullptr);
  }
  const std::lock_guard lock(handler_mutex);
  if (--live_mappings > 0) return;
  // A handler that the program has set meanwhile stays.
  struct sigaction current {};
  ::sigaction(SIGBUS, nullptr, &current);
  if (current.sa_sigaction == on_bus_error) ::sigaction(SIGBUS, &previous_handler, nullptr);
}

bool FileMapping::is_lost() const {
  std::atomic_signal_fence(std::memory_order_seq_cst);  // The reads come before the answer.
  return is_lost_ != 0;
}

void FileMapping::on_bus_error(int number, siginfo_t* info, void* context) {
  const bool is_fault = info->si_code > 0;
  const auto* const address = static_cast<const std::byte*>(info->si_addr);
  for (FileMapping* own = innermost_mapping; is_fault && own != nullptr; own = own->outer_) {
    if (address < own->base_ || address >= own->base_ + own->bytes_) continue;
    own->is_lost_ = 1;
    constexpr int kZeros = MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS;
    if (::mmap(own->base_, own->bytes_, PROT_READ, kZeros, -1, 0) != MAP_FAILED) return;
  }
  if (previous_handler.sa_handler == SIG_IGN && !is_fault) return;
  if (previous_handler.sa_handler == SIG_DFL || previous_handler.sa_handler == SIG_IGN) {
    std::signal(number, SIG_DFL);
    std::raise(number);
  } else if ((previous_handler.sa_flags & SA_SIGINFO) != 0) {
    previous_handler.sa_sigaction(number, info, context);
  } else {
    previous_handler.sa_handler(number);
  }
}

}  // namespace stridemesh::detail
