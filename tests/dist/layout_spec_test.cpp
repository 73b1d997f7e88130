#include <stridemesh/dist/plan/plan.h>
#include <stridemesh/dist/plan/traffic.h>

#include "fixtures.h"
#include "random_views.h"

namespace stridemesh::test {
namespace {

/// The layout after a few random views, on a mesh of some of the ranks.
DistAttr random_attr(const Context& ctx, Random& random) {
  const Ints shape = random_shape(random);
  const RandomLayout layout(random, ctx.world_size(), shape,
                            random.one_in(4) ? std::optional(ReduceOp::max) : std::nullopt);
  DistTensor x = zeros(shape, mesh_of(ctx, layout), layout.placements);
  Picked picked = positions_in(shape);
  for (int steps = random.between(0, 5); steps > 0; --steps) {
    const ViewStep step = random_view(random, picked);
    x = step.dist.forward(x);
    picked = step.result;
  }
  return x.dist_attr();
}

void expect_holds_a_tensor(const DistAttr& attr) {
  const DistTensor x = empty(attr, DType::int64);
  EXPECT_EQ(x.dist_attr(), attr);
  const Ints shape(attr.shape().begin(), attr.shape().end());
  copy_(x, counting(attr.shape()));
  EXPECT_TRUE(has_value(x, shape, iota(x.numel())));
}

TEST(LayoutSpec, EveryLayoutSurvivesTextAndHoldsATensor) {
  for_each_seed(300, [](const Context& ctx, Random& random) {
    const DistAttr attr = random_attr(ctx, random);
    const std::string text = to_string(LayoutSpec(attr));
    SCOPED_TRACE(text);
    const LayoutSpec spec = LayoutSpec::parse(text);
    EXPECT_EQ(spec, LayoutSpec(attr));
    EXPECT_EQ(to_string(spec), text);
    EXPECT_EQ(spec.bind(attr.mesh()), attr);
    EXPECT_EQ(spec.local_shape(ctx.rank()), attr.local_shape(ctx.rank()));
    // The fingerprints see no difference between the original and what was read.
    expect_holds_a_tensor(ctx.rank() % 2 == 0 ? attr : spec.bind(attr.mesh()));
  });
}

TEST(LayoutSpec, AChangedDigitIsRefusedOrGivesAWorkingLayout) {
  for_each_seed(300, [](const Context& ctx, Random& random) {
    const DistAttr attr = random_attr(ctx, random);
    std::string text = to_string(LayoutSpec(attr));
    const std::size_t at =
        text.find_first_of("0123456789", random.between(0, std::ssize(text) - 1));
    if (at == std::string::npos) return;
    text[at] = static_cast<char>('0' + random.between(0, 9));
    SCOPED_TRACE(text);
    std::optional<DistAttr> changed;
    try {
      changed = LayoutSpec::parse(text).bind(attr.mesh());
    } catch (const ValueError&) {
      return;
    }
    if (changed->shape().product() < 10000) expect_holds_a_tensor(*changed);
  });
}

TEST(LayoutSpec, HasTheDocumentedTextAndBindsToOtherRanks) {
  on_mesh({2, 2}, [](const ProcessMesh& mesh) {
    const auto text = [](const DistTensor& x) { return to_string(LayoutSpec(x.dist_attr())); };
    const DistTensor x = zeros({10, 4}, mesh, {Shard(0), Partial()});
    EXPECT_EQ(text(flip(x, {0})),
              "shape 10,4; mesh 2,2; dim 0 over 0 even 10 offset 9 step -1; partial sum over 1");
    EXPECT_EQ(text(select(x, 0, 7)),
              "shape 4; mesh 2,2; held over 0 even 10 offset 7; partial sum over 1");
    const ProcessMesh pair(mesh.context(), {2}, {}, std::vector{3, 1});
    const DistTensor striped = flatten(zeros({3, 4}, pair, {Shard(1, {1, 3})}));
    EXPECT_EQ(text(striped), "shape 12; mesh 2 ranks 3,1; dim 0 over 0 sizes 1,3 period 4");

    const LayoutSpec spec(striped.dist_attr());
    const DistAttr moved = spec.bind(ProcessMesh(mesh.context(), {2}, {}, std::vector{0, 2}));
    EXPECT_EQ(to_string(moved.held(0, 0)), "0:1,4:5,8:9");
    EXPECT_NE(LayoutSpec(moved), spec);
    EXPECT_REFUSED(ValueError, "needs a mesh of shape (2,)", spec.bind(mesh));
  });
}

TEST(LayoutSpec, BadTextIsRefused) {
  const std::string start = "shape 12; mesh 2,2";
  const std::string split = start + "; dim 0 over 0 ";
  const std::vector<std::pair<std::string, std::string>> cases{
      {"", "expected 'shape'"},
      {"shape -1; mesh 1", "not -1"},
      {"shape 99999999999999999999; mesh 1", "expected a size"},
      {"shape 4294967296,4294967296; mesh 1", "too large"},
      {"shape 1,1,1,1,1,1,1,1,1,1,1,1,1; mesh 1", "more than 12"},
      {"shape 1; mesh 0", "not 0"},
      {"shape 1; mesh 65536,65536", "more than 4194304 ranks"},
      {"shape 1; mesh 1 ranks 2000000000", "a rank must be"},
      {"shape scalar; mesh 1; dim 0 over 0 even 1", "no dims"},
      {start + " ranks 0,1,2", "needs 4 ranks"},
      {start + " ranks 0,1,2,1", "rank 1 is named twice"},
      {start + " and more", "expected ';' or the end, at character 19"},
      {start + "; partial avg over 0", "expected 'sum'"},
      {start + "; partial sum over 0; partial max over 1", "one 'partial'"},
      {start + "; dim 1 over 0 even 12", "a dim must be from 0 to 0"},
      {start + "; dim 0 over 2 even 12", "a mesh axis must be"},
      {start + "; held over 0 even 4 offset 4", "only 0 of 1"},
      {split + "even 12; partial sum over 0", "axis 0 is named twice"},
      {split + "even 10", "only 10 of 12"},
      {split + "even 12 offset -1", "only 11 of 12"},
      {split + "sizes 12", "expected 2 shard sizes"},
      {split + "even 12 step 0", "must not be 0"},
      {split + "even 12 unit 0", "the unit must be"},
      {split + "even 12 step 1000000000000000000", "too large"},
      {split + "even 4 step 3 period 4", "does not divide"},
      {split + "even 4 period 4; dim 0 over 1 even 6 period 6", "must divide the other"},
  };
  for (const auto& entry : cases) {
    SCOPED_TRACE(entry.first);
    EXPECT_REFUSED(ValueError, entry.second, LayoutSpec::parse(entry.first));
  }
}

TEST(LayoutSpec, ThePlannerNeedsNoContext) {
  const LayoutSpec rows = LayoutSpec::parse("shape 4,6; mesh 2; dim 0 over 0 even 4");
  const LayoutSpec columns = LayoutSpec::parse("shape 4,6; mesh 2 ranks 1,2; dim 1 over 0 even 6");
  const detail::MoveSpec move{{rows.formula()}, {columns.formula()}};
  const detail::Hosts hosts({0, 0, 0});
  // Four blocks of 2x3, of which rank 1 keeps one.
  EXPECT_EQ(detail::tally(move, hosts, DType::int8, DType::int8).bytes, 18);
  const detail::Plan plan = detail::make_plan(move, hosts, 1);
  EXPECT_EQ(plan.kept.size(), 1U);
  EXPECT_EQ(plan.in(detail::Phase::direct).sends.at(0).peer, 2);
  EXPECT_EQ(plan.in(detail::Phase::direct).receives.at(0).peer, 0);
}

}  // namespace
}  // namespace stridemesh::test
