#include "emulator/cublas.h"

#include <array>
#include <thread>
#include <vector>

#include <stridemesh/dense/device_backend.h>
#include <stridemesh/dense/views.h>
#include <stridemesh/kernels/backend.h>
#include <stridemesh/kernels/cuda/compute/cublas.h>
#include <stridemesh/transform/copy.h>
#include <stridemesh/transform/creation.h>

#include "kernels/cuda/matmul_case.h"
#include "support/refusals.h"

namespace stridemesh::test {
namespace {

using detail::cuda::cublas_matmul;

/// Notes each call. The emulator holds them to cuBLAS's rules.
class Cublas : public testing::Test {
 protected:
  Cublas() {
    emulator::on_gemm([this](const emulator::GemmCall& call) {
      calls.push_back(call);
      return CUBLAS_STATUS_SUCCESS;
    });
  }
  ~Cublas() override { emulator::on_gemm(nullptr); }

  static DenseTensor matrices(const Dims& shape) {
    return zeros(shape, DType::float32, Device::cuda());
  }

  std::vector<emulator::GemmCall> calls;
};

TEST_F(Cublas, GetsEveryFormOfMatmulOnTheCurrentStream) {
  Random random(1);
  const Device device = Device::cuda(1);
  const auto stream = detail::cuda_backend().create_stream(device.index);
  const StreamGuard guard(device, stream.get());
  for (int i = 0; i < 40; ++i) {
    for (const DType dtype : {DType::float16, DType::bfloat16, DType::float32, DType::float64,
                              DType::complex64, DType::complex128}) {
      const MatmulCase product(random, dtype, 5);
      const std::array tensors{with_storage_on(product.out, device),
                               with_storage_on(product.a, device),
                               with_storage_on(product.b, device)};
      calls.clear();
      cublas_matmul(tensors);
      ASSERT_TRUE(product.is_right(tensors[0]));
      EXPECT_EQ(calls[0].handle.stream, stream.get());
      for (const emulator::GemmMatrix& x : {calls[0].a, calls[0].b, calls[0].c}) {
        EXPECT_EQ(reinterpret_cast<std::uintptr_t>(x.data) % 16, 0U);
      }
    }
  }
}

TEST_F(Cublas, MatmulWideReadsSixteenBitsAndWritesFloat32) {
  Random random(2);
  const Device device = Device::cuda();
  for (const DType dtype : {DType::float16, DType::bfloat16}) {
    const KernelFunction& wide = find_kernel("matmul_wide", DeviceType::cuda, dtype).function;
    for (int i = 0; i < 40; ++i) {
      MatmulCase product(random, dtype, 5);
      const DenseTensor room = full({product.out.numel() + 4}, 7, DType::float32);
      product.out = view(narrow(room, 0, i % 4, product.out.numel()), product.out.shape());
      const std::array tensors{with_storage_on(product.out, device),
                               with_storage_on(product.a, device),
                               with_storage_on(product.b, device)};
      wide(tensors, {});
      ASSERT_TRUE(product.is_right(tensors[0]));
    }
    // Neither 16-bit float can hold this sum.
    const DenseTensor terms = to(to(from_vector(std::vector{256, 1}, {1, 2}), dtype), device);
    const DenseTensor sum = matrices({1, 1});
    wide(std::array{sum, terms, transpose(terms)}, {});
    EXPECT_EQ(item(sum).to<float>(), 65537);
    EXPECT_EQ(calls.back().a.type, dtype == DType::float16 ? CUDA_R_16F : CUDA_R_16BF);
    EXPECT_EQ(calls.back().c.type, CUDA_R_32F);
  }
  for (const Kernel& kernel : reference_kernels()) EXPECT_NE(kernel.op, "matmul_wide");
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
  const int handles = emulator::cublas_handles();
  std::thread([&] { cublas_matmul(tensors); }).join();
  synchronize(Device::cuda());
  EXPECT_EQ(emulator::cublas_handles(), handles);
  emulator::on_gemm([](const emulator::GemmCall&) { return CUBLAS_STATUS_NOT_SUPPORTED; });
  EXPECT_REFUSED(DeviceError, "[matmul] cuBLAS failed: emulated error", cublas_matmul(tensors));
}

}  // namespace
}  // namespace stridemesh::test
