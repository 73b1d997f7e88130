// See Note [Reading a peer's GPU] in peer_reads.h.

#include <algorithm>
#include <cstring>
#include <mutex>
#include <set>
#include <thread>
#include <unordered_map>

#include <stridemesh/dense/error.h>
#include <stridemesh/dense/interrupt.h>
#include <stridemesh/dense/trace.h>
#include <stridemesh/dist/execute/peer_reads.h>
#include <stridemesh/dist/transport/host_collectives.h>

namespace stridemesh::detail {
namespace {

/// Where a sender's box lies. Its strides follow, unless it is contiguous.
struct OfferedBox {
  std::int64_t memory;  ///< Among those of the offer.
  std::int64_t offset;
  std::int32_t strides;
  DType dtype;
};

template <class T>
void append_plain(std::string& bytes, const T& value) {
  bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
}

template <class T>
T take_plain(std::string_view& bytes) {
  if (bytes.size() < sizeof(T)) fail<CommError>("Transfer", "a peer's record ends too soon");
  T value;
  std::memcpy(&value, bytes.data(), sizeof value);
  bytes.remove_prefix(sizeof value);
  return value;
}

Box::Part all_of_box(const Box& box) { return box.first_part({0, box.size()}); }

void append_box(std::string& bytes, const Box& box, std::int64_t memory, std::int64_t offset) {
  const std::size_t strides = box.is_contiguous() ? 0 : all_of_box(box).shape.size();
  append_plain(bytes, OfferedBox{memory, offset, static_cast<std::int32_t>(strides), box.dtype()});
  for (std::size_t k = strides; k-- > 0;) append_plain(bytes, box.stride(k));
}

/// The sender's side of `target`, and its dtype.
std::pair<BoxOp::Operand, DType> take_box(std::string_view& bytes, const Box& target,
                                          const std::vector<std::byte*>& bases) {
  const auto box = take_plain<OfferedBox>(bytes);
  BoxOp::Operand value{bases.at(box.memory) + box.offset};
  for (int k = 0; k < box.strides; ++k) value.strides.push_back(take_plain<std::int64_t>(bytes));
  if (box.strides == 0) {
    for (const std::int64_t stride : Geometry::dense(all_of_box(target).shape).strides) {
      value.strides.push_back(stride * element_size(box.dtype));
    }
  }
  return {std::move(value), box.dtype};
}

bool any_rank(Communicator& comm, std::string_view op, bool own) {
  return std::ranges::count(all_gather_unchecked(comm, op, own ? "1" : ""), "1") > 0;
}

/// Sends each peer its bytes, and returns those that the same peers send.
std::map<int, std::string> swap_with_peers(Communicator& comm, std::string_view op,
                                           const std::map<int, std::string>& own) {
  const auto swap = [&](const std::map<int, std::string>& out, std::map<int, std::string>& in) {
    std::vector<Send> sends;
    std::vector<Receive> receives;
    for (const auto& [peer, bytes] : out) {
      sends.push_back({peer, reinterpret_cast<const std::byte*>(bytes.data()), bytes.size()});
      receives.push_back({peer, reinterpret_cast<std::byte*>(in[peer].data()), in[peer].size()});
    }
    if (!sends.empty()) comm.start_exchange(op, Device::cpu(), sends, receives)->wait();
  };
  std::map<int, std::string> sizes;
  for (const auto& [peer, bytes] : own) append_plain(sizes[peer], bytes.size());
  std::map<int, std::string> theirs = sizes;
  swap(sizes, theirs);
  for (auto& [peer, bytes] : theirs) {
    std::string_view size = bytes;
    bytes.resize(take_plain<std::size_t>(size));
  }
  swap(own, theirs);
  return theirs;
}

}  // namespace

/// Nothing can end a stream's wait for a peer that has died. The host's wait for it does end.
class PeerReads::Watcher final : public cuda::StreamWatcher {
 public:
  Watcher(const ContextState& state, int index, std::vector<int> peers)
      : rank_(state.rank),
        timeout_(state.options.timeout),
        peers_(std::move(peers)),
        index_(index),
        end_(gpu_sharing()->create_event(index, nullptr)) {}

  /// After the last wait that a step queues.
  void mark(std::string_view op) {
    const std::lock_guard lock(mutex_);
    gpu_sharing()->record(index_, end_);
    op_ = op;
    deadline_ = deadline_after(timeout_);
  }

  bool is_idle() {
    const std::lock_guard lock(mutex_);
    if (!op_.empty() && gpu_sharing()->has_passed(end_)) op_.clear();
    return op_.empty();
  }

  void check_queued_work() override {
    if (is_idle()) return;
    poll_interrupt();
    const std::lock_guard lock(mutex_);
    if (std::chrono::steady_clock::now() < deadline_) return;
    fail<CommError>(op_, timeout_cause(rank_, timeout_, peers_));
  }

  bool is_late() {
    const std::lock_guard lock(mutex_);
    return std::chrono::steady_clock::now() >= deadline_;
  }

 private:
  int rank_;
  Seconds timeout_;
  std::vector<int> peers_;
  int index_;
  std::mutex mutex_;
  Handle end_;
  std::string op_;  // Empty once the work is known to be over.
  std::chrono::steady_clock::time_point deadline_;
};

PeerReads::PeerReads(ContextState& state, const std::vector<const Stage*>& stages)
    : state_(state), sharing_(*gpu_sharing()), index_(state.device.index) {
  const auto links_of = [](std::span<const Flow> flows) {
    std::vector<Link> links;
    for (const Flow& flow : flows) {
      if (links.empty() || links.back().peer != flow.peer) links.push_back({flow.peer, {&flow, 0}});
      Link& link = links.back();
      link.flows = {link.flows.data(), link.flows.size() + 1};
      link.bytes += flow.bytes();
    }
    return links;
  };
  for (const Stage* stage : stages) {
    steps_.push_back({stage, links_of(stage->sends), links_of(stage->receives)});
  }
}

PeerReads::~PeerReads() {
  if (!has_other_processes_ || (!state_.supervisor().is_inherited() && wait_until_idle())) return;
  // A kernel may still read them.
  static_cast<void>(std::make_unique<decltype(mappings_)>(std::move(mappings_)).release());
}

bool PeerReads::wait_until_idle() const {
  while (!watcher_->is_idle()) {
    if (watcher_->is_late()) return false;
    std::this_thread::sleep_for(std::chrono::microseconds(50));
  }
  return true;
}

bool PeerReads::is_possible() const {
  const auto is_near = [&](const Link& link) {
    return state_.hosts.host_of(link.peer) == state_.hosts.host_of(state_.rank);
  };
  return std::ranges::all_of(steps_, [&](const Step& step) {
    return runs_in_batches(*step.stage) && std::ranges::all_of(step.receivers, is_near) &&
           std::ranges::all_of(step.senders, is_near);
  });
}

bool PeerReads::connect(std::string_view op, Communicator& comm) {
  is_connected_ = has_moved_ = false;
  Offers offers;
  bool has_offers = false;
  // What fails here is not an error: the rounds are still there.
  failure_of(op, [&] {
    if (!is_possible()) return;
    offers = write_offers();
    has_offers = true;
  });
  if (!any_rank(comm, op, !has_offers)) {
    offers = swap_with_peers(comm, op, offers);
    bool has_accepted = false;
    failure_of(op, [&] { has_accepted = accept(offers); });
    is_connected_ = !any_rank(comm, op, !has_accepted);
  }
  if (!is_connected_ && !mappings_.empty() && wait_until_idle()) mappings_.clear();
  return is_connected_;
}

// An offer lists allocations. Then, for each step, come `ready` and the boxes if the peer is a
// receiver, and `done` if it is a sender.
PeerReads::Offers PeerReads::write_offers() {
  exports_.clear();
  std::unordered_map<const void*, std::size_t> by_storage;
  std::unordered_map<const void*, std::size_t> by_allocation;
  const auto export_of = [&](const Box& box) {
    const std::byte* const data = box.tensor().storage().data();
    if (const auto known = by_storage.find(data); known != by_storage.end()) return known->second;
    const GpuExport memory = sharing_.find_memory(index_, data);
    const auto [entry, is_new] = by_allocation.try_emplace(memory.address, exports_.size());
    if (is_new) sharing_.export_memory(exports_.emplace_back(memory));
    return by_storage[data] = entry->second;
  };

  struct Draft {
    std::unordered_map<std::size_t, std::int64_t> places;  // Of exports_.
    std::string memory;
    std::string steps;
  };
  std::map<int, Draft> drafts;
  for (Step& step : steps_) {
    if (!step.ready) step.ready = sharing_.create_event(index_, &step.exported_ready);
    if (!step.done) step.done = sharing_.create_event(index_, &step.exported_done);
    for (const Link& link : step.receivers) {
      Draft& draft = drafts[link.peer];
      append_plain(draft.steps, step.exported_ready);
      for (const Flow& flow : link.flows) {
        const std::size_t memory = export_of(flow.box);
        const auto [place, is_new] = draft.places.try_emplace(memory, std::ssize(draft.places));
        if (is_new) append_plain(draft.memory, exports_[memory]);
        const auto* const base = static_cast<const std::byte*>(exports_[memory].address);
        append_box(draft.steps, flow.box, place->second, flow.box.data() - base);
      }
    }
    for (const Link& link : step.senders) append_plain(drafts[link.peer].steps, step.exported_done);
  }

  Offers offers;
  std::vector<int> peers;
  for (const auto& [peer, draft] : drafts) {
    append_plain(offers[peer], draft.places.size());
    offers[peer] += draft.memory + draft.steps;
    peers.push_back(peer);
  }
  if (!watcher_) {
    watcher_ = std::make_shared<Watcher>(state_, index_, std::move(peers));
    sharing_.add_watcher(index_, watcher_);
  }
  return offers;
}

bool PeerReads::open_memory(std::map<int, std::string_view>& offers,
                            std::map<int, std::vector<std::byte*>>& bases) {
  std::vector<std::pair<int, GpuExport>> wanted;
  std::set<std::pair<int, std::uint64_t>> keys;
  for (auto& [peer, offer] : offers) {
    for (auto count = take_plain<std::size_t>(offer); count > 0; --count) {
      wanted.emplace_back(peer, take_plain<GpuExport>(offer));
      keys.emplace(peer, wanted.back().second.allocation);
    }
  }
  // A new allocation may have the address of one that is gone, so those are closed first.
  const auto is_gone = [&](const auto& mapping) { return !keys.contains(mapping.first); };
  if (std::ranges::any_of(mappings_, is_gone) && !wait_until_idle()) return false;
  std::erase_if(mappings_, is_gone);

  for (const auto& [peer, memory] : wanted) {
    const auto known = mappings_.find({peer, memory.allocation});
    const Handle opened =
        known != mappings_.end() ? known->second : sharing_.open_memory(index_, memory);
    if (!opened) return false;
    if (!sharing_.is_of_this_process(memory)) mappings_[{peer, memory.allocation}] = opened;
    bases[peer].push_back(static_cast<std::byte*>(opened.get()));
  }
  return true;
}

bool PeerReads::accept(const Offers& offers) {
  std::map<int, std::string_view> rests(offers.begin(), offers.end());
  std::map<int, std::vector<std::byte*>> bases;
  if (!open_memory(rests, bases)) return false;
  const auto open_event = [&](Link& link) {
    const auto event = take_plain<GpuExport>(rests.at(link.peer));
    has_other_processes_ = has_other_processes_ || !sharing_.is_of_this_process(event);
    if (!link.event) link.event = sharing_.open_event(index_, event);
    return link.event != nullptr;
  };

  batches_ = std::make_unique<Batches>(state_.device);
  for (Step& step : steps_) {
    const Stage& stage = *step.stage;
    std::vector<std::vector<BoxOp::Operand>> partial_values(stage.folds.size());
    // Blocks run roughly in order. Each rank starts at the next one, so no GPU serves all at once.
    const auto first = std::ranges::upper_bound(step.senders, state_.rank, {}, &Link::peer);
    for (std::size_t k = 0; k < step.senders.size(); ++k) {
      Link& link = step.senders[(first - step.senders.begin() + k) % step.senders.size()];
      if (!open_event(link)) return false;
      for (const Flow& flow : link.flows) {
        auto [value, dtype] = take_box(rests.at(link.peer), flow.box, bases[link.peer]);
        if (flow.fold >= 0) {
          partial_values[flow.fold].resize(stage.folds[flow.fold].peers.size());
          partial_values[flow.fold][flow.adds_as] = std::move(value);
          continue;
        }
        BoxOp op = op_into(flow.box, all_of_box(flow.box), dtype);
        add_value(op, std::move(value));
        batches_->add(std::move(op));
      }
    }
    if (!std::ranges::all_of(step.receivers, open_event)) return false;

    for (std::size_t number = 0; number < stage.folds.size(); ++number) {
      const Fold& fold = stage.folds[number];
      const Box::Part part = all_of_box(fold.target);
      BoxOp op = op_into(fold.target, part, fold.dtype, fold.op);
      for (std::size_t k = 0; k < fold.peers.size(); ++k) {
        fold.peers[k] == Fold::kOwn ? add_value(op, fold.own, part)
                                    : add_value(op, std::move(partial_values[number][k]));
      }
      batches_->add(std::move(op));
    }
    for (const LocalCopy& copy : stage.copies) {
      batches_->copy(copy.target, copy.source, {0, copy.target.size()});
    }
    batches_->end_batch();
  }
  batches_->upload();
  return true;
}

/// A framework may free memory and get the same address again, which a peer's mapping outlives.
bool PeerReads::memory_was_replaced() const {
  return std::ranges::any_of(exports_, [&](const GpuExport& memory) {
    return memory.has_handle &&
           sharing_.find_memory(index_, memory.address).allocation != memory.allocation;
  });
}

bool PeerReads::begin_run(std::string_view op, Communicator& comm, bool is_captured) {
  if (!is_connected_) return false;
  const char* const own = is_captured                           ? "captured"
                          : has_moved_ || memory_was_replaced() ? "moved"
                                                                : "";
  const std::vector<std::string> states = all_gather_unchecked(comm, op, own);
  // A replay has no host to pass messages.
  if (std::ranges::count(states, "captured") > 0) return false;
  return std::ranges::count(states, "moved") == 0 || connect(op, comm);
}

bool PeerReads::run(std::string_view op, const Wire& wire, const Stage& stage) {
  const auto step = std::ranges::find(steps_, &stage, &Step::stage);
  if (step == steps_.end()) return false;
  const auto pass_word = [&](const std::vector<Link>& to, const std::vector<Link>& from) {
    static constexpr std::byte kWord{};
    std::vector<std::byte> words(from.size());
    std::vector<Send> sends;
    std::vector<Receive> receives;
    sends.reserve(to.size());
    receives.reserve(from.size());
    for (const Link& link : to) sends.push_back({link.peer, &kWord, 1});
    for (const Link& link : from) receives.push_back({link.peer, &words[receives.size()], 1});
    wire.comm.start_exchange(op, Device::cpu(), sends, receives)->wait();
  };
  const auto meet = [&](const Handle& own, const std::vector<Link>& to,
                        const std::vector<Link>& from) {
    sharing_.record(index_, own);
    pass_word(to, from);
    for (const Link& link : from) cuda_backend().wait_event(index_, link.event);
  };

  meet(step->ready, step->receivers, step->senders);
  batches_->launch(step - steps_.begin());
  watcher_->mark(op);
  meet(step->done, step->senders, step->receivers);
  watcher_->mark(op);
  pass_word(step->receivers, step->senders);

  for (const Link& link : step->receivers) {
    wire.count_sent(link.peer, link.bytes);
    trace_message("send", "to", link.peer, link.bytes);
  }
  for (const Link& link : step->senders) {
    wire.stats.bytes_received += link.bytes;
    trace_message("receive", "from", link.peer, link.bytes);
  }
  return true;
}

}  // namespace stridemesh::detail
