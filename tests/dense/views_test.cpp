// Views against the command's reference, which knows no strides: it lists where each element lies.

#include <algorithm>
#include <complex>

#include <stridemesh/dense/views.h>
#include <stridemesh/tools/command/reference.h>
#include <stridemesh/transform/creation.h>

#include "kernels/strided.h"
#include "support/refusals.h"

namespace stridemesh::test {
namespace {

using Values = std::vector<std::int64_t>;
using Bound = std::optional<std::int64_t>;

/// Its elements are single bytes, so their places are positions.
command::Reference model_of(const Dims& shape) {
  return command::Reference::from_row_major({shape.begin(), shape.end()}, DType::uint8,
                                            std::string(shape.product(), '\0'));
}

command::Reference model_slice(const command::Reference& model, int dim, const Slice& range) {
  command::ViewStep step;
  step.index.assign(dim, Slice());
  step.index.emplace_back(range);
  return command::apply_view_chain(model, {step});
}

/// Takes the same random views of a tensor and of its model.
class Chain {
 public:
  Chain(Random& random, const Dims& shape)
      : x(empty(shape, DType::int32)), model(model_of(shape)), random_(random) {}

  void take_a_view() {
    if (x.ndim() == 0) return add_dim();
    constexpr std::array kViews{&Chain::slice_dim,    &Chain::select_index, &Chain::narrow_dim,
                                &Chain::flip_dim,     &Chain::permute_dims, &Chain::swap_dims,
                                &Chain::add_dim,      &Chain::drop_units,   &Chain::take_diagonal,
                                &Chain::take_windows, &Chain::broadcast,    &Chain::split_dim};
    dim_ = static_cast<int>(random_.between(0, x.ndim() - 1));
    size_ = x.shape()[dim_];
    (this->*kViews[random_.between(0, kViews.size() - 1)])();
  }

  DenseTensor x;
  command::Reference model;

 private:
  /// An index into `count` things, counted from either end.
  std::int64_t spelled(std::int64_t index, std::int64_t count) {
    return random_.one_in(2) ? index : index - count;
  }
  std::int64_t dim() { return spelled(dim_, x.ndim()); }

  void follow(std::string_view method, const Dims& arguments) {
    const std::string text = detail::concat(method, "(", detail::join(arguments), ")");
    model = command::apply_view_chain(model, command::parse_view_chain(text));
  }

  void slice_dim() {
    const auto bound = [&] {
      return random_.one_in(2) ? Bound() : random_.between(-size_ - 2, size_ + 2);
    };
    const Slice range{bound(), bound(), random_.between(1, 3) * (random_.one_in(2) ? 1 : -1)};
    x = slice(x, dim(), range);
    model = model_slice(model, dim_, range);
  }

  void select_index() {
    if (size_ == 0) return;
    const std::int64_t i = random_.between(0, size_ - 1);
    x = random_.one_in(2) ? select(x, dim(), spelled(i, size_)) : unbind(x, dim()).at(i);
    follow("select", {dim_, i});
  }

  void narrow_dim() {
    const std::int64_t start = random_.between(0, size_ / 2);
    const std::int64_t length = random_.between((size_ - start) / 2, size_ - start);
    x = random_.one_in(2) ? narrow(x, dim(), start, length)
                          : split(x, {start, length, size_ - start - length}, dim()).at(1);
    follow("narrow", {dim_, start, length});
  }

  void flip_dim() {
    x = flip(x, {dim()});
    follow("flip", {dim_});
  }

  void permute_dims() {
    const Dims order = random_.permutation(x.ndim());
    x = permute(x, order);
    follow("permute", order);
  }

  void swap_dims() {
    const bool all = random_.one_in(2);
    x = all ? transpose(x) : transpose(x, dim(), -1);
    all ? follow("T", {}) : follow("transpose", {dim_, -1});
  }

  void add_dim() {
    const std::int64_t d = random_.between(0, x.ndim());
    x = unsqueeze(x, spelled(d, x.ndim() + 1));
    follow("unsqueeze", {d});
  }

  void drop_units() {
    const bool all = random_.one_in(2);
    x = all ? squeeze(x) : squeeze(x, dim());
    follow("squeeze", all ? Dims() : Dims{dim_});
  }

  void take_diagonal() {
    const auto other = static_cast<int>(random_.between(0, x.ndim() - 1));
    if (other == dim_) return;
    const std::int64_t offset = random_.between(-3, 3);
    x = diagonal(x, offset, dim(), other);
    follow("diagonal", {offset, dim_, other});
  }

  void take_windows() {
    const std::int64_t length = random_.between(std::min<std::int64_t>(size_, 1), size_);
    const std::int64_t step = random_.between(1, 3);
    x = unfold(x, dim(), length, step);
    follow("unfold", {dim_, length, step});
  }

  void broadcast() {
    Dims shape = x.shape();
    shape[dim_] = size_ == 1 ? random_.between(0, 3) : -1;
    shape.insert(shape.begin(), 2);
    x = expand(x, shape);
    follow("expand", shape);
  }

  void split_dim() {
    if (size_ % 2 != 0) return;
    Dims shape = x.shape();
    shape[dim_] /= 2;
    shape.insert(shape.begin() + dim_, 2);
    x = view(x, shape);
    follow("view", shape);
  }

  Random& random_;
  int dim_ = 0;
  std::int64_t size_ = 0;
};

TEST(Views, RandomChainsMatchTheModel) {
  Random random(1);
  for (int trial = 0; trial < 3000; ++trial) {
    Dims shape;
    for (std::int64_t n = random.between(0, 4); n > 0; --n) shape.push_back(random.between(1, 6));
    Chain chain(random, shape);
    const std::byte* memory = chain.x.storage().data();
    for (int step = 0; step < 6; ++step) {
      chain.take_a_view();
      ASSERT_EQ(chain.x.shape(), Dims(chain.model.shape)) << "trial " << trial;
      ASSERT_EQ(positions_of(chain.x), chain.model.places) << "trial " << trial;
      ASSERT_EQ(chain.x.storage().data(), memory);
    }
  }
}

TEST(Views, SlicesFollowPythonAtExtremeValues) {
  std::vector<Bound> bounds{std::nullopt, INT64_MIN, INT64_MIN + 1, INT64_MAX};
  for (int i = -7; i <= 7; ++i) bounds.emplace_back(i);
  for (const std::int64_t size : {0, 1, 5}) {
    const DenseTensor x = as_strided(empty({15}), {size}, {3});
    for (const Bound start : bounds) {
      for (const Bound stop : bounds) {
        for (const Bound step : bounds) {
          if (step.value_or(0) == 0) continue;
          Values expected = model_slice(model_of({size}), 0, {start, stop, *step}).places;
          for (std::int64_t& index : expected) index *= 3;
          ASSERT_EQ(positions_of(x[Slice(start, stop, *step)]), expected);
        }
      }
    }
  }
  EXPECT_EQ(positions_of(empty({11})[Slice({}, {}, -1)][Slice(1, {}, 3)]), (Values{9, 6, 3, 0}));
  EXPECT_EQ(diagonal(empty({3, 4}), INT64_MIN).numel(), 0);
  EXPECT_EQ(positions_of(unfold(empty({5}), 0, 2, INT64_MAX)), (Values{0, 1}));
}

TEST(Views, IndexMixesIntegersSlicesNewAxesAndAnEllipsis) {
  const DenseTensor x = empty({2, 3, 4});
  const DenseTensor y = x[{-1, NewAxis(), Ellipsis(), Slice(1, {}, 2)}];
  EXPECT_EQ(y.shape(), (Dims{1, 3, 2}));
  EXPECT_EQ(positions_of(y), (Values{13, 15, 17, 19, 21, 23}));
  EXPECT_EQ(positions_of(x[{1, 2, Ellipsis(), 3}]), Values{23});
  EXPECT_EQ(positions_of(empty({4, 5})[{Slice(), 3}]), (Values{3, 8, 13, 18}));
}

TEST(Views, SplitByOneSizeLeavesAShortLastPiece) {
  const std::vector<DenseTensor> pieces = split(empty({7}), 3);
  ASSERT_EQ(pieces.size(), 3);
  EXPECT_EQ(positions_of(pieces[1]), (Values{3, 4, 5}));
  EXPECT_EQ(positions_of(pieces[2]), Values{6});
}

TEST(Views, ComplexPartsShareTheElements) {
  const DenseTensor parts = view(arange(12, DType::float32), {2, 3, 2});
  const DenseTensor z = transpose(as_complex(parts));
  EXPECT_EQ(item(z[{2, 1}]).to<std::complex<float>>(), std::complex<float>(10, 11));
  EXPECT_EQ(positions_of(real(z)), (Values{0, 6, 2, 8, 4, 10}));
  EXPECT_EQ(positions_of(imag(z)), (Values{1, 7, 3, 9, 5, 11}));
  EXPECT_EQ(as_real(z).raw_data(), parts.raw_data());
  EXPECT_EQ(positions_of(real(parts)), positions_of(parts));
}

TEST(Views, AsComplexRefusesWhatIsNotPairs) {
  const DenseTensor x = empty({4, 6});
  EXPECT_REFUSED(TypeError, "int32", as_complex(empty({2}, DType::int32)));
  EXPECT_REFUSED(ValueError, "size 2", as_complex(x));
  EXPECT_REFUSED(ValueError, "size 2", as_complex(empty({})));
  EXPECT_REFUSED(ValueError, "stride 1", as_complex(slice(x, 1, {0, 4, 2})));
  EXPECT_REFUSED(ValueError, "offset", as_complex(slice(x, 1, {1, 3})));
  EXPECT_REFUSED(ValueError, "stride of dim 0", as_complex(slice(empty({4, 3}), 1, {0, 2})));
  EXPECT_EQ(as_complex(slice(empty({1, 3}), 1, {0, 2})).shape(), Dims{1});
  EXPECT_REFUSED(TypeError, "float32", as_real(x));
  EXPECT_REFUSED(TypeError, "float32", imag(x));
}

TEST(Views, AnotherDTypeSeesTheSameBytes) {
  const DenseTensor bytes = view(arange(16, DType::uint8), {2, 8});
  const DenseTensor words = view(bytes[{Slice({}, {}, -1), Slice(4, {})}], DType::uint16);
  EXPECT_EQ(to_vector<int>(words), (std::vector{0x0D0C, 0x0F0E, 0x0504, 0x0706}));
  EXPECT_EQ(to_vector<int>(view(words, DType::int8)), (std::vector{12, 13, 14, 15, 4, 5, 6, 7}));
  EXPECT_REFUSED(ValueError, "whole number", view(bytes, DType::complex128));
  EXPECT_REFUSED(ValueError, "stride 1", view(transpose(bytes), DType::uint16));
}

TEST(Views, AsStridedStaysInsideTheStorage) {
  const DenseTensor x = empty({10})[Slice(4, 6)];
  EXPECT_EQ(positions_of(as_strided(x, {2, 2}, {5, -4})), (Values{4, 0, 9, 5}));
  EXPECT_REFUSED(ValueError, "storage that has 10", as_strided(x, {7}, {1}));
  EXPECT_REFUSED(ValueError, "as_strided", as_strided(x, {2}, {-1}, 0));
  EXPECT_REFUSED(ValueError, "overflow", as_strided(x, {3}, {INT64_MIN}));
  EXPECT_REFUSED(ValueError, "as_strided", as_strided(x, {2}, {1}, INT64_MAX));
  EXPECT_REFUSED(ValueError, "differ in length", as_strided(x, {2}, {1, 1}));
}

TEST(Views, BadArgumentsNameTheOp) {
  const DenseTensor x = empty({3, 4});
  EXPECT_REFUSED(ValueError, "step must not be 0", x[Slice({}, {}, 0)]);
  EXPECT_REFUSED(IndexError, "slice", slice(x, 2, {}));
  EXPECT_REFUSED(IndexError, "-4", select(x, 0, -4));
  EXPECT_REFUSED(IndexError, "select", select(x, 0, INT64_MIN));
  EXPECT_REFUSED(IndexError, "dim 1", x[{0, 4}]);
  EXPECT_REFUSED(IndexError, "too many", x[{0, 0, 0}]);
  EXPECT_REFUSED(IndexError, "ellipses", x[{Ellipsis(), Ellipsis()}]);
  EXPECT_REFUSED(IndexError, "narrow", narrow(x, 1, 2, INT64_MAX));
  EXPECT_REFUSED(IndexError, "unsqueeze", unsqueeze(x, 3));
  EXPECT_REFUSED(ValueError, "unsqueeze", unsqueeze(empty(Dims::filled(kMaxDims, 1)), 0));
  EXPECT_REFUSED(ValueError, "permute", permute(x, {0}));
  EXPECT_REFUSED(ValueError, "permute", permute(x, {1, -1}));
  EXPECT_REFUSED(ValueError, "diagonal", diagonal(x, 0, 1, 1));
  EXPECT_REFUSED(ValueError, "window of 5", unfold(x, 1, 5, 1));
  EXPECT_REFUSED(ValueError, "step", unfold(x, 1, 2, 0));
  EXPECT_REFUSED(ValueError, "(3, 5)", expand(x, {3, 5}));
  EXPECT_REFUSED(ValueError, "expand", expand(x, {-1, 3, 4}));
  EXPECT_REFUSED(ValueError, "expand", expand(x, {INT64_MAX, 3, 4}));
  EXPECT_REFUSED(ValueError, "split", split(x, {1, 1}));
  EXPECT_REFUSED(ValueError, "reshape()", view(transpose(x), {12}));
  EXPECT_REFUSED(ValueError, "view", view(x, {5, -1}));
  EXPECT_REFUSED(ValueError, "view", view(x, {-1, -1}));
}

}  // namespace
}  // namespace stridemesh::test
