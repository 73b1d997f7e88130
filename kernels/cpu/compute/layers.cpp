// Divides a fused layer into tasks, by its shape alone.

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include <stridemesh/dense/int_math.h>
#include <stridemesh/kernels/cpu/compute/layer_loops.h>
#include <stridemesh/kernels/cpu/compute/tasks.h>
#include <stridemesh/kernels/cpu/tiling.h>

namespace stridemesh::detail {
namespace cpu {
namespace {

constexpr std::int64_t kLayerTaskElements = 32 << 10;

/// The first is an output, or else the largest input.
using LayerOperands = std::initializer_list<layers::FloatRows>;

struct LayerPlan {
  LayerPlan(layers::Extent extent, LayerOperands operands)
      : width(extent.width),
        units(extent.rows * extent.width),
        dtype(operands.begin()->dtype),
        output_bytes(units * element_size(operands.begin()->dtype)) {
    for (const layers::FloatRows& rows : operands) {
      if (rows.data != nullptr && rows.dtype != dtype) dtype.reset();
    }
  }

  std::int64_t width;
  std::int64_t units;
  std::int64_t units_per_task = kLayerTaskElements;
  std::optional<DType> dtype;
  std::int64_t output_bytes;
  std::int64_t scratch_floats = 0;
  const float* angles = nullptr;
};

std::int64_t in_steps(std::int64_t width) { return ceil_div(width, kLayerStep) * kLayerStep; }

LayerPlan by_rows(const layers::Extent& job, LayerOperands operands, int scratch_rows = 0) {
  LayerPlan plan(job, operands);
  plan.units = job.rows;
  plan.units_per_task = ceil_div(kLayerTaskElements, job.width);
  plan.scratch_floats = scratch_rows * in_steps(job.width);
  return plan;
}

/// All the layers of a model turn by the same angles, so a thread keeps its last ones.
struct RopeAngles {
  static constexpr std::size_t kMostKeptFloats = 8 << 20;

  const float* of(const layers::Rope& job) {
    const std::span wanted(job.given_frequencies ? job.given_frequencies : job.frequencies,
                           job.half);
    if (!table.empty() && start == job.start && length == job.length &&
        std::ranges::equal(wanted, frequencies)) {
      return table.data();
    }
    frequencies.clear();
    table.resize(job.length * 2 * job.half + kLayerStep);
    float* row = table.data();
    for (std::int64_t position = 0; position < job.length; ++position, row += 2 * job.half) {
      for (std::int64_t i = 0; i < job.half; ++i) {
        float angle = static_cast<float>(job.start + position) * wanted[i];
        if (std::isnan(angle)) angle = std::numeric_limits<float>::quiet_NaN();
        row[i] = std::cos(angle);
        row[job.half + i] = std::sin(angle);
      }
    }
    start = job.start;
    length = job.length;
    frequencies.assign(wanted.begin(), wanted.end());
    return table.data();
  }

  std::int64_t start = 0;
  std::int64_t length = 0;
  std::vector<float> frequencies;
  std::vector<float> table;
};

thread_local RopeAngles rope_angles;

struct LayerPlanner {
  LayerPlan operator()(const layers::Softmax& job) const {
    return by_rows(job, {job.out, job.x}, 1);
  }
  LayerPlan operator()(const layers::SoftmaxGrad& job) const {
    return by_rows(job, {job.dx, job.y, job.dout});
  }
  LayerPlan operator()(const layers::Norm& job) const {
    return by_rows(job, {job.out, job.x, job.weight, job.bias});
  }
  LayerPlan operator()(const layers::NormGrad& job) const {
    LayerPlan plan = by_rows(job, {job.dx, job.x, job.dout, job.weight}, 2);
    plan.units_per_task = job.rows_per_sum;
    return plan;
  }
  LayerPlan operator()(const layers::Loss& job) const {
    return by_rows(job, {job.logits, job.weight});
  }
  LayerPlan operator()(const layers::LossGrad& job) const {
    return by_rows(job, {job.dx, job.logits, job.weight}, 1);
  }
  LayerPlan operator()(const layers::Swiglu& job) const {
    return {job, {job.out, job.gate, job.up}};
  }
  LayerPlan operator()(const layers::SwigluGrad& job) const {
    return {job, {job.dgate, job.dup, job.gate, job.up, job.dout}};
  }
  LayerPlan operator()(const layers::Dropout& job) const { return {job, {job.out, job.x}}; }
  LayerPlan operator()(const layers::AdamW& job) const {
    const layers::AdamWTensors& own = job.tensors[0];
    return {{1, own.count},
            {{own.parameter, 0, own.parameter_dtype},
             {own.gradient, 0, own.gradient_dtype},
             {own.exp_avg, 0, own.exp_avg_dtype},
             {own.exp_avg_sq, 0, own.exp_avg_sq_dtype}}};
  }
  LayerPlan operator()(const layers::Rope& job) const {
    LayerPlan plan({job.batches * job.heads * job.length * 2, job.half},
                   {job.out.rows, job.x.rows});
    plan.units = job.batches * ceil_div(job.length, kRopePositions);
    plan.units_per_task = 1;
    plan.scratch_floats = kRopePositions * 2 * in_steps(job.half);
    plan.angles = rope_angles.of(job);
    return plan;
  }
};

void run_layer_tasks(const layers::Job& job) {
  const LayerPlan plan = std::visit(LayerPlanner(), job);
  const LayerLoop loop = layer_loop(plan.width);
  const std::int64_t tasks = ceil_div(plan.units, plan.units_per_task);
  const auto threads =
      static_cast<int>(std::min<std::int64_t>(threads_for(plan.output_bytes), tasks));
  Storage scratch;
  if (plan.scratch_floats > 0) {
    scratch = Storage::allocate(threads * plan.scratch_floats * element_size(DType::float32));
  }
  auto* const floats = reinterpret_cast<float*>(scratch ? scratch.data() : nullptr);
  const bool streams = plan.output_bytes >= thresholds().stream;
  for_each_task(tasks, threads, [&](std::int64_t task, int thread) {
    const std::int64_t begin = task * plan.units_per_task;
    loop(job, {begin, std::min(begin + plan.units_per_task, plan.units), plan.dtype,
               floats + thread * plan.scratch_floats, streams, plan.angles});
  });
  if (rope_angles.table.capacity() > RopeAngles::kMostKeptFloats) rope_angles = {};
}

}  // namespace
}  // namespace cpu

bool layers::runs_on_cpu() { return cpu::layer_loop() != nullptr; }

void layers::run_on_cpu(const Job& job) {
  const auto* step = std::get_if<AdamW>(&job);
  if (step == nullptr) return cpu::run_layer_tasks(job);
  for (const AdamWTensors& own : step->tensors) {
    cpu::run_layer_tasks(AdamW{step->factors, {&own, 1}});
  }
}

}  // namespace stridemesh::detail
