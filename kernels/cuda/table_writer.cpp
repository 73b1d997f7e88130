#include <functional>
#include <numeric>

#include <stridemesh/kernels/cuda/table_writer.h>

namespace stridemesh::detail::cuda {
namespace {

std::int64_t elements_in(const BoxOp& box) {
  return std::accumulate(box.sizes.begin(), box.sizes.end(), std::int64_t{1}, std::multiplies());
}

/// plan_loops() for any number of operands: the innermost loop comes first.
BoxOp with_sorted_loops(const BoxOp& box) {
  BoxOp::Numbers order(box.sizes.size());
  std::iota(order.begin(), order.end(), 0);
  const BoxOp::Numbers& target = box.operands[0].strides;
  std::sort(order.begin(), order.end(), [&](std::int64_t a, std::int64_t b) {
    return std::abs(target[a]) < std::abs(target[b]);
  });
  BoxOp sorted{box.to, box.from, box.op};
  for (const BoxOp::Operand& operand : box.operands) sorted.operands.push_back({operand.data});
  for (const std::int64_t d : order) {
    if (box.sizes[d] == 1) continue;
    const std::int64_t sign = target[d] < 0 ? -1 : 1;
    bool continues = !sorted.sizes.empty();
    for (std::size_t k = 0; k < box.operands.size(); ++k) {
      BoxOp::Operand& operand = sorted.operands[k];
      const std::int64_t stride = box.operands[k].strides[d];
      if (sign < 0) operand.data += (box.sizes[d] - 1) * stride;
      continues = continues && sign * stride == operand.strides.back() * sorted.sizes.back();
      operand.strides.push_back(sign * stride);
    }
    if (!continues) {
      sorted.sizes.push_back(box.sizes[d]);
      continue;
    }
    sorted.sizes.back() *= box.sizes[d];
    for (BoxOp::Operand& operand : sorted.operands) operand.strides.pop_back();
  }
  if (!sorted.sizes.empty()) return sorted;
  sorted.sizes.push_back(1);
  for (BoxOp::Operand& operand : sorted.operands) operand.strides.push_back(element_size(box.from));
  sorted.operands[0].strides[0] = element_size(box.to);
  return sorted;
}

LoopPlan plan_of_copy(const BoxOp& box) {
  const BoxOp::Operand& to = box.operands[0];
  const BoxOp::Operand& from = box.operands[1];
  LoopPlan plan{2, {to.data, from.data}, {element_size(box.to), element_size(box.from)}, {}};
  for (std::size_t d = 0; d < box.sizes.size(); ++d) {
    plan.loops.push_back({box.sizes[d], {to.strides[d], from.strides[d]}});
  }
  return plan;
}

void take_loops(BoxOp& box, const LoopPlan& plan) {
  box.sizes.clear();
  for (const Loop& loop : plan.loops) box.sizes.push_back(loop.size);
  for (int k = 0; k < 2; ++k) {
    box.operands[k] = {plan.data[k]};
    for (const Loop& loop : plan.loops) box.operands[k].strides.push_back(loop.strides[k]);
  }
}

bool has_float_lanes(DType dtype) {
  return dtype == DType::float32 || dtype == DType::float16 || dtype == DType::bfloat16;
}

}  // namespace

template <class T>
std::int64_t TableWriter::append(std::span<const T> values) {
  const std::size_t start = words_.size();
  words_.resize(start + (values.size_bytes() + kWordBytes - 1) / kWordBytes);
  if (!values.empty()) memcpy(&words_[start], values.data(), values.size_bytes());
  return static_cast<std::int64_t>(start) * kWordBytes;
}

void TableWriter::add_batch(std::span<const BoxOp> ops) {
  TableKernel& kernel = batches_.emplace_back().kernel;
  entries_.clear();
  for (const BoxOp& op : ops) {
    if (elements_in(op) > 0) add(with_sorted_loops(op), ops.size() == 1);
  }
  if (entries_.empty()) return;

  while ((kernel.warps >> kernel.shift) > 8 * entries_.size()) ++kernel.shift;
  const auto entry_of = [&](std::int64_t warp) {
    const auto next = std::ranges::upper_bound(entries_, warp, {}, &BoxEntry::first_warp);
    return static_cast<std::uint32_t>(next - entries_.begin() - 1);
  };
  std::vector<TableKernel::Section> sections;
  const std::int64_t length = std::int64_t{1} << kernel.shift;
  for (std::int64_t warp = 0; warp < kernel.warps; warp += length) {
    sections.push_back({{entry_of(warp), entry_of(warp + length - 1)}});
  }
  kernel.entries = append<BoxEntry>(entries_);
  kernel.sections = append<TableKernel::Section>(sections);
  kernel.blocks = ceil_div(std::int64_t{kernel.warps}, std::int64_t{TableKernel::kWarps});
}

void TableWriter::add(BoxOp box, bool is_alone) {
  const bool is_copy = box.operands.size() == 2;
  const bool has_floats = has_float_lanes(box.from) && accumulator_of(box.to) == DType::float32;
  BoxKind kind{has_floats ? BoxMode::floats : BoxMode::elements,
               box.to,
               box.from,
               is_copy ? box.from : accumulator_of(box.from),
               box.op,
               0,
               0};
  if (!is_copy) return add_pieces(std::move(box), kind);

  const LoopPlan loops = plan_of_copy(box);
  CopyPlan plan{loops};
  if (box.to == box.from) {
    plan = plan_copy(loops);
    narrow_to_alignment(plan);
  }
  const bool is_scattered = loop_across(loops, 1) > 0 || plan.kind == CopyClass::transpose ||
                            plan.kind == CopyClass::interleave;
  // A copy that is alone needs no table, and so no upload.
  if (is_alone || (is_scattered && loops.count() * element_size(box.to) >= kSmallestTiled)) {
    return batches_.back().apart.push_back({loops, box.to, box.from});
  }
  if (box.to == box.from) {
    take_loops(box, plan);
    const bool has_rows = plan.kind == CopyClass::runs && has_long_rows(plan);
    kind.mode = has_rows ? BoxMode::rows : BoxMode::units;
    kind.unit = static_cast<std::uint8_t>(plan.element_bytes[0]);
  }
  add_pieces(std::move(box), kind);
}

void TableWriter::add_pieces(BoxOp box, BoxKind kind) {
  while (elements_in(box) > most_elements_) {
    const auto d = std::max_element(box.sizes.begin(), box.sizes.end()) - box.sizes.begin();
    const std::int64_t size = box.sizes[d];
    // A power of two, so that the rest stays aligned.
    const auto head = static_cast<std::int64_t>(std::bit_floor<std::uint64_t>(size - 1));
    box.sizes[d] = head;
    add_pieces(box, kind);
    box.sizes[d] = size - head;
    for (BoxOp::Operand& operand : box.operands) operand.data += head * operand.strides[d];
  }
  add_entry(box, kind);
}

void TableWriter::add_entry(const BoxOp& box, BoxKind kind) {
  std::int64_t row = box.sizes[0];
  std::int64_t items = kind.mode == BoxMode::floats ? ceil_div(row, kFloatLanes) : row;
  if (kind.mode == BoxMode::rows) {
    row *= kind.unit;
    items = ceil_div(row + kWordBytes - alignment_of(plan_of_copy(box), 0, 1), kWordBytes);
  }
  kind.depth = static_cast<std::uint8_t>(box.sizes.size() - 1);
  const std::int64_t record = append<BoxKind>({&kind, 1});
  for (std::size_t d = 0; d < box.sizes.size(); ++d) {
    const BoxLoop loop{Divisor(d == 0 ? items : box.sizes[d]), static_cast<std::uint32_t>(row)};
    append<BoxLoop>({&loop, 1});
  }
  for (const auto& [data, strides] : box.operands) {
    const BoxOperand first{data, strides[0]};
    append<BoxOperand>({&first, 1});
    append<std::int64_t>({strides.data() + 1, strides.size() - 1});
  }
  items *= elements_in(box) / box.sizes[0];
  std::uint32_t& warps = batches_.back().kernel.warps;
  entries_.push_back({warps, static_cast<std::uint32_t>(items),
                      static_cast<std::uint32_t>(record / kWordBytes),
                      static_cast<std::uint32_t>(box.operands.size() - 1)});
  warps += static_cast<std::uint32_t>(ceil_div(items, kItemsPerWarp));
}

}  // namespace stridemesh::detail::cuda
