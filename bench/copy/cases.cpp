#include "cases.h"

#include <algorithm>
#include <cmath>
#include <random>

#include <stridemesh/dense/views.h>

namespace stridemesh::bench {
namespace {

DenseTensor base(const Dims& shape, DType dtype) {
  return {Storage(), dtype, shape, detail::Geometry::dense(shape).strides};
}

std::vector<Case> named_cases(bool gpu) {
  using enum DType;
  std::vector<Case> cases;
  const auto add = [&](const char* name, const DenseTensor& x, double cpu_peer, double gpu_peer) {
    cases.push_back({name, Group::read, x, false, gpu ? gpu_peer : cpu_peer});
  };
  // On the CPU each base has between 96 and 128 MiB, and the windows make 128 MiB.
  const auto of = [&](DType dtype, const Dims& on_cpu, const Dims& on_gpu) {
    return base(gpu ? on_gpu : on_cpu, dtype);
  };
  const DType image = gpu ? bfloat16 : float32;
  const DenseTensor matrix = of(float32, {2048, 16384}, {16384, 16384});

  add("transpose_f32", transpose(of(float32, {8192, 4096}, {16384, 8192})), 0.41, 0.96);
  add("transpose_bf16", transpose(of(bfloat16, {8192, 8192}, {16384, 16384})), 0.19, 0.82);
  add("transpose_u8", transpose(of(uint8, {8192, 16384}, {16384, 32768})), 0.07, 0.71);
  add("odd_sizes", transpose(of(float32, {5791, 5783}, {11587, 11579})), 0, 0.64);
  add("nchw_to_nhwc", permute(of(image, {40, 256, 56, 56}, {256, 256, 56, 56}), {0, 2, 3, 1}), 0.54,
      1.00);
  add("nhwc_to_nchw", permute(of(image, {40, 56, 56, 256}, {256, 56, 56, 256}), {0, 3, 1, 2}), 0.27,
      0.99);
  add("image_planes", permute(of(uint8, {5, 2160, 3840, 3}, {16, 2160, 3840, 3}), {0, 3, 1, 2}),
      0.34, 0.39);
  add("attention_heads",
      permute(of(bfloat16, {2, 8192, 32, 128}, {8, 8192, 32, 128}), {0, 2, 1, 3}), 0.98, 0.99);
  add("qkv_slice", slice(of(bfloat16, {5456, 12288}, {65536, 12288}), 1, {4096, 8192}), 0, 1.00);
  add("unaligned_slice", slice(of(bfloat16, {8176, 8200}, {32768, 8200}), 1, {3, 8195}), 0, 0.97);
  add("six_dims_reversed",
      transpose(of(float32, {24, 10, 24, 10, 24, 24}, {24, 20, 24, 20, 24, 24})), 0, 0.75);
  add("step_2", slice(matrix, 1, {{}, {}, 2}), 1.16, 1.04);
  add("windows", unfold(of(float32, {64, 131072}, {256, 131072}), 1, 512, 128), 0, 0.97);
  add("complex_pairs", as_real(transpose(of(complex64, {4096, 4096}, {8192, 8192}))), 0, 0.55);
  add("flip", flip(matrix, {1}), 0.85, 0);
  return cases;
}

/// A permutation of 2 to 6 dims of uneven sizes, some of them flipped, stepped or trimmed.
DenseTensor random_view(std::mt19937_64& random, std::int64_t bytes) {
  const auto below = [&](std::int64_t count) {
    return static_cast<std::int64_t>(random() % count);
  };
  constexpr std::array kDTypes{DType::uint8, DType::bfloat16, DType::float32, DType::float64};
  const DType dtype = kDTypes[below(kDTypes.size())];
  Dims shape;
  std::int64_t left = bytes / element_size(dtype);
  for (std::int64_t remaining = 2 + below(5); remaining > 1; --remaining) {
    const double share =
        static_cast<double>(50 + below(100)) / 100 / static_cast<double>(remaining);
    shape.push_back(std::max<std::int64_t>(std::llround(std::pow(left, share)), 2));
    left /= shape.back();
  }
  shape.push_back(left);

  DenseTensor x = base(shape, dtype);
  Dims order;
  for (int d = 0; d < shape.ndim(); ++d) {
    order.insert(order.begin() + below(d + 1), d);
    const std::int64_t choice = below(10);
    if (choice == 0) x = flip(x, {d});
    if (choice == 1) x = slice(x, d, {{}, {}, 2});
    if (choice == 2) x = slice(x, d, {1, {}});
  }
  return permute(x, order);
}

}  // namespace

std::vector<Case> make_cases(DeviceType device, int random_count, std::uint64_t seed) {
  const bool gpu = device == DeviceType::cuda;
  std::vector<Case> cases = named_cases(gpu);
  for (const Case& named : named_cases(gpu)) {
    if (detail::DenseAccess::geometry(named.view).overlaps_itself()) continue;
    cases.push_back({named.name, Group::write, named.view, true});
  }
  std::mt19937_64 random(seed);
  for (int i = 0; i < random_count; ++i) {
    const DenseTensor x = random_view(random, (gpu ? 512 : 128) << 20);
    cases.push_back({std::to_string(i), Group::random, x, i % 2 == 1});
  }
  return cases;
}

}  // namespace stridemesh::bench
