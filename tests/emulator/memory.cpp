// A device pointer is a host address with high bits set that no process can map, so host code that
// touches one faults. Memory is poisoned in stream order, when it is allocated and when it is
// freed.

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <vector>

#include <sys/mman.h>
#include <unistd.h>

#include "emulator/emulator.h"

namespace emulator = stridemesh::test::emulator;
using emulator::Allocation;
using emulator::require;

struct CUmemPoolHandle_st {
  std::atomic<std::size_t> threshold = 0;
};

namespace {

constexpr int kTagShift = 48;
constexpr std::uintptr_t kFirstTag = 0x90;
constexpr std::size_t kBlockAlignment = 256;
/// Blocks from this size on are private mappings of a file of poison, so untouched pages are free.
constexpr std::size_t kPoisonTile = std::size_t{2} << 20;
/// Freed blocks are held back, so that a late access still finds them.
constexpr std::size_t kQuarantinedBlocks = 1024;

/// Negative for the host.
int device_of(const void* address) {
  return static_cast<int>((reinterpret_cast<std::uintptr_t>(address) >> kTagShift) - kFirstTag);
}

std::byte* toggle_tag(int device, const void* address) {
  const auto number = reinterpret_cast<std::uintptr_t>(address) ^ (kFirstTag + device) << kTagShift;
  return reinterpret_cast<std::byte*>(number);  // NOLINT(performance-no-int-to-ptr)
}

void poison(std::span<std::byte> block) {
  if (block.size() < kPoisonTile) {
    std::ranges::fill(block, emulator::kPoisonByte);
  } else {
    madvise(block.data(), block.size(), MADV_DONTNEED);
  }
}

std::span<std::byte> poisoned_block(std::size_t bytes) {
  void* data = nullptr;
  if (bytes < kPoisonTile) {
    require(posix_memalign(&data, kBlockAlignment, bytes) == 0, "the host is out of memory");
  } else {
    static const int tile = [] {
      const int file = memfd_create("poison", MFD_CLOEXEC);
      const std::vector<std::byte> content(kPoisonTile, emulator::kPoisonByte);
      require(write(file, content.data(), kPoisonTile) == std::ssize(content), "no poison file");
      return file;
    }();
    data = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (std::size_t at = 0; at < bytes; at += kPoisonTile) {
      require(mmap(static_cast<std::byte*>(data) + at, std::min(kPoisonTile, bytes - at),
                   PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED, tile, 0) != MAP_FAILED,
              "the host is out of memory");
    }
  }
  const std::span block(static_cast<std::byte*>(data), bytes);
  poison(block);
  return block;
}

struct Memory {
  void release(const void* address) {
    const std::lock_guard lock(mutex);
    const auto found = blocks.find(static_cast<const std::byte*>(address));
    require(found != blocks.end() && !found->second.is_freed, "a free of no live block");
    found->second.is_freed = true;
    poison(found->second.host);
    quarantine.push_back(found->first);
    if (quarantine.size() <= kQuarantinedBlocks) return;
    const std::span oldest = blocks.extract(quarantine.front()).mapped().host;
    quarantine.pop_front();
    oldest.size() < kPoisonTile ? std::free(oldest.data())
                                : static_cast<void>(munmap(oldest.data(), oldest.size()));
  }

  bool is_pinned(const void* address) {
    const std::lock_guard lock(mutex);
    const auto* byte = static_cast<const std::byte*>(address);
    const auto next = pinned.upper_bound(byte);
    return next != pinned.begin() && byte < std::prev(next)->second;
  }

  std::mutex mutex;
  std::map<const std::byte*, Allocation> blocks;
  std::deque<const std::byte*> quarantine;
  std::map<const std::byte*, const std::byte*> pinned;  // From the beginning to the end.
  std::atomic<int> pinned_allocations = 0;
  std::array<CUmemPoolHandle_st, emulator::kDevices> pools;
};

Memory& memory() {
  static auto* const instance = new Memory;  // Streams may outlive the statics.
  return *instance;
}

std::byte* reach(const void* address, std::size_t bytes, bool is_store) {
  return device_of(address) < 0 ? static_cast<std::byte*>(const_cast<void*>(address))
                                : emulator::on_host(device_of(address), address, bytes, is_store);
}

}  // namespace

Allocation emulator::find_allocation(int device, const void* address, std::size_t bytes,
                                     bool is_store) {
  require(device_of(address) == device, "a device was given memory that is not its own");
  const auto* first = static_cast<const std::byte*>(address);
  const std::lock_guard lock(memory().mutex);
  const auto next = memory().blocks.upper_bound(first);
  require(next != memory().blocks.begin() && std::prev(next)->second.holds(first, bytes),
          "an access outside any allocation");
  require(!is_store || !std::prev(next)->second.is_freed, "a store to freed memory");
  return std::prev(next)->second;
}

std::byte* emulator::on_host(int device, const void* address, std::size_t bytes, bool is_store) {
  find_allocation(device, address, bytes, is_store);
  return toggle_tag(device, address);
}

bool emulator::is_allocated(const void* block) {
  const std::lock_guard lock(memory().mutex);
  const auto found = memory().blocks.find(static_cast<const std::byte*>(block));
  return found != memory().blocks.end() && !found->second.is_freed;
}

std::size_t emulator::release_threshold(int device) { return memory().pools.at(device).threshold; }
int emulator::pinned_allocations() { return memory().pinned_allocations; }

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
cudaError_t cudaMemGetInfo(size_t* unused, size_t* total) {
  *unused = *total = emulator::kDeviceBytes;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** block, size_t bytes) {
  if (bytes > emulator::kDeviceBytes) return emulator::report(cudaErrorMemoryAllocation);
  const std::span host = poisoned_block(bytes);
  std::byte* const begin = toggle_tag(emulator::current_device(), host.data());
  const std::lock_guard lock(memory().mutex);
  memory().blocks.emplace(begin, Allocation{begin, host});
  *block = begin;
  return cudaSuccess;
}

cudaError_t cudaFree(void* block) {
  if (const cudaError_t status = cudaDeviceSynchronize()) return status;
  memory().release(block);
  return cudaSuccess;
}

cudaError_t cudaMemPoolCreate(cudaMemPool_t* pool, const cudaMemPoolProps* properties) {
  *pool = &memory().pools.at(properties->location.id);
  return cudaSuccess;
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t pool, cudaMemPoolAttr name, void* value) {
  require(name == cudaMemPoolAttrReleaseThreshold, "an unknown attribute");
  pool->threshold = *static_cast<std::uint64_t*>(value);
  return cudaSuccess;
}

cudaError_t cudaMemPoolTrimTo(cudaMemPool_t /*pool*/, size_t /*bytes*/) { return cudaSuccess; }

cudaError_t cudaMallocFromPoolAsync(void** block, size_t bytes, cudaMemPool_t /*pool*/,
                                    cudaStream_t stream) {
  if (const cudaError_t status = cudaMalloc(block, bytes)) return status;
  // Until the stream gets here, the block may still belong to its last owner.
  emulator::enqueue(stream, [data = *block, bytes] { poison({reach(data, bytes, true), bytes}); });
  return cudaSuccess;
}

cudaError_t cudaFreeAsync(void* block, cudaStream_t stream) {
  emulator::enqueue(stream, [block] { memory().release(block); });
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** block, size_t bytes, unsigned /*flags*/) {
  auto* const data = static_cast<std::byte*>(std::malloc(bytes));
  std::fill_n(data, bytes, emulator::kPoisonByte);
  const std::lock_guard lock(memory().mutex);
  memory().pinned.emplace(data, data + bytes);
  ++memory().pinned_allocations;
  *block = data;
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* block) {
  const std::lock_guard lock(memory().mutex);
  require(memory().pinned.erase(static_cast<std::byte*>(block)) == 1, "a free of no pinned block");
  std::free(block);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  const bool to_host = kind == cudaMemcpyDeviceToHost;
  const bool from_host = kind == cudaMemcpyHostToDevice;
  require(to_host == (device_of(target) < 0) && from_host == (device_of(source) < 0),
          "a copy's kind does not fit its pointers");
  const emulator::Ticket copied = emulator::enqueue(
      stream, [=] { std::memcpy(reach(target, bytes, true), reach(source, bytes, false), bytes); });
  // A copy with pageable memory holds the host up.
  if ((to_host || from_host) && !memory().is_pinned(to_host ? target : source)) copied.wait();
  return cudaSuccess;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
