// Loads files and saves them again, for the Python tests beside it.

#include <cstdio>
#include <fstream>

#include <stridemesh/io/npy.h>
#include <stridemesh/io/state_dict.h>
#include <stridemesh/launch/init.h>
#include <stridemesh/launch/run_threads.h>
#include <stridemesh/transform/copy.h>

#include "io/faults.h"

namespace stridemesh::test {
namespace {

namespace fs = std::filesystem;

struct Arguments {
  struct Copy {
    std::string from;
    std::string to;
  };
  std::vector<Copy> copies;
  int threads = 0;                  // 0 joins the MPI job.
  std::optional<std::int64_t> dim;  // To shard.
  std::optional<std::int64_t> max_file_bytes;
  bool dump = false;
  bool in_background = false;
  Faults faults;
  int victim = 0;  // The MPI rank that gets the faults.
};

/// The bytes of this rank's shards, by name, so that a load is checked apart from a save.
void dump(const DistTensorMap& tensors, const std::string& path) {
  std::ofstream out(path, std::ios::binary);
  for (const auto& [name, x] : tensors) {
    const DenseTensor shard = contiguous(to(x.local(), Device::cpu()));
    out.write(reinterpret_cast<const char*>(shard.raw_data()), shard.nbytes());
  }
}

void copy_file(const Context& ctx, const Arguments& arguments, const fs::path& from,
               const fs::path& to) {
  const ProcessMesh mesh(ctx, {ctx.world_size()});
  const auto place = [&](const std::string& /*name*/, const Dims& shape) -> Placements {
    if (!arguments.dim || shape.empty()) return {Replicate()};
    return {Shard(*arguments.dim)};
  };
  DistTensorMap tensors;
  if (from.extension() == ".npy") {
    tensors.emplace("", load_npy(from, mesh, place("", inspect(from).tensors.front().shape)));
    save_npy(to, tensors.at(""));
  } else {
    tensors = load(from, mesh, place);
    const SaveOptions options{inspect(from).metadata, arguments.max_file_bytes};
    arguments.in_background ? save_async(to, tensors, options).wait() : save(to, tensors, options);
  }
  if (arguments.dump) dump(tensors, detail::concat(to.native(), ".rank", ctx.rank()));
}

/// Prints each rank's verdict on each file, and returns whether all were copied.
bool copy_files(const Context& ctx, const Arguments& arguments) {
  bool all_copied = true;
  for (const auto& [from, to] : arguments.copies) {
    try {
      copy_file(ctx, arguments, from, to);
      std::printf("rank %d saved\n", ctx.rank());
    } catch (const IoError& error) {
      std::printf("rank %d failed: %s\n", ctx.rank(), error.what());
      all_copied = false;
    }
    std::fflush(stdout);
  }
  return all_copied;
}

Arguments parse(std::vector<std::string> words) {
  Arguments arguments;
  auto word = words.begin();
  const auto next = [&] {
    if (word == words.end()) detail::fail<ValueError>("usage", "a flag lacks its value");
    return *word++;
  };
  while (word != words.end()) {
    const std::string flag = next();
    if (flag == "--copy") {
      arguments.copies.push_back({next(), next()});
    } else if (flag == "--threads") {
      arguments.threads = std::stoi(next());
    } else if (flag == "--dim") {
      arguments.dim = std::stoi(next());
    } else if (flag == "--max-file-bytes") {
      arguments.max_file_bytes = std::stoll(next());
    } else if (flag == "--dump") {
      arguments.dump = true;
    } else if (flag == "--async") {
      arguments.in_background = true;
    } else if (flag == "--victim") {
      arguments.victim = std::stoi(next());
    } else if (flag == "--fail-at" || flag == "--kill-at") {
      arguments.faults.at_call = std::stoi(next());
      arguments.faults.kill = flag == "--kill-at";
    } else if (flag == "--trace") {
      arguments.faults.trace = true;
    } else if (flag == "--basic-file-system") {
      arguments.faults.basic = true;
    } else {
      detail::fail<ValueError>("usage", "unknown flag ", flag);
    }
  }
  return arguments;
}

int run(int argc, char** argv) {
  const Arguments arguments = parse({argv + 1, argv + argc});
  if (arguments.threads > 0) {
    inject(arguments.faults);
    const auto body = [&](const Context& ctx) { return copy_files(ctx, arguments); };
    return run_threads(arguments.threads, body).front() ? 0 : 2;
  }
  const Context ctx = init(argc, argv);
  if (ctx.rank() == arguments.victim) inject(arguments.faults);
  return copy_files(ctx, arguments) ? 0 : 2;
}

}  // namespace
}  // namespace stridemesh::test

int main(int argc, char** argv) try {
  return stridemesh::test::run(argc, argv);
} catch (const std::exception& error) {
  std::puts(error.what());
  return 1;
}
