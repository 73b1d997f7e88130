// Reshards of a float32 matrix on two CPU ranks, each beside its floor in the same run:
//
//   stridemesh launch -n 2 build/bin/reshard_bench
//
// The floor is a bare MPI_Sendrecv of the same bytes and a memcpy of the kept part, or for Partial
// an add, between buffers that already exist. Our time includes allocating the result.

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <fstream>

#include <mpi.h>
#include <omp.h>

#include <stridemesh/stridemesh.h>

namespace {

namespace sm = stridemesh;

constexpr std::int64_t kSide = 4096;
constexpr double kMiB = 1 << 20;

struct Case {
  const char* name;
  sm::Placement base;
  bool transposed;
  sm::Placement target;
  std::int64_t moved_fraction;  // Each rank sends, and keeps, one in this many elements.
  double goal;
};

/// The slower rank's time.
template <class Work>
double seconds(const Work& work) {
  MPI_Barrier(MPI_COMM_WORLD);
  const double start = MPI_Wtime();
  work();
  double elapsed = MPI_Wtime() - start;
  MPI_Allreduce(MPI_IN_PLACE, &elapsed, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return elapsed;
}

double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

double resident_mib(const std::string& field) {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != field) {
  }
  double kib = 0;
  status >> kib;
  return kib / 1024;
}

/// Small integers that look random, so that sums are exact and any rank can check any element.
float value_at(std::int64_t row, std::int64_t column) {
  return static_cast<float>(
      static_cast<std::uint64_t>(row * 100003 + column) * 0x9E3779B97F4A7C15U >> 44);
}

template <class Visit>
void for_each_local(const sm::DistTensor& x, Visit visit) {
  const auto rows = x.dist_attr().held(x.context().rank(), 0).bounds();
  const auto columns = x.dist_attr().held(x.context().rank(), 1).bounds();
  auto* data = x.local().data<float>();
  for (std::int64_t i = rows.begin; i < rows.end; ++i) {
    for (std::int64_t j = columns.begin; j < columns.end; ++j) {
      visit(data[(i - rows.begin) * x.local().strides()[0] +
                 (j - columns.begin) * x.local().strides()[1]],
            value_at(i, j));
    }
  }
}

/// Returns the median time, or exits if the result is wrong.
double run(const sm::ProcessMesh& mesh, const Case& c, std::int64_t scale) {
  const sm::Context& ctx = mesh.context();
  const sm::Dims shape{c.transposed ? kSide : scale * kSide, c.transposed ? scale * kSide : kSide};
  const sm::DistTensor base = sm::empty(shape, mesh, {c.base});
  const sm::DistTensor x = c.transposed ? transpose(base) : base;
  for_each_local(x, [](float& element, float value) { element = value; });
  const bool adds = x.dist_attr().pending().has_value();

  // The first run starts from an empty pool, so that it shows all the memory that it takes.
  sm::release_cached_memory(ctx.device());
  ctx.reset_stats();
  std::ofstream("/proc/self/clear_refs") << "5";
  double extra_mib = -resident_mib("VmRSS:");
  {
    const sm::DistTensor y = reshard(x, {c.target});
    extra_mib += resident_mib("VmHWM:") - static_cast<double>(y.local().nbytes()) / kMiB;
    for_each_local(y, [&](float element, float value) {
      if (element != (adds ? 2 * value : value)) throw sm::Error("the result is wrong");
    });
  }

  const std::int64_t count = x.numel() / c.moved_fraction;
  const sm::DenseTensor floor_output = sm::zeros({2, count});
  const float* kept = x.local().data<float>();
  auto* out = floor_output.data<float>();
  const auto floor = [&] {
    const float* sent = x.local().numel() >= 2 * count ? kept + count : kept;
    MPI_Sendrecv(sent, static_cast<int>(count), MPI_FLOAT, 1 - ctx.rank(), 0, out + count,
                 static_cast<int>(count), MPI_FLOAT, 1 - ctx.rank(), 0, MPI_COMM_WORLD,
                 MPI_STATUS_IGNORE);
    if (adds) {
      std::transform(kept, kept + count, out + count, out, std::plus());
    } else {
      std::memcpy(out, kept, count * sizeof(float));
    }
  };
  std::vector<double> ours;
  std::vector<double> floors;
  for (int repeat = 0; repeat < (scale == 1 ? 41 : 9); ++repeat) {
    floors.push_back(seconds(floor));
    ours.push_back(seconds([&] { reshard(x, {c.target}); }));
  }
  if (ctx.rank() == 0) {
    std::printf("%-22s %4ldx %9.2f %9.2f %6.2f %5.1f %12.1f %16.1f\n", c.name, scale,
                1e3 * median(ours), 1e3 * median(floors), median(ours) / median(floors), c.goal,
                static_cast<double>(ctx.stats().peak_staging_bytes) / kMiB, extra_mib);
  }
  return median(ours);
}

}  // namespace

int main(int argc, char** argv) try {
  const sm::Context ctx = sm::init(argc, argv, {.device = sm::DeviceChoice::cpu});
  const sm::ProcessMesh mesh(ctx, {2});
  omp_set_num_threads(1);
  if (ctx.rank() == 0) {
    std::printf("%-22s %5s %9s %9s %6s %5s %12s %16s\n", "move", "size", "ours, ms", "floor, ms",
                "ratio", "goal", "staging, MiB", "peak extra, MiB");
  }
  for (const Case& c : {Case{"S0 to S1", sm::Shard(0), false, sm::Shard(1), 4, 1.3},
                        Case{"S0 to R", sm::Shard(0), false, sm::Replicate(), 2, 1.2},
                        Case{"P to S0", sm::Partial(), false, sm::Shard(0), 2, 1.3},
                        Case{"transposed, S1 to S0", sm::Shard(0), true, sm::Shard(0), 4, 2}}) {
    const double usual = run(mesh, c, 1);
    const double growth = run(mesh, c, 10) / usual;
    if (ctx.rank() == 0) std::printf("%-22s time grows %.1f times; the goal is 12\n", "", growth);
  }
  return 0;
} catch (const sm::Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
