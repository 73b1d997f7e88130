// Runs each example of the headers on two ranks, with the names that docs/api.md promises.

#include <cassert>
#include <filesystem>
#include <iostream>

#include <unistd.h>

#include <stridemesh/stridemesh.h>

namespace sm = stridemesh;

namespace {

struct Example {
  const char* place;
  void (*run)(const sm::Context& ctx, const sm::ProcessMesh& mesh, const sm::DistTensor& x);
};

#define EXAMPLE                                                                             \
  []([[maybe_unused]] const sm::Context& ctx, [[maybe_unused]] const sm::ProcessMesh& mesh, \
     [[maybe_unused]] const sm::DistTensor& x)

const Example kExamples[] = {
#include "examples.inc"
};

void run(const Example& example) {
  sm::run_threads(2, [&](const sm::Context& ctx) {
    const sm::ProcessMesh mesh(ctx, {2});
    const sm::DenseTensor values = sm::view(sm::arange(24, sm::DType::float32), {4, 6});
    example.run(ctx, mesh, sm::distribute(values, mesh, {sm::Shard(0)}));
  });
}

}  // namespace

int main() {
  namespace fs = std::filesystem;
  const fs::path folder = fs::temp_directory_path() / ("examples-" + std::to_string(getpid()));
  fs::create_directory(folder);
  fs::current_path(folder);

  std::size_t failures = 0;
  for (const Example& example : kExamples) {
    try {
      run(example);
    } catch (const std::exception& error) {
      std::cerr << example.place << ": " << error.what() << "\n";
      ++failures;
    }
  }
  fs::remove_all(folder);
  std::cout << std::size(kExamples) - failures << " of " << std::size(kExamples) << " passed\n";
  return failures == 0 ? 0 : 1;
}
