// Holds each call to cuBLAS's rules, and multiplies by plain loops. The library loads cuBLAS by
// name, so the linker sends its dlopen and dlsym here.

#include "emulator/cublas.h"

#include <complex>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include <dlfcn.h>

#include <stridemesh/dense/scalar.h>

#include "emulator/emulator.h"

namespace stridemesh::test::emulator {
namespace {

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

std::function<cublasStatus_t(const GemmCall&)> gemm_observer;
std::mutex handles_mutex;
std::deque<cublasContext> handles;

void multiply(int device, const GemmCall& call) {
  const DType dtype = kGemmTypes.at(call.a.type).element;
  const DType written = kGemmTypes.at(call.c.type).element;
  const auto at = [&](const GemmMatrix& x, std::int64_t batch, std::int64_t row,
                      std::int64_t column) {
    if (x.operation == CUBLAS_OP_T) std::swap(row, column);
    const std::int64_t size = element_size(&x == &call.c ? written : dtype);
    const std::int64_t offset = (batch * x.batch_stride + column * x.leading + row) * size;
    return on_host(device, static_cast<const std::byte*>(x.data) + offset, size, &x == &call.c);
  };
  on_host(device, call.handle.workspace, 1, true);
  std::vector<GemmNumber> rows(call.m * call.k);
  std::vector<GemmNumber> columns(call.n * call.k);
  for (std::int64_t batch = 0; batch < call.batches; ++batch) {
    for (std::int64_t i = 0; i < std::ssize(rows); ++i) {
      rows[i] = Scalar(dtype, at(call.a, batch, i / call.k, i % call.k)).to<GemmNumber>();
    }
    for (std::int64_t i = 0; i < std::ssize(columns); ++i) {
      columns[i] = Scalar(dtype, at(call.b, batch, i % call.k, i / call.k)).to<GemmNumber>();
    }
    for (std::int64_t i = 0; i < call.m * call.n; ++i) {
      const GemmNumber* row = rows.data() + i % call.m * call.k;
      const GemmNumber* column = columns.data() + i / call.m * call.k;
      GemmNumber sum = 0;
      for (std::int64_t k = 0; k < call.k; ++k) {
        sum += is_complex(dtype) ? row[k] * column[k] : row[k].real() * column[k].real();
      }
      std::memcpy(at(call.c, batch, i % call.m, i / call.m), Scalar(sum).to(written).data(),
                  element_size(written));
    }
  }
}

cublasStatus_t gemm(cublasHandle_t handle, cublasOperation_t a_operation,
                    cublasOperation_t b_operation, int64_t m, int64_t n, int64_t k,
                    const void* alpha, const void* a, cudaDataType a_type, int64_t a_leading,
                    long long a_stride, const void* b, cudaDataType b_type, int64_t b_leading,
                    long long b_stride, const void* beta, void* c, cudaDataType c_type,
                    int64_t c_leading, long long c_stride, int64_t batches,
                    cublasComputeType_t compute, cublasGemmAlgo_t /*algorithm*/) {
  const GemmTypes types = kGemmTypes.at(a_type);
  const bool widens = element_size(types.element) == 2 && c_type == CUDA_R_32F;
  require(b_type == a_type && (c_type == a_type || widens) && compute == types.compute,
          "gemm's types");
  require(Scalar(types.scale, alpha).to<GemmNumber>() == 1.0 &&
              Scalar(types.scale, beta).to<GemmNumber>() == 0.0,
          "gemm's alpha and beta");
  require(a_leading >= (a_operation == CUBLAS_OP_N ? m : k) &&
              b_leading >= (b_operation == CUBLAS_OP_N ? k : n) && c_leading >= m,
          "gemm's leading dims");
  require(a_stride >= 0 && b_stride >= 0, "gemm's batch strides");
  require(handle->math == CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION, "gemm's math mode");
  require(reinterpret_cast<std::uintptr_t>(handle->workspace) % 256 == 0, "gemm's workspace");
  const GemmMatrix left{a, a_type, a_operation, a_leading, a_stride};
  const GemmMatrix right{b, b_type, b_operation, b_leading, b_stride};
  const GemmMatrix out{c, c_type, CUBLAS_OP_N, c_leading, c_stride};
  const GemmCall call{*handle, m, n, k, batches, left, right, out};
  const cublasStatus_t status = gemm_observer ? gemm_observer(call) : CUBLAS_STATUS_SUCCESS;
  if (status != CUBLAS_STATUS_SUCCESS) return status;
  enqueue(handle->stream, [=, device = current_device()] { multiply(device, call); });
  return status;
}

const char* describe_status(cublasStatus_t /*status*/) { return "emulated error"; }

cublasStatus_t create_handle(cublasHandle_t* handle) {
  const std::lock_guard lock(handles_mutex);
  *handle = &handles.emplace_back();
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t set_math_mode(cublasHandle_t handle, cublasMath_t mode) {
  handle->math = mode;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t set_stream(cublasHandle_t handle, cudaStream_t stream) {
  handle->stream = stream;
  handle->workspace = nullptr;  // As cuBLAS does.
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t set_workspace(cublasHandle_t handle, void* workspace, size_t /*bytes*/) {
  handle->workspace = workspace;
  return CUBLAS_STATUS_SUCCESS;
}

/// The name of a function of cuBLAS, and ours, which must be of the same type.
#define EXPORT_AS(name, function) \
  { #name, reinterpret_cast < void*>(static_cast <decltype(&(name))>(function)) }

std::map<std::string_view, void*> cublas_symbols{EXPORT_AS(cublasGemmStridedBatchedEx_64, gemm),
                                                 EXPORT_AS(cublasCreate_v2, create_handle),
                                                 EXPORT_AS(cublasGetStatusString, describe_status),
                                                 EXPORT_AS(cublasSetMathMode, set_math_mode),
                                                 EXPORT_AS(cublasSetStream_v2, set_stream),
                                                 EXPORT_AS(cublasSetWorkspace_v2, set_workspace)};

char driver_library = 0;

}  // namespace

void on_gemm(std::function<cublasStatus_t(const GemmCall&)> observer) {
  gemm_observer = std::move(observer);
}

int cublas_handles() { return static_cast<int>(handles.size()); }

// NOLINTBEGIN(readability-identifier-naming): the linker gives these names.
extern "C" {
void* __real_dlopen(const char* name, int flags);
void* __real_dlsym(void* library, const char* name);

void* __wrap_dlopen(const char* name, int flags) {
  const bool is_cublas = name != nullptr && std::string_view(name).starts_with("libcublas.so");
  if (name != nullptr && std::string_view(name) == "libcuda.so.1") return &driver_library;
  if (name != nullptr && std::string_view(name) == "libnccl.so.2") {
    Dl_info own{};  // This library exports the emulated NCCL.
    dladdr(&driver_library, &own);
    return __real_dlopen(own.dli_fname, flags);
  }
  return is_cublas ? &cublas_symbols : __real_dlopen(name, flags);
}

void* __wrap_dlsym(void* library, const char* name) {
  if (library == &driver_library) return driver_symbol(name);
  return library == &cublas_symbols ? cublas_symbols.at(name) : __real_dlsym(library, name);
}
}
// NOLINTEND(readability-identifier-naming)

}  // namespace stridemesh::test::emulator
