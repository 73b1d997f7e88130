// The CUDA kernels of the layers, in the simulator, against the CPU's, with threads and streaming
// too. They share no arithmetic. tests/python/test_torch_layers.py compares both with PyTorch.

#include <cmath>
#include <functional>
#include <vector>

#include <stridemesh/dense/views.h>
#include <stridemesh/kernels/cuda/compute/layers.h>
#include <stridemesh/transform/creation.h>

#include "emulator/simulator.h"
#include "kernels/strided.h"

namespace stridemesh::test {
namespace {

namespace layers = detail::layers;

/// Makes the operands of one job. Two with one seed make equal ones.
class LayerCase {
 public:
  explicit LayerCase(std::uint64_t seed) : random_(seed) {
    constexpr std::array kWidths{1, 7, 16, 45, 155, 256, 1100, 4200};
    extent.width = kWidths.at(random_.between(0, kWidths.size() - 1));
    extent.rows = random_.between(1, std::min<std::int64_t>(9000 / extent.width, 40));
    if (!random_.one_in(4)) dtype_ = any_float();
  }

  bool flag() { return random_.one_in(2); }

  /// Rows with gaps between them, at any alignment.
  layers::FloatRows rows(std::int64_t count, std::int64_t width, std::optional<DType> dtype = {}) {
    const std::int64_t gap = flag() ? 0 : random_.between(1, 8);
    const DType own = dtype.value_or(dtype_.value_or(any_float()));
    const DenseTensor all = to(rand({count, gap + width}, random_.bits()), own);
    const DenseTensor x = keep(narrow(all, 1, gap, width));
    return {x.raw_data(), x.strides()[0] * element_size(own), own};
  }
  layers::FloatRows rows() { return rows(extent.rows, extent.width); }
  layers::FloatRows row_or_none() { return flag() ? rows(1, extent.width) : layers::FloatRows(); }
  float* floats(std::int64_t count) { return keep(rand({count}, random_.bits())).data<float>(); }

  /// Some rows are ignored, and a shard lacks some targets.
  layers::Classes classes() {
    const bool is_shard = flag();
    const std::int64_t step = is_shard && flag() ? 2 : 1;
    std::vector<std::int64_t> targets(extent.rows);
    for (std::int64_t& target : targets) target = random_.between(-1, extent.width);
    const DenseTensor held = keep(arange(1, 1 + extent.width * step, step));
    return {extent,
            rows(),
            row_or_none(),
            keep(from_vector(targets)).data<std::int64_t>(),
            -1,
            0.75F,
            flag() ? 0.25F / static_cast<float>(extent.width) : 0,
            is_shard ? held.data<std::int64_t>() : nullptr,
            is_shard ? keep(ones({extent.rows})).data<float>() : nullptr};
  }

  layers::Extent extent{};
  std::vector<DenseTensor> tensors;
  std::vector<layers::AdamWTensors> parameters;

 private:
  DType any_float() {
    return std::array{DType::float32, DType::bfloat16, DType::float16}.at(random_.between(0, 2));
  }
  DenseTensor keep(const DenseTensor& x) { return tensors.emplace_back(x); }

  Random random_;
  std::optional<DType> dtype_;
};

layers::Job norm_grad_job(LayerCase& c) {
  const auto sums = [&] { return c.rows((c.extent.rows + 2) / 3, c.extent.width, DType::float32); };
  return layers::NormGrad{c.extent, c.flag(),        0.1F,   c.rows(), c.rows(),
                          c.rows(), c.row_or_none(), sums(), sums(),   3};
}

layers::Job loss_grad_job(LayerCase& c) {
  const layers::Classes classes = c.classes();
  const std::int64_t rows = c.extent.rows;
  return layers::LossGrad{classes, c.rows(), c.floats(rows), c.flag() ? c.floats(rows) : nullptr,
                          classes.tops != nullptr ? c.floats(rows) : nullptr};
}

layers::Job rope_job(LayerCase& c) {
  layers::Rope job{};
  job.batches = 2;
  job.heads = c.flag() ? 1 : 9;
  job.half = std::min<std::int64_t>(c.extent.width, 45);
  job.length = c.extent.rows % 20 + 1;
  const auto heads = [&] {
    layers::Heads x{c.rows(job.batches * job.heads * job.length, 2 * job.half), 0, 0};
    x.batch_stride = x.rows.stride * job.heads * job.length;
    x.head_stride = x.rows.stride * job.length;
    if (c.flag()) x.head_stride = std::exchange(x.rows.stride, x.rows.stride * job.heads);
    return x;
  };
  job.out = heads();
  job.x = heads();
  job.start = 1000;
  job.turns_back = c.flag();
  std::copy_n(c.floats(job.half), job.half, job.frequencies);
  if (c.flag()) job.given_frequencies = c.floats(job.half);
  return job;
}

layers::Job adamw_job(LayerCase& c) {
  for (std::int64_t i = 0; i < c.extent.rows; ++i) {
    const std::int64_t count = c.extent.width + i;
    const std::array own{c.rows(1, count), c.rows(1, count), c.rows(1, count), c.rows(1, count)};
    c.parameters.push_back({own[0].data, own[1].data, own[2].data, own[3].data, count, own[0].dtype,
                            own[1].dtype, own[2].dtype, own[3].dtype});
  }
  return layers::AdamW{{0.9F, 0.2F, 0.05F, 0.95F, 0.1F, 2, 0.01F}, c.parameters};
}

/// Compares whole storages, so the gaps between rows too.
void expect_close_storages(const DenseTensor& found, const DenseTensor& expected) {
  const auto all_of = [](const DenseTensor& x) {
    return to_vector<double>(
        as_strided(x, {x.storage().nbytes() / element_size(x.dtype())}, {1}, 0));
  };
  const double rounding = found.dtype() == DType::bfloat16  ? 0x1p-7
                          : found.dtype() == DType::float16 ? 0x1p-10
                                                            : 1e-5;
  const std::vector<double> got = all_of(found);
  const std::vector<double> wanted = all_of(expected);
  for (std::size_t i = 0; i < got.size(); ++i) {
    if (got[i] == wanted[i]) continue;
    ASSERT_NEAR(got[i], wanted[i], rounding * std::abs(wanted[i]) + 3e-6) << "element " << i;
  }
}

TEST(CudaLayers, AgreeWithTheCpuKernels) {
  using Case = LayerCase&;
  const std::vector<std::function<layers::Job(Case)>> jobs{
      [](Case c) {
        return layers::Softmax{c.extent, c.flag(), c.rows(), c.rows()};
      },
      [](Case c) {
        return layers::SoftmaxGrad{c.extent, false, c.rows(), c.rows(), c.rows()};
      },
      [](Case c) {
        return layers::Norm{c.extent, c.flag(),        0.1F,           c.rows(),
                            c.rows(), c.row_or_none(), c.row_or_none()};
      },
      norm_grad_job,
      [](Case c) {
        return layers::Swiglu{c.extent, c.rows(), c.rows(), c.rows()};
      },
      [](Case c) {
        return layers::SwigluGrad{c.extent, c.rows(), c.rows(), c.rows(), c.rows(), c.rows()};
      },
      [](Case c) {
        return layers::Loss{c.classes(), c.floats(c.extent.rows), c.floats(c.extent.rows)};
      },
      loss_grad_job,
      rope_job,
      [](Case c) {
        return layers::Dropout{c.extent, c.rows(), c.rows(), 7,       0.3F,
                               2,        c.flag(), 2,        {3, 14}, {5001, 20000}};
      },
      adamw_job};
  for_each_engine(Device::cpu(), [&](Random& random) {
    for (std::size_t i = 0; i < 8 * jobs.size() && layers::runs_on_cpu(); ++i) {
      const std::uint64_t seed = random.bits();
      SCOPED_TRACE(detail::concat("job ", i % jobs.size(), ", seed ", seed));
      LayerCase on_cpu(seed);
      LayerCase simulated(seed);
      layers::run_on_cpu(jobs[i % jobs.size()](on_cpu));
      const layers::Job job = jobs[i % jobs.size()](simulated);
      Simulator simulator(simulated.tensors, simulated.tensors.size());
      detail::cuda::launch_layer(job, simulator);
      EXPECT_EQ(simulator.tally.launches, std::holds_alternative<layers::NormGrad>(job) ? 2 : 1);
      for (std::size_t k = 0; k < on_cpu.tensors.size(); ++k) {
        expect_close_storages(simulated.tensors[k], on_cpu.tensors[k]);
      }
    }
  });
}

}  // namespace
}  // namespace stridemesh::test
