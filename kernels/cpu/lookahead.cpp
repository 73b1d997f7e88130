#include <stridemesh/kernels/cpu/lookahead.h>
#include <stridemesh/kernels/cpu/tile_shape.h>

namespace stridemesh::detail::cpu {
namespace {

/// Whether every run, of every tile, is made of whole lines.
bool has_whole_lines(const LoopPlan& tile, int operand, const Footprint& footprint) {
  auto bits = reinterpret_cast<std::intptr_t>(tile.data[operand] + footprint.begin);
  for (const std::size_t d : footprint.outer) bits |= tile.loops[d].strides[operand];
  return (bits | footprint.run_bytes) % kCacheLine == 0;
}

void append_lines(LineList& lines, const LoopPlan& tile, int operand, bool ends_only) {
  const Footprint footprint = footprint_of(tile, operand);
  const bool whole = has_whole_lines(tile, operand, footprint);
  if (whole && ends_only) return;

  const std::size_t first = lines.size();
  const auto append = [&](std::uintptr_t offset) {
    lines.push_back(offset - offset % kMaxOperands + operand);
  };
  const std::int64_t end = ends_only ? 1 : footprint.run_bytes;
  for (std::int64_t at = 0; at < end; at += kCacheLine) append(footprint.begin + at);
  if (!whole && footprint.run_bytes > tile.element_bytes[operand]) {
    append(footprint.begin + footprint.run_bytes - 1);
  }
  for (const std::size_t d : footprint.outer) {
    const std::size_t last = lines.size();
    for (std::int64_t i = 1; i < tile.loops[d].size; ++i) {
      const std::int64_t shift = i * tile.loops[d].strides[operand];
      for (std::size_t j = first; j < last; ++j) append(lines[j] + shift);
    }
  }
}

}  // namespace

void Lookahead::keep_pace(std::int64_t bytes) {
  owed_ += bytes * rate_;
  const std::int64_t left = end_ - line_;
  fetch(owed_ >> kFractionBits < left ? owed_ >> kFractionBits : left);
  owed_ &= (1 << kFractionBits) - 1;
  if (behind_ != nullptr) behind_->advance(bytes);
}

void Lookahead::fetch(std::int64_t count) {
  for (const std::uintptr_t entry : std::span(line_, static_cast<std::size_t>(count))) {
    // An integer, because past a short last tile the address may lie outside the tensor.
    const auto address = reinterpret_cast<std::uintptr_t>(next_[entry % kMaxOperands]) + entry;
    __builtin_prefetch(reinterpret_cast<void*>(address));  // NOLINT(performance-no-int-to-ptr)
  }
  line_ += count;
}

LineList lines_of(const LoopPlan& tile, bool streamed) {
  LineList lines;
  for (int k = 1; k < tile.operands; ++k) append_lines(lines, tile, k, false);
  append_lines(lines, tile, 0, streamed);
  return lines;
}

}  // namespace stridemesh::detail::cpu
