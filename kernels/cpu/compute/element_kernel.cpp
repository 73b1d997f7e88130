#include <algorithm>
#include <array>
#include <bit>
#include <functional>
#include <utility>

#include <boost/container/static_vector.hpp>

#include <stridemesh/kernels/cpu/compute/kernels.h>
#include <stridemesh/kernels/cpu/compute/loops.h>
#include <stridemesh/kernels/cpu/compute/tasks.h>
#include <stridemesh/kernels/cpu/elementwise.h>
#include <stridemesh/kernels/cpu/tiling.h>
#include <stridemesh/kernels/math_op.h>

namespace stridemesh::detail::cpu {
namespace {

/// A row function on the operands that are tensors. Numbers are repeated to rows, and narrow floats
/// go through float32, a batch at a time, so that one loop serves all these cases.
class ElementRows {
 public:
  /// `row` computes in `wide`.
  ElementRows(RowFunction row, DType wide, Tensors tensors, Attributes numbers)
      : operands_(static_cast<int>(tensors.size())), row_(row) {
    const DType dtype = tensors.back().dtype();
    if (wide != dtype) {
      widen_ = simd().widen(dtype);
      narrow_ = simd().narrow(dtype);
    }
    for (int k = 0; k < operands_; ++k) {
      const DenseTensor& x = tensors[k];
      const bool is_narrow = x.dtype() == dtype && wide != dtype;
      sizes_[k] = element_size(x.dtype());
      sources_[k] = !x.has_storage() ? Source::number : is_narrow ? Source::narrow : Source::direct;
      is_direct_ = is_direct_ && sources_[k] == Source::direct;
      if (x.has_storage()) continue;
      repeat(k, numbers.front(), is_narrow ? wide : x.dtype(), tensors[0].numel());
      numbers = numbers.subspan(1);
    }
  }

  void operator()(const Pointers& rows, std::int64_t count) const {
    if (is_direct_) return row_(rows, count);
    alignas(kCacheLine) std::array<std::array<std::byte, kBatch * sizeof(float)>, kMaxOperands>
        wide;
    for (std::int64_t i = 0; i < count; i += kBatch) {
      const std::int64_t n = std::min(kBatch, count - i);
      Pointers at{};
      for (int k = 0, next = 0; k < operands_; ++k) {
        at[k] =
            sources_[k] == Source::number ? numbers_[k - 1].data() : rows[next++] + i * sizes_[k];
        if (sources_[k] != Source::narrow) continue;
        if (k > 0) widen_({wide[k].data(), at[k]}, n);
        at[k] = wide[k].data();
      }
      row_(at, n);
      if (sources_[0] == Source::narrow) narrow_({rows[0] + i * sizes_[0], at[0]}, n);
    }
  }

 private:
  enum class Source : std::uint8_t { direct, narrow, number };
  static constexpr std::int64_t kBatch = 512;
  using Batch = std::array<std::byte, kBatch * element_size(DType::complex128)>;

  void repeat(int operand, const Scalar& number, DType dtype, std::int64_t count) {
    const Scalar value = number.dtype() == dtype ? number : number.to(dtype);
    const Moves& moves = simd().moves[std::countr_zero<std::uint64_t>(element_size(dtype))];
    moves.repeat(numbers_[operand - 1].data(), value.data(), std::min(count, kBatch));
  }

  int operands_;
  bool is_direct_ = true;
  RowFunction row_;
  RowFunction widen_ = nullptr;
  RowFunction narrow_ = nullptr;
  std::array<Source, kMaxOperands> sources_{};
  std::array<std::int64_t, kMaxOperands> sizes_{};
  /// Only read after the constructor, but Pointers are not const.
  alignas(kCacheLine) mutable std::array<Batch, kMaxOperands - 1> numbers_;
};

/// Whether all tensors are contiguous. One pass is quicker than asking each.
bool are_contiguous(Tensors tensors) {
  const Dims& shape = tensors[0].shape();
  std::int64_t stride = 1;
  for (int d = shape.ndim() - 1; d >= 0; --d) {
    for (const DenseTensor& x : tensors) {
      if (shape[d] > 1 && x.has_storage() && x.strides()[d] != stride) return false;
    }
    stride *= shape[d];
  }
  return true;
}

/// Whether the work is too small for threads, and for writes that bypass the cache.
bool needs_no_tiles(std::int64_t bytes) {
  const Thresholds& limits = thresholds();
  return bytes <= limits.tile || (bytes < limits.stream && threads_for(bytes) == 1);
}

/// For contiguous tensors of one dtype.
void map_in_parts(const ElementRows& rows, Tensors tensors) {
  constexpr std::int64_t kPart = 16 << 10;
  const std::int64_t count = tensors[0].numel();
  const std::int64_t size = element_size(tensors[0].dtype());
  Pointers data{};
  std::ranges::transform(tensors, data.begin(), &DenseTensor::raw_data);
  for_each_task(ceil_div(count, kPart), threads_for(count * size), [&](std::int64_t part, int) {
    Pointers at = data;
    for (std::size_t k = 0; k < tensors.size(); ++k) at[k] += part * kPart * size;
    rows(at, std::min(kPart, count - part * kPart));
  });
}

/// The arithmetic of a slow row hides the wait for memory, so to stream it would only add a copy.
void run_rows(RowFunction row, DType wide, Tensors tensors, Attributes attributes,
              bool is_slow = false) {
  const ElementRows rows(row, wide, tensors, attributes);
  const std::int64_t count = tensors[0].numel();
  if (are_contiguous(tensors) && needs_no_tiles(count * element_size(tensors.back().dtype()))) {
    Pointers at{};
    std::size_t next = 0;
    for (const DenseTensor& x : tensors) {
      if (x.has_storage()) at[next++] = x.raw_data();
    }
    return rows(at, count);
  }
  if (is_slow && attributes.empty() && are_contiguous(tensors)) return map_in_parts(rows, tensors);
  if (attributes.empty()) return map_rows(plan_loops(tensors), std::cref(rows));
  boost::container::static_vector<DenseTensor, kMaxOperands> stored;
  for (const DenseTensor& x : tensors) {
    if (x.has_storage()) stored.push_back(x);
  }
  map_rows(plan_loops({stored.data(), stored.size()}), std::cref(rows));
}

template <MathOp kOp, class T>
[[gnu::flatten]] void math_row(const Pointers& rows, std::int64_t count) {
  const Pointers at = rows;
  for (std::size_t byte = 0; byte < count * sizeof(T); byte += sizeof(T)) {
    const T other = kOp >= MathOp::atan2 ? load<T>(at[2] + byte) : 0;
    store(at[0] + byte, math_value(kOp, load<T>(at[1] + byte), other));
  }
}

template <class T, std::size_t... kOps>
RowFunction find_math_row(MathOp op, std::index_sequence<kOps...> /*ops*/) {
  static constexpr std::array kRows{math_row<static_cast<MathOp>(kOps), T>...};
  return kRows[static_cast<std::size_t>(op)];
}

}  // namespace

void elementwise_kernel(ElementOp op, Tensors tensors, Attributes attributes) {
  const DType dtype = tensors.back().dtype();
  const DType wide = op == ElementOp::where ? dtype : accumulator_of(dtype);
  if (op == ElementOp::pow && is_floating_point(wide) && !tensors[2].has_storage()) {
    if (const RowFunction row = vector_loops().power(attributes.back().to<double>(), wide)) {
      return run_rows(row, wide, tensors.first(2), attributes.first(attributes.size() - 1));
    }
  }
  run_rows(vector_loops().row(op, wide), wide, tensors, attributes,
           op == ElementOp::gelu || op == ElementOp::gelu_grad);
}

}  // namespace stridemesh::detail::cpu

void stridemesh::detail::math_on_cpu(MathOp op, std::span<const DenseTensor> tensors,
                                     std::span<const Scalar> numbers) {
  constexpr auto kOps = std::make_index_sequence<kMathOpCount>();
  const DType wide = accumulator_of(tensors[0].dtype());
  cpu::run_rows(wide == DType::float32 ? cpu::find_math_row<float>(op, kOps)
                                       : cpu::find_math_row<double>(op, kOps),
                wide, tensors, numbers);
}
