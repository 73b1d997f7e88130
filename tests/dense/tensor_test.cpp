// DenseTensor's storage, dtypes and scalars.

#include <cmath>
#include <complex>
#include <utility>

#include <stridemesh/dense/views.h>
#include <stridemesh/transform/copy.h>

#include "support/refusals.h"

namespace stridemesh::test {
namespace {

TEST(DenseTensor, FreshTensorsAreOneBlockInTheirLayout) {
  EXPECT_EQ(empty({2, 3, 4, 5}).strides(), (Dims{60, 20, 5, 1}));
  const DenseTensor x = empty({2, 3, 4, 5}, DType::int16, {}, MemoryLayout::nhwc);
  EXPECT_EQ(x.strides(), (Dims{60, 1, 15, 3}));
  EXPECT_EQ(x.nbytes(), 240);
  EXPECT_EQ(x[Slice(1, {})].memory_layout(), MemoryLayout::nhwc);
  EXPECT_EQ(transpose(x).memory_layout(), MemoryLayout::nchw);
  EXPECT_EQ(empty({}).numel(), 1);
  EXPECT_TRUE(empty({0, 3}).has_storage());
  EXPECT_FALSE(DenseTensor().has_storage());
}

TEST(DenseTensor, RefusesImpossibleShapesAndTypes) {
  EXPECT_REFUSED(ValueError, "(2, -1)", empty({2, -1}));
  EXPECT_REFUSED(ValueError, "empty", empty({1LL << 31, 1LL << 31}));
  EXPECT_REFUSED(ValueError, "13", Dims(std::vector<std::int64_t>(13, 1)));
  EXPECT_REFUSED(ValueError, "storage that has 2",
                 DenseTensor(Storage::allocate(11), DType::int32, {3}, {1}));
  EXPECT_REFUSED(TypeError, "float32", empty({1}).data<int>());
  EXPECT_REFUSED(DeviceError, "cuda", empty({1}, DType::int8, Device::cuda(9999)));
}

TEST(DenseTensor, ReadOnlyPassesToEveryView) {
  const DenseTensor x = empty({4, 2}).as_read_only();
  for (const DenseTensor& y :
       {x[1], view(x, DType::uint8), as_complex(x), as_strided(x, {2}, {1})}) {
    EXPECT_TRUE(y.is_read_only());
  }
}

TEST(Storage, BorrowedMemoryIsNotCopiedAndItsOwnerOutlivesTheViews) {
  auto owner = std::make_shared<std::vector<int>>(std::vector{1, 2, 3, 4});
  const std::weak_ptr<void> alive = owner;
  int* last = &owner->back();
  DenseTensor x = from_blob(last, DType::int32, {4}, Dims{-1}, {}, std::move(owner))[3];
  EXPECT_EQ(x.data<int>(), last - 3);
  EXPECT_EQ(x.storage().nbytes(), 16);
  EXPECT_FALSE(alive.expired());
  x = DenseTensor();
  EXPECT_TRUE(alive.expired());
}

TEST(Storage, ViewsShareAVersionThatOnlyWritesChange) {
  const DenseTensor x = fill_(empty({4, 2}), 0);
  const DenseTensor other = clone(x);
  std::uint64_t seen = x.storage().version();
  const auto has_grown = [&] {
    const std::uint64_t before = std::exchange(seen, x.storage().version());
    return before < seen;
  };
  copy_(other, x);
  EXPECT_FALSE(has_grown());
  EXPECT_THROW(fill_(x.as_read_only(), 1), ValueError);
  EXPECT_FALSE(has_grown());
  fill_(view(x[1], DType::uint8), 1);
  EXPECT_TRUE(has_grown());
  copy_many_({transpose(x)}, {transpose(other)});
  EXPECT_TRUE(has_grown());
  EXPECT_EQ(DenseTensor().storage().version(), 0U);
}

TEST(Storage, RefusesNullAndMisalignedMemory) {
  alignas(8) std::array<std::byte, 16> bytes{};
  EXPECT_REFUSED(ValueError, "null", from_blob(nullptr, DType::int8, {1}));
  EXPECT_REFUSED(ValueError, "aligned to 4", from_blob(&bytes[2], DType::float32, {1}));
  EXPECT_EQ(from_blob(&bytes[4], DType::complex64, {1}).raw_data(), &bytes[4]);
  EXPECT_EQ(from_blob(nullptr, DType::int8, {0}).numel(), 0);
}

TEST(Storage, ThePoolReusesABlockOnlyAfterItsLastViewDies) {
  release_cached_memory(Device::cpu());
  DenseTensor x = empty({1 << 20})[Slice(5, 6)];
  const std::byte* block = x.storage().data();
  EXPECT_EQ(reinterpret_cast<std::uintptr_t>(block) % 64, 0);
  EXPECT_NE(empty({1 << 20}).raw_data(), block);
  x = DenseTensor();
  EXPECT_EQ(empty({(1 << 20) - 100}).raw_data(), block);
}

TEST(Dims, IsATriviallyCopyableVector) {
  static_assert(std::is_trivially_copyable_v<Dims>);
  const Dims original{1, 2, 3};
  Dims dims = original;
  EXPECT_EQ(*dims.insert(dims.begin() + 1, 2, 7), 7);
  dims.insert(dims.end() - 1, original.rbegin(), original.rend());
  EXPECT_EQ(dims, (Dims{1, 7, 7, 2, 3, 2, 1, 3}));
  EXPECT_EQ(*dims.erase(dims.begin() + 1, dims.begin() + 4), 3);
  dims.erase(dims.end() - 1);
  dims.resize(5);
  EXPECT_EQ(dims, (Dims{1, 3, 2, 1, 0}));
  EXPECT_LT(original, dims);
  dims.assign(original.begin(), original.end());  // What lies past the end does not count.
  EXPECT_EQ(dims, original);
  EXPECT_REFUSED(IndexError, "index 3", dims.at(3));

  dims.assign(kMaxDims, 4);
  EXPECT_REFUSED(ValueError, "13 entries", dims.push_back(1));
  EXPECT_REFUSED(ValueError, "13 entries", dims.insert(dims.begin(), 1));
  EXPECT_REFUSED(ValueError, "20 entries", dims.resize(20));
  EXPECT_EQ(dims, Dims::filled(kMaxDims, 4));
}

TEST(DType, NamesRoundTrip) {
  for (const DType dtype : kAllDTypes) EXPECT_EQ(parse_dtype(to_string(dtype)), dtype);
  EXPECT_EQ(to_string(DType::bool_), "bool");
  EXPECT_EQ(to_string(dtype_of<Float8E5M2>()), "float8_e5m2");
  EXPECT_EQ(to_string(dtype_of<unsigned short>()), "uint16");
  EXPECT_EQ(to_string(dtype_of<std::complex<double>>()), "complex128");
  EXPECT_REFUSED(Error, "float33", parse_dtype("float33"));
}

TEST(Scalar, KeepsItsValueExactly) {
  EXPECT_EQ(Scalar(INT64_MAX - 1).to<std::int64_t>(), INT64_MAX - 1);
  EXPECT_EQ(to_string(Scalar(UINT64_MAX)), "18446744073709551615");
  EXPECT_EQ(to_string(Scalar(std::complex(1.5, -2.0))), "(1.5-2j)");
  EXPECT_EQ(to_string(Scalar(0.1)), "0.1");
  EXPECT_TRUE(std::signbit(Scalar(-0.0).to<float>()));
}

TEST(Scalar, CastsAreDefinedForEveryValue) {
  EXPECT_EQ(Scalar(-2.9).to<int>(), -2);
  EXPECT_EQ(Scalar(NAN).to<int>(), 0);
  EXPECT_EQ(Scalar(1e30).to<std::int64_t>(), INT64_MAX);
  EXPECT_EQ(Scalar(-INFINITY).to<std::int64_t>(), INT64_MIN);
  EXPECT_EQ(Scalar(1e19).to<std::uint64_t>(), 10000000000000000000ULL);
  EXPECT_EQ(Scalar(300).to<std::uint8_t>(), 44);
  EXPECT_EQ(Scalar(-1.0).to<std::uint8_t>(), 255);
  EXPECT_EQ(Scalar(std::complex(3.5, 4.0)).to<double>(), 3.5);
  EXPECT_TRUE(Scalar(std::complex(0.0, 1.0)).to<bool>());
  EXPECT_TRUE(Scalar(256).to<bool>());
  EXPECT_TRUE(Scalar(NAN).to<bool>());
  EXPECT_FALSE(Scalar(-0.0).to<bool>());
  const std::uint8_t two = 2;
  EXPECT_EQ(Scalar(DType::bool_, &two).to<int>(), 1);
}

TEST(Scalar, CheckedCastRefusesWhatDoesNotFit) {
  const auto cast = [](const Scalar& value, DType dtype) {
    return detail::checked_cast("op", value, dtype).to<double>();
  };
  EXPECT_EQ(cast(255, DType::uint8), 255);
  EXPECT_EQ(cast(-128.0, DType::int8), -128);
  EXPECT_EQ(cast(std::complex(2.0, 0.0), DType::float16), 2);
  EXPECT_REFUSED(ValueError, "256", cast(256, DType::uint8));
  EXPECT_REFUSED(ValueError, "-1", cast(-1, DType::uint64));
  EXPECT_REFUSED(ValueError, "int64", cast(UINT64_MAX, DType::int64));
  EXPECT_REFUSED(ValueError, "int64", cast(0x1p63, DType::int64));
  EXPECT_REFUSED(ValueError, "nan", cast(NAN, DType::int32));
  EXPECT_REFUSED(TypeError, "complex", cast(std::complex(0.0, 1.0), DType::float32));
}

}  // namespace
}  // namespace stridemesh::test
