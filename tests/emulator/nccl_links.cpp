#include "emulator/nccl_links.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <list>
#include <set>
#include <utility>

#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "emulator/emulator.h"

namespace stridemesh::test::emulator {

constexpr int kMostMembers = 8;

/// From one member to another. It holds one chunk at a time.
struct Links::Channel {
  std::atomic<bool> is_full;
  std::atomic<bool> was_aborted;
  std::size_t message_bytes;
  std::array<std::byte, std::size_t{256} << 10> chunk;
};

/// It starts as zeros.
struct Links::Shared {
  std::array<std::atomic<unsigned>, step_count> steps;  // A bit for each member.
  std::array<std::uint64_t, kMostMembers> gpus;
  std::array<std::atomic<std::uint32_t>, kMostMembers> doorbells;
  std::array<std::array<Channel, kMostMembers>, kMostMembers> channels;
};

struct Links::Progress {
  Transfer transfer;
  Channel& channel;
  std::size_t moved = 0;
};

Links::Links(std::string own_name, int own_rank, int members, std::uint64_t gpu)
    : name(std::move(own_name)), rank(own_rank), size(members) {
  require(rank >= 0 && rank < size && size <= kMostMembers, "a communicator's rank or size");
  const int file = shm_open(name.c_str(), O_RDWR | O_CREAT, 0600);
  require(file >= 0 && ftruncate(file, sizeof(Shared)) == 0, "cannot make shared memory");
  void* mapping = mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  require(mapping != MAP_FAILED, "cannot map shared memory");
  close(file);
  shared_ = static_cast<Shared*>(mapping);
  shared_->gpus[rank] = gpu;
  take(joined);
  if (all_have_taken(joined)) shm_unlink(name.c_str());
}

Links::~Links() {
  shm_unlink(name.c_str());
  munmap(shared_, sizeof(Shared));
}

void Links::take(Step step) { shared_->steps[step] |= 1U << rank; }

bool Links::all_have_taken(Step step) const {
  return std::popcount(shared_->steps[step].load()) == size;
}

bool Links::has_duplicate_gpu() const {
  return std::ssize(std::set(shared_->gpus.begin(), shared_->gpus.begin() + size)) < size;
}

void Links::run(const std::vector<Transfer>& transfers) {
  // Transfers on one channel go in order.
  std::vector<std::list<Progress>> lanes(2 * size);
  for (const Transfer& next : transfers) {
    require(next.peer >= 0 && next.peer < size, "a peer outside the communicator");
    Channel& channel =
        next.is_send ? shared_->channels[rank][next.peer] : shared_->channels[next.peer][rank];
    lanes[2 * next.peer + (next.is_send ? 1 : 0)].push_back({next, channel});
  }
  for (std::size_t left = transfers.size(); left > 0;) {
    const std::uint32_t rung = shared_->doorbells[rank];
    for (std::list<Progress>& lane : lanes) {
      for (; !lane.empty() && advance(lane.front()); --left) lane.pop_front();
    }
    if (left > 0) syscall(SYS_futex, &shared_->doorbells[rank], FUTEX_WAIT, rung, nullptr);
  }
}

/// Returns whether the transfer is over.
bool Links::advance(Progress& progress) {
  const auto& [peer, is_send, bytes] = progress.transfer;
  Channel& channel = progress.channel;
  const std::span rest = bytes.subspan(progress.moved);
  if (is_send && rest.empty() && !channel.is_full) return true;
  if (aborted_ && !channel.was_aborted.exchange(true)) ring(peer);
  if (channel.was_aborted) {
    if (!is_send) std::ranges::fill(rest, kPoisonByte);
    return true;
  }
  if (channel.is_full == is_send || rest.empty()) return false;

  const std::size_t count = std::min(rest.size(), channel.chunk.size());
  if (is_send) {
    channel.message_bytes = bytes.size();
    std::memcpy(channel.chunk.data(), rest.data(), count);
  } else {
    require(channel.message_bytes == bytes.size(), "a send and its receive differ in size");
    std::memcpy(rest.data(), channel.chunk.data(), count);
  }
  channel.is_full = is_send;
  ring(peer);
  progress.moved += count;
  return !is_send && count == rest.size();
}

void Links::abort() {
  aborted_ = true;
  ring(rank);
}

void Links::ring(int member) {
  ++shared_->doorbells[member];
  syscall(SYS_futex, &shared_->doorbells[member], FUTEX_WAKE, 1);
}

}  // namespace stridemesh::test::emulator
