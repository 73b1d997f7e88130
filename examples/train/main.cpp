// Trains the model of model.h on a text file. The loss is the same, within rounding, on any mesh.
//
//   stridemesh launch -n 4 train [TENSOR_PARALLEL_RANKS [STEPS [FILE]]]
//
// By default all ranks are tensor parallel, for 300 steps on the project's README.

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <sstream>

#include "model.h"

namespace sm = stridemesh;

int main(int argc, char** argv) {
  const sm::Context ctx = sm::init(argc, argv);
  const long tensor_parallel = argc > 1 ? std::strtol(argv[1], nullptr, 10) : ctx.world_size();
  const long steps = argc > 2 ? std::strtol(argv[2], nullptr, 10) : 300;
  const char* path = argc > 3 ? argv[3] : DEFAULT_TEXT;
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();

  if (tensor_parallel < 1 || ctx.world_size() % tensor_parallel != 0 || steps < 1) {
    if (ctx.rank() == 0) {
      std::fprintf(stderr, "usage: train [a divisor of %d [STEPS [FILE]]]\n", ctx.world_size());
    }
    return 2;
  }
  if (text.str().size() <= train::kContext) {
    if (ctx.rank() == 0) std::fprintf(stderr, "train: '%s' is missing or too short\n", path);
    return 2;
  }

  const sm::ProcessMesh mesh(ctx, {ctx.world_size() / tensor_parallel, tensor_parallel},
                             {"dp", "tp"});
  train::Corpus corpus(text.str());
  train::Model model(mesh, corpus.vocabulary());
  for (long step = 1; step <= steps; ++step) {
    ctx.reset_stats();
    const float loss = model.step(corpus.next_batch(mesh));
    if (ctx.rank() == 0 && (step == 1 || step % 25 == 0 || step == steps)) {
      std::printf("step %4ld  loss %.4f  rank 0 sent %lld bytes\n", step, loss,
                  static_cast<long long>(ctx.stats().bytes_sent));
    }
  }
}
