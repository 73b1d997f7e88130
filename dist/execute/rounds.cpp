// Note [Rounds]
//
// In each phase, tasks are put in batches and every transfer is split into chunks. Round k of a
// batch carries chunk k of each of its transfers, in one message per peer. Batches and chunk sizes
// follow from numbers that are equal on all ranks, so both ends of a message agree on it, and all
// ranks meet their rounds in one order, which rules out deadlock. A rank skips the rounds in which
// it has nothing to do.
//
// Round k + 1 is packed while round k flies. So the staging limit is split in five: two rounds,
// each way, and scratch memory for reductions.

#include <algorithm>

#include <stridemesh/dense/int_math.h>
#include <stridemesh/dist/execute/rounds.h>

namespace stridemesh::detail {
namespace {

constexpr std::int64_t kBudgetsPerLimit = 5;
/// On the host, a chunk that is still in cache when it is sent beats one large message.
constexpr std::int64_t kHostChunkBytes = std::int64_t{512} << 10;
/// But a transpose of only a few rows uses little of each cache line and page that it touches.
constexpr std::int64_t kHostTransposeChunkBytes = std::int64_t{4} << 20;
/// What a rank keeps needs no staging, and large copies get threads and streaming stores.
constexpr std::int64_t kKeptChunkBytes = std::int64_t{32} << 20;

/// How one task's transfers are chunked in one phase, so that no rank's round passes the budget.
class Chunking {
 public:
  Chunking(const Task& task, Phase phase, std::int64_t budget_bytes) {
    const PhasePlan& plan = task.plan->in(phase);
    const std::int64_t size = element_size(task.wire_dtype(phase));
    const std::int64_t budget = budget_bytes / size;
    if (task.wire_device.is_cpu()) {
      largest_ = (task.transposes ? kHostTransposeChunkBytes : kHostChunkBytes) / size;
    }
    if (plan.most_elements > budget) {
      // Half the budget is shared in proportion to size. The rest leaves small transfers unsplit.
      rounds_ = ceil_div(plan.most_elements, std::max<std::int64_t>(budget / 2, 1));
      smallest_ = std::max<std::int64_t>(budget / 2 / plan.most_transfers, 1);
    }
    round_bytes_ =
        std::min({plan.most_elements, budget + 1, largest_ * plan.most_transfers}) * size;
  }

  std::int64_t round_bytes() const { return round_bytes_; }

  std::int64_t chunk(const Piece& piece, std::int64_t elements) const {
    const std::int64_t chunk = std::min(largest_, std::max(elements / rounds_, smallest_));
    return chunk >= elements ? elements : piece.whole_rows(chunk);
  }

 private:
  std::int64_t rounds_ = 1;
  std::int64_t smallest_ = 1;
  std::int64_t largest_ = std::int64_t{1} << 31;
  std::int64_t round_bytes_ = 0;
};

/// A transfer, or the part of one that a round carries.
struct Flow {
  const Task* task;
  Transfer transfer;
  std::int64_t chunk;
};

/// Takes the next chunk off each flow, and drops the flows that are done.
std::vector<Flow> take_chunks(std::vector<Flow>& flows) {
  std::vector<Flow> chunks = flows;
  for (std::size_t i = 0; i < flows.size(); ++i) {
    Range& rest = flows[i].transfer.range;
    rest.begin = chunks[i].transfer.range.end = std::min(rest.end, rest.begin + flows[i].chunk);
  }
  std::erase_if(flows, [](const Flow& flow) { return flow.transfer.range.empty(); });
  return chunks;
}

/// One direction of a round: its messages, and the staging memory behind them.
struct RoundMessages {
  struct Staged {
    Flow flow;
    DenseTensor buffer;
  };
  std::vector<Receive> messages;
  std::vector<Staged> staged;
  Storage memory;

  /// `chunks` are sorted by peer, and each peer's by falling element size, so none needs padding.
  RoundMessages(const std::vector<Flow>& chunks, Phase phase, bool outgoing) {
    std::vector<std::pair<std::size_t, std::int64_t>> message_offsets;
    std::vector<std::int64_t> chunk_offsets;
    std::int64_t used = 0;
    for (std::size_t i = 0; i < chunks.size(); ++i) {
      const Task& task = *chunks[i].task;
      const Transfer& part = chunks[i].transfer;
      const std::int64_t size = element_size(task.wire_dtype(phase));
      const auto bytes = static_cast<std::size_t>(part.range.size() * size);
      if (messages.empty() || messages.back().peer != part.peer) {
        std::byte* place = nullptr;
        if (i + 1 == chunks.size() || chunks[i + 1].transfer.peer != part.peer) {
          place = outgoing ? task.send_in_place(phase, part.piece, part.range)
                           : task.receive_in_place(phase, part.piece, part.range);
        }
        messages.push_back({part.peer, place, place != nullptr ? bytes : 0});
        if (place != nullptr) continue;
        used = ceil_div(used, size) * size;
        message_offsets.emplace_back(messages.size() - 1, used);
      }
      staged.push_back({chunks[i], {}});
      chunk_offsets.push_back(used / size);
      messages.back().bytes += bytes;
      used += part.range.size() * size;
    }
    if (staged.empty()) return;
    memory = Storage::allocate(used, chunks.front().task->wire_device);
    for (const auto& [message, offset] : message_offsets) {
      messages[message].data = memory.data() + offset;
    }
    for (std::size_t i = 0; i < staged.size(); ++i) {
      const Flow& flow = staged[i].flow;
      staged[i].buffer = DenseTensor(memory, flow.task->wire_dtype(phase),
                                     {flow.transfer.range.size()}, {1}, chunk_offsets[i]);
    }
  }
};

struct Round {
  RoundMessages out;
  RoundMessages in;
  std::unique_ptr<Request> request;  // Last, so that it ends before its buffers do.

  std::int64_t staging_bytes() const { return out.memory.nbytes() + in.memory.nbytes(); }
};

class PhaseRunner {
 public:
  PhaseRunner(std::string_view op, const Wire& wire, Phase phase)
      : op_(op), wire_(wire), phase_(phase), budget_(wire.staging_limit / kBudgetsPerLimit) {}

  void run(std::span<const Task> tasks) {
    std::vector<const Task*> ordered;
    for (const Task& task : tasks) ordered.push_back(&task);
    std::ranges::stable_sort(ordered, [&](const Task* a, const Task* b) {
      const auto key = [&](const Task* task) {
        return std::pair(task->wire_device.type, -element_size(task->wire_dtype(phase_)));
      };
      return key(a) < key(b);
    });
    std::int64_t batch_bytes = 0;
    for (const Task* task : ordered) {
      const Chunking chunking(*task, phase_, budget_);
      if (batch_bytes + chunking.round_bytes() > budget_ || task->wire_device != device_) {
        run_batch();
        batch_bytes = 0;
        device_ = task->wire_device;
      }
      batch_bytes += chunking.round_bytes();
      add_to_batch(*task, chunking);
    }
    run_batch();
    finish(nullptr);
  }

 private:
  void add_to_batch(const Task& task, const Chunking& chunking) {
    const Plan& plan = *task.plan;
    const auto add = [&](std::vector<Flow>& flows, const Transfer& transfer) {
      flows.push_back(
          {&task, transfer, chunking.chunk(plan.pieces[transfer.piece], transfer.range.size())});
    };
    for (const Transfer& transfer : plan.in(phase_).sends) add(sends_, transfer);
    for (const Transfer& transfer : plan.in(phase_).receives) add(receives_, transfer);
    if (phase_ != Phase::direct) return;
    for (const int piece : plan.kept) {
      const Piece& elements = plan.pieces[piece];
      const std::int64_t chunk = kKeptChunkBytes / element_size(task.target.dtype());
      kept_.push_back(
          {&task, {wire_.comm.rank(), 0, piece, {0, elements.size()}}, elements.whole_rows(chunk)});
    }
  }

  void run_batch() {
    for (std::vector<Flow>* flows : {&sends_, &receives_}) {
      std::stable_sort(flows->begin(), flows->end(), [](const Flow& a, const Flow& b) {
        return a.transfer.peer < b.transfer.peer;
      });
    }
    while (!sends_.empty() || !receives_.empty() || !kept_.empty()) {
      std::unique_ptr<Round> next = start();
      for (const Flow& flow : take_chunks(kept_)) {
        flow.task->keep(flow.transfer.piece, flow.transfer.range);
      }
      finish(std::move(next));
    }
  }

  std::unique_ptr<Round> start() {
    if (sends_.empty() && receives_.empty()) return nullptr;
    auto round = std::make_unique<Round>(Round{RoundMessages(take_chunks(sends_), phase_, true),
                                               RoundMessages(take_chunks(receives_), phase_, false),
                                               nullptr});
    for (const auto& [flow, buffer] : round->out.staged) {
      flow.task->pack(phase_, flow.transfer.piece, flow.transfer.range, buffer);
    }
    std::vector<Send> sends;
    for (const Receive& message : round->out.messages) {
      sends.push_back({message.peer, message.data, message.bytes});
      wire_.count_sent(message.peer, static_cast<std::int64_t>(message.bytes));
    }
    for (const Receive& message : round->in.messages) {
      wire_.stats.bytes_received += static_cast<std::int64_t>(message.bytes);
    }
    round->request = wire_.comm.start_exchange(op_, device_, sends, round->in.messages);
    return round;
  }

  /// Ends the round in flight, and lets `next` take its place.
  void finish(std::unique_ptr<Round> next) {
    std::int64_t staging = next ? next->staging_bytes() : 0;
    if (in_flight_) {
      in_flight_->request->wait();
      staging += in_flight_->staging_bytes();
      if (phase_ == Phase::reduce) {
        staging += fold(in_flight_->in.staged);
      } else {
        unpack(in_flight_->in.staged);
      }
    }
    wire_.stats.peak_staging_bytes = std::max(wire_.stats.peak_staging_bytes, staging);
    in_flight_ = std::move(next);
  }

  /// In mesh order, not rank order, so that replicas which accumulate get the same bits.
  static void unpack(std::vector<RoundMessages::Staged>& arrivals) {
    std::ranges::stable_sort(arrivals, [](const auto& a, const auto& b) {
      return a.flow.transfer.source_block < b.flow.transfer.source_block;
    });
    for (const auto& [flow, buffer] : arrivals) {
      flow.task->unpack(flow.transfer.piece, flow.transfer.range, buffer);
    }
  }

  /// All partial values of a chunk arrive in one round. Returns the most scratch memory taken.
  std::int64_t fold(std::vector<RoundMessages::Staged>& arrivals) const {
    const auto key = [](const RoundMessages::Staged& arrival) {
      return std::pair(arrival.flow.task, arrival.flow.transfer.piece);
    };
    std::ranges::sort(arrivals, [&](const auto& a, const auto& b) { return key(a) < key(b); });
    std::int64_t scratch = 0;
    for (auto arrival = arrivals.begin(); arrival != arrivals.end();) {
      const RoundMessages::Staged& first = *arrival;
      std::vector<DenseTensor> partial_values(first.flow.task->plan->partial_values);
      for (; arrival != arrivals.end() && key(*arrival) == key(first); ++arrival) {
        partial_values[arrival->flow.transfer.partial_value] = arrival->buffer;
      }
      const Transfer& part = first.flow.transfer;
      scratch =
          std::max(scratch, first.flow.task->fold(part.piece, part.range, partial_values, budget_));
    }
    return scratch;
  }

  std::string_view op_;
  const Wire& wire_;
  Phase phase_;
  std::int64_t budget_;
  Device device_;
  std::vector<Flow> sends_;
  std::vector<Flow> receives_;
  std::vector<Flow> kept_;
  std::unique_ptr<Round> in_flight_;
};

}  // namespace

void Wire::count_sent(int peer, std::int64_t bytes) const {
  stats.bytes_sent += bytes;
  ++stats.messages;
  if (hosts.host_of(peer) != hosts.host_of(comm.rank())) stats.bytes_sent_off_host += bytes;
}

void run_rounds(std::string_view op, const Wire& wire, std::span<const Task> tasks) {
  for (const Phase phase : kPhases) PhaseRunner(op, wire, phase).run(tasks);
}

}  // namespace stridemesh::detail
