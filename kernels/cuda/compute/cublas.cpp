// cuBLAS is loaded when it is first needed: it is hundreds of megabytes that most programs can do
// without. A program that has loaded it already, as PyTorch has, shares its copy.

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include <cublas_v2.h>
#include <dlfcn.h>

#include <stridemesh/dense/cuda/runtime.h>
#include <stridemesh/dense/int_math.h>
#include <stridemesh/kernels/compute_ops.h>
#include <stridemesh/kernels/cuda/compute/cublas.h>
#include <stridemesh/kernels/loop_plan.h>

namespace stridemesh::detail::cuda {
namespace {

constexpr std::string_view kMatmul = "matmul";
/// NVIDIA's advice for Hopper, which is more than earlier GPUs ask for.
constexpr std::int64_t kWorkspaceBytes = std::int64_t{32} << 20;
constexpr std::int64_t kWorkspaceAlignment = 256;
/// cuBLAS picks its kernel, and so its order of adding, by how operands are aligned, up to this.
constexpr std::int64_t kOperandAlignment = 16;

class Cublas {
 public:
  static Cublas& instance() {
    static auto* const cublas = new Cublas;  // Never destroyed: the runtime may have gone by then.
    return *cublas;
  }

  void check(cublasStatus_t status) const {
    if (status == CUBLAS_STATUS_SUCCESS) return;
    fail<DeviceError>(kMatmul, "cuBLAS failed: ", describe_(status));
  }

  /// A handle for this thread alone, on the current stream. Handles are slow to make, and ranks on
  /// threads come and go, so it goes back to a list when it is dropped.
  std::shared_ptr<cublasContext> borrow_handle(int index, std::byte* workspace) {
    std::shared_ptr<cublasContext> handle(take_handle(index), [this, index](cublasHandle_t used) {
      const std::lock_guard lock(mutex_);
      idle_[index].push_back(used);
    });
    // No TF32, and sums that cuBLAS splits stay in float32.
    check(set_math_mode_(handle.get(), CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION));
    check(set_stream_(handle.get(), current_stream(index)));  // This resets the workspace.
    check(set_workspace_(handle.get(), workspace, kWorkspaceBytes));
    return handle;
  }

  decltype(&cublasGemmStridedBatchedEx_64) gemm = nullptr;

 private:
  Cublas() {
    const std::string name = concat("libcublas.so.", CUBLAS_VER_MAJOR);
    void* library = dlopen(name.c_str(), RTLD_LAZY);
    if (library == nullptr) {
      library = dlopen(concat(STRIDEMESH_CUBLAS_FOLDER "/", name).c_str(), RTLD_LAZY);
    }
    if (library == nullptr) {
      fail<DeviceError>(kMatmul, "cannot load ", name,
                        "; install it with `pip install 'cuda-toolkit[cublas]==", CUBLAS_VER_MAJOR,
                        ".*'`, or put its folder on LD_LIBRARY_PATH: ", dlerror());
    }
    const auto find = [&]<class Function>(Function& function, const char* symbol) {
      function = reinterpret_cast<Function>(dlsym(library, symbol));
      if (function == nullptr) fail<DeviceError>(kMatmul, name, " has no ", symbol);
    };
    find(gemm, "cublasGemmStridedBatchedEx_64");
    find(create_, "cublasCreate_v2");
    find(describe_, "cublasGetStatusString");
    find(set_math_mode_, "cublasSetMathMode");
    find(set_stream_, "cublasSetStream_v2");
    find(set_workspace_, "cublasSetWorkspace_v2");
  }

  cublasHandle_t take_handle(int index) {
    cublasHandle_t handle = nullptr;
    const std::lock_guard lock(mutex_);
    std::vector<cublasHandle_t>& idle = idle_[index];
    if (idle.empty()) {
      check(create_(&handle));
    } else {
      handle = idle.back();
      idle.pop_back();
    }
    return handle;
  }

  decltype(&cublasCreate_v2) create_ = nullptr;
  decltype(&cublasGetStatusString) describe_ = nullptr;
  decltype(&cublasSetMathMode) set_math_mode_ = nullptr;
  decltype(&cublasSetStream_v2) set_stream_ = nullptr;
  decltype(&cublasSetWorkspace_v2) set_workspace_ = nullptr;
  std::mutex mutex_;
  std::map<int, std::vector<cublasHandle_t>> idle_;
};

cudaDataType_t cublas_type_of(DType dtype) {
  constexpr std::array kTypes{CUDA_R_16F, CUDA_R_16BF, CUDA_R_32F,
                              CUDA_R_64F, CUDA_C_32F,  CUDA_C_64F};
  return kTypes.at(static_cast<std::size_t>(dtype) - static_cast<std::size_t>(DType::float16));
}

std::int64_t address_of(const void* pointer) { return reinterpret_cast<std::intptr_t>(pointer); }

void copy_bytes(std::byte* target, const std::byte* source, std::int64_t bytes, Device device) {
  check(kMatmul, cudaMemcpyAsync(target, source, bytes, cudaMemcpyDeviceToDevice,
                                 current_stream(device.index)));
}

/// x, or a tensor of the same strides whose first element is aligned. So a result does not depend
/// on where a replica's shard happens to lie.
DenseTensor aligned(const DenseTensor& x, bool keep_values) {
  const std::int64_t first = address_of(x.raw_data());
  if (first % kOperandAlignment == 0) return x;
  const auto [begin, end] = address_range(x);
  const std::int64_t lead = ceil_div(first - begin, kOperandAlignment) * kOperandAlignment;
  const Storage storage = Storage::allocate(lead + end - first, x.device());
  if (keep_values) {
    copy_bytes(storage.data() + lead - (first - begin), x.raw_data() - (first - begin), end - begin,
               x.device());
  }
  return {storage, x.dtype(), x.shape(), x.strides(), lead / element_size(x.dtype())};
}

/// A matmul as calls of a strided, batched gemm. Strides count elements of (out, a, b).
struct GemmPlan {
  GemmPlan(const DenseTensor& out, const DenseTensor& a, const DenseTensor& b)
      : m(out.size(-2)),
        n(out.size(-1)),
        k(a.size(-1)),
        a_form(*blas_form(a)),
        b_form(*blas_form(b)) {
    for (int d = out.ndim() - 3; d >= 0; --d) {
      calls.loops.push_back({out.shape()[d], {out.strides()[d], a.strides()[d], b.strides()[d]}});
    }
    merge_loops(calls);
    // Where a's rows run on through the batch, and b stays, the matrices are one tall one.
    LoopPlan::Loop& next = calls.loops[0];
    if (!a_form.transposed && next.strides[1] == m * a_form.leading && next.strides[2] == 0) {
      m *= std::exchange(next.size, 1);
    }
    // cuBLAS says nothing of negative batch strides.
    const auto reach = [](const LoopPlan::Loop& loop) {
      return loop.strides[1] < 0 || loop.strides[2] < 0 ? 0 : loop.size;
    };
    LoopPlan::Loop& longest =
        *std::max_element(calls.loops.begin(), calls.loops.end(),
                          [&](const auto& x, const auto& y) { return reach(x) < reach(y); });
    if (reach(longest) > 1) std::swap(batch, longest);
  }

  std::array<std::int64_t, 3> offsets_of(std::int64_t call) const {
    std::array<std::int64_t, 3> offsets{};
    for (const LoopPlan::Loop& loop : calls.loops) {
      for (std::size_t i = 0; i < offsets.size(); ++i)
        offsets[i] += call % loop.size * loop.strides[i];
      call /= loop.size;
    }
    return offsets;
  }

  std::int64_t m;
  std::int64_t n;
  std::int64_t k;
  BlasForm a_form;
  BlasForm b_form;
  LoopPlan::Loop batch;
  LoopPlan calls;
};

void run_gemms(const DenseTensor& out, const DenseTensor& a, const DenseTensor& b) {
  Cublas& cublas = Cublas::instance();
  // A workspace from the pool is ordered on the stream, whichever stream the handle had before.
  const Storage workspace = Storage::allocate(kWorkspaceBytes + kWorkspaceAlignment, out.device());
  const auto handle = cublas.borrow_handle(
      out.device().index,
      workspace.data() + floor_mod(-address_of(workspace.data()), kWorkspaceAlignment));

  const DType carried = accumulator_of(out.dtype());
  // cuBLAS reads them as its own complex types, which are aligned to their size.
  alignas(16) const std::array<double, 2> zero{};
  alignas(16) const Scalar one = Scalar(1).to(carried);
  const cudaDataType_t type = cublas_type_of(a.dtype());
  const cublasComputeType_t compute =
      real_dtype_of(carried) == DType::float64 ? CUBLAS_COMPUTE_64F : CUBLAS_COMPUTE_32F;
  const auto flag = [](const BlasForm& form) {
    return form.transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
  };
  const std::int64_t size = element_size(a.dtype());
  const GemmPlan plan(out, a, b);
  for (std::int64_t call = 0; call < plan.calls.count(); ++call) {
    const auto at = plan.offsets_of(call);
    // cuBLAS is column-major, so it sees every matrix transposed, and (a b)' = b' a'.
    cublas.check(cublas.gemm(
        handle.get(), flag(plan.b_form), flag(plan.a_form), plan.n, plan.m, plan.k, one.data(),
        b.raw_data() + at[2] * size, type, plan.b_form.leading, plan.batch.strides[2],
        a.raw_data() + at[1] * size, type, plan.a_form.leading, plan.batch.strides[1], zero.data(),
        out.raw_data() + at[0] * element_size(out.dtype()), cublas_type_of(out.dtype()), plan.n,
        plan.batch.strides[0], plan.batch.size, compute, CUBLAS_GEMM_DEFAULT));
  }
}

}  // namespace

void cublas_matmul(std::span<const DenseTensor> tensors) {
  const DenseTensor& out = tensors[0];
  const DeviceScope scope(out.device().index);
  for (const DenseTensor& x : tensors) note_use(out.device().index, x.raw_data());
  const DenseTensor target = aligned(out, false);
  run_gemms(target, aligned(tensors[1], true), aligned(tensors[2], true));
  if (target.raw_data() != out.raw_data()) {
    copy_bytes(out.raw_data(), target.raw_data(), out.nbytes(), out.device());
  }
}

}  // namespace stridemesh::detail::cuda
