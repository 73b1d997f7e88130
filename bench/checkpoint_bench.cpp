// Loads a checkpoint from the page cache, sharded by rows and by columns, beside a plain read of
// the same file:   stridemesh launch -n 2 checkpoint_bench

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <fstream>

#include <CLI/CLI.hpp>

#include <stridemesh/dense/format/file.h>
#include <stridemesh/dist/comm/control.h>
#include <stridemesh/dist/context_state.h>
#include <stridemesh/dist/io/safetensors.h>
#include <stridemesh/dist/ops/creation.h>
#include <stridemesh/launch/init.h>

namespace stridemesh::bench {
namespace {

constexpr double kGoal = 1.5;
constexpr std::int64_t kMiB = 1 << 20;

struct Options {
  std::string folder = std::filesystem::temp_directory_path();
  std::int64_t tensors = 16;
  std::int64_t rows = 8192;
  std::int64_t columns = 4096;
  int repeats = 5;
};

/// Calls `visit(element, value)` on a shard, with a value that no other element of the file has.
template <class Visit>
void for_each_element(const std::string& name, const DistTensor& x, Visit visit) {
  const int rank = x.context().rank();
  const detail::Range rows = x.dist_attr().held(rank, 0).bounds();
  const detail::Range columns = x.dist_attr().held(rank, 1).bounds();
  const std::int64_t first = std::stoll(name) * x.numel();
  const std::int64_t width = x.size(1);
  auto* element = x.local().data<std::uint32_t>();
  for (std::int64_t i = rows.begin; i < rows.end; ++i) {
    for (std::int64_t j = columns.begin; j < columns.end; ++j) {
      visit(*element++, static_cast<std::uint32_t>(first + i * width + j) * 0x9e3779b1U);
    }
  }
}

/// A line of /proc/self/status, in bytes.
std::int64_t memory_status(std::string_view key) {
  std::ifstream status("/proc/self/status");
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with(key)) return std::stoll(line.substr(key.size())) * 1024;
  }
  return 0;
}

double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

class Bench {
 public:
  Bench(const Context& context, const Options& options)
      : context_(context),
        options_(options),
        mesh_(context, {context.world_size()}),
        path_(std::filesystem::path(options.folder) / "checkpoint_bench.safetensors") {}

  void run() {
    if (context_.rank() == 0) {
      std::printf("%ld tensors of %ldx%ld, %ld MiB in all, on %d ranks; staging limit %ld MiB\n",
                  options_.tensors, options_.rows, options_.columns, total_bytes() / kMiB,
                  mesh_.size(), context_.options().staging_bytes / kMiB);
      std::printf("%-8s %-10s %8s %23s %23s %9s %9s\n", "shards", "op", "seconds",
                  "plain read, 1 reader", "plain read, all ranks", "peak MiB", "extra MiB");
    }
    for (const int dim : {0, 1}) {
      measure_save(dim);
      measure_load(dim, /*fresh=*/true);
      measure_load(dim, /*fresh=*/false);
    }
    if (context_.rank() == 0) std::filesystem::remove(path_);
  }

 private:
  /// The most that any rank had resident, and the most beyond its start and its new shards.
  struct Memory {
    std::int64_t peak = 0;
    std::int64_t extra = 0;
  };

  std::int64_t total_bytes() const {
    return options_.tensors * options_.rows * options_.columns * 4;
  }

  double seconds(const std::function<void()>& work) const {
    context_.barrier();
    const auto start = std::chrono::steady_clock::now();
    work();
    context_.barrier();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }

  std::int64_t largest(std::int64_t mine) const {
    for (const std::string& other :
         detail::all_gather_bytes(context_.state().comm(), "bench", std::to_string(mine))) {
      mine = std::max<std::int64_t>(mine, std::stoll(other));
    }
    return mine;
  }

  /// `work` returns the bytes of the shards that it made.
  Memory memory_of(const std::function<std::int64_t()>& work) const {
    release_cached_memory(Device::cpu());
    std::ofstream("/proc/self/clear_refs") << 5;  // Resets the peak.
    const std::int64_t before = memory_status("VmRSS:");
    const std::int64_t made = work();
    const std::int64_t peak = memory_status("VmHWM:");
    return {largest(peak), largest(peak - before - made)};
  }

  DistTensorMap make_tensors(int dim) const {
    DistTensorMap tensors;
    for (std::int64_t i = 0; i < options_.tensors; ++i) {
      tensors.emplace(std::to_string(i),
                      zeros({options_.rows, options_.columns}, mesh_, {Shard(dim)}, DType::uint32));
    }
    return tensors;
  }

  /// Each rank has one piece of the file, as large as its shards. Reads it: into the memory of
  /// `targets`, or into new memory if there are none.
  void read_plainly(int dim, const DistTensorMap& targets) const {
    const Dims shape = DistAttr(mesh_, {options_.rows, options_.columns}, {Shard(dim)})
                           .local_shape(context_.rank());
    std::vector<DenseTensor> shards;
    for (const auto& [name, x] : targets) shards.push_back(x.local());
    while (std::ssize(shards) < options_.tensors) shards.push_back(empty(shape, DType::uint32));

    const detail::File file("bench", path_);
    std::int64_t offset = total_bytes() / mesh_.size() * context_.rank();
    for (const DenseTensor& shard : shards) {
      const std::int64_t bytes = std::min(shard.nbytes(), file.size() - offset);
      file.read(offset, std::span(shard.raw_data(), bytes));
      offset += bytes;
    }
  }

  void measure_save(int dim) const {
    const DistTensorMap tensors = make_tensors(dim);
    for (const auto& [name, x] : tensors) {
      for_each_element(name, x, [](std::uint32_t& element, std::uint32_t v) { element = v; });
    }
    double time = 0;
    const Memory memory = memory_of([&] {
      time = seconds([&] { save(path_, tensors); });
      return 0;
    });
    print(dim, "save", time, {}, memory);
  }

  void measure_load(int dim, bool fresh) const {
    DistTensorMap tensors = make_tensors(dim);
    const auto load_once = [&] {
      if (!fresh) return load_into(path_, tensors);
      tensors =
          load(path_, mesh_, [&](const auto&, const auto&) { return Placements{Shard(dim)}; });
    };
    const auto drop_shards = [&] {
      if (fresh) tensors.clear();
      release_cached_memory(Device::cpu());
    };

    std::vector<double> alone;
    std::vector<double> together;
    std::vector<double> times;
    for (int repeat = 0; repeat < options_.repeats; ++repeat) {
      drop_shards();
      double sum = 0;  // One reader at a time.
      for (int piece = 0; piece < mesh_.size(); ++piece) {
        sum += seconds([&] {
          if (context_.rank() == piece) read_plainly(dim, tensors);
        });
        drop_shards();
      }
      alone.push_back(sum);
      together.push_back(seconds([&] { read_plainly(dim, tensors); }));
      drop_shards();
      times.push_back(seconds(load_once));
    }
    drop_shards();
    const Memory memory = memory_of([&] {
      load_once();
      std::int64_t made = 0;
      for (const auto& [name, x] : tensors) made += fresh ? x.local().nbytes() : 0;
      return made;
    });
    check(tensors);
    print(dim, fresh ? "load" : "load_into", median(times), {median(alone), median(together)},
          memory);
  }

  void check(const DistTensorMap& tensors) const {
    std::int64_t wrong = 0;
    for (const auto& [name, x] : tensors) {
      for_each_element(name, x, [&](std::uint32_t a, std::uint32_t b) { wrong += a != b ? 1 : 0; });
    }
    if (largest(wrong) > 0) detail::fail<Error>("bench", "the load gave wrong values");
  }

  void print(int dim, const char* op, double time, const std::vector<double>& plain,
             Memory memory) const {
    if (context_.rank() != 0) return;
    std::printf("%-8s %-10s %8.3f ", dim == 0 ? "rows" : "columns", op, time);
    if (plain.empty()) std::printf("%23s %23s ", "-", "-");
    for (const double floor : plain) {
      std::printf("%9.3f %5.2fx %-6s ", floor, time / floor,
                  time <= kGoal * floor ? "met" : "MISSED");
    }
    std::printf("%9ld %9ld\n", memory.peak / kMiB, memory.extra / kMiB);
    std::fflush(stdout);
  }

  Context context_;
  Options options_;
  ProcessMesh mesh_;
  std::filesystem::path path_;
};

}  // namespace
}  // namespace stridemesh::bench

int main(int argc, char** argv) try {
  stridemesh::bench::Options options;
  CLI::App app("Times loads of a sharded checkpoint beside a plain read");
  app.add_option("--folder", options.folder, "Where the file goes")->capture_default_str();
  const auto add_count = [&](const char* name, auto& count) {
    app.add_option(name, count)->check(CLI::PositiveNumber)->capture_default_str();
  };
  add_count("--tensors", options.tensors);
  add_count("--rows", options.rows);
  add_count("--columns", options.columns);
  add_count("--repeats", options.repeats);
  CLI11_PARSE(app, argc, argv);
  stridemesh::bench::Bench(stridemesh::init(argc, argv, {stridemesh::DeviceChoice::cpu}), options)
      .run();
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
