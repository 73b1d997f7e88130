#include <algorithm>
#include <limits>

#include <stridemesh/dense/interrupt.h>
#include <stridemesh/kernels/compute_ops.h>
#include <stridemesh/transform/autograd/graph.h>
#include <stridemesh/transform/creation.h>
#include <stridemesh/transform/ops/attention_block.h>
#include <stridemesh/transform/ops/matmul.h>
#include <stridemesh/transform/ops/reductions.h>
#include <stridemesh/transform/prepare_data.h>

namespace stridemesh::detail {
namespace {

/// A strip of queries meets all keys at once, in few launches. It has at most this many of each.
constexpr std::int64_t kStripQueries = 256;
constexpr std::int64_t kStripScores = std::int64_t{1} << 26;

Dims with_last(Dims shape, std::int64_t size) {
  shape.back() = size;
  return shape;
}

DenseTensor wide_zeros(const AttentionBlock& block, const Dims& shape) {
  return zeros(shape, accumulator_of(block.query.dtype()), block.query.device());
}

void narrow_masks(AttentionBlock& block, int dim, std::int64_t start, std::int64_t length) {
  for (DenseTensor* x : {&block.mask, &block.dmask}) {
    if (x->has_storage() && x->size(dim) > 1) *x = narrow(*x, dim, start, length);
  }
}

void drop_unseen_keys(AttentionBlock& block) {
  const std::int64_t seen = std::max<std::int64_t>(block.query.size(-2) + block.diagonal, 0);
  if (seen < block.key.size(-2)) narrow_keys(block, block.key.ndim() - 2, 0, seen);
}

/// One strip, on any device.
class AttentionStrip {
 public:
  explicit AttentionStrip(const AttentionBlock& block)
      : block_(block),
        query_(grouped(block.query)),
        products_(ungrouped(wide_product(query_, transpose(block.key, -1, -2)))) {}

  void forward() const {
    const DenseTensor weights = room_beside(products_);
    const DenseTensor factor = empty_like(block_.largest);
    if (is_fused()) {
      cuda::attention_weights(block_, products_, weights, factor);
    } else {
      const DenseTensor largest = maximum(block_.largest, amax(make_scores(), -1, true));
      exp_out(factor, block_.largest - largest);
      exp_(sub_(weights, copy_(block_.largest, largest)));
      add_(mul_(block_.total, factor), sum(weights, -1, true));
    }
    add_(mul_(block_.out, factor), ungrouped(wide_product(grouped(weights), block_.value)));
  }

  void backward() const {
    const DenseTensor dout = grouped(block_.dout);
    const DenseTensor dweights = ungrouped(wide_product(dout, transpose(block_.value, -1, -2)));
    const DenseTensor weights = room_beside(products_);
    const DenseTensor dscores = room_beside(dweights);
    if (is_fused()) {
      cuda::attention_score_gradients(block_, products_, dweights, weights, dscores);
    } else {
      div_(exp_(sub_(make_scores(), block_.largest)), block_.total);
      mul_(sub_(dscores, block_.delta), weights);
    }
    const auto by_key = [&](const DenseTensor& x) { return transpose(grouped(x), -1, -2); };
    block_.dvalue += wide_product(by_key(weights), dout);
    block_.dkey += mul_(wide_product(by_key(dscores), query_), block_.scale);
    block_.dquery += ungrouped(mul_(wide_product(grouped(dscores), block_.key), block_.scale));
    if (!block_.dmask.has_storage()) return;
    block_.dmask +=
        summed_for("attention", AnyTensor(block_.dmask), AnyTensor(dscores)).as<DenseTensor>();
  }

 private:
  bool is_fused() const { return products_.device().type == DeviceType::cuda; }

  /// The heads that share their keys become the rows of one matrix.
  DenseTensor grouped(const DenseTensor& x) const {
    Dims shape = with_last(block_.key.shape(), x.size(-1));
    shape[x.ndim() - 2] = x.size(-3) / block_.key.size(-3) * x.size(-2);
    return reshape(x, shape);
  }
  DenseTensor ungrouped(const DenseTensor& x) const {
    return view(x, with_last(block_.query.shape(), x.size(-1)));
  }
  /// For a result in the queries' dtype, which may overwrite x.
  DenseTensor room_beside(const DenseTensor& x) const {
    return x.dtype() == query_.dtype() ? x : empty(x.shape(), query_.dtype(), x.device());
  }

  /// Turns the products into scores, in place.
  const DenseTensor& make_scores() const {
    constexpr double kHidden = -std::numeric_limits<double>::infinity();
    const DenseTensor& mask = block_.mask;
    products_ *= block_.scale;
    if (mask.has_storage()) {
      mask.dtype() == DType::bool_ ? where_out(products_, mask, products_, kHidden)
                                   : add_(products_, mask);
    }
    if (block_.diagonal + 1 < products_.size(-1)) {
      const auto positions = [&](int dim) {
        return arange(products_.size(dim), DType::int64, products_.device());
      };
      const DenseTensor last_seen = unsqueeze(positions(-2) + block_.diagonal, 1);
      where_out(products_, positions(-1) <= last_seen, products_, kHidden);
    }
    return products_;
  }

  const AttentionBlock& block_;
  DenseTensor query_;
  DenseTensor products_;
};

void attend_in_strips(const AttentionBlock& block) {
  const std::int64_t queries = block.query.size(-2);
  const std::int64_t scores_per_query = block.largest.numel() / queries * block.key.size(-2);
  const auto rows = std::clamp<std::int64_t>(kStripScores / scores_per_query, 1, kStripQueries);
  Interruption interruption;
  for (std::int64_t start = 0; start < queries && !interruption.is_due(); start += rows) {
    AttentionBlock strip = block;
    narrow_queries(strip, block.query.ndim() - 2, start, std::min(rows, queries - start));
    drop_unseen_keys(strip);
    if (strip.key.size(-2) == 0) continue;
    block.is_backward() ? AttentionStrip(strip).backward() : AttentionStrip(strip).forward();
  }
  interruption.rethrow();
}

}  // namespace

void start_forward(AttentionBlock& block) {
  block.out = wide_zeros(block, with_last(block.query.shape(), block.value.size(-1)));
  block.total = wide_zeros(block, with_last(block.query.shape(), 1));
  // It is finite, so that a hidden score less this is never NaN.
  const double lowest = block.out.dtype() == DType::float32 ? std::numeric_limits<float>::lowest()
                                                            : std::numeric_limits<double>::lowest();
  block.largest = full_like(block.total, lowest);
}

// The weight of the largest score is 1, so only a total of 0 changes.
void finish_forward(const AttentionBlock& block) { block.out /= maximum_(block.total, 1); }

void start_backward(AttentionBlock& block, std::span<const DenseTensor> saved, bool wants_dmask) {
  block.largest = contiguous(saved[1]);
  block.total = contiguous(saved[2]);
  block.dout = saved[3];
  block.delta = contiguous(sum(block.dout * saved[0], -1, true));
  block.dquery = wide_zeros(block, block.query.shape());
  if (wants_dmask) block.dmask = wide_zeros(block, block.mask.shape());
}

void start_key_gradients(AttentionBlock& block) {
  block.dkey = wide_zeros(block, block.key.shape());
  block.dvalue = wide_zeros(block, block.value.shape());
}

void narrow_queries(AttentionBlock& block, int dim, std::int64_t start, std::int64_t length) {
  for (DenseTensor* x : {&block.query, &block.out, &block.largest, &block.total, &block.dout,
                         &block.delta, &block.dquery}) {
    if (x->has_storage()) *x = narrow(*x, dim, start, length);
  }
  narrow_masks(block, dim, start, length);
  if (dim == block.query.ndim() - 2) block.diagonal += start;
}

void narrow_keys(AttentionBlock& block, int dim, std::int64_t start, std::int64_t length) {
  for (DenseTensor* x : {&block.key, &block.value, &block.dkey, &block.dvalue}) {
    if (x->has_storage()) *x = narrow(*x, dim, start, length);
  }
  if (dim != block.key.ndim() - 2) return;
  narrow_masks(block, dim + 1, start, length);
  block.diagonal -= start;
}

void attend(AttentionBlock block) {
  drop_unseen_keys(block);
  if (block.largest.numel() == 0 || block.value.numel() == 0) return;
  const DType wide = block.largest.dtype();
  const Device device = block.query.device();
  // A GPU's tensor cores take 16-bit operands.
  const DType dtype = device.type == DeviceType::cuda ? block.query.dtype() : wide;
  for (DenseTensor* x : {&block.query, &block.key, &block.value, &block.dout}) {
    if (x->has_storage()) *x = prepare_data(*x, {.contiguous = !blas_form(*x), .dtype = dtype});
  }
  if (DenseTensor& mask = block.mask; mask.has_storage() && mask.dtype() != DType::bool_) {
    for (int d = 0; d < mask.ndim(); ++d) {
      if (mask.strides()[d] == 0) mask = narrow(mask, d, 0, 1);
    }
    mask = to(mask, wide);
  }
  const bool is_fused = device.is_cpu() && wide == DType::float32 && block.key.numel() > 0 &&
                        !block.dmask.has_storage();
  is_fused ? cpu::attend(block) : attend_in_strips(block);
}

OpResults attend_dense(const AttentionCall& call) {
  AttentionBlock block{call.query.as<DenseTensor>(),
                       call.key.as<DenseTensor>(),
                       call.value.as<DenseTensor>(),
                       call.mask != nullptr ? call.mask->as<DenseTensor>() : DenseTensor(),
                       call.scale,
                       call.diagonal};
  if (call.saved.empty()) {
    start_forward(block);
    attend(block);
    finish_forward(block);
    return {AnyTensor(block.out), AnyTensor(block.largest), AnyTensor(block.total)};
  }
  start_backward(block, typed_list<DenseTensor>(call.saved), call.wants_dmask);
  start_key_gradients(block);
  attend(block);
  return {AnyTensor(block.dquery), AnyTensor(block.dkey), AnyTensor(block.dvalue),
          AnyTensor(block.dmask)};
}

}  // namespace stridemesh::detail
