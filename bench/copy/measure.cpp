#include "measure.h"

#include <algorithm>
#include <cstring>
#include <random>

#include <omp.h>

#include <stridemesh/transform/copy.h>

#include "cuda/memcpy.h"

namespace stridemesh::bench {
namespace {

constexpr std::int64_t kCacheLine = 64;

/// Calls `visit` with the position of each element in both tensors.
template <class Visit>
void index_loop(const DenseTensor& a, const DenseTensor& b, int dim, std::int64_t in_a,
                std::int64_t in_b, const Visit& visit) {
  const bool last = dim + 1 == a.ndim();
  const std::int64_t size = a.shape()[dim];
  const std::int64_t stride_a = a.strides()[dim];
  const std::int64_t stride_b = b.strides()[dim];
  for (std::int64_t i = 0; i < size; ++i, in_a += stride_a, in_b += stride_b) {
    if (last) {
      visit(in_a, in_b);
    } else {
      index_loop(a, b, dim + 1, in_a, in_b, visit);
    }
  }
}

}  // namespace

double median(std::vector<double> values) {
  if (values.empty()) return 0;
  std::sort(values.begin(), values.end());
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

Workbench::Workbench(Device device, clockid_t clock, const std::vector<Case>& cases)
    : device_(device), clock_(clock) {
  std::int64_t bytes = 0;
  for (const Case& c : cases) {
    const std::int64_t end = detail::DenseAccess::geometry(c.view).reach("bench").end;
    bytes = std::max({bytes, c.view.nbytes(), end * element_size(c.view.dtype())});
  }
  const Dims words{(bytes + kCacheLine) / 8};
  output_ = empty(words, DType::uint64, device);
  host_input_ = empty(words, DType::uint64);
  std::generate_n(host_input_.data<std::uint64_t>(), words[0], std::mt19937_64());
  input_ = to(host_input_, device);
}

std::int64_t Workbench::check(const DenseTensor& target, const DenseTensor& source) const {
  fill_(output_, 0);
  copy_(target, source);
  const DenseTensor host_output = to(output_, Device::cpu());
  const std::byte* out = host_output.raw_data();
  const std::byte* in = host_input_.raw_data();
  const std::int64_t size = element_size(source.dtype());
  std::vector<char> line_was_read(host_input_.nbytes() / kCacheLine + 1);
  std::int64_t wrong = 0;
  index_loop(target, source, 0, target.offset(), source.offset(),
             [&](std::int64_t to, std::int64_t from) {
               for (std::int64_t i = 0; i < size; ++i)
                 wrong += out[to * size + i] != in[from * size + i];
               line_was_read[from * size / kCacheLine] = 1;
             });
  if (wrong > 0)
    detail::fail<Error>("copy_", wrong, " bytes are wrong, from ", source, " to ", target);
  return kCacheLine * std::count(line_was_read.begin(), line_was_read.end(), 1) + target.nbytes();
}

template <class Work>
double Workbench::seconds(const Work& work) const {
  const auto now = [&] {
    synchronize(device_);
    timespec time{};
    clock_gettime(clock_, &time);
    return static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec);
  };
  const int calls = device_.is_cpu() ? 1 : 10;  // A queue of calls hides the cost of a launch.
  const double start = now();
  for (int i = 0; i < calls; ++i) work();
  return (now() - start) / calls;
}

Result Workbench::measure(const Case& c, benchmark::State& state) const {
  const auto place = [&](const DenseTensor& memory, bool as_view) {
    const DenseTensor& x = c.view;
    const Dims strides = as_view ? x.strides() : detail::Geometry::dense(x.shape()).strides;
    return DenseTensor(memory.storage(), x.dtype(), x.shape(), strides, as_view ? x.offset() : 0);
  };
  const DenseTensor target = place(output_, c.writes_view);
  const DenseTensor source = place(input_, !c.writes_view);
  omp_set_num_threads(1);
  const std::int64_t floor_bytes = check(target, source) / 2;  // A memcpy reads and writes each.

  const auto run_floor = [&] {
    if (device_.is_cpu()) {
      std::memcpy(output_.raw_data(), input_.raw_data(), floor_bytes);
    } else {
      cuda_memcpy(output_.raw_data(), input_.raw_data(), floor_bytes);
    }
  };
  const auto run_copy = [&] { copy_(target, source); };
  run_floor();
  run_copy();
  std::vector<double> floors;
  std::vector<double> times;
  for ([[maybe_unused]] const auto iteration : state) {
    floors.push_back(seconds(run_floor));
    times.push_back(seconds(run_copy));
    state.SetIterationTime(times.back());
  }

  std::vector<double> threaded;
  if (device_.is_cpu() && clock_ == CLOCK_MONOTONIC && c.group == Group::read) {
    omp_set_num_threads(2);
    run_copy();
    while (threaded.size() < times.size()) threaded.push_back(seconds(run_copy));
  }
  return {&c, median(floors), median(times), median(threaded)};
}

}  // namespace stridemesh::bench
