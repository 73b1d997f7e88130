// Keeps NCCL's awkward promises. Calls return ncclInProgress and reach the stream only after some
// polling; a send blocks its stream until it is received; nothing times out; float max drops NaN.

#include <algorithm>
#include <atomic>
#include <cmath>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <set>

#include <gtest/gtest.h>
#include <nccl.h>

#include <stridemesh/dense/element.h>

#include "mock_gpu/mock_gpu.h"

namespace mock = stridemesh::test::mock;
using stridemesh::DType;

namespace {

using Bytes = std::vector<std::byte>;

struct Member {
  int group;
  int rank;
  int size;
  bool aborted = false;
};

struct Transfer {
  int peer;
  const void* source;  // Null in a receive.
  void* target;
  std::size_t bytes;
};

struct Network {
  std::mutex mutex;
  std::condition_variable changed;
  std::map<std::tuple<int, int, int>, std::deque<std::shared_ptr<Bytes>>> wires;
  std::map<int, int> joined;
  std::set<ncclComm_t> alive;
  int created = 0;
  std::atomic<int> next_group = 0;
  std::atomic<int> collectives = 0;
};

Network& network() {
  static auto* const instance = new Network;  // Streams may outlive the statics.
  return *instance;
}

/// The kernel: it ends when all its transfers have, or when it is aborted.
void run_transfers(const Member& self, const std::vector<Transfer>& transfers) {
  Network& net = network();
  std::unique_lock lock(net.mutex);
  std::vector<std::weak_ptr<Bytes>> sent;
  for (const Transfer& send : transfers) {
    if (send.source == nullptr) continue;
    const auto* first = static_cast<const std::byte*>(send.source);
    auto& wire = net.wires[{self.group, self.rank, send.peer}];
    sent.push_back(wire.emplace_back(std::make_shared<Bytes>(first, first + send.bytes)));
  }
  net.changed.notify_all();
  for (const Transfer& receive : transfers) {
    if (receive.source != nullptr) continue;
    auto& wire = net.wires[{self.group, receive.peer, self.rank}];
    net.changed.wait(lock, [&] { return self.aborted || !wire.empty(); });
    if (self.aborted) return;
    ASSERT_EQ(wire.front()->size(), receive.bytes);
    std::memcpy(receive.target, wire.front()->data(), receive.bytes);
    wire.pop_front();
    net.changed.notify_all();
  }
  for (const auto& message : sent) {
    net.changed.wait(lock, [&] { return self.aborted || message.expired(); });
  }
}

/// Every member's bytes, one after the other.
Bytes gather_all(const Member& self, const void* mine, std::size_t bytes) {
  Bytes all(bytes * self.size);
  std::vector<Transfer> transfers;
  for (int peer = 0; peer < self.size; ++peer) {
    transfers.push_back({peer, mine, nullptr, bytes});
    transfers.push_back({peer, nullptr, &all[peer * bytes], bytes});
  }
  run_transfers(self, transfers);
  return all;
}

DType dtype_of(ncclDataType_t type) {
  return std::array{DType::int8,   DType::uint8,   DType::int32,   DType::uint32, DType::int64,
                    DType::uint64, DType::float16, DType::float32, DType::float64}
      .at(type);
}

std::size_t size_of(ncclDataType_t type) { return element_size(dtype_of(type)); }

template <class T>
T reduce(ncclRedOp_t op, T a, T b) {
  using Wide = std::conditional_t<std::is_integral_v<T>, std::uint64_t, T>;
  if (op == ncclSum) return static_cast<T>(static_cast<Wide>(a) + static_cast<Wide>(b));
  if (op == ncclProd) return static_cast<T>(static_cast<Wide>(a) * static_cast<Wide>(b));
  if constexpr (std::is_integral_v<T>) {
    return op == ncclMax ? std::max(a, b) : std::min(a, b);
  } else {
    return op == ncclMax ? std::fmax(a, b) : std::fmin(a, b);
  }
}

/// Reduces `total` values over the members, and keeps `count` of them from `first` on.
void reduce_part(const Member& self, const void* in, void* out, std::size_t total,
                 std::size_t first, std::size_t count, ncclDataType_t type, ncclRedOp_t op) {
  const Bytes all = gather_all(self, in, total * size_of(type));
  stridemesh::detail::visit_dtype(dtype_of(type), [&]<class T>(T /*tag*/) {
    if constexpr (std::is_arithmetic_v<T>) {
      const T* values = reinterpret_cast<const T*>(all.data()) + first;
      for (std::size_t i = 0; i < count; ++i) {
        T result = values[i];
        for (int rank = 1; rank < self.size; ++rank) {
          result = reduce(op, result, values[rank * total + i]);
        }
        static_cast<T*>(out)[i] = result;
      }
    }
  });
}

struct Group {
  ncclComm_t comm = nullptr;
  cudaStream_t stream = nullptr;
  std::vector<Transfer> transfers;
  std::function<void(const Member&)> collective;
};

thread_local Group open_group;

}  // namespace

struct ncclComm {
  std::shared_ptr<Member> member;
  Group pending = {};
  int polls_left = 0;
  bool broken = false;
  int device = 0;
};

namespace {

Group& group_on(ncclComm_t comm, cudaStream_t stream) {
  EXPECT_EQ(comm->polls_left, 0) << "a call came before the last one had settled";
  open_group.comm = comm;
  open_group.stream = stream;
  return open_group;
}

ncclResult_t collective(ncclComm_t comm, cudaStream_t stream,
                        std::function<void(const Member&)> work) {
  ++network().collectives;
  group_on(comm, stream).collective = std::move(work);
  return ncclSuccess;
}

}  // namespace

void mock::break_network() {
  const std::lock_guard lock(network().mutex);
  for (ncclComm_t comm : network().alive) comm->broken = true;
}

int mock::communicators_created() {
  const std::lock_guard lock(network().mutex);
  return network().created;
}

int mock::collectives_run() { return network().collectives; }

int mock::communicators_alive() {
  const std::lock_guard lock(network().mutex);
  return static_cast<int>(network().alive.size());
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
const char* ncclGetErrorString(ncclResult_t /*result*/) { return "remote error"; }
const char* ncclGetLastError(ncclComm_t /*comm*/) { return "connection closed"; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  const int group = ++network().next_group;
  std::memcpy(id->internal, &group, sizeof(group));
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  EXPECT_EQ(config->blocking, 0);
  int group = 0;
  std::memcpy(&group, id.internal, sizeof(group));
  *comm = new ncclComm{std::make_shared<Member>(Member{group, rank, size})};
  cudaGetDevice(&(*comm)->device);
  const std::lock_guard lock(network().mutex);
  ++network().joined[group];
  ++network().created;
  network().alive.insert(*comm);
  return ncclInProgress;
}

ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t* comm,
                           ncclConfig_t* config) {
  EXPECT_EQ(color, 0);
  ncclUniqueId id{};
  const int group = -parent->member->group;  // So a parent can be split only once.
  std::memcpy(id.internal, &group, sizeof(group));
  return ncclCommInitRankConfig(comm, parent->member->size, id, key, config);
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* count) {
  *count = comm->member->size;
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  *rank = comm->member->rank;
  return ncclSuccess;
}

ncclResult_t ncclCommCuDevice(ncclComm_t comm, int* device) {
  *device = comm->device;
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  if (comm->polls_left > 0 && --comm->polls_left == 0) {
    mock::enqueue(comm->pending.stream, [member = comm->member, group = comm->pending] {
      if (group.collective) group.collective(*member);
      run_transfers(*member, group.transfers);
    });
  }
  const std::lock_guard lock(network().mutex);
  const bool busy =
      comm->polls_left > 0 || network().joined[comm->member->group] < comm->member->size;
  *state = busy ? ncclInProgress : ncclSuccess;
  if (comm->broken) *state = ncclRemoteError;
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  const std::lock_guard lock(network().mutex);
  EXPECT_EQ(network().alive.erase(comm), 1U);
  comm->member->aborted = true;
  network().changed.notify_all();
  delete comm;
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t /*comm*/) { return ncclInProgress; }
ncclResult_t ncclCommDestroy(ncclComm_t comm) { return ncclCommAbort(comm); }
ncclResult_t ncclGroupStart() { return ncclSuccess; }

ncclResult_t ncclGroupEnd() {
  ncclComm_t comm = open_group.comm;
  comm->pending = std::exchange(open_group, {});
  comm->polls_left = 3;
  return ncclInProgress;
}

ncclResult_t ncclSend(const void* data, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  group_on(comm, stream).transfers.push_back({peer, data, nullptr, count * size_of(type)});
  return ncclSuccess;
}

ncclResult_t ncclRecv(void* data, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  group_on(comm, stream).transfers.push_back({peer, nullptr, data, count * size_of(type)});
  return ncclSuccess;
}

ncclResult_t ncclAllGather(const void* in, void* out, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return collective(comm, stream, [=](const Member& self) {
    const Bytes all = gather_all(self, in, count * size_of(type));
    std::memcpy(out, all.data(), all.size());
  });
}

ncclResult_t ncclBroadcast(const void* in, void* out, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  return collective(comm, stream, [=](const Member& self) {
    const std::size_t bytes = count * size_of(type);
    std::memcpy(out, &gather_all(self, in, bytes).at(root * bytes), bytes);
  });
}

ncclResult_t ncclAllReduce(const void* in, void* out, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return collective(comm, stream, [=](const Member& self) {
    reduce_part(self, in, out, count, 0, count, type, op);
  });
}

ncclResult_t ncclReduceScatter(const void* in, void* out, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return collective(comm, stream, [=](const Member& self) {
    reduce_part(self, in, out, count * self.size, count * self.rank, count, type, op);
  });
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
