#include <utility>

#include <stridemesh/kernels/cuda/launcher.cuh>

#include "tile_candidates.h"

namespace stridemesh::test {
namespace {

namespace cuda = detail::cuda;

template <int kBytes, int kX, int kY>
void launch_candidate(const cuda::TransposeAxes& axes) {
  const cuda::GpuLauncher launcher("copy", 0);
  cuda::launch_transpose<kBytes, kX, kY>(axes, launcher);
}

/// The numbers stand for elements of 1 to 16 bytes, and for sides of 128 to 1024 bytes.
template <int kNumber>
void add_candidate(std::vector<TileCandidate>& candidates) {
  constexpr int kBytes = 1 << kNumber / 16;
  constexpr int kX = (128 << kNumber / 4 % 4) / kBytes;
  constexpr int kY = (128 << kNumber % 4) / kBytes;
  constexpr int kTileBytes = kX * kY * kBytes;
  if constexpr (kTileBytes >= 8 << 10 && kTileBytes <= 32 << 10 && kX <= 4 * kY && kY <= 4 * kX) {
    candidates.push_back({kBytes, {kX, kY}, launch_candidate<kBytes, kX, kY>});
  }
}

template <int... kNumbers>
std::vector<TileCandidate> candidates_among(std::integer_sequence<int, kNumbers...> /*numbers*/) {
  std::vector<TileCandidate> candidates;
  (add_candidate<kNumbers>(candidates), ...);
  return candidates;
}

}  // namespace

std::vector<TileCandidate> tile_candidates() {
  return candidates_among(std::make_integer_sequence<int, 5 * 4 * 4>());
}

}  // namespace stridemesh::test
