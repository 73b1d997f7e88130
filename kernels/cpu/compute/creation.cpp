#include <algorithm>
#include <array>

#include <stridemesh/dense/int_math.h>
#include <stridemesh/kernels/cpu/arithmetic.h>
#include <stridemesh/kernels/cpu/compute/kernels.h>
#include <stridemesh/kernels/cpu/compute/loops.h>
#include <stridemesh/kernels/cpu/compute/tasks.h>
#include <stridemesh/kernels/cpu/tiling.h>

namespace stridemesh::detail::cpu {
namespace {

/// Elements that are made at a time. Wherever they start, they fit in kRandomBlocks blocks.
constexpr std::int64_t kCreationBatch = 2 * kRandomBlocks - 16;
using CreationBuffer = std::array<std::byte, kRandomBlocks * sizeof(PhiloxWords)>;

/// Calls `make(first, count)` on batches of the output's elements.
template <class Make>
void for_each_batch(const DenseTensor& out, std::int64_t batch, const Make& make) {
  const std::int64_t count = out.numel();
  for_each_task(ceil_div(count, batch), threads_for(count * sizeof(double)),
                [&](std::int64_t task, int /*thread*/) {
                  make(task * batch, std::min(batch, count - task * batch));
                });
}

/// The dims of a contiguous output, innermost first and merged, with the steps of their numbers.
LoopPlan number_loops(const Dims& shape, Attributes steps) {
  LoopPlan plan;
  for (int d = shape.ndim() - 1; d >= 0; --d) {
    plan.loops.push_back({shape[d], {steps[d].to<std::int64_t>()}});
  }
  merge_loops(plan);
  return plan;
}

class RandomJob {
 public:
  RandomJob(RandomLaw distribution, const DenseTensor& out, Attributes attributes)
      : seed_(attributes[0].to<std::uint64_t>()),
        first_(attributes[1].to<std::uint64_t>()),
        numbers_(number_loops(out.shape(), attributes.subspan(2))),
        loops_(vector_loops().random(distribution, accumulator_of(out.dtype()))),
        size_(element_size(accumulator_of(out.dtype()))) {}

  /// Writes `count` elements from position `begin` on, as float32 or float64.
  void make(std::byte* out, std::int64_t begin, std::int64_t count) const {
    const Loop& inner = numbers_.loops[0];
    for (std::int64_t done = 0; done < count;) {
      const std::int64_t n = std::min(count - done, inner.size - (begin + done) % inner.size);
      make_run(out + done * size_, number_at(begin + done), inner.strides[0], n);
      done += n;
    }
  }

 private:
  std::uint64_t number_at(std::int64_t position) const {
    std::uint64_t number = first_;
    for (const Loop& loop : numbers_.loops) {
      number += static_cast<std::uint64_t>(position % loop.size) * loop.strides[0];
      position /= loop.size;
    }
    return number;
  }

  void make_run(std::byte* out, std::uint64_t number, std::int64_t step, std::int64_t count) const {
    if (step != 1) return loops_.elements(out, seed_, number, step, count);
    const std::int64_t per_block = sizeof(PhiloxWords) / size_;
    const auto skipped = static_cast<std::int64_t>(number % per_block);
    alignas(kCacheLine) CreationBuffer blocks;
    loops_.blocks(blocks.data(), seed_, number / per_block, ceil_div(skipped + count, per_block));
    std::memcpy(out, blocks.data() + skipped * size_, count * size_);
  }

  std::uint64_t seed_;
  std::uint64_t first_;
  LoopPlan numbers_;
  RandomLoops loops_;
  std::int64_t size_;
};

void fill_randomly(RandomLaw distribution, const DenseTensor& out, Attributes attributes) {
  const RandomJob job(distribution, out, attributes);
  const DType dtype = out.dtype();
  const std::int64_t size = element_size(dtype);
  const RowFunction narrow = accumulator_of(dtype) != dtype ? simd().narrow(dtype) : nullptr;
  const std::uint32_t mask = distribution == RandomLaw::normal ? ~0U
                             : dtype == DType::float16         ? kUniformMask<Float16>
                                                               : kUniformMask<BFloat16>;
  const std::int64_t batch = dtype == DType::float64 ? kCreationBatch : 2 * kCreationBatch;
  std::byte* const data = out.raw_data();
  for_each_batch(out, batch, [&](std::int64_t begin, std::int64_t count) {
    if (narrow == nullptr) return job.make(data + begin * size, begin, count);
    std::array<std::uint32_t, 2 * kCreationBatch> words;
    auto* const wide = reinterpret_cast<std::byte*>(words.data());
    job.make(wide, begin, count);
    for (std::int64_t i = 0; i < count; ++i) words[i] &= mask;
    narrow({data + begin * size, wide}, count);
  });
}

template <class T>
void fill_range(RangeFunction<T> range, const DenseTensor& out, Attributes attributes) {
  const T start = attributes[0].to<T>();
  const T step = attributes[1].to<T>();
  const auto first = attributes[2].to<std::int64_t>();
  const RowKernel cast = cast_rows(out.dtype(), dtype_of<T>());
  std::byte* const data = out.raw_data();
  for_each_batch(out, kCreationBatch, [&](std::int64_t begin, std::int64_t count) {
    std::array<T, kCreationBatch> values;
    range(values.data(), start, step, first + begin, count);
    cast({data + begin * element_size(out.dtype()), reinterpret_cast<std::byte*>(values.data())},
         count);
  });
}

}  // namespace

void rand_kernel(Tensors tensors, Attributes attributes) {
  fill_randomly(RandomLaw::uniform, tensors[0], attributes);
}

void randn_kernel(Tensors tensors, Attributes attributes) {
  fill_randomly(RandomLaw::normal, tensors[0], attributes);
}

void arange_kernel(Tensors tensors, Attributes attributes) {
  if (is_floating_point(attributes[0].dtype()) || is_floating_point(attributes[1].dtype())) {
    return fill_range(vector_loops().real_range, tensors[0], attributes);
  }
  fill_range(vector_loops().integer_range, tensors[0], attributes);
}

}  // namespace stridemesh::detail::cpu
