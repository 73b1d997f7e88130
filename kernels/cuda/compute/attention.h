#pragma once

// The steps of attention between cuBLAS's products: the scale, the masks and the softmax, or its
// gradient, in one kernel. A warp takes one query. See Note [Attention in blocks].

#include <cmath>

#include <stridemesh/kernels/attention.h>
#include <stridemesh/kernels/cuda/compute/numbers.h>

namespace stridemesh::detail::cuda {

/// A block's scores, a row for each query of each head. `Wide` is the accumulator's type.
template <class Wide>
struct ScoreRows {
  static constexpr int kLanes = 32;
  static constexpr int kRowsPerBlock = kThreads / kLanes;

  struct Row {
    std::int64_t index;
    std::int64_t seen;       ///< How many keys it sees.
    std::int64_t statistic;  ///< Its offset in `largest`, `total` and `delta`, in bytes.
    const std::byte* mask;
  };

  ScoreRows(const AttentionBlock& block, const DenseTensor& all_products)
      : products(all_products.raw_data()),
        mask(block.mask.has_storage() ? block.mask.raw_data() : nullptr),
        mask_is_bool(block.mask.dtype() == DType::bool_),
        queries(block.query.size(-2)),
        keys(block.key.size(-2)),
        diagonal(block.diagonal),
        scale(static_cast<Wide>(block.scale)) {
    const auto bytes = [](const DenseTensor& x, int dim) {
      return x.has_storage() && x.shape()[dim] > 1 ? x.strides()[dim] * element_size(x.dtype()) : 0;
    };
    const int last = block.query.ndim() - 1;
    for (int d = last - 1; d >= 0; --d) {
      rows.add({block.query.shape()[d], {bytes(block.largest, d), bytes(block.mask, d)}});
    }
    mask_step = bytes(block.mask, last);
  }

  std::int64_t blocks() const { return ceil_div(rows.count(), kRowsPerBlock); }

  /// False past the last row.
  STRIDEMESH_THREAD_CODE bool find(const Thread& thread, Row& row) const {
    const std::int64_t index = std::int64_t{thread.block} * kRowsPerBlock + thread.index / kLanes;
    if (index >= rows.count()) return false;
    const auto at = rows.at(index);
    std::int64_t head = index;
    row = {index, lesser(keys, queries.take(head) + diagonal + 1), at.of[0], mask + at.of[1]};
    return true;
  }

  template <class T>
  STRIDEMESH_THREAD_CODE std::int64_t offset(const Row& row, std::int64_t key) const {
    return (row.index * keys + key) * std::int64_t{sizeof(T)};
  }

  STRIDEMESH_THREAD_CODE Wide score(const Row& row, std::int64_t key) const {
    const Wide hidden = -INFINITY;
    if (key >= row.seen) return hidden;
    const Wide scaled = scale * load<Wide>(products + offset<Wide>(row, key));
    if (mask == nullptr) return scaled;
    const std::byte* const entry = row.mask + key * mask_step;
    if (mask_is_bool) return load<std::uint8_t>(entry) != 0 ? scaled : hidden;
    return scaled + load<Wide>(entry);
  }

  const std::byte* products;
  const std::byte* mask;
  bool mask_is_bool;
  WideDivisor queries;
  std::int64_t keys;
  std::int64_t diagonal;
  Wide scale;
  WideNest<2> rows;
  std::int64_t mask_step = 0;
};

template <class T>
struct AttentionWeightsKernel {
  using Wide = ComputeType<T>;
  using Rows = ScoreRows<Wide>;
  /// A lane's largest score, and its sum of exp(score - largest).
  using Share = Pack<Wide, 2>;
  static constexpr int kSharedBytes = kThreads * sizeof(Share);

  STRIDEMESH_THREAD_CODE void run(const Thread& thread) const {
    typename Rows::Row row;
    if (!scores.find(thread, row)) return;
    const std::int64_t lane = thread.index % Rows::kLanes;
    const Wide before = load<Wide>(largest + row.statistic);
    Wide most = before;
    for (std::int64_t key = lane; key < row.seen; key += Rows::kLanes) {
      most = std::fmax(most, scores.score(row, key));
    }
    Wide sum = lane == 0 ? load<Wide>(total + row.statistic) * std::exp(before - most) : 0;
    for (std::int64_t key = lane; key < row.seen; key += Rows::kLanes) {
      sum += std::exp(scores.score(row, key) - most);
    }
    store(thread.shared + thread.index * sizeof(Share), Share{{most, sum}});
  }

  STRIDEMESH_THREAD_CODE void finish(const Thread& thread) const {
    typename Rows::Row row;
    if (!scores.find(thread, row)) return;
    const std::int64_t lane = thread.index % Rows::kLanes;
    const std::byte* const shares = thread.shared + (thread.index - lane) * sizeof(Share);
    Wide most = load<Share>(shares).lane[0];
    for (int other = 1; other < Rows::kLanes; ++other) {
      most = std::fmax(most, load<Share>(shares + other * sizeof(Share)).lane[0]);
    }
    for (std::int64_t key = lane; key < scores.keys; key += Rows::kLanes) {
      store(weights + scores.template offset<T>(row, key),
            rounded<T>(std::exp(scores.score(row, key) - most)));
    }
    if (lane != 0) return;
    Wide sum = 0;
    for (int other = 0; other < Rows::kLanes; ++other) {
      const auto share = load<Share>(shares + other * sizeof(Share));
      sum += share.lane[1] * std::exp(share.lane[0] - most);
    }
    store(factor + row.index * sizeof(Wide), std::exp(load<Wide>(largest + row.statistic) - most));
    store(largest + row.statistic, most);
    store(total + row.statistic, sum);
  }

  Rows scores;
  std::byte* largest;
  std::byte* total;
  std::byte* weights;
  std::byte* factor;
  std::int64_t blocks = scores.blocks();
};

template <class T>
struct ScoreGradientsKernel {
  using Wide = ComputeType<T>;
  using Rows = ScoreRows<Wide>;
  static constexpr int kSharedBytes = 0;

  STRIDEMESH_THREAD_CODE void run(const Thread& thread) const {
    typename Rows::Row row;
    if (!scores.find(thread, row)) return;
    const Wide most = load<Wide>(largest + row.statistic);
    const Wide share = 1 / load<Wide>(total + row.statistic);
    const Wide mean = load<Wide>(delta + row.statistic);
    for (std::int64_t key = thread.index % Rows::kLanes; key < scores.keys; key += Rows::kLanes) {
      const Wide weight = std::exp(scores.score(row, key) - most) * share;
      const Wide dweight = load<Wide>(dweights + scores.template offset<Wide>(row, key));
      store(weights + scores.template offset<T>(row, key), rounded<T>(weight));
      store(dscores + scores.template offset<T>(row, key), rounded<T>(weight * (dweight - mean)));
    }
  }

  Rows scores;
  const std::byte* largest;
  const std::byte* total;
  const std::byte* delta;
  const std::byte* dweights;
  std::byte* weights;
  std::byte* dscores;
  std::int64_t blocks = scores.blocks();
};

}  // namespace stridemesh::detail::cuda
