// See Note [Rounds] in rounds.h.

#include <algorithm>
#include <array>
#include <optional>

#include <stridemesh/dense/int_math.h>
#include <stridemesh/dist/execute/batches.h>
#include <stridemesh/dist/execute/fold.h>
#include <stridemesh/dist/execute/round_plan.h>
#include <stridemesh/dist/execute/rounds.h>
#include <stridemesh/kernels/cpu/rows.h>
#include <stridemesh/kernels/cpu/tiling.h>

namespace stridemesh::detail {
namespace {

constexpr std::int64_t kBudgetsPerLimit = 5;
/// A copy between the host and a device takes a buffer of its own size.
constexpr std::int64_t kLongestCopyAcross = std::int64_t{32} << 20;

class Rounds final : public StageRunner {
 public:
  Rounds(const Stage& stage, std::int64_t staging_limit)
      : stage_(stage),
        has_batches_(runs_in_batches(stage)),
        rounds_(plan_rounds(stage, std::max<std::int64_t>(staging_limit / kBudgetsPerLimit, 1))) {
    for (std::size_t parity = 0; parity < 2; ++parity) {
      std::int64_t out = 0;
      std::int64_t in = 0;
      for (std::size_t k = parity; k < rounds_.size(); k += 2) {
        out = std::max(out, rounds_[k].out.buffer_bytes);
        in = std::max(in, rounds_[k].in.buffer_bytes);
      }
      buffers_[parity] = {reserve(out).begin, reserve(in).begin};
    }
    if (has_batches_) return;
    std::int64_t received = 0;
    for (const Flow& flow : stage.receives) received += flow.bytes();
    streams_ = stage.device.is_cpu() && received >= cpu::thresholds().stream;
    scratch_ = reserve(scratch_bytes(stage, staging_limit / kBudgetsPerLimit / 8));
  }

  std::int64_t staging_bytes() const override { return staging_bytes_; }

  /// Batch 0 has the local copies. Then each round has one that packs and one that unpacks.
  void bind(const Storage& staging) override {
    if (!has_batches_) return;
    batches_.emplace(stage_.device);
    for (const LocalCopy& local : stage_.copies) {
      copy(local.target, local.source, {0, local.target.size()});
    }
    batches_->end_batch();
    for (std::size_t k = 0; k < rounds_.size(); ++k) {
      pack(staging, k);
      batches_->end_batch();
      unpack(staging, k);
      batches_->end_batch();
    }
    batches_->upload();
  }

  void run(std::string_view op, const Wire* wire, const Storage& staging) override {
    std::unique_ptr<Request> in_flight = rounds_.empty() ? nullptr : start(op, *wire, staging, 0);
    batches_ ? batches_->launch(0) : copy_locally();
    for (std::size_t k = 0; k < rounds_.size(); ++k) {
      std::unique_ptr<Request> next =
          k + 1 < rounds_.size() ? start(op, *wire, staging, k + 1) : nullptr;
      in_flight->wait();
      in_flight = std::move(next);
      batches_ ? batches_->launch(2 * k + 2) : unpack(staging, k);
    }
  }

 private:
  /// Where the two buffers of a round start.
  struct Buffers {
    std::int64_t out;
    std::int64_t in;
  };

  Range reserve(std::int64_t bytes) {
    if (bytes == 0) return {};
    const std::int64_t begin = ceil_div(staging_bytes_, std::int64_t{16}) * 16;
    staging_bytes_ = begin + bytes;
    return {begin, staging_bytes_};
  }

  static Place place_of(const Storage& staging, std::int64_t buffer,
                        const RoundMessages::Chunk& chunk) {
    return {staging, buffer + chunk.offset, chunk.flow->wire, chunk.range.begin};
  }

  /// On a GPU this only adds to the open batch.
  void copy(const Place& to, const Place& from, Range range, bool streams = false) {
    batches_ ? batches_->copy(to, from, range) : copy_range(to, from, range, streams);
  }

  void copy_locally() const {
    for (const auto& [target, source] : stage_.copies) {
      const bool crosses = target.tensor().device() != source.tensor().device();
      const std::int64_t most =
          crosses ? kLongestCopyAcross / element_size(target.dtype()) : target.size();
      const std::int64_t step = target.whole_steps(most);
      for (std::int64_t first = 0; first < target.size(); first += step) {
        const Range range{first, std::min(first + step, target.size())};
        copy_range(target, source, range);
      }
    }
  }

  std::unique_ptr<Request> start(std::string_view op, const Wire& wire, const Storage& staging,
                                 std::size_t k) {
    const auto& [out, in] = rounds_[k];
    const Buffers& buffers = buffers_[k % 2];
    batches_ ? batches_->launch(2 * k + 1) : pack(staging, k);
    const auto list = [&](auto& given, const RoundMessages& direction, std::int64_t buffer) {
      given.clear();
      for (const auto& [peer, bytes, offset, flow] : direction.messages) {
        std::byte* const data =
            flow != nullptr ? flow->box.data(offset) : staging.data() + buffer + offset;
        given.push_back({peer, data, static_cast<std::size_t>(bytes)});
      }
    };
    list(sends_, out, buffers.out);
    list(receives_, in, buffers.in);
    for (const auto& message : out.messages) wire.count_sent(message.peer, message.bytes);
    for (const auto& message : in.messages) wire.stats.bytes_received += message.bytes;
    return wire.comm.start_exchange(op, stage_.device, sends_, receives_);
  }

  void pack(const Storage& staging, std::size_t k) {
    for (const RoundMessages::Chunk& chunk : rounds_[k].out.chunks) {
      copy(place_of(staging, buffers_[k % 2].out, chunk), chunk.flow->box, chunk.range);
    }
  }

  void unpack(const Storage& staging, std::size_t k) {
    if (!stage_.folds.empty()) return fold(staging, k);
    for (const RoundMessages::Chunk& chunk : rounds_[k].in.chunks) {
      const Place values = place_of(staging, buffers_[k % 2].in, chunk);
      const Box& target = chunk.flow->box;
      chunk.flow->adds_as >= 0 ? add_range(target, values, chunk.range)
                               : copy(target, values, chunk.range, streams_);
    }
    if (streams_) cpu::end_streaming();
  }

  void fold(const Storage& staging, std::size_t k) {
    const std::vector<RoundMessages::Chunk>& chunks = rounds_[k].in.chunks;
    for (auto chunk = chunks.begin(); chunk != chunks.end();) {
      const Fold& fold = stage_.folds[chunk->flow->fold];
      const Range range = chunk->range;
      values_.clear();
      for (const int peer : fold.peers) {
        values_.push_back(peer == Fold::kOwn ? Place(fold.own)
                                             : place_of(staging, buffers_[k % 2].in, *chunk++));
      }
      batches_ ? batches_->fold(fold, values_, range)
               : run_fold(fold, values_, range, staging, scratch_);
    }
  }

  const Stage& stage_;
  bool has_batches_;
  bool streams_ = false;  // Whether the targets bypass the cache.
  std::optional<Batches> batches_;
  std::vector<Round> rounds_;
  std::array<Buffers, 2> buffers_{};  // Rounds take them in turn.
  Range scratch_;
  std::int64_t staging_bytes_ = 0;
  // These three keep their room between rounds.
  std::vector<Send> sends_;
  std::vector<Receive> receives_;
  std::vector<Place> values_;
};

}  // namespace

std::unique_ptr<StageRunner> make_rounds(const Stage& stage, std::int64_t staging_limit) {
  return std::make_unique<Rounds>(stage, staging_limit);
}

}  // namespace stridemesh::detail
