// Each tile is folded to a few results, and the results of tiles are joined pairwise. Threads only
// share out the branches of that tree, so their number changes no bit.

#include <algorithm>
#include <array>
#include <vector>

#include <stridemesh/dense/int_math.h>
#include <stridemesh/kernels/cpu/arithmetic.h>
#include <stridemesh/kernels/cpu/compute/kernels.h>
#include <stridemesh/kernels/cpu/compute/loops.h>
#include <stridemesh/kernels/cpu/compute/reduce_plan.h>
#include <stridemesh/kernels/cpu/compute/tasks.h>
#include <stridemesh/kernels/cpu/copy.h>
#include <stridemesh/kernels/cpu/tiling.h>

namespace stridemesh::detail::cpu {
namespace {

using Piece = LoopPieces::Piece;

/// The results for one piece of the kept loops.
struct Results {
  alignas(kCacheLine) std::array<std::byte, kMaxResultBytes> values;
  /// For argmax and argmin: where the tile starts that has each value first.
  std::array<std::int64_t, kMaxResults> places;
};

DType carried_dtype(ReduceOp op, DType dtype) {
  if (op == ReduceOp::sum || op == ReduceOp::prod) return sum_dtype_of(dtype);
  return dtype == DType::bool_ ? DType::uint8 : accumulator_of(dtype);
}

/// Copies elements of `size` bytes over two loops, whose strides are for the output and the input.
void copy_rows(std::byte* out, const std::byte* in, std::int64_t size, const Loop& along,
               const Loop& across) {
  LoopPlan copy{2, {out, const_cast<std::byte*>(in)}, {size, size}, {along, across}};
  merge_loops(copy);
  Lookahead none;
  copy_tile(copy, none);
}

class Reduction {
 public:
  Reduction(ReduceOp op, const DenseTensor& out, const DenseTensor* indices, const DenseTensor& in)
      : carried_(carried_dtype(op, in.dtype())),
        plan_(plan_reduction(out, in, carried_)),
        folds_(vector_loops().folds(op, carried_)),
        out_(out.raw_data()),
        in_(in.raw_data()),
        out_size_(element_size(out.dtype())),
        in_size_(element_size(in.dtype())),
        bytes_(in.nbytes()) {
    if (in.dtype() != carried_) cast_in_ = cast_rows(carried_, in.dtype());
    if (out.dtype() != carried_) cast_out_ = cast_rows(out.dtype(), carried_);
    if (indices != nullptr) {
      indices_ = indices->raw_data();
      arg_ = arg_loops(op, in.dtype());
    }
  }

  void run() const {
    const int threads = threads_for(bytes_);
    const std::int64_t pieces = plan_.kept.count;
    // Few results leave threads idle, so then they start at the branches of one level of the tree.
    std::int64_t branches = 1;
    while (threads > 1 && pieces * branches < 8 * threads && 2 * branches <= plan_.reduced.count) {
      branches *= 2;
    }
    if (branches == 1) {
      return for_each_task(pieces, threads, interruption_, [&](std::int64_t task, int /*thread*/) {
        Results results;
        const Piece kept = plan_.kept[task];
        fold(kept, {0, plan_.reduced.count}, results);
        if (!interruption_.has_come()) write(kept, results);
      });
    }
    std::vector<Results> partial(pieces * branches);
    for_each_task(pieces * branches, threads, interruption_,
                  [&](std::int64_t task, int /*thread*/) {
                    Range range{0, plan_.reduced.count};
                    for (std::int64_t bit = branches / 2; bit > 0; bit /= 2)
                      range = range.half((task & bit) != 0);
                    fold(plan_.kept[task / branches], range, partial[task]);
                  });
    for (std::int64_t piece = 0; piece < pieces; ++piece) {
      const Piece kept = plan_.kept[piece];
      Results* const level = &partial[piece * branches];
      for (std::int64_t gap = 1; gap < branches; gap *= 2) {
        for (std::int64_t i = 0; i < branches; i += 2 * gap) join(level[i], level[i + gap], kept);
      }
      write(kept, level[0]);
    }
  }

 private:
  /// Pieces of the reduced loops.
  struct Range {
    std::int64_t begin;
    std::int64_t count;

    Range half(bool second) const {
      return second ? Range{begin + count / 2, count - count / 2} : Range{begin, count / 2};
    }
  };

  void fold(const Piece& kept, Range range, Results& results) const {
    if (range.count == 1) return fold_tile(kept, plan_.reduced[range.begin], results);
    fold(kept, range.half(false), results);
    if (interruption_.has_come() || (range.count >= 16 && interruption_.is_due())) return;
    Results later;
    fold(kept, range.half(true), later);
    join(results, later, kept);
  }

  void join(Results& results, Results& later, const Piece& kept) const {
    std::byte* const values = results.values.data();
    if (indices_ == nullptr)
      return folds_.combine({values, values, later.values.data()}, kept.size);
    arg_.keep_best(values, results.places.data(), later.values.data(), later.places.data(),
                   kept.size);
  }

  void fold_tile(const Piece& kept, const Piece& reduced, Results& results) const {
    const std::byte* const in = in_ + kept.in + reduced.in;
    const std::int64_t kept_stride = plan_.kept.first().strides[1];
    const std::int64_t reduced_stride = plan_.reduced.first().strides[1];
    if (plan_.along_reduced) {
      folds_.each_row(results.values.data(),
                      packed({in, kept_stride, kept.size, reduced.size}, reduced_stride));
    } else {
      folds_.each_column(results.values.data(),
                         packed({in, reduced_stride, reduced.size, kept.size}, kept_stride));
    }
    if (indices_ != nullptr) std::fill_n(results.places.begin(), kept.size, reduced.begin);
  }

  /// Rows whose elements are `step` bytes apart, made contiguous and of the carried dtype.
  Rows packed(Rows rows, std::int64_t step) const {
    if (step != in_size_ && rows.length > 1) {
      const std::int64_t stride = rows.length * in_size_;
      copy_rows(operand_buffer(1), rows.data, in_size_, {rows.length, {in_size_, step}},
                {rows.count, {stride, rows.stride}});
      rows = {operand_buffer(1), stride, rows.count, rows.length};
    }
    if (!cast_in_) return rows;
    std::byte* const wide = operand_buffer(0);
    const std::int64_t stride = rows.length * element_size(carried_);
    const std::int64_t together = rows.stride == rows.length * in_size_ ? rows.count : 1;
    for (std::int64_t r = 0; r < rows.count; r += together) {
      cast_in_({wide + r * stride, const_cast<std::byte*>(rows.data + r * rows.stride)},
               together * rows.length);
    }
    return {wide, stride, rows.count, rows.length};
  }

  void write(const Piece& kept, Results& results) const {
    if (indices_ != nullptr) return write_best(kept, results);
    std::byte* values = results.values.data();
    if (cast_out_) {
      cast_out_({operand_buffer(0), values}, kept.size);
      values = operand_buffer(0);
    }
    std::byte* const out = out_ + kept.out * out_size_;
    const std::int64_t step = plan_.kept.first().strides[0];
    if (step == 1 || kept.size == 1) {
      std::memcpy(out, values, kept.size * out_size_);
    } else {
      copy_rows(out, values, out_size_, {kept.size, {step * out_size_, out_size_}}, {});
    }
  }

  /// Looks for each best value in the one tile that is known to have it first.
  void write_best(const Piece& kept, const Results& results) const {
    const Loop& across = plan_.kept.first();
    const Loop& along = plan_.reduced.first();
    for (std::int64_t i = 0; i < kept.size; ++i) {
      const std::byte* const row = in_ + kept.in + i * across.strides[1];
      std::int64_t index = results.places[i];
      index += arg_.locate(row + index * along.strides[1], along.strides[1],
                           std::min(plan_.reduced.extent, along.size - index),
                           results.values.data() + i * element_size(carried_));
      const std::int64_t position = kept.out + i * across.strides[0];
      store(indices_ + position * sizeof(index), index);
      std::memcpy(out_ + position * out_size_, row + index * along.strides[1], out_size_);
    }
  }

  DType carried_;
  ReducePlan plan_;
  Folds folds_;
  mutable Interruption interruption_;
  ArgLoops arg_{};
  RowKernel cast_in_;
  RowKernel cast_out_;
  std::byte* out_;
  std::byte* indices_ = nullptr;
  const std::byte* in_;
  std::int64_t out_size_;
  std::int64_t in_size_;
  std::int64_t bytes_;
};

}  // namespace

void reduce_kernel(ReduceOp op, Tensors tensors, Attributes /*attributes*/) {
  const DenseTensor& out = tensors[0];
  if (tensors[1].numel() > 0) return Reduction(op, out, nullptr, tensors[1]).run();
  const Scalar value =
      op == ReduceOp::sum ? Scalar(0).to(out.dtype()) : identity_of(op, out.dtype());
  const std::int64_t size = element_size(out.dtype());
  copy_rows(out.raw_data(), value.data(), size, {out.numel(), {size, 0}}, {});
}

void arg_reduce_kernel(ReduceOp op, Tensors tensors, Attributes /*attributes*/) {
  Reduction(op, tensors[0], &tensors[1], tensors[2]).run();
}

}  // namespace stridemesh::detail::cpu
