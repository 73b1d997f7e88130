#pragma once

// Picks the kernel for a copy or a fill.

#include <stridemesh/kernels/cuda/elements.h>
#include <stridemesh/kernels/cuda/planes.h>
#include <stridemesh/kernels/cuda/rows.h>
#include <stridemesh/kernels/cuda/transpose.h>

namespace stridemesh::detail::cuda {

template <class T>
struct Move {
  using Value = T;
  STRIDEMESH_THREAD_CODE static T read(const std::byte* address) { return load<T>(address); }
  STRIDEMESH_THREAD_CODE static void write(std::byte* address, const T& value) {
    store(address, value);
  }
};

template <class T>
struct Constant : Move<T> {
  T value;
  STRIDEMESH_THREAD_CODE T read(const std::byte* /*address*/) const { return value; }
};

/// Calls `visitor(Unit<bytes>{})`.
template <class Visitor>
void visit_unit(std::int64_t bytes, const Visitor& visitor) {
  switch (bytes) {
    case 1:
      return visitor(Unit<1>{});
    case 2:
      return visitor(Unit<2>{});
    case 4:
      return visitor(Unit<4>{});
    case 8:
      return visitor(Unit<8>{});
    default:
      return visitor(Unit<16>{});
  }
}

/// Complex and widened elements can be aligned to less than their size. Those become a short run of
/// narrower ones.
inline void narrow_to_alignment(CopyPlan& plan) {
  const std::int64_t unit = std::min(alignment_of(plan, 0), alignment_of(plan, 1));
  const std::int64_t size = plan.element_bytes[0];
  if (unit >= size) return;
  if (plan.kind == CopyClass::runs) {
    plan.loops[0] = {plan.loops[0].size * (size / unit), {unit, unit}};
  } else {
    plan.loops.insert(plan.loops.begin(), Loop{size / unit, {unit, unit}});
  }
  plan.element_bytes = {unit, unit};
  plan.kind = CopyClass::runs;
}

template <int kBytes, class Launcher>
void launch_rearrangement(const CopyPlan& plan, Launcher& launch) {
  if (const std::optional<Planes> planes = find_planes(plan)) {
    if (planes->packed_operand == 1) return launch(PlanesKernel<kBytes, true>(*planes));
    return launch(PlanesKernel<kBytes, false>(*planes));
  }
  if (plan.kind == CopyClass::transpose || plan.kind == CopyClass::interleave) {
    const TransposeAxes axes = transpose_axes(plan);
    constexpr TileSize kTile = tile_size_for(kBytes);
    if (fills_tiles(axes, kTile)) return launch_transpose<kBytes, kTile.x, kTile.y>(axes, launch);
  }
  launch_elements(plan, Move<Unit<kBytes>>{}, launch);
}

template <class Launcher>
void launch_copy(const LoopPlan& loops, Launcher& launch) {
  CopyPlan whole = plan_copy(loops);
  narrow_to_alignment(whole);
  for_each_piece(whole, launch.max_elements, [&](const CopyPlan& plan) {
    const auto size = static_cast<int>(plan.element_bytes[0]);
    if (plan.kind == CopyClass::runs && has_long_rows(plan)) {
      launch(RowKernel(plan, ForwardSource{plan.data[1]}));
    } else if (plan.kind == CopyClass::reversed && has_long_rows(plan)) {
      launch(RowKernel(plan, BackwardSource{plan.data[1], size}));
    } else {
      visit_unit(size, [&](auto unit) { launch_rearrangement<sizeof(unit)>(plan, launch); });
    }
  });
}

template <class Launcher>
void launch_copy(const DenseTensor& out, const DenseTensor& in, Launcher& launch) {
  launch_copy(plan_loops(std::array{out, in}), launch);
}

template <class Launcher>
void launch_fill(const DenseTensor& out, const Scalar& value, Launcher& launch) {
  const std::int64_t size = element_size(out.dtype());
  std::array<std::byte, kWordBytes> pattern{};
  for (int i = 0; i < kWordBytes; ++i) pattern[i] = value.data()[i % size];

  for_each_piece(plan_loops(std::span(&out, 1)), launch.max_elements, [&](LoopPlan plan) {
    if (has_long_rows(plan)) {
      return launch(RowKernel(plan, PatternSource{std::bit_cast<Word>(pattern)}));
    }
    // A complex number that is aligned only to its parts is written one part at a time.
    const std::int64_t part = std::min<std::int64_t>(size, alignment_of(plan, 0));
    for (std::int64_t done = 0; done < size; done += part, plan.data[0] += part) {
      visit_unit(part, [&](auto unit) {
        memcpy(&unit, pattern.data() + done, sizeof(unit));
        launch(ElementKernel(plan, Constant<decltype(unit)>{{}, unit}));
      });
    }
  });
}

}  // namespace stridemesh::detail::cuda
