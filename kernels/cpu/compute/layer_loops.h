#pragma once

// The inner loops of the fused layers.

#include <optional>

#include <stridemesh/kernels/layers.h>

namespace stridemesh::detail::cpu {

/// The most elements that the loops take in one step.
inline constexpr std::int64_t kLayerStep = 32;
/// The positions in one task of Rope.
inline constexpr std::int64_t kRopePositions = 16;

/// A part of a job, for one thread.
struct LayerTask {
  /// Rows; or elements of Swiglu, SwigluGrad, Dropout and AdamW; or for Rope, groups of
  /// kRopePositions, counted through the batches.
  std::int64_t begin, end;
  /// That of the job's FloatRows, if they all have one. The sums of NormGrad do not count.
  std::optional<DType> dtype;
  /// It has room for the floats that layers.cpp plans.
  float* scratch;
  /// The output is too large for the cache.
  bool streams;
  /// For each position of Rope, its cosines and then its sines. kLayerStep more can be read.
  const float* angles;
};

/// An AdamW job has one tensor here.
using LayerLoop = void (*)(const layers::Job& job, const LayerTask& task);

/// The best for rows of this width, or null if this CPU has none.
LayerLoop layer_loop(std::int64_t width = kLayerStep);

}  // namespace stridemesh::detail::cpu
