#pragma once

#include <vector>

#include <stridemesh/kernels/cuda/transpose.h>

namespace stridemesh::test {

/// The library's transpose kernel, with one size of tile.
struct TileCandidate {
  int element_bytes;
  detail::cuda::TileSize size;
  /// Queues it on the current stream of GPU 0.
  void (*launch)(const detail::cuda::TransposeAxes& axes);
};

std::vector<TileCandidate> tile_candidates();

}  // namespace stridemesh::test
