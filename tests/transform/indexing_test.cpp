#include <stridemesh/dense/lod.h>
#include <stridemesh/transform/cat.h>
#include <stridemesh/transform/creation.h>
#include <stridemesh/transform/ops/grads.h>
#include <stridemesh/transform/ops/sparse.h>

#include "support/refusals.h"
#include "support/test_devices.h"

namespace stridemesh::test {
namespace {

using Ints = std::vector<std::int64_t>;

Ints ints(const DenseTensor& x) { return to_vector<std::int64_t>(x); }

class Indexing : public OnEachDevice {
 protected:
  static DenseTensor list(const Ints& values, DType dtype = DType::int64) {
    return to(to(from_vector(values), dtype), device());
  }
  static DenseTensor counting(const Dims& shape) {
    return reshape(arange(shape.product(), DType::int32, device()), shape);
  }
};
STRIDEMESH_ON_EACH_DEVICE(Indexing);

template <class Result>
concept CanBeAssigned = requires {
  std::declval<Result>() = 1;
};
static_assert(CanBeAssigned<decltype(DenseTensor()[{0, Slice()}])>);
static_assert(!CanBeAssigned<decltype(DenseTensor()[{0, DenseTensor()}])>);
static_assert(!CanBeAssigned<decltype(DenseTensor()[DenseTensor()])>);

TEST_P(Indexing, ResultDimsAreInNumpysOrder) {
  const DenseTensor x = counting({2, 3, 4});
  const DenseTensor i = list({0, 1, 2, 1, 0});
  const DenseTensor yes = full({}, true, DType::bool_, device());
  EXPECT_EQ((x[{Slice(), i, i}].shape()), (Dims{2, 5}));
  EXPECT_EQ((x[{Slice(), 0, i}].shape()), (Dims{2, 5}));
  EXPECT_EQ((x[{0, Slice(), i}].shape()), (Dims{5, 3}));
  EXPECT_EQ((x[{Slice(), i, Ellipsis(), i}].shape()), (Dims{5, 2}));
  EXPECT_EQ((x[{Slice(), i, NewAxis(), i}].shape()), (Dims{5, 2, 1}));
  EXPECT_EQ((x[{Slice(), yes, i}].shape()), (Dims{2, 5, 4}));
  EXPECT_EQ((x[{Slice(), yes, Slice(), i}].shape()), (Dims{5, 2, 3}));
  EXPECT_EQ(x[zeros({}, DType::bool_, device())].shape(), (Dims{0, 2, 3, 4}));
  EXPECT_EQ(ints(x[{1, Slice(), list({-1, 0})}]), (Ints{15, 19, 23, 12, 16, 20}));
}

TEST_P(Indexing, RefusesBadIndicesAndChangesNothing) {
  const DenseTensor x = counting({2, 3});
  const DenseTensor i = list({0, 1});
  EXPECT_REFUSED(IndexError, "index -4 is out of range for axis 1 of size 3",
                 index_put_(x, {NewAxis(), i, list({1, -4})}, 7));
  EXPECT_REFUSED(IndexError, "index 18446744073709551615", x[list({-1}, DType::uint64)]);
  EXPECT_REFUSED(IndexError, "of size 0", x[Slice(0, 0)][i]);
  EXPECT_REFUSED(IndexError, "(2,) and (3,) do not broadcast", x[{i, list({0, 1, 2})}]);
  EXPECT_REFUSED(IndexError, "too many", x[{i, i, i}]);
  EXPECT_REFUSED(IndexError, "ellipses", x[{Ellipsis(), i, Ellipsis()}]);
  EXPECT_REFUSED(IndexError, "not float32", x[to(i, DType::float32)]);
  EXPECT_REFUSED(IndexError, "axis 1 of size 3", x[{Slice(), to(i, DType::bool_)}]);
  EXPECT_REFUSED(ValueError, "does not broadcast", index_put_(x, {i}, i));
  EXPECT_REFUSED(ValueError, "read-only", fill_(x[i], 7));
  EXPECT_REFUSED(ValueError, "read-only", index_put_(x.as_read_only(), {i}, 7));
  EXPECT_REFUSED(ValueError, "no storage", x[DenseTensor({}, DType::int64, {1}, {1})]);
  EXPECT_REFUSED(TypeError, "integers", embedding(x, to(i, DType::bool_)));
  EXPECT_REFUSED(ValueError, "one dim", index_select(x, 0, unsqueeze(i, 0)));
  EXPECT_REFUSED(ValueError, "selects shape (2, 3)", index_add_(x, 0, i, x[0]));
  EXPECT_REFUSED(TypeError, "alpha", index_add_(x, 0, i, x, 0.5));
  EXPECT_REFUSED(ValueError, "dout has shape", index_get_grad(x, i, {i}));
  EXPECT_EQ(ints(x), (Ints{0, 1, 2, 3, 4, 5}));
}

TEST_P(Indexing, UncheckedIndicesStayInsideTheTensor) {
  const DenseTensor base = counting({6});
  const DenseTensor x = base[Slice(2, 4)];
  const DenseTensor ids = list({-3, 1, 2, INT64_MIN, INT64_MAX});
  {
    const UncheckedIndices unchecked;
    EXPECT_EQ(ints(x[ids]), (Ints{0, 3, 0, 0, 0}));
    EXPECT_EQ(ints(x[Slice(0, 0)][ids]), Ints(5));
    index_put_(x, {ids}, 10);
    index_put_(x, {ids}, 10, true);
  }
  EXPECT_EQ(ints(base), (Ints{0, 1, 2, 20, 4, 5}));
  EXPECT_REFUSED(IndexError, "index -3", x[ids]);
}

TEST_P(Indexing, SelectsAndAddsAlongADim) {
  const DenseTensor x = counting({2, 3});
  const DenseTensor ids = list({2, 2, 0}, DType::uint8);
  EXPECT_EQ(ints(index_select(x, -1, ids)), (Ints{2, 2, 0, 5, 5, 3}));
  EXPECT_EQ(index_select(x, 1, ids[0]).shape(), (Dims{2, 1}));
  EXPECT_EQ(ints(index_select_grad(x, x, 1, ids)), (Ints{2, 0, 1, 5, 0, 7}));
  EXPECT_EQ(ints(nonzero(x[{Slice(), Slice(0, 2)}])), (Ints{0, 1, 1, 0, 1, 1}));
  EXPECT_EQ(ints(index_add_(x, 1, ids, x, 10)), (Ints{20, 1, 12, 53, 4, 75}));
}

TEST_P(Indexing, SumsHalvesInFloat32) {
  for (const DType dtype : {DType::bfloat16, DType::float16}) {
    const DenseTensor x = full({2, 8}, 2048, dtype, device());
    const DenseTensor ids = zeros({2048}, DType::int32, device());
    index_put_(x, {ids}, 1, true);
    EXPECT_EQ(ints(x[{Slice(), 7}]), (Ints{4096, 2048}));
    index_add_(x, 0, ids, full({2048, 8}, 1, dtype, device()), 0.5);
    EXPECT_EQ(ints(x[{Slice(), 7}]), (Ints{5120, 2048}));
  }
}

TEST_P(Indexing, ReachesPastTwoGiB) {
  if (GetParam() == DeviceType::custom) GTEST_SKIP() << "the test device touches all its memory";
  constexpr std::int64_t kSize = (std::int64_t{1} << 31) + 16;
  const DenseTensor x = empty({kSize / 4, 4}, DType::uint8, device());
  index_put_(x, {list({0, -1}), list({1, 3})}, list({1, 2}));
  index_put_(view(x, {-1}), {list({kSize - 1})}, 5, true);
  EXPECT_EQ(ints(view(x, {-1})[list({kSize - 1, 1})]), (Ints{7, 1}));
  EXPECT_EQ(item(x[{-1, 3}]).to<int>(), 7);
}

TEST_P(Indexing, SelectedRowsStandForATable) {
  const SelectedRows sparse(list({3, 0, 3}, DType::int16), transpose(counting({2, 3})), 4);
  validate(sparse);
  EXPECT_EQ(ints(to_dense(sparse)), (Ints{1, 4, 0, 0, 0, 0, 2, 8}));
  const SelectedRows merged = merge_duplicates(sparse);
  EXPECT_EQ(ints(merged.rows()), (Ints{0, 3}));
  EXPECT_EQ(ints(merged.values()), (Ints{1, 4, 2, 8}));
  const DenseTensor table = counting({4, 2});
  EXPECT_EQ(ints(embedding_sparse_grad(table, sparse.values(), list({-1, 0, 3})).values()),
            ints(merged.values()));
  EXPECT_EQ(ints(sparse_add_(table, sparse, -2)), (Ints{-2, -7, 2, 3, 4, 5, 2, -9}));

  const SelectedRows prepared =
      prepare_data(sparse, {.dtype = DType::float32}, TransformFlag::contiguous_only());
  EXPECT_TRUE(prepared.values().is_contiguous());
  EXPECT_EQ(prepared.values().dtype(), DType::int32);
  EXPECT_EQ(ints(prepared.values()), ints(sparse.values()));

  const DenseTensor row = counting({1, 2});
  EXPECT_REFUSED(IndexError, "index -1", validate(SelectedRows(list({-1}), row, 4)));
  EXPECT_REFUSED(IndexError, "index 4", sparse_add_(table, SelectedRows(list({4}), row, 4)));
  EXPECT_REFUSED(ValueError, "(5, 2)", sparse_add_(table, SelectedRows(list({0}), row, 5)));
  EXPECT_REFUSED(ValueError, "one id to each row", SelectedRows(list({0, 1}), row, 4));
  EXPECT_REFUSED(ValueError, "SelectedRows", SelectedRows(list({0}), row, -1));
  EXPECT_REFUSED(TypeError, "integers", SelectedRows(list({0}, DType::float32), row, 4));
}

TEST(LoD, IsValidatedConvertedAndSplit) {
  const LoD lod = LoD::from_lengths({{2, 1}, {2, 0, 3}});
  EXPECT_EQ(lod.offsets(), (LoD::Levels{{0, 2, 3}, {0, 2, 2, 5}}));
  EXPECT_EQ(LoD::from_offsets(lod.offsets()).lengths(), (LoD::Levels{{2, 1}, {2, 0, 3}}));
  EXPECT_EQ(lod.split(2),
            (std::vector{LoD::from_lengths({{2}, {2, 0}}), LoD::from_lengths({{1}, {3}})}));
  std::int64_t rows = 0;
  for (const LoD& part : lod.split(5)) rows += part.rows();
  EXPECT_EQ(rows, 5);

  EXPECT_REFUSED(ValueError, "one level", LoD::from_offsets({}));
  EXPECT_REFUSED(ValueError, "start at 0", LoD::from_offsets({{1, 2}}));
  EXPECT_REFUSED(ValueError, "falls from 3 to 2", LoD::from_offsets({{0, 3, 2}}));
  EXPECT_REFUSED(ValueError, "has 1 sequences", LoD::from_offsets({{0, 2}, {0, 4}}));
  EXPECT_REFUSED(ValueError, "length -1", LoD::from_lengths({{2, -1}}));
  EXPECT_REFUSED(IndexError, "1:3", lod.slice(1, 3));
  EXPECT_REFUSED(ValueError, "covers 5 rows", zeros({4}).with_lod(lod));
}

TEST(LoD, FollowsDimZero) {
  const LoD lod = LoD::from_lengths({{1, 3}});
  const DenseTensor x = zeros({4, 4, 2}).with_lod(lod);
  const DenseTensor plain = x.without_lod();
  const DenseTensor ids = arange(4);
  const DenseTensor swapped = transpose(x, 1, 2);
  const std::vector<DenseTensor> keeping{x[Slice()],
                                         x[{Slice(), 1}],
                                         flip(x, {1}),
                                         swapped,
                                         unsqueeze(x, 1),
                                         diagonal(x, 0, 1, 2),
                                         unfold(x, 1, 2, 1),
                                         expand(x, {4, 4, 2}),
                                         view(x, {4, 8}),
                                         view(x, DType::uint8),
                                         as_real(as_complex(x)),
                                         reshape(swapped, {4, 8}),
                                         clone(x),
                                         contiguous(x),
                                         contiguous(swapped),
                                         to(x, DType::int8),
                                         to(x, test_device()),
                                         zeros_like(x),
                                         cat({plain, x}, 1),
                                         stack({x, x}, 1),
                                         prepare_data(swapped, {.contiguous = true}),
                                         x[{Slice(), ids}],
                                         embedding(plain, ids.with_lod(lod)),
                                         flip_grad(x, plain, {1}),
                                         index_select_grad(x, plain, 1, ids),
                                         unfold_grad(x, unfold(plain, 1, 2, 1), 1, 2, 1),
                                         index_put_(x, {ids}, 1)};
  for (const DenseTensor& y : keeping) {
    EXPECT_TRUE(y.lod() != nullptr && *y.lod() == lod) << "case " << &y - keeping.data();
  }
  const std::vector<DenseTensor> dropping{plain,
                                          x[0],
                                          x[Slice(1, {})],
                                          flip(x, {0}),
                                          transpose(x, 0, 1),
                                          unsqueeze(x, 0),
                                          diagonal(x),
                                          unfold(x, 0, 1, 1),
                                          expand(x, {4, 4, 4, 2}),
                                          view(x, {8, 4}),
                                          as_strided(x, {4}, {1}),
                                          cat({x, x}),
                                          stack({x, x, x, x}),
                                          x[ids],
                                          x[{Slice(), ids, NewAxis(), 0}]};
  for (const DenseTensor& y : dropping) EXPECT_EQ(y.lod(), nullptr) << &y - dropping.data();
}

}  // namespace
}  // namespace stridemesh::test
