// The C++ names of the derived ops, and their forms for devices that have only the basic kernels.
// definitions_test.cpp and the Python tests check the ops themselves.

#include <cmath>

#include <stridemesh/stridemesh.h>

#include "../fixtures.h"

namespace a_program {

// Argument-dependent lookup must not find the library's function of this name.
template <stridemesh::TensorLike T>
int trace(const T& /*x*/) {
  return 7;
}

int own_trace(const stridemesh::DenseTensor& x) { return trace(x); }

}  // namespace a_program

namespace stridemesh::test {
namespace {

using Reals = std::vector<double>;

TEST(DerivedOps, TakeTheirArgumentsInCpp) {
  const DenseTensor x = from_vector<double>({3, 1, 2, 0, 5, 4}, {2, 3});
  const DenseTensor row = x[0];
  const DenseTensor ids = from_vector<std::int64_t>({2, 0});
  const DenseTensor column = unsqueeze(ids, 1);
  EXPECT_EQ(a_program::own_trace(x), 7);
  const std::vector<std::pair<DenseTensor, Reals>> cases{
      {add(row, row, 2), {9, 3, 6}},
      {sub_(clone(row), 1, 2), {1, -1, 0}},
      {div(-row, 2, Rounding::trunc), {-1, 0, -1}},
      {sum(x, 1, false, DType::int8), {6, 9}},
      {round(row * 0.17, 1), {0.5, 0.2, 0.3}},
      {addcmul_(clone(row), row, row, 2), {21, 3, 10}},
      {hypot_out(empty({1}), row[0], 4), {5}},
      {max(x, 1).second, {0, 1}},
      {median(x), {2}},
      {stddev(row), {1}},
      {var_mean(row, {}, false, 2).first, {2}},
      {diff(row, 1, 0, {}, narrow(row, 0, 0, 1)), {-2, 1, 1}},
      {bincount(ids, {}, 4), {1, 0, 1, 0}},
      {sort(x, 1, true).second, {0, 2, 1, 1, 2, 0}},
      {topk(row, 2, 0, false).first, {1, 2}},
      {searchsorted(sort(row).first, 2, false, true), {2}},
      {multinomial(relu(row - 2), 2, true, 0), {0, 0}},
      {gather(x, 1, column), {2, 0}},
      {scatter(x, 1, column, 9), {3, 1, 9, 9, 5, 4}},
      {index_add(row, 0, ids, ones({2}, row.dtype()), 2), {5, 1, 4}},
      {index_put(row, {ids}, 0), {0, 1, 0}},
      {embedding(row, ids, false, 0), {2, 3}},
      {chunk(row, 2)[1], {2}},
      {meshgrid<DenseTensor>({ids, ids}, GridOrder::xy)[0], {2, 0, 2, 0}},
      {roll(x, 1, 1), {2, 3, 1, 4, 0, 5}},
      {pad(row, {1, 0}, PadMode::reflect), {1, 3, 1, 2}},
      {repeat_interleave(ids, ids), {2, 2}},
      {addmv(x[{Slice(), 0}], x, row, 2, -1), {-8, -13}},
      {einsum("ij,j", x, row), {14, 13}},
      {nn::linear(row, x, x[0][0]), {17, 16}},
      {nn::leaky_relu(-row, 0.5), {-1.5, -0.5, -1}},
      {nn::one_hot(ids), {0, 0, 1, 1, 0, 0}},
      {nn::huber_loss(row, zeros_like(row), Reduction::sum, 2), {6.5}},
      {nn::nll_loss(x, ids, row, Reduction::none, 0), {-4, 0}},
  };
  for (std::size_t i = 0; i < cases.size(); ++i) {
    EXPECT_EQ(to_vector<double>(cases[i].first), cases[i].second) << "case " << i;
  }
}

TEST(DerivedOps, KeepSpecialValuesOnEveryDevice) {
  on_mesh({2}, [](const ProcessMesh& mesh) {
    Reals values{0, 1e-300, 1e-12, 0.49999999999999994, 0.5, 1, 1.5, 2.5, 700, 1e300, HUGE_VAL};
    for (std::size_t i = 0, count = values.size(); i < count; ++i) values.push_back(-values[i]);
    values.push_back(NAN);
    const DistTensor x = distribute(from_vector(values), mesh, {Shard(0)});
    const auto check = [&](const char* name, double (*oracle)(double)) {
      const Reals found = to_vector<double>(gather(call_op(find_op(name), x)));
      for (std::size_t i = 0; i < values.size(); ++i) {
        const double wanted = oracle(values[i]);
        SCOPED_TRACE(testing::Message() << name << " of " << values[i]);
        ASSERT_EQ(std::isnan(found[i]), std::isnan(wanted));
        if (std::isnan(wanted)) continue;
        EXPECT_DOUBLE_EQ(found[i], wanted);
        EXPECT_EQ(std::signbit(found[i]), std::signbit(wanted));
      }
    };
    check("floor", std::floor);
    check("ceil", std::ceil);
    check("trunc", std::trunc);
    check("round", std::rint);
    check("log1p", std::log1p);
    check("expm1", std::expm1);
    check("log2", std::log2);

    const Reals sorted = to_vector<double>(gather(sort(x).first));
    EXPECT_TRUE(std::isnan(sorted.back()));
    values.pop_back();
    std::sort(values.begin(), values.end());
    EXPECT_EQ(Reals(sorted.begin(), sorted.end() - 1), values);
  });
}

}  // namespace
}  // namespace stridemesh::test
