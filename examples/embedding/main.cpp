// Trains an embedding table whose rows are spread over the ranks, with sparse steps, and checks the
// result against the same steps on one rank.
//
//   stridemesh launch -n 4 embedding

#include <cstdio>
#include <random>
#include <vector>

#include <stridemesh/stridemesh.h>

namespace sm = stridemesh;

namespace {

constexpr std::int64_t kVocabulary = 50'000;
constexpr std::int64_t kWidth = 32;
constexpr int kSteps = 10;
/// With a power of two the sums stay exact, so both runs must agree bit for bit.
constexpr float kRate = 0.25F;

/// Sentences of any length, in which low ids are far more common than high ones.
sm::DenseTensor random_batch(std::mt19937& random) {
  std::vector<std::int64_t> lengths(64);
  std::vector<std::int64_t> ids;
  for (std::int64_t& length : lengths) {
    length = 1 + static_cast<std::int64_t>(random() % 30);
    for (std::int64_t i = 0; i < length; ++i) {
      const std::int64_t spread = kVocabulary >> random() % 10;
      ids.push_back(static_cast<std::int64_t>(random() % spread) * 7919 % kVocabulary);
    }
  }
  return sm::from_vector(ids).with_lod(sm::LoD::from_lengths({lengths}));
}

/// The model: a token's gradient is the sign of its vector, which pulls it toward 0.
void to_gradient(const sm::DenseTensor& vectors) {
  std::vector<float> values = sm::to_vector<float>(vectors);
  for (float& value : values) value = value > 0 ? 1.0F : -1.0F;
  sm::copy_(vectors, sm::from_vector(values, vectors.shape()));
}

void to_gradient(const sm::DistTensor& vectors) { to_gradient(vectors.local()); }

/// The same code runs on one rank and on a mesh.
template <sm::TensorLike T>
void train_step(const T& table, const T& ids) {
  const T vectors = sm::embedding(table, ids);
  to_gradient(vectors);
  sm::sparse_add_(table, sm::embedding_sparse_grad(table, vectors, ids), -kRate);
}

}  // namespace

int main(int argc, char** argv) {
  const sm::Context ctx = sm::init(argc, argv);
  const sm::ProcessMesh mesh(ctx, {ctx.world_size()});

  std::mt19937 random(1);
  std::vector<float> weights(kVocabulary * kWidth);
  for (float& weight : weights) weight = static_cast<float>(random() % 64) - 32;
  const sm::DenseTensor alone = sm::from_vector(weights, {kVocabulary, kWidth});
  const sm::DistTensor table = sm::distribute(alone, mesh, {sm::Shard(0)});

  for (int step = 0; step < kSteps; ++step) {
    const sm::DenseTensor batch = random_batch(random);
    train_step(table, sm::distribute_sequences(batch, mesh));
    train_step(alone, batch);
  }

  const std::int64_t received = ctx.stats().bytes_received;
  const std::vector<float> trained = sm::to_vector<float>(sm::gather(table));
  const bool is_right = trained == sm::to_vector<float>(alone) && trained != weights;
  if (ctx.rank() == 0) {
    std::printf("%d ranks, a table of %lld bytes: rank 0 received %lld bytes a step; %s\n",
                ctx.world_size(), static_cast<long long>(table.nbytes()),
                static_cast<long long>(received / kSteps),
                is_right ? "equal to one rank" : "NOT equal to one rank");
  }
  return is_right ? 0 : 1;
}
