#pragma once

// Matrix products on OpenBLAS. It is loaded at the first product, so that other programs do not pay
// for its start-up and its threads.

#include <cstddef>
#include <cstdint>

#include <stridemesh/kernels/compute_ops.h>

namespace stridemesh::detail::cpu {

struct Matrix {
  std::byte* data;
  BlasForm form;
};

inline std::int64_t row_step(const Matrix& x) { return x.form.transposed ? 1 : x.form.leading; }
inline std::int64_t column_step(const Matrix& x) { return x.form.transposed ? x.form.leading : 1; }

/// out = a * b, or out += a * b, of shapes (m, n), (m, k) and (k, n). `out` is not transposed.
struct Product {
  Matrix out;
  Matrix a;
  Matrix b;
  std::int64_t m;
  std::int64_t n;
  std::int64_t k;
  bool adds;
  double scale = 1;  ///< A further factor, for float32 and float64.
};

/// While any of these lives, OpenBLAS starts no threads of its own. They would compete with the
/// ranks' threads, and their number would change the rounding.
class SerialBlas {
 public:
  SerialBlas();
  ~SerialBlas();
  SerialBlas(const SerialBlas&) = delete;
  SerialBlas& operator=(const SerialBlas&) = delete;

  /// For float32, float64 and the complex dtypes, with sizes that fit in an int. Any thread may
  /// call it.
  void multiply(DType dtype, const Product& product) const;

  /// The CPU whose kernels OpenBLAS runs, such as "Haswell".
  const char* core_name() const;

 private:
  struct Library;
  Library* library_;
};

}  // namespace stridemesh::detail::cpu
