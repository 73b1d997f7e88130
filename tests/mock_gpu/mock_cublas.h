#pragma once

// A library with cuBLAS's name, whose gemm hands its arguments to the test.

#include <cstdint>
#include <functional>

#include <cublas_v2.h>

struct cublasContext {
  cudaStream_t stream = nullptr;
  cublasMath_t math = CUBLAS_DEFAULT_MATH;
  void* workspace = nullptr;
};

namespace stridemesh::test::mock {

/// Column-major. Strides count elements.
struct GemmMatrix {
  const void* data;
  cudaDataType type;
  cublasOperation_t operation;
  std::int64_t leading;
  std::int64_t batch_stride;
};

/// c = alpha op(a) op(b) + beta c.
struct GemmCall {
  cublasContext handle;
  std::int64_t m, n, k, batches;
  GemmMatrix a, b, c;
  const void* alpha;
  const void* beta;
  cublasComputeType_t compute;
};

void on_gemm(std::function<cublasStatus_t(const GemmCall&)> handler);
int cublas_handles();

}  // namespace stridemesh::test::mock
