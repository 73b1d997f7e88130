#include <algorithm>
#include <bit>
#include <cstdlib>

#include <stridemesh/kernels/loop_plan.h>

namespace stridemesh::detail {
namespace {

using Loop = LoopPlan::Loop;

constexpr std::int64_t kWidestElement = 16;
constexpr std::int64_t kLongestInterleave = 4;

bool continues(const Loop& inner, const Loop& outer) {
  for (int k = 0; k < kMaxOperands; ++k) {
    if (outer.strides[k] != inner.strides[k] * inner.size) return false;
  }
  return true;
}

void widen_short_runs(CopyPlan& plan) {
  const Loop inner = plan.loops[0];
  const std::int64_t size = plan.element_bytes[0];
  const std::int64_t run = inner.size * size;
  if (plan.loops.size() > 1 && inner.strides[0] == size && inner.strides[1] == size &&
      run <= kWidestElement && std::has_single_bit(static_cast<std::uint64_t>(run))) {
    plan.element_bytes[0] = plan.element_bytes[1] = run;
    plan.loops.erase(plan.loops.begin());
  }
}

CopyClass classify(CopyPlan& plan) {
  const std::int64_t size = plan.element_bytes[0];
  auto& loops = plan.loops;
  if (loops[0].strides[0] != size) return CopyClass::general;
  if (loops[0].strides[1] == size) return CopyClass::runs;
  if (loops[0].strides[1] == -size) return CopyClass::reversed;
  const auto across = std::find_if(loops.begin() + 1, loops.end(), [&](const Loop& loop) {
    return std::abs(loop.strides[1]) == size;
  });
  if (across == loops.end() || loops[0].strides[1] == 0) return CopyClass::general;
  std::rotate(loops.begin() + 1, across, across + 1);
  return std::min(loops[0].size, loops[1].size) <= kLongestInterleave ? CopyClass::interleave
                                                                      : CopyClass::transpose;
}

}  // namespace

std::int64_t LoopPlan::count() const {
  std::int64_t total = 1;
  for (const Loop& loop : loops) total *= loop.size;
  return total;
}

void merge_loops(LoopPlan& plan) {
  std::size_t kept = 0;
  for (const Loop& loop : plan.loops) {
    if (loop.size == 1) continue;
    if (kept > 0 && continues(plan.loops[kept - 1], loop)) {
      plan.loops[kept - 1].size *= loop.size;
    } else {
      plan.loops[kept++] = loop;
    }
  }
  plan.loops.resize(kept);
  if (kept == 0) plan.loops.push_back({1, plan.element_bytes});
}

LoopPlan plan_loops(std::span<const DenseTensor> tensors) {
  LoopPlan plan;
  plan.operands = static_cast<int>(tensors.size());
  for (int k = 0; k < plan.operands; ++k) {
    plan.data.at(k) = tensors[k].raw_data();
    plan.element_bytes.at(k) = element_size(tensors[k].dtype());
  }
  const DenseTensor& out = tensors[0];
  const Dims dims = out.numel() > 0 ? dims_by_stride(DenseAccess::geometry(out)) : Dims();
  for (const std::int64_t d : dims) {
    Loop loop{out.shape()[d]};
    for (int k = 0; k < plan.operands; ++k) {
      loop.strides[k] = tensors[k].strides()[d] * plan.element_bytes[k];
      if (out.strides()[d] < 0) {
        plan.data[k] += (loop.size - 1) * loop.strides[k];
        loop.strides[k] = -loop.strides[k];
      }
    }
    plan.loops.push_back(loop);
  }
  merge_loops(plan);
  if (dims.empty()) plan.loops[0].size = out.numel();
  return plan;
}

CopyPlan plan_copy(const DenseTensor& out, const DenseTensor& in) {
  return plan_copy(plan_loops(std::array{out, in}));
}

CopyPlan plan_copy(const LoopPlan& loops) {
  CopyPlan plan{loops};
  widen_short_runs(plan);
  plan.kind = classify(plan);
  return plan;
}

}  // namespace stridemesh::detail
