#include "mock_cublas.h"

#include <deque>
#include <utility>

namespace mock = stridemesh::test::mock;

namespace {

std::function<cublasStatus_t(const mock::GemmCall&)> gemm_handler;
std::deque<cublasContext> handles;

}  // namespace

void mock::on_gemm(std::function<cublasStatus_t(const GemmCall&)> handler) {
  gemm_handler = std::move(handler);
}

int mock::cublas_handles() { return static_cast<int>(handles.size()); }

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
const char* cublasGetStatusString(cublasStatus_t /*status*/) { return "mock error"; }

cublasStatus_t cublasCreate(cublasHandle_t* handle) {
  *handle = &handles.emplace_back();
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode) {
  handle->math = mode;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
  handle->stream = stream;
  handle->workspace = nullptr;  // As cuBLAS does.
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace(cublasHandle_t handle, void* workspace, size_t /*bytes*/) {
  handle->workspace = workspace;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGemmStridedBatchedEx_64(
    cublasHandle_t handle, cublasOperation_t a_operation, cublasOperation_t b_operation, int64_t m,
    int64_t n, int64_t k, const void* alpha, const void* a, cudaDataType a_type, int64_t a_leading,
    long long a_stride, const void* b, cudaDataType b_type, int64_t b_leading, long long b_stride,
    const void* beta, void* c, cudaDataType c_type, int64_t c_leading, long long c_stride,
    int64_t batches, cublasComputeType_t compute, cublasGemmAlgo_t /*algorithm*/) {
  const mock::GemmMatrix left{a, a_type, a_operation, a_leading, a_stride};
  const mock::GemmMatrix right{b, b_type, b_operation, b_leading, b_stride};
  const mock::GemmMatrix out{c, c_type, CUBLAS_OP_N, c_leading, c_stride};
  return gemm_handler({*handle, m, n, k, batches, left, right, out, alpha, beta, compute});
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
