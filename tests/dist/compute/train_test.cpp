// The model of examples/train learns alike on every mesh, and moves no more than it has to.

#include <vector>

#include <gmock/gmock.h>

#include "../../../examples/train/model.h"
#include "../fixtures.h"

namespace stridemesh::test {
namespace {

constexpr const char* kLesson = R"(
  A tensor of shape (7, 50) is cut along dim 1 over 3 ranks, which then hold 17, 17 and 16 columns.
  Every rank runs the same ops in the same order; none of them ever holds the whole of it.
  Views move no bytes: x[::-1, 3::2] only edits the formula that says who owns what.
  When the ranks multiply over the sharded dim, the result is Partial, and the next op reduces it.
  Quick jobs, lazy sums! Does the loss fall on the meshes 1x3, 3x1 and 2x2 just as it does alone?)";

/// The bytes that all ranks send in one step of the usual data- and tensor-parallel scheme. An
/// all-reduce of n numbers among p ranks sends 2 (p - 1) n at the least.
std::int64_t usual_bytes(std::int64_t dp, std::int64_t tp, std::int64_t vocabulary) {
  using namespace train;  // NOLINT(google-build-using-namespace): the model's sizes
  // The embedding and the MLP forward; the head and the MLP backward. Then three numbers a row for
  // the loss, and the gradient's norm in each group.
  const std::int64_t over_tp = 4 * kBatch * kWidth + 3 * kBatch + dp;
  // Every rank's gradients, and its loss.
  const std::int64_t sharded = vocabulary * (kEmbedding + kWidth) + kHidden * (2 * kWidth + 1);
  const std::int64_t over_dp = sharded + tp * (2 * kWidth + 1);
  return std::int64_t{sizeof(float)} * 2 * ((tp - 1) * over_tp + (dp - 1) * over_dp);
}

std::vector<float> loss_curve(const ProcessMesh& mesh, int steps) {
  train::Corpus corpus(kLesson);
  train::Model model(mesh, corpus.vocabulary());
  std::vector<float> losses;
  for (int step = 0; step < steps; ++step) {
    mesh.context().reset_stats();
    losses.push_back(model.step(corpus.next_batch(mesh)));
    if (mesh.size() == 1) continue;
    EXPECT_LE(total(mesh.context(), mesh.context().stats().bytes_sent),
              usual_bytes(mesh.shape()[0], mesh.shape()[1], corpus.vocabulary()));
  }
  return losses;
}

TEST(Train, TheLossFallsAlikeOnEveryMeshAtTheUsualTraffic) {
  constexpr int kSteps = 24;
  for (const Dims& shape : {Dims{1, 3}, Dims{3, 1}, Dims{2, 2}}) {
    on_mesh(shape, [](const ProcessMesh& mesh) {
      const Context& ctx = mesh.context();

      const std::vector<float> alone =
          loss_curve({ctx, {1, 1}, {}, std::vector{ctx.rank()}}, kSteps);
      EXPECT_LT(alone.back(), 0.85F * alone.front());
      EXPECT_THAT(loss_curve(mesh, kSteps), testing::Pointwise(testing::FloatNear(1e-4F), alone));
    });
  }
}

}  // namespace
}  // namespace stridemesh::test
