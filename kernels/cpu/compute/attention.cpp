// Attention in tiles of scores that stay in cache. See Note [Attention in blocks] in attention.h.

#include <algorithm>
#include <cmath>
#include <limits>

#include <stridemesh/kernels/attention.h>
#include <stridemesh/kernels/cpu/compute/blas.h>
#include <stridemesh/kernels/cpu/compute/loops.h>
#include <stridemesh/kernels/cpu/compute/tasks.h>
#include <stridemesh/kernels/cpu/tiling.h>

namespace stridemesh::detail::cpu {
namespace {

constexpr std::int64_t kTileQueries = 128;
constexpr std::int64_t kTileKeys = 512;
constexpr float kHidden = -std::numeric_limits<float>::infinity();

/// The matrices of a tensor, numbered through its batch dims and heads.
class HeadMatrices {
 public:
  explicit HeadMatrices(const DenseTensor& x)
      : x_(x),
        data_(x.has_storage() ? x.raw_data() : nullptr),
        form_(x.has_storage() ? blas_form(x).value_or(BlasForm{}) : BlasForm{}) {}

  /// `shape` numbers the heads. The tensor broadcasts to it.
  std::byte* at(const Dims& shape, std::int64_t head, std::int64_t row) const {
    std::int64_t offset = row * step(x_.ndim() - 2);
    for (int d = x_.ndim() - 3; head > 0; --d) {
      offset += head % shape[d] * step(d);
      head /= shape[d];
    }
    return data_ + offset * element_size(x_.dtype());
  }
  Matrix from(std::int64_t head, std::int64_t row) const {
    return {at(x_.shape(), head, row), form_};
  }
  float* floats(std::int64_t head, std::int64_t row) const {
    return reinterpret_cast<float*>(from(head, row).data);
  }
  std::int64_t step(int dim) const { return x_.shape()[dim] > 1 ? x_.strides()[dim] : 0; }

 private:
  const DenseTensor& x_;
  std::byte* data_;
  BlasForm form_;
};

Matrix flipped(Matrix x) { return {x.data, {!x.form.transposed, x.form.leading}}; }

class TiledAttention {
 public:
  explicit TiledAttention(const AttentionBlock& block) : block_(block) {}

  void run() {
    const std::int64_t heads = block_.largest.numel() / queries_;
    const std::int64_t tiles = ceil_div(queries_, kTileQueries);
    // The gradients of a key head have one writer.
    const std::int64_t tasks = block_.is_backward() ? heads / group_ : heads * tiles;
    const double work = static_cast<double>(block_.query.numel()) * static_cast<double>(keys_);
    const auto threads = static_cast<int>(std::min<std::int64_t>(
        threads_for(static_cast<std::int64_t>(std::min(work, 1e18))), tasks));
    const std::int64_t floats = std::min(queries_, kTileQueries) * pitch_;
    const DenseTensor scratch = empty({threads, 2, floats}, DType::float32);
    auto* const room = scratch.data<float>();
    for_each_task(tasks, threads, interruption_, [&](std::int64_t task, int thread) {
      float* const scores = room + floats * 2 * thread;
      if (!block_.is_backward()) {
        // Late queries see more keys, so early and late tiles take turns.
        const std::int64_t turn = task % tiles;
        const std::int64_t tile = turn % 2 == 0 ? turn / 2 : tiles - 1 - turn / 2;
        return run_queries(task / tiles, tile * kTileQueries, scores, nullptr);
      }
      for (std::int64_t i = 0; i < group_ * tiles && !interruption_.has_come(); ++i) {
        run_queries(task * group_ + i / tiles, i % tiles * kTileQueries, scores, scores + floats);
      }
    });
  }

 private:
  struct Tile {
    std::int64_t head;
    std::int64_t query;
    std::int64_t rows;
    std::int64_t key;
    std::int64_t columns;
  };

  Matrix matrix_of(float* scores) const {
    return {reinterpret_cast<std::byte*>(scores), {false, pitch_}};
  }
  void multiply(const Product& product) const { blas_.multiply(DType::float32, product); }

  void run_queries(std::int64_t head, std::int64_t query, float* scores, float* dscores) {
    const std::int64_t rows = std::min(kTileQueries, queries_ - query);
    const std::int64_t seen = std::min(keys_, query + rows + block_.diagonal);
    for (std::int64_t key = 0; key < seen && !interruption_.is_due(); key += kTileKeys) {
      const Tile tile{head, query, rows, key, std::min(kTileKeys, seen - key)};
      multiply({matrix_of(scores), query_.from(head, query), flipped(key_.from(head / group_, key)),
                rows, tile.columns, width_, false, block_.scale});
      if (block_.mask.has_storage()) apply_mask(tile, scores);
      dscores == nullptr ? forward(tile, scores) : backward(tile, scores, dscores);
    }
  }

  void apply_mask(const Tile& tile, float* scores) const {
    const DType dtype = block_.mask.dtype();
    const std::int64_t step = mask_.step(block_.mask.ndim() - 1) * element_size(dtype);
    for (std::int64_t i = 0; i < tile.rows; ++i, scores += pitch_) {
      const std::byte* const mask =
          mask_.at(block_.query.shape(), tile.head, tile.query + i) + tile.key * step;
      const auto apply = [&, columns = tile.columns](std::int64_t bytes, const auto& masked) {
        for (std::int64_t j = 0; j < columns; ++j) scores[j] = masked(scores[j], mask + j * bytes);
      };
      const auto keep = [](float x, const std::byte* at) {
        return *at != std::byte{} ? x : kHidden;
      };
      const auto add = [](float x, const std::byte* at) { return x + load<float>(at); };
      // With a constant step, the compiler uses vectors.
      if (dtype == DType::bool_) {
        step == 1 ? apply(1, keep) : apply(step, keep);
      } else {
        step == sizeof(float) ? apply(sizeof(float), add) : apply(step, add);
      }
    }
  }

  /// Hides the later keys from row i. Returns how many scores the loops must take; the rest are 0.
  std::int64_t hide_later_keys(const Tile& tile, std::int64_t i, float* scores) const {
    const std::int64_t seen =
        std::clamp<std::int64_t>(tile.query + i + block_.diagonal + 1 - tile.key, 0, tile.columns);
    const std::int64_t padded = ceil_div(seen, kScoreLanes) * kScoreLanes;
    std::fill(scores + seen, scores + padded, kHidden);
    std::fill(scores + padded, scores + std::max(padded, tile.columns), 0.F);
    return padded;
  }

  void forward(const Tile& tile, float* scores) const {
    float* const largest = largest_.floats(tile.head, tile.query);
    float* const total = total_.floats(tile.head, tile.query);
    float* const out = out_.floats(tile.head, tile.query);
    for (std::int64_t i = 0; i < tile.rows; ++i) {
      float* const row = scores + i * pitch_;
      const float before = largest[i];
      const float added = loops_.weights(row, hide_later_keys(tile, i, row), largest[i]);
      if (largest[i] != before && total[i] != 0) {
        const float factor = std::exp(before - largest[i]);
        total[i] *= factor;
        for (float& sum : std::span(out + i * value_width_, value_width_)) sum *= factor;
      }
      total[i] += added;
    }
    multiply({out_.from(tile.head, tile.query), matrix_of(scores),
              value_.from(tile.head / group_, tile.key), tile.rows, value_width_, tile.columns,
              true});
  }

  void backward(const Tile& tile, float* scores, float* dscores) const {
    const auto [head, query, rows, key, columns] = tile;
    const std::int64_t key_head = head / group_;
    const Matrix dout = dout_.from(head, query);
    multiply({matrix_of(dscores), dout, flipped(value_.from(key_head, key)), rows, columns,
              value_width_, false});
    const float* const largest = largest_.floats(head, query);
    const float* const total = total_.floats(head, query);
    const float* const delta = delta_.floats(head, query);
    for (std::int64_t i = 0; i < rows; ++i) {
      float* const row = scores + i * pitch_;
      float* const drow = dscores + i * pitch_;
      const std::int64_t count = hide_later_keys(tile, i, row);
      std::fill(drow + std::min(count, columns), drow + std::max(count, columns), 0.F);
      loops_.gradients(row, drow, count, largest[i], total[i], delta[i]);
    }
    multiply({dvalue_.from(key_head, key), flipped(matrix_of(scores)), dout, columns, value_width_,
              rows, true});
    multiply({dquery_.from(head, query), matrix_of(dscores), key_.from(key_head, key), rows, width_,
              columns, true, block_.scale});
    multiply({dkey_.from(key_head, key), flipped(matrix_of(dscores)), query_.from(head, query),
              columns, width_, rows, true, block_.scale});
  }

  const AttentionBlock& block_;
  std::int64_t queries_ = block_.query.size(-2);
  std::int64_t keys_ = block_.key.size(-2);
  std::int64_t width_ = block_.key.size(-1);
  std::int64_t value_width_ = block_.value.size(-1);
  std::int64_t group_ = block_.query.size(-3) / block_.key.size(-3);
  /// Rows a power of two apart would share few cache sets.
  std::int64_t pitch_ = (ceil_div(std::min(keys_, kTileKeys), kScoreLanes) | 1) * kScoreLanes;
  HeadMatrices query_{block_.query};
  HeadMatrices key_{block_.key};
  HeadMatrices value_{block_.value};
  HeadMatrices mask_{block_.mask};
  HeadMatrices out_{block_.out};
  HeadMatrices largest_{block_.largest};
  HeadMatrices total_{block_.total};
  HeadMatrices dout_{block_.dout};
  HeadMatrices delta_{block_.delta};
  HeadMatrices dquery_{block_.dquery};
  HeadMatrices dkey_{block_.dkey};
  HeadMatrices dvalue_{block_.dvalue};
  const ScoreLoops& loops_ = vector_loops().scores;
  SerialBlas blas_;
  Interruption interruption_;
};

}  // namespace

void attend(const AttentionBlock& block) { TiledAttention(block).run(); }

}  // namespace stridemesh::detail::cpu
