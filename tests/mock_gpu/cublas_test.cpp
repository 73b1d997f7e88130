#include <array>
#include <complex>
#include <cstring>
#include <map>
#include <thread>
#include <vector>

#include <stridemesh/dense/device_backend.h>
#include <stridemesh/dense/views.h>
#include <stridemesh/kernels/cuda/compute/cublas.h>
#include <stridemesh/transform/creation.h>

#include "kernels/cuda/matmul_case.h"
#include "mock_gpu/mock_cublas.h"
#include "mock_gpu/mock_gpu.h"
#include "support/refusals.h"

namespace stridemesh::test {
namespace {

using detail::cuda::cublas_matmul;
using GemmNumber = std::complex<double>;

/// For the data type: its dtype, that of alpha and beta, and the compute type, from cuBLAS's table.
struct GemmTypes {
  DType element;
  DType scale;
  cublasComputeType_t compute;
};
const std::map<cudaDataType, GemmTypes> kGemmTypes{
    {CUDA_R_16F, {DType::float16, DType::float32, CUBLAS_COMPUTE_32F}},
    {CUDA_R_16BF, {DType::bfloat16, DType::float32, CUBLAS_COMPUTE_32F}},
    {CUDA_R_32F, {DType::float32, DType::float32, CUBLAS_COMPUTE_32F}},
    {CUDA_R_64F, {DType::float64, DType::float64, CUBLAS_COMPUTE_64F}},
    {CUDA_C_32F, {DType::complex64, DType::complex64, CUBLAS_COMPUTE_32F}},
    {CUDA_C_64F, {DType::complex128, DType::complex128, CUBLAS_COMPUTE_64F}}};

void multiply_by_columns(const mock::GemmCall& call, DType dtype) {
  const auto at = [&](const mock::GemmMatrix& x, std::int64_t batch, std::int64_t row,
                      std::int64_t column) {
    if (x.operation == CUBLAS_OP_T) std::swap(row, column);
    return static_cast<std::byte*>(const_cast<void*>(x.data)) +
           (batch * x.batch_stride + column * x.leading + row) * element_size(dtype);
  };
  for (std::int64_t index = 0; index < call.batches * call.n * call.m; ++index) {
    const std::int64_t i = index % call.m;
    const std::int64_t j = index / call.m % call.n;
    const std::int64_t batch = index / call.m / call.n;
    GemmNumber sum = 0;
    for (std::int64_t k = 0; k < call.k; ++k) {
      sum += Scalar(dtype, at(call.a, batch, i, k)).to<GemmNumber>() *
             Scalar(dtype, at(call.b, batch, k, j)).to<GemmNumber>();
    }
    std::memcpy(at(call.c, batch, i, j), Scalar(sum).to(dtype).data(), element_size(dtype));
  }
}

/// Holds each call to cuBLAS's rules, and queues it on its stream.
class Cublas : public testing::Test {
 protected:
  Cublas() {
    mock::on_gemm([this](const mock::GemmCall& call) {
      const GemmTypes types = kGemmTypes.at(call.c.type);
      EXPECT_TRUE(call.a.type == call.c.type && call.b.type == call.c.type);
      EXPECT_EQ(call.compute, types.compute);
      EXPECT_EQ(Scalar(types.scale, call.alpha).to<GemmNumber>(), 1.0);
      EXPECT_EQ(Scalar(types.scale, call.beta).to<GemmNumber>(), 0.0);
      EXPECT_GE(call.a.leading, call.a.operation == CUBLAS_OP_N ? call.m : call.k);
      EXPECT_GE(call.b.leading, call.b.operation == CUBLAS_OP_N ? call.k : call.n);
      EXPECT_GE(call.c.leading, call.m);
      EXPECT_TRUE(call.a.batch_stride >= 0 && call.b.batch_stride >= 0);
      EXPECT_EQ(call.handle.math, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION);
      EXPECT_NE(call.handle.workspace, nullptr);
      EXPECT_EQ(reinterpret_cast<std::uintptr_t>(call.handle.workspace) % 256, 0U);
      calls.push_back(call);
      mock::enqueue(call.handle.stream, [=] { multiply_by_columns(call, types.element); });
      return CUBLAS_STATUS_SUCCESS;
    });
  }

  static DenseTensor matrices(const Dims& shape) {
    return zeros(shape, DType::float32, Device::cuda());
  }

  std::vector<mock::GemmCall> calls;
};

TEST_F(Cublas, GetsEveryFormOfMatmulOnTheCurrentStream) {
  Random random(1);
  const Device device = Device::cuda(1);
  const auto stream = detail::cuda_backend().create_stream(device.index);
  const StreamGuard guard(device, stream.get());
  for (int i = 0; i < 40; ++i) {
    for (const auto& entry : kGemmTypes) {
      const MatmulCase product(random, entry.second.element, 5);
      const std::array tensors{with_storage_on(product.out, device),
                               with_storage_on(product.a, device),
                               with_storage_on(product.b, device)};
      calls.clear();
      cublas_matmul(tensors);
      ASSERT_TRUE(product.is_right(tensors[0]));
      EXPECT_EQ(calls[0].handle.stream, stream.get());
      for (const mock::GemmMatrix& x : {calls[0].a, calls[0].b, calls[0].c}) {
        EXPECT_EQ(reinterpret_cast<std::uintptr_t>(x.data) % 16, 0U);
      }
    }
  }
}

TEST_F(Cublas, TakesTransposesAndBatchesInOneCallWithNoCopy) {
  const DenseTensor weights = transpose(matrices({5, 4}));
  cublas_matmul(
      std::array{matrices({2, 3, 6, 5}), matrices({2, 3, 6, 4}), expand(weights, {2, 3, 4, 5})});
  cublas_matmul(std::array{matrices({2, 3, 6, 5}), transpose(matrices({2, 3, 4, 6}), 2, 3),
                           matrices({2, 3, 4, 5})});
  synchronize(Device::cuda());
  ASSERT_EQ(calls.size(), 2U);
  EXPECT_EQ(calls[0].a.data, weights.raw_data());
  EXPECT_EQ(calls[0].a.operation, CUBLAS_OP_T);
  EXPECT_EQ(calls[0].n, 36);
  EXPECT_EQ(calls[1].batches, 6);
}

TEST_F(Cublas, ThreadsThatComeAndGoShareAHandleAndFailuresAreReported) {
  const std::array tensors{matrices({2, 2}), matrices({2, 2}), matrices({2, 2})};
  cublas_matmul(tensors);
  const int handles = mock::cublas_handles();
  std::thread([&] { cublas_matmul(tensors); }).join();
  synchronize(Device::cuda());
  EXPECT_EQ(mock::cublas_handles(), handles);
  mock::on_gemm([](const mock::GemmCall&) { return CUBLAS_STATUS_NOT_SUPPORTED; });
  EXPECT_REFUSED(DeviceError, "[matmul] cuBLAS failed: mock error", cublas_matmul(tensors));
}

}  // namespace
}  // namespace stridemesh::test
