#include <algorithm>
#include <array>
#include <cstdlib>
#include <numeric>
#include <optional>
#include <random>
#include <set>
#include <utility>

#include <unistd.h>

#include <stridemesh/dense/error.h>
#include <stridemesh/dist/transport/exchange_collectives.h>
#include <stridemesh/dist/transport/host_collectives.h>
#include <stridemesh/dist/transport/host_staged.h>
#include <stridemesh/dist/transport/nccl_calls.h>
#include <stridemesh/dist/transport/nccl_communicator.h>
#include <stridemesh/dist/transport/nccl_library.h>
#include <stridemesh/dist/transport/nccl_session.h>

namespace stridemesh::detail {
namespace {

using Ranks = NcclSession::Ranks;

/// How NCCL sees one element: as `count` values of `type`.
struct WireType {
  ncclDataType_t type;
  std::size_t count = 1;
};

/// Set only where NCCL computes what combine() does. It has no 16-bit integers; its float max and
/// min drop NaN; it rounds narrow floats at every step; and it would not turn bools into 0 or 1.
std::optional<WireType> reduced_as(DType dtype, ReduceOp reduce) {
  const bool is_sum = reduce == ReduceOp::sum;
  if (is_complex(dtype) && !is_sum) return std::nullopt;
  if (is_floating_point(dtype) && !is_sum && reduce != ReduceOp::prod) return std::nullopt;
  static constexpr auto kTypes = std::to_array<std::pair<DType, WireType>>({
      {DType::uint8, {ncclUint8}},
      {DType::int8, {ncclInt8}},
      {DType::uint32, {ncclUint32}},
      {DType::int32, {ncclInt32}},
      {DType::uint64, {ncclUint64}},
      {DType::int64, {ncclInt64}},
      {DType::float32, {ncclFloat32}},
      {DType::float64, {ncclFloat64}},
      {DType::complex64, {ncclFloat32, 2}},
      {DType::complex128, {ncclFloat64, 2}},
  });
  for (const auto& [known, wire] : kTypes) {
    if (known == dtype) return wire;
  }
  return std::nullopt;
}

std::optional<WireType> wire_type(Collective kind, DType dtype, ReduceOp reduce) {
  if (kind == Collective::all_reduce || kind == Collective::reduce_scatter) {
    return reduced_as(dtype, reduce);
  }
  return WireType{ncclUint8, static_cast<std::size_t>(element_size(dtype))};
}

ncclRedOp_t nccl_op(ReduceOp reduce) {
  if (reduce == ReduceOp::sum) return ncclSum;
  if (reduce == ReduceOp::prod) return ncclProd;
  return reduce == ReduceOp::max ? ncclMax : ncclMin;
}

int position_in(const Ranks& ranks, int rank) {
  return static_cast<int>(std::ranges::find(ranks, rank) - ranks.begin());
}

/// NCCL refuses two ranks on one GPU, unless it takes them for two hosts. It reads these once.
void pose_as_own_host(bool all_on_one_host) {
  // Not the rank: a process can be rank 0 of one context and rank 1 of the next.
  static const std::string id = concat("stridemesh-", getpid(), "-", std::random_device()());
  setenv("NCCL_HOSTID", id.c_str(), 1);
  if (!all_on_one_host) return;
  setenv("NCCL_SOCKET_IFNAME", "lo", 0);
  setenv("NCCL_IB_DISABLE", "1", 0);
}

class NcclRequest final : public Request {
 public:
  NcclRequest(std::shared_ptr<NcclSession> session, int index, Handle end,
              std::vector<const void*> buffers)
      : session_(std::move(session)),
        index_(index),
        end_(std::move(end)),
        buffers_(std::move(buffers)) {}

  /// The buffers of an abandoned exchange are about to be freed, and must not be reused under it.
  ~NcclRequest() override {
    try {
      order_current_stream();
    } catch (const DeviceError&) {  // NOLINT(bugprone-empty-catch): the next op reports it.
    }
  }

  void wait() override {
    order_current_stream();
    session_->throw_if_failed();
  }

 private:
  void order_current_stream() {
    if (!end_) return;
    cuda_backend().wait_event(index_, std::exchange(end_, nullptr));
    for (const void* buffer : buffers_) cuda::note_use(index_, buffer);
  }

  std::shared_ptr<NcclSession> session_;
  int index_;
  Handle end_;
  std::vector<const void*> buffers_;
};

class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(std::unique_ptr<Communicator> host, Device device,
                   std::chrono::duration<double> timeout, ncclComm_t caller_comm = nullptr)
      : Communicator(host->endpoint()),
        host_(with_host_staging(std::move(host))),
        device_(device),
        world_(size()) {
    endpoint_.name = "nccl";
    std::iota(world_.begin(), world_.end(), 0);
    agree_unchecked(*host_, "init", [&] {
      if (device.type != DeviceType::cuda) {
        fail<ValueError>("init", "nccl needs a cuda device, but the device is ", device);
      }
      session_ = std::make_shared<NcclSession>(host_, device, timeout);
      cuda::add_watcher(device.index, session_);
    });
    if (caller_comm != nullptr) session_->copy_group(world_, host_->rank(), caller_comm);
    ensure_group("init", world_);
  }

  /// NCCL only queues work, and from another thread it would do so in no fixed order against the
  /// program's own NCCL calls, which can deadlock.
  bool needs_calling_thread(DeviceType device) const override { return device == DeviceType::cuda; }
  bool moves_in_place(DeviceType device) const override { return device != DeviceType::custom; }
  SharedHost* shared_host() override { return host_->shared_host(); }
  bool post_note(const Note& note) override { return session_->notices().post_note(note); }
  std::optional<Note> take_note() override { return session_->notices().take_note(); }

  void abort(const std::string& cause) override {
    session_->notices().note_caller();
    session_->abandon(cause);
    session_->notices().abort_host(cause);
  }

  std::unique_ptr<Request> start_exchange(std::string_view op, Device device,
                                          std::span<const Send> sends,
                                          std::span<const Receive> receives) override {
    session_->notices().note_caller();
    if (device.type != DeviceType::cuda) {
      session_->throw_if_failed();
      return host_->start_exchange(op, device, sends, receives);
    }
    check_own_device(op, device);
    Ranks peers;
    std::vector<const void*> buffers;
    const auto add = [&](const auto& message) {
      peers.push_back(message.peer);
      buffers.push_back(message.data);
    };
    std::ranges::for_each(sends, add);
    std::ranges::for_each(receives, add);

    const auto calls = [&](ncclComm_t comm, cudaStream_t stream) {
      for (const Send& send : sends) {
        const ncclResult_t result =
            nccl_library().ncclSend(send.data, send.bytes, ncclUint8, send.peer, comm, stream);
        if (is_nccl_error(result)) return result;
      }
      for (const Receive& receive : receives) {
        const ncclResult_t result = nccl_library().ncclRecv(receive.data, receive.bytes, ncclUint8,
                                                            receive.peer, comm, stream);
        if (is_nccl_error(result)) return result;
      }
      return ncclSuccess;
    };
    Handle end = buffers.empty() ? nullptr : session_->enqueue(op, world_, std::move(peers), calls);
    return std::make_unique<NcclRequest>(session_, device_.index, std::move(end),
                                         std::move(buffers));
  }

  bool offers(Collective kind, DeviceType device, DType dtype, ReduceOp reduce) const override {
    if (device != DeviceType::cuda) return host_->offers(kind, device, dtype, reduce);
    return wire_type(kind, dtype, reduce).has_value();
  }

  void run_collective(std::string_view op, const CollectiveCall& call) override {
    session_->notices().note_caller();
    if (call.device.type != DeviceType::cuda) return host_->run_collective(op, call);
    check_own_device(op, call.device);
    const std::optional<WireType> wire = wire_type(call.kind, call.dtype, call.reduce);
    if (!wire) fail<TypeError>(op, "nccl cannot reduce ", call.dtype, " with ", call.reduce);

    // Where there are no blocks to order, all orders of the ranks share a communicator.
    Ranks group = call.ranks;
    if (call.kind == Collective::all_reduce || call.kind == Collective::broadcast) {
      std::ranges::sort(group);
    }
    if (!has_room_for(op, group)) return run_as_exchanges(*this, op, call);
    ensure_group(op, group);

    const std::size_t count = static_cast<std::size_t>(call.count) * wire->count;
    const ncclDataType_t type = wire->type;
    const auto calls = [&](ncclComm_t comm, cudaStream_t stream) {
      const ncclRedOp_t reduce = nccl_op(call.reduce);
      if (call.kind == Collective::all_gather) {
        return nccl_library().ncclAllGather(call.in, call.out, count, type, comm, stream);
      }
      if (call.kind == Collective::reduce_scatter) {
        return nccl_library().ncclReduceScatter(call.in, call.out, count, type, reduce, comm,
                                                stream);
      }
      if (call.kind == Collective::all_reduce) {
        return nccl_library().ncclAllReduce(call.in, call.out, count, type, reduce, comm, stream);
      }
      const int root = call.ranks.front();
      return nccl_library().ncclBroadcast(rank() == root ? call.in : call.out, call.out, count,
                                          type, position_in(group, root), comm, stream);
    };
    Ranks peers = call.ranks;
    std::erase(peers, rank());
    NcclRequest(session_, device_.index, session_->enqueue(op, group, std::move(peers), calls),
                {call.in, call.out})
        .wait();
  }

 private:
  void check_own_device(std::string_view op, Device device) const {
    if (device == device_) return;
    fail<DeviceError>(op, "rank ", rank(), " runs nccl on ", device_, ", but the tensor is on ",
                      device);
  }

  /// The same on all of `ranks`. To free a communicator would need its own members, so none is.
  bool has_room_for(std::string_view op, const Ranks& ranks) {
    if (session_->has_group(ranks)) return true;
    if (refused_.contains(ranks)) return false;
    const char* const own = subgroups_ < kMostNcclSubgroups ? "" : "full";
    const bool has_room =
        std::ranges::count(all_gather_unchecked(*host_, op, own, ranks), "full") == 0;
    if (has_room) {
      ++subgroups_;
    } else {
      refused_.insert(ranks);
    }
    return has_room;
  }

  /// ncclCommSplit would need every rank of the world. A fresh id needs only the members.
  void ensure_group(std::string_view op, const Ranks& ranks) {
    if (session_->has_group(ranks)) return;
    ncclUniqueId id{};
    const auto make_id = [&] {
      if (rank() != ranks.front()) return;
      const cuda::DeviceScope scope(device_.index);
      const ncclResult_t result = nccl_library().ncclGetUniqueId(&id);
      if (result != ncclSuccess) {
        fail<CommError>(op, "NCCL cannot start: ", nccl_library().ncclGetErrorString(result));
      }
    };
    agree_unchecked(*host_, op, make_id, ranks);
    const std::string bytes =
        broadcast_unchecked(*host_, op, ranks.front(), {id.internal, sizeof(id.internal)}, ranks);
    bytes.copy(id.internal, sizeof(id.internal));
    session_->join_group(op, ranks, position_in(ranks, rank()), id);
  }

  std::shared_ptr<Communicator> host_;
  Device device_;
  Ranks world_;
  int subgroups_ = 0;
  std::set<Ranks> refused_;
  std::shared_ptr<NcclSession> session_;
};

}  // namespace

std::unique_ptr<Communicator> make_nccl_communicator(std::unique_ptr<Communicator> host,
                                                     Device device,
                                                     std::chrono::duration<double> timeout,
                                                     bool ranks_share_a_gpu) {
  agree_unchecked(*host, "init", [] { nccl_library(); });
  if (ranks_share_a_gpu) {
    const std::vector<int>& hosts = host->hosts();
    pose_as_own_host(std::ranges::count(hosts, 0) == host->size());
  }
  return std::make_unique<NcclCommunicator>(std::move(host), device, timeout);
}

NcclLink borrow_nccl(std::unique_ptr<Communicator> host, ncclComm* caller_comm,
                     std::chrono::duration<double> timeout) {
  int index = 0;
  agree_unchecked(*host, "init", [&] {
    int rank = 0;
    int size = 0;
    if (caller_comm == nullptr ||
        nccl_library().ncclCommUserRank(caller_comm, &rank) != ncclSuccess ||
        nccl_library().ncclCommCount(caller_comm, &size) != ncclSuccess ||
        nccl_library().ncclCommCuDevice(caller_comm, &index) != ncclSuccess) {
      fail<ValueError>("init", "the NCCL communicator of rank ", host->rank(),
                       " is null or not ready");
    }
    if (rank != host->rank() || size != host->size()) {
      fail<ValueError>("init", "rank ", host->rank(), " of ", host->size(), " is rank ", rank,
                       " of ", size, " in the NCCL communicator; the two must agree");
    }
  });
  const Device device = Device::cuda(index);
  return {std::make_unique<NcclCommunicator>(std::move(host), device, timeout, caller_comm),
          device};
}

}  // namespace stridemesh::detail
