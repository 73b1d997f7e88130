#include <mutex>

#include <dlfcn.h>
#include <omp.h>

#include <stridemesh/dense/element.h>
#include <stridemesh/kernels/cpu/compute/blas.h>

namespace stridemesh::detail::cpu {
namespace {

// The values that the CBLAS standard and openblas_get_parallel() fix.
constexpr int kRowMajor = 101;
constexpr int kAsStored = 111;
constexpr int kTransposed = 112;
enum class BlasThreads : int { none, own_pool, openmp };

/// `Factor` is the element type, or a pointer to it if it is complex.
template <class Factor>
using Gemm = void (*)(int order, int a_form, int b_form, int m, int n, int k, Factor alpha,
                      const void* a, int lda, const void* b, int ldb, Factor beta, void* c,
                      int ldc);

template <class Factor>
void call_gemm(Gemm<Factor> gemm, const Product& p, Factor zero, Factor one) {
  const auto form = [](const Matrix& x) { return x.form.transposed ? kTransposed : kAsStored; };
  const auto leading = [](const Matrix& x) { return static_cast<int>(x.form.leading); };
  gemm(kRowMajor, form(p.a), form(p.b), static_cast<int>(p.m), static_cast<int>(p.n),
       static_cast<int>(p.k), one, p.a.data, leading(p.a), p.b.data, leading(p.b),
       p.adds ? one : zero, p.out.data, leading(p.out));
}

template <class T>
void call_complex_gemm(Gemm<const void*> gemm, const Product& product) {
  const Complex<T> zero{0, 0};
  const Complex<T> one{1, 0};
  call_gemm<const void*>(gemm, product, &zero, &one);
}

/// The library that the build found, or else the system's.
void* open_openblas() {
  for (const char* name : {STRIDEMESH_OPENBLAS_LIBRARY, "libopenblas.so.0"}) {
    if (void* const handle = dlopen(name, RTLD_LAZY | RTLD_LOCAL)) return handle;
  }
  fail<DeviceError>("matmul",
                    "cannot load OpenBLAS (Debian's package is libopenblas0): ", dlerror());
}

}  // namespace

struct SerialBlas::Library {
  template <class Function>
  Function find(const char* name) const {
    void* const symbol = dlsym(handle, name);
    if (symbol == nullptr) fail<DeviceError>("matmul", "this OpenBLAS has no ", name);
    return reinterpret_cast<Function>(symbol);
  }

  void* handle = open_openblas();
  Gemm<float> sgemm = find<Gemm<float>>("cblas_sgemm");
  Gemm<double> dgemm = find<Gemm<double>>("cblas_dgemm");
  Gemm<const void*> cgemm = find<Gemm<const void*>>("cblas_cgemm");
  Gemm<const void*> zgemm = find<Gemm<const void*>>("cblas_zgemm");
  BlasThreads threads = find<BlasThreads (*)()>("openblas_get_parallel")();
  int (*pool_size)() = find<int (*)()>("openblas_get_num_threads");
  void (*set_pool_size)(int) = find<void (*)(int)>("openblas_set_num_threads");

  // The pool's size is one setting for the process, so the last user puts the program's back.
  std::mutex mutex;
  int users = 0;
  int usual_pool_size = 1;
};

SerialBlas::SerialBlas() {
  static Library library;
  library_ = &library;
  if (library.threads != BlasThreads::own_pool) return;
  const std::lock_guard lock(library.mutex);
  if (library.users++ > 0) return;
  library.usual_pool_size = library.pool_size();
  if (library.usual_pool_size > 1) library.set_pool_size(1);
}

SerialBlas::~SerialBlas() {
  if (library_->threads != BlasThreads::own_pool) return;
  const std::lock_guard lock(library_->mutex);
  if (--library_->users == 0 && library_->usual_pool_size > 1) {
    library_->set_pool_size(library_->usual_pool_size);
  }
}

void SerialBlas::multiply(DType dtype, const Product& product) const {
  const int usual = library_->threads == BlasThreads::openmp ? omp_get_max_threads() : 1;
  if (usual > 1) omp_set_num_threads(1);
  if (dtype == DType::float32) {
    call_gemm(library_->sgemm, product, 0.F, 1.F);
  } else if (dtype == DType::float64) {
    call_gemm(library_->dgemm, product, 0., 1.);
  } else if (dtype == DType::complex64) {
    call_complex_gemm<float>(library_->cgemm, product);
  } else {
    call_complex_gemm<double>(library_->zgemm, product);
  }
  if (usual > 1) omp_set_num_threads(usual);
}

}  // namespace stridemesh::detail::cpu
