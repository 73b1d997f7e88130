#pragma once

// What tests can see of the emulated cuBLAS.

#include <cstdint>
#include <functional>

#include <cublas_v2.h>

struct cublasContext {
  cudaStream_t stream = nullptr;
  cublasMath_t math = CUBLAS_DEFAULT_MATH;
  void* workspace = nullptr;
};

namespace stridemesh::test::emulator {

/// Column-major. Strides count elements.
struct GemmMatrix {
  const void* data;
  cudaDataType type;
  cublasOperation_t operation;
  std::int64_t leading;
  std::int64_t batch_stride;
};

/// c = op(a) op(b).
struct GemmCall {
  cublasContext handle;
  std::int64_t m, n, k, batches;
  GemmMatrix a, b, c;
};

/// `observer` sees each call from now on, and may make it fail. Null removes it.
void on_gemm(std::function<cublasStatus_t(const GemmCall&)> observer);
int cublas_handles();

}  // namespace stridemesh::test::emulator
