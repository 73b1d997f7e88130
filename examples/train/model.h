#pragma once

// A character-level language model on a mesh of (data, tensor) parallel axes. It predicts a
// character from the few before it. No size here needs to divide by the mesh.

#include <array>
#include <cmath>
#include <cstdint>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include <stridemesh/stridemesh.h>

namespace train {

namespace sm = stridemesh;

inline constexpr std::int64_t kBatch = 61;
inline constexpr std::int64_t kContext = 4;
inline constexpr std::int64_t kEmbedding = 11;
inline constexpr std::int64_t kWidth = kContext * kEmbedding;
inline constexpr std::int64_t kHidden = 101;

struct Batch {
  sm::DistTensor contexts;  ///< (kBatch, kContext)
  sm::DistTensor next;      ///< (kBatch)
};

/// A text as ids of its distinct bytes.
class Corpus {
 public:
  explicit Corpus(const std::string& text) {
    std::array<std::int64_t, 256> id_of{};
    id_of.fill(-1);
    for (const char letter : text) {
      std::int64_t& id = id_of[static_cast<unsigned char>(letter)];
      if (id < 0) id = vocabulary_++;
      ids_.push_back(id);
    }
  }

  std::int64_t vocabulary() const { return vocabulary_; }

  /// Every rank draws the same batch, and keeps its own rows.
  Batch next_batch(const sm::ProcessMesh& mesh) {
    std::vector<std::int64_t> windows;
    for (std::int64_t row = 0; row < kBatch; ++row) {
      const auto first = ids_.begin() + static_cast<long>(random_() % (ids_.size() - kContext));
      windows.insert(windows.end(), first, first + kContext + 1);
    }
    const sm::DistTensor rows = sm::distribute(sm::from_vector(windows, {kBatch, kContext + 1}),
                                               mesh, {sm::Shard(0), sm::Replicate()});
    return {sm::narrow(rows, 1, 0, kContext), sm::select(rows, 1, kContext)};
  }

 private:
  std::vector<std::int64_t> ids_;
  std::int64_t vocabulary_ = 0;
  std::mt19937_64 random_{1};
};

/// A weight, whose gradient and Adam's two averages all have its layout.
struct Parameter {
  explicit Parameter(sm::DistTensor initial) : value(std::move(initial).requires_grad_()) {}

  sm::DistTensor value;
  sm::DistTensor mean = sm::zeros_like(value);
  sm::DistTensor square = sm::zeros_like(value);
};

class Model {
 public:
  Model(const sm::ProcessMesh& mesh, std::int64_t vocabulary)
      : table_{drawn(mesh, {vocabulary, kEmbedding}, sm::Shard(0), 1)},
        up_{drawn(mesh, {kWidth, kHidden}, sm::Shard(1), 2)},
        down_{drawn(mesh, {kHidden, kWidth}, sm::Shard(0), 3)},
        head_{drawn(mesh, {kWidth, vocabulary}, sm::Shard(1), 4)},
        up_bias_{sm::zeros({kHidden}, mesh, {sm::Replicate(), sm::Shard(0)})},
        gain_{sm::ones({kWidth}, mesh, {sm::Replicate(), sm::Replicate()})},
        shift_{sm::zeros_like(gain_.value)} {}

  /// Learns from one batch, and returns its loss.
  float step(const Batch& batch) {
    const sm::DistTensor loss = forward(batch);
    sm::backward(loss);  // Each gradient comes in its weight's layout, which takes the all-reduces.
    const auto updating = sm::no_grad();
    clip_gradients();
    update();
    return sm::item(sm::gather(loss)).to<float>();
  }

 private:
  static sm::DistTensor drawn(const sm::ProcessMesh& mesh, const sm::Dims& shape,
                              const sm::Shard& shard, std::uint64_t seed) {
    return sm::randn(shape, seed, mesh, {sm::Replicate(), shard}) / std::sqrt(shape[0]);
  }

  /// The sharded ones come first, so that their Partial norms add up before any is reduced.
  std::array<Parameter*, 7> parameters() {
    return {&table_, &up_, &down_, &head_, &up_bias_, &gain_, &shift_};
  }

  sm::DistTensor forward(const Batch& batch) const {
    const sm::DistTensor x = sm::flatten(sm::embedding(table_.value, batch.contexts), 1);
    // Column-parallel: nothing moves.
    const sm::DistTensor hidden = sm::gelu(sm::matmul(x, up_.value) + up_bias_.value);
    // Row-parallel: the product is Partial, and the add reduces it.
    const sm::DistTensor sum = x + sm::matmul(hidden, down_.value);
    const sm::DistTensor normal = sm::layer_norm(sum, {kWidth}, gain_.value, shift_.value);
    return sm::cross_entropy(sm::matmul(normal, head_.value), batch.next);
  }

  void clip_gradients() {
    constexpr double kLargestNorm = 1;
    std::optional<sm::DistTensor> squares;
    for (const Parameter* p : parameters()) {
      const sm::DistTensor own = sm::sum(p->value.grad() * p->value.grad());
      squares = squares ? *squares + own : own;
    }
    const sm::DistTensor factor = sm::minimum(kLargestNorm * sm::rsqrt(squares.value()), 1);
    for (const Parameter* p : parameters()) p->value.grad() *= factor;
  }

  /// Adam.
  void update() {
    constexpr double kRate = 0.005;
    constexpr double kMeanDecay = 0.9;
    constexpr double kSquareDecay = 0.99;
    constexpr double kEps = 1e-6;
    ++steps_;
    for (const Parameter* p : parameters()) {
      const sm::DistTensor grad = p->value.grad();
      p->value.zero_grad();
      p->mean += (grad - p->mean) * (1 - kMeanDecay);
      p->square += (grad * grad - p->square) * (1 - kSquareDecay);
      const sm::DistTensor spread = sm::sqrt(p->square / (1 - std::pow(kSquareDecay, steps_)));
      p->value -= p->mean / (spread + kEps) * (kRate / (1 - std::pow(kMeanDecay, steps_)));
    }
  }

  Parameter table_;
  Parameter up_;
  Parameter down_;
  Parameter head_;
  Parameter up_bias_;
  Parameter gain_;
  Parameter shift_;
  int steps_ = 0;
};

}  // namespace train
