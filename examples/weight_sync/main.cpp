// Sends a Llama-shaped model from 4 trainer ranks to 2 server ranks:
//
//   stridemesh launch -n 6 build/bin/weight_sync
//
// The trainer holds float32 weights in an FSDP layout: each is sharded by rows. The server wants
// bfloat16 in a tensor-parallel layout, with q, k and v in one matrix and gate and up in another,
// so that each server rank has its own heads of all three side by side.

#include <cstdio>
#include <numeric>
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
    const sm::DenseTensor values = weight_values(shape, trained_.size());
    trained_.push_back(sm::distribute(values, trainers_, {sm::Shard(0)}));
    served_.emplace_back(sm::empty(shape, servers_, {on_servers}, sm::DType::bfloat16), values);
    sources_.push_back(trained_.back());
    targets_.push_back(served_.back().first);
  }

  /// One served matrix whose shard on each server is that server's rows of every weight in turn.
  void add_fused(const std::vector<std::int64_t>& rows_of_weights) {
    const std::int64_t all_rows =
        std::accumulate(rows_of_weights.begin(), rows_of_weights.end(), std::int64_t{0});
    const sm::DistTensor fused =
        sm::empty({all_rows, kHidden}, servers_, {sm::Shard(0)}, sm::DType::bfloat16);
    const sm::DistTensor by_server = sm::view(fused, {kServers, -1, kHidden});
    std::vector<sm::DenseTensor> expected;
    std::int64_t first = 0;
    for (const std::int64_t rows : rows_of_weights) {
      const sm::DenseTensor values = weight_values({rows, kHidden}, trained_.size());
      trained_.push_back(sm::distribute(values, trainers_, {sm::Shard(0)}));
      expected.push_back(sm::view(values, {kServers, -1, kHidden}));

      // Both ends are views on sharded dims: they move no bytes, and the write goes through.
      const std::int64_t share = rows / kServers;
      for (std::int64_t server = 0; server < kServers; ++server) {
        sources_.push_back(sm::narrow(trained_.back(), 0, server * share, share));
        targets_.push_back(by_server[{server, sm::Slice(first, first + share)}]);
      }
      first += share;
    }
    served_.emplace_back(fused, sm::flatten(sm::cat(expected, 1), 0, 1));
  }

  /// The whole sync. A training loop calls this after every step.
  void run() const { sm::copy_many_(targets_, sources_); }

  /// The traffic of the usual way: the trainers gather each weight, and every server gets all of it
  /// to slice for itself.
  void gather_and_send() const {
    for (const sm::DistTensor& weight : trained_) {
      const sm::DistTensor unsharded =
          sm::reshard(sm::to(weight, sm::DType::bfloat16), {sm::Replicate()});
      sm::reshard(unsharded, {sm::Replicate()}, servers_);
    }
  }

  std::int64_t wrong_weights() const {
    std::int64_t wrong = 0;
    for (const auto& [served, expected] : served_) {
      const sm::DenseTensor unsharded = sm::gather(served);
      if (unsharded.has_storage() &&
          sm::to_vector<float>(unsharded) != sm::to_vector<float>(expected)) {
        ++wrong;
      }
    }
    return wrong;
  }

 private:
  sm::ProcessMesh trainers_;
  sm::ProcessMesh servers_;
  std::vector<sm::DistTensor> trained_;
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
  sync.gather_and_send();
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
