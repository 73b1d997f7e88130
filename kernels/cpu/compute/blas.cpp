#include <cstring>
#include <mutex>

#include <dlfcn.h>
#include <omp.h>

#include <stridemesh/dense/element.h>
#include <stridemesh/dense/fork.h>
#include <stridemesh/kernels/cpu/compute/blas.h>
#include <stridemesh/kernels/cpu/compute/load_openblas.h>

namespace stridemesh::detail::cpu {
namespace {

// The values that the CBLAS standard and openblas_get_parallel() fix.
constexpr int kRowMajor = 101;
constexpr int kAsStored = 111;
constexpr int kTransposed = 112;
enum class BlasThreads : int { none, own_pool, openmp };

/// `Int` is the integer type that OpenBLAS was built with. `Factor` is the element type, or a
/// pointer to it if it is complex.
template <class Int, class Factor>
void call_gemm(void* gemm, const Product& p, Factor zero, Factor one, Factor scale) {
  using Gemm =
      void (*)(int order, int a_form, int b_form, Int m, Int n, Int k, Factor alpha, const void* a,
               Int lda, const void* b, Int ldb, Factor beta, void* c, Int ldc);
  const auto form = [](const Matrix& x) { return x.form.transposed ? kTransposed : kAsStored; };
  const auto leading = [](const Matrix& x) { return static_cast<Int>(x.form.leading); };
  reinterpret_cast<Gemm>(gemm)(kRowMajor, form(p.a), form(p.b), static_cast<Int>(p.m),
                               static_cast<Int>(p.n), static_cast<Int>(p.k), scale, p.a.data,
                               leading(p.a), p.b.data, leading(p.b), p.adds ? one : zero,
                               p.out.data, leading(p.out));
}

template <class Int, class T>
void call_complex_gemm(void* gemm, const Product& product) {
  const Complex<T> zero{0, 0};
  const Complex<T> one{1, 0};
  call_gemm<Int, const void*>(gemm, product, &zero, &one, &one);
}

/// gemm would first pack the matrix, which takes longer than its product with one vector.
template <class Int, class T>
void call_gemv(void* gemv, const Product& p) {
  using Gemv = void (*)(int order, int form, Int rows, Int columns, T alpha, const void* a, Int lda,
                        const void* x, Int x_step, T beta, void* y, Int y_step);
  const bool is_row = p.m == 1;
  const Matrix& matrix = is_row ? p.b : p.a;
  const bool has_dots = matrix.form.transposed == is_row;  // Its lines run along k.
  const std::int64_t length = p.m * p.n;
  const std::int64_t leading = matrix.form.leading;
  const auto add_lines = [&](std::int64_t first, std::int64_t count, std::int64_t step) {
    reinterpret_cast<Gemv>(gemv)(kRowMajor, has_dots ? kAsStored : kTransposed,
                                 static_cast<Int>(count), static_cast<Int>(has_dots ? p.k : length),
                                 static_cast<T>(p.scale), matrix.data + first * leading * sizeof(T),
                                 static_cast<Int>(step * leading), (is_row ? p.a : p.b).data,
                                 static_cast<Int>(is_row ? column_step(p.a) : row_step(p.b)), 1,
                                 p.out.data + first * sizeof(T), static_cast<Int>(step));
  };
  if (!p.adds) std::memset(p.out.data, 0, length * sizeof(T));
  const auto line_bytes = static_cast<std::int64_t>(p.k * sizeof(T));
  const bool has_short_lines = has_dots && line_bytes >= 1 << 10 && line_bytes < 8 << 10;
  if (!has_short_lines || length * line_bytes < 256 << 10 || length * leading > INT32_MAX) {
    return add_lines(0, has_dots ? length : p.k, 1);
  }
  // gemv reads four lines at a time. Short neighbours defeat the processor's prefetcher, but lines
  // a quarter of the matrix apart make four long streams, which come from memory half again as
  // fast.
  const std::int64_t quarter = length / 4;
  for (std::int64_t first = 0; first < quarter; ++first) add_lines(first, 4, quarter);
  if (length % 4 != 0) add_lines(4 * quarter, length % 4, 1);
}

template <class Int, class T>
void call_real(void* gemm, void* gemv, const Product& p) {
  const bool gives_vector = p.m == 1 || (p.n == 1 && p.out.form.leading == 1);
  if (gives_vector) return call_gemv<Int, T>(gemv, p);
  call_gemm<Int, T>(gemm, p, 0, 1, static_cast<T>(p.scale));
}

/// Guards the loading of the library, so that a fork waits for that, and the size of its pool.
ForkSafe<>& blas_mutex() {
  return lasting([] { return ForkSafe<>(); });
}

}  // namespace

struct SerialBlas::Library {
  template <class Function = void*>
  Function find(const char* name) const {
    void* const symbol = dlsym(handle, name);
    if (symbol == nullptr) fail<DeviceError>("matmul", "this OpenBLAS has no ", name);
    return reinterpret_cast<Function>(symbol);
  }

  template <class Int>
  void multiply(DType dtype, const Product& product) const {
    if (dtype == DType::float32) {
      call_real<Int, float>(sgemm, sgemv, product);
    } else if (dtype == DType::float64) {
      call_real<Int, double>(dgemm, dgemv, product);
    } else if (dtype == DType::complex64) {
      call_complex_gemm<Int, float>(cgemm, product);
    } else {
      call_complex_gemm<Int, double>(zgemm, product);
    }
  }

  void* handle = load_openblas(STRIDEMESH_OPENBLAS_LIBRARY);
  void* sgemm = find("cblas_sgemm");
  void* dgemm = find("cblas_dgemm");
  void* sgemv = find("cblas_sgemv");
  void* dgemv = find("cblas_dgemv");
  void* cgemm = find("cblas_cgemm");
  void* zgemm = find("cblas_zgemm");
  bool takes_int64 =
      std::strstr(find<char* (*)()>("openblas_get_config")(), "USE64BITINT") != nullptr;
  BlasThreads threads = find<BlasThreads (*)()>("openblas_get_parallel")();
  int (*pool_size)() = find<int (*)()>("openblas_get_num_threads");
  void (*set_pool_size)(int) = find<void (*)(int)>("openblas_set_num_threads");

  // A module that the program loads later may share this library, so the last user puts the
  // pool's size back.
  int users = 0;
  int usual_pool_size = 1;
};

SerialBlas::SerialBlas() {
  const std::lock_guard lock(blas_mutex());
  Library& library = lasting([] { return Library(); });
  library_ = &library;
  if (library.threads != BlasThreads::own_pool || library.users++ > 0) return;
  library.usual_pool_size = library.pool_size();
  if (library.usual_pool_size > 1) library.set_pool_size(1);
}

SerialBlas::~SerialBlas() {
  if (library_->threads != BlasThreads::own_pool) return;
  const std::lock_guard lock(blas_mutex());
  if (--library_->users == 0 && library_->usual_pool_size > 1) {
    library_->set_pool_size(library_->usual_pool_size);
  }
}

const char* SerialBlas::core_name() const {
  return library_->find<char* (*)()>("openblas_get_corename")();
}

void SerialBlas::multiply(DType dtype, const Product& product) const {
  const int usual = library_->threads == BlasThreads::openmp ? omp_get_max_threads() : 1;
  if (usual > 1) omp_set_num_threads(1);
  if (library_->takes_int64) {
    library_->multiply<std::int64_t>(dtype, product);
  } else {
    library_->multiply<int>(dtype, product);
  }
  if (usual > 1) omp_set_num_threads(usual);
}

}  // namespace stridemesh::detail::cpu
