// Checks and times every size of tile for the transposes, and prints the best. See docs/gpu.md.

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <random>

#include <stridemesh/dense/cuda/runtime.h>
#include <stridemesh/dense/device_backend.h>
#include <stridemesh/dense/views.h>
#include <stridemesh/kernels/registry.h>
#include <stridemesh/transform/copy.h>

#include "tile_candidates.h"

namespace stridemesh::test {
namespace {

namespace cuda = detail::cuda;

/// A smaller gain over the present tile may be noise.
constexpr double kLeastGain = 1.02;

struct Effort {
  std::int64_t bytes;  ///< Of a tensor, roughly.
  int samples;
  int calls;  ///< In a sample.
};

/// A dense tensor of this shape is read in this order of dims.
struct ShapeClass {
  const char* name;
  Dims shape;
  Dims order;
};

std::vector<ShapeClass> shape_classes(std::int64_t elements) {
  const auto root = static_cast<std::int64_t>(std::sqrt(elements));
  const auto side = static_cast<std::int64_t>(std::bit_floor<std::uint64_t>(root));
  const auto times = [&](std::int64_t each) { return std::max<std::int64_t>(elements / each, 1); };
  return {{"square", {side, elements / side}, {1, 0}},
          {"odd", {(root - 4) | 1, (root + 4) | 1}, {1, 0}},
          {"to NHWC", {times(96L * 784), 96, 784}, {0, 2, 1}},
          {"to NCHW", {times(96L * 784), 784, 96}, {0, 2, 1}},
          {"batches", {times(80L * 48), 80, 48}, {0, 2, 1}},
          {"5 dims", {24, 10, times(24L * 10 * 10 * 24), 10, 24}, {4, 3, 2, 1, 0}},
          {"in cache", {side / 8, elements / side / 4}, {1, 0}}};
}

DenseTensor random_words(std::int64_t bytes) {
  DenseTensor words = empty({bytes / 8}, DType::uint64);
  std::generate_n(words.data<std::uint64_t>(), words.numel(), std::mt19937_64(1));
  return words;
}

/// The start of `memory`, as a dense tensor.
DenseTensor laid_over(const DenseTensor& memory, DType dtype, const Dims& shape) {
  return {memory.storage(), dtype, shape, detail::Geometry::dense(shape).strides};
}

std::uint64_t checksum_of(const DenseTensor& x) {
  const DenseTensor sum = empty({}, DType::uint64, x.device());
  find_kernel("checksum", x.device().type, x.dtype()).function(std::array{x, sum}, {});
  return item(sum).to<std::uint64_t>();
}

class Sweep {
 public:
  explicit Sweep(const Effort& effort)
      : effort_(effort),
        // The smallest shapes of some classes are larger than a quick run asks for.
        host_(random_words(effort.bytes + (2 << 20))),
        input_(to(host_, Device::cuda(0))),
        output_(empty(host_.shape(), host_.dtype(), input_.device())) {}

  /// Prints the table for one size of element, and returns the tile to use.
  cuda::TileSize tune(DType dtype) const {
    const auto bytes = static_cast<int>(element_size(dtype));
    std::vector<TileCandidate> candidates = tile_candidates();
    std::erase_if(candidates, [&](const TileCandidate& c) { return c.element_bytes != bytes; });
    std::vector<std::vector<double>> scores;
    std::printf("\n%2d-byte  ", bytes);
    for (const ShapeClass& shapes : shape_classes(effort_.bytes / bytes)) {
      std::printf("%9s", shapes.name);
      scores.push_back(scores_of(candidates, dtype, shapes));
    }
    std::printf("%9s\n", "mean");

    const cuda::TileSize present = cuda::tile_size_for(bytes);
    cuda::TileSize best = present;
    double highest = 0;
    for (std::size_t i = 0; i < candidates.size(); ++i) {
      const cuda::TileSize size = candidates[i].size;
      std::printf("%3d x %-3d", size.x, size.y);
      double mean = 1;
      for (const std::vector<double>& column : scores) {
        std::printf("%9.2f", column[i]);
        mean *= std::pow(column[i], 1 / static_cast<double>(scores.size()));
      }
      const bool is_present = size.x == present.x && size.y == present.y;
      std::printf("%9.2f%s\n", mean, is_present ? "  in use" : "");
      if (is_present) mean *= kLeastGain;
      if (mean > highest) std::tie(highest, best) = std::pair{mean, size};
    }
    std::fflush(stdout);
    return best;
  }

 private:
  /// Throws if a candidate's result is not the CPU's.
  std::vector<double> scores_of(const std::vector<TileCandidate>& candidates, DType dtype,
                                const ShapeClass& shapes) const {
    const auto viewed = [&](const DenseTensor& memory) {
      return permute(laid_over(memory, dtype, shapes.shape), shapes.order);
    };
    const DenseTensor in = viewed(input_);
    const DenseTensor out = laid_over(output_, dtype, in.shape());
    const std::uint64_t expected = checksum_of(contiguous(viewed(host_)));
    const cuda::TransposeAxes axes = cuda::transpose_axes(detail::plan_copy(out, in));
    const auto copy = [&] {
      cuda::check("copy", cudaMemcpyAsync(out.raw_data(), input_.raw_data(), out.nbytes(),
                                          cudaMemcpyDeviceToDevice, cuda::current_stream(0)));
    };
    std::vector<double> scores;
    for (const TileCandidate& candidate : candidates) {
      // This also replaces the last candidate's result.
      const double baseline = seconds_for(copy);
      scores.push_back(baseline / seconds_for([&] { candidate.launch(axes); }));
      if (checksum_of(out) != expected) {
        detail::fail<DeviceError>("tile_sweep", "tiles of ", candidate.size.x, " x ",
                                  candidate.size.y, " give a wrong result for ", dtype,
                                  " of shape ", shapes.shape);
      }
    }
    return scores;
  }

  /// The median, which leaves out the first launch's loading of the kernel.
  template <class Work>
  double seconds_for(const Work& work) const {
    std::vector<double> samples(effort_.samples);
    for (double& sample : samples) {
      synchronize(input_.device());
      const auto start = std::chrono::steady_clock::now();
      for (int call = 0; call < effort_.calls; ++call) work();
      synchronize(input_.device());
      sample = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    }
    std::sort(samples.begin(), samples.end());
    return samples[samples.size() / 2];
  }

  Effort effort_;
  DenseTensor host_;
  DenseTensor input_;
  DenseTensor output_;
};

void run_sweep(bool is_quick) {
  const Sweep sweep(is_quick ? Effort{128 << 10, 1, 1} : Effort{256 << 20, 5, 20});
  std::puts("Each score is a device-to-device copy's time over the transpose's.");
  std::puts("A tile is x elements of an output row by y elements of an input row.");
  std::vector<std::string> best;
  for (const DType dtype :
       {DType::uint8, DType::uint16, DType::uint32, DType::uint64, DType::complex128}) {
    const cuda::TileSize size = sweep.tune(dtype);
    best.push_back(detail::concat("{", size.x, ", ", size.y, "}"));
  }
  std::puts("\nEvery tile gave the right result.");
  std::puts(is_quick ? "The scores of a quick run mean nothing, so do not adopt this line:"
                     : "To adopt the best, put this line in kernels/cuda/transpose.h:");
  std::printf("inline constexpr TileSize kTileSizes[] = {%s};\n", detail::join(best).c_str());
}

}  // namespace
}  // namespace stridemesh::test

int main(int argc, char** argv) try {
  const bool is_quick = argc == 2 && argv[1] == std::string_view("--quick");
  if (argc > 1 && !is_quick) {
    std::fputs("usage: tile_sweep [--quick]\n", stderr);
    return 2;
  }
  stridemesh::test::run_sweep(is_quick);
} catch (const std::exception& error) {
  std::fprintf(stderr, "\n%s\n", error.what());
  return 1;
}
