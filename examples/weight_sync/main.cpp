// Sends a Llama-shaped model from 4 trainer ranks to 2 server ranks:
//
//   stridemesh launch -n 6 build/bin/weight_sync
//
// The trainer holds float32 weights in an FSDP layout: each is cut by rows. The server wants
// bfloat16 in a tensor-parallel layout, with q, k and v in one matrix and gate and up in another,
// so that each server rank has its own heads of all three side by side.

#include <cstdio>
#include <vector>

#include <stridemesh/stridemesh.h>

namespace sm = stridemesh;

namespace {

constexpr int kLayers = 2;
constexpr std::int64_t kHidden = 256;
constexpr std::int64_t kKeyValue = 64;  // Grouped-query attention has fewer key and value heads.
constexpr std::int64_t kIntermediate = 688;
constexpr std::int64_t kVocabulary = 1003;
constexpr std::int64_t kServers = 2;

/// Stands in for training. The values are exact in bfloat16, so the check can be exact.
sm::DenseTensor weight_values(const sm::Dims& shape, std::size_t seed) {
  std::vector<float> values(shape.product());
  for (std::size_t i = 0; i < values.size(); ++i) {
    values[i] = static_cast<float>((i + 7919 * seed) * 2654435761U % 251) / 256;
  }
  return sm::from_vector(values, shape);
}

class WeightSync {
 public:
  explicit WeightSync(const sm::Context& ctx)
      : trainers_(ctx, {4}, {"fsdp"}, {{0, 1, 2, 3}}),
        servers_(ctx, {kServers}, {"tp"}, {{4, 5}}) {}

  void add(const sm::Dims& shape, const sm::Placement& on_servers) {
    const sm::DistTensor served = sm::empty(shape, servers_, {on_servers}, sm::DType::bfloat16);
    const sm::DenseTensor values = add_source(shape);
    targets_.push_back(served);
    served_.emplace_back(served, values);
  }

  /// One served matrix whose shard on each server is that server's rows of every weight in turn.
  void add_fused(const std::vector<std::int64_t>& rows) {
    std::vector<std::int64_t> rows_per_server;
    std::int64_t total = 0;
    for (const std::int64_t count : rows) {
      rows_per_server.push_back(count / kServers);
      total += count;
    }
    const sm::DistTensor fused =
        sm::empty({total, kHidden}, servers_, {sm::Shard(0)}, sm::DType::bfloat16);

    // Views of the fused matrix, one per weight. They move no bytes, and a write goes through.
    const sm::DistTensor by_server = sm::view(fused, {kServers, -1, kHidden});
    std::vector<sm::DenseTensor> expected;
    for (const sm::DistTensor& place : sm::split(by_server, rows_per_server, 1)) {
      const sm::DenseTensor values = add_source({place.size(1) * kServers, kHidden});
      sources_.back() = sm::view(sources_.back(), place.shape());
      targets_.push_back(place);
      expected.push_back(sm::view(values, place.shape()));
    }
    served_.emplace_back(fused, sm::flatten(sm::cat(expected, 1), 0, 1));
  }

  /// The whole sync. A training loop calls this after every step.
  void run() const { sm::copy_many_(targets_, sources_); }

  /// The usual way: the trainers gather each weight, and every server gets all of it to slice.
  void gather_then_slice() const {
    for (std::size_t i = 0; i < sources_.size(); ++i) {
      const sm::DistTensor whole =
          sm::reshard(sm::to(sources_[i], sm::DType::bfloat16), {sm::Replicate()});
      sm::copy_(targets_[i], sm::reshard(whole, {sm::Replicate()}, servers_));
    }
  }

  std::int64_t wrong_weights() const {
    std::int64_t wrong = 0;
    for (const auto& [served, expected] : served_) {
      const sm::DenseTensor whole = sm::gather(served);
      if (whole.has_storage() && sm::to_vector<float>(whole) != sm::to_vector<float>(expected)) {
        ++wrong;
      }
    }
    return wrong;
  }

 private:
  sm::DenseTensor add_source(const sm::Dims& shape) {
    sm::DenseTensor values = weight_values(shape, sources_.size());
    sources_.push_back(sm::distribute(values, trainers_, {sm::Shard(0)}));
    return values;
  }

  sm::ProcessMesh trainers_;
  sm::ProcessMesh servers_;
  std::vector<sm::DistTensor> sources_;
  std::vector<sm::DistTensor> targets_;
  std::vector<std::pair<sm::DistTensor, sm::DenseTensor>> served_;  // With the right values.
};

std::int64_t sum_over_ranks(const sm::Context& ctx, std::int64_t own) {
  const sm::ProcessMesh all(ctx, {ctx.world_size()});
  return sm::item(sm::from_local(sm::full({}, own, sm::DType::int64), all, {sm::Partial()}))
      ->to<std::int64_t>();
}

}  // namespace

int main(int argc, char** argv) try {
  const sm::Context ctx = sm::init(argc, argv);
  WeightSync sync(ctx);
  sync.add({kVocabulary, kHidden}, sm::Shard(0));  // Embedding.
  for (int layer = 0; layer < kLayers; ++layer) {
    sync.add({kHidden}, sm::Replicate());              // Attention norm.
    sync.add_fused({kHidden, kKeyValue, kKeyValue});   // q, k, v.
    sync.add({kHidden, kHidden}, sm::Shard(1));        // Attention output.
    sync.add({kHidden}, sm::Replicate());              // MLP norm.
    sync.add_fused({kIntermediate, kIntermediate});    // gate, up.
    sync.add({kHidden, kIntermediate}, sm::Shard(1));  // down.
  }
  sync.add({kHidden}, sm::Replicate());            // Final norm.
  sync.add({kVocabulary, kHidden}, sm::Shard(0));  // Output head.

  ctx.reset_stats();
  sync.run();
  const sm::Stats direct = ctx.stats();
  const std::int64_t wrong = sum_over_ranks(ctx, sync.wrong_weights());
  ctx.reset_stats();
  sync.gather_then_slice();
  const sm::Stats gathered = ctx.stats();

  for (const auto& [name, stats] :
       {std::pair{"copy_many_", direct}, std::pair{"gather, then slice", gathered}}) {
    const std::int64_t bytes = sum_over_ranks(ctx, stats.bytes_sent);
    const std::int64_t messages = sum_over_ranks(ctx, stats.messages);
    if (ctx.rank() == 0) std::printf("%-20s %9ld bytes in %3ld messages\n", name, bytes, messages);
  }
  if (ctx.rank() == 0) std::puts(wrong == 0 ? "verified" : "WRONG");
  return wrong == 0 ? 0 : 1;
} catch (const sm::Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
