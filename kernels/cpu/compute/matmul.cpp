// The output is divided into blocks by its shape alone, and one thread computes each. So the number
// of threads changes no bit, and no size that reaches BLAS overflows an int.

#include <algorithm>
#include <optional>

#include <stridemesh/dense/int_math.h>
#include <stridemesh/kernels/combine.h>
#include <stridemesh/kernels/cpu/compute/blas.h>
#include <stridemesh/kernels/cpu/compute/kernels.h>
#include <stridemesh/kernels/cpu/compute/tasks.h>
#include <stridemesh/kernels/cpu/simd.h>
#include <stridemesh/kernels/cpu/tiling.h>

namespace stridemesh::detail::cpu {
namespace {

/// BLAS packs the inputs anew for each block, so blocks are halved only while there are few.
constexpr std::int64_t kEnoughBlocks = 32;
constexpr std::int64_t kShortestBlockSide = 256;
constexpr std::int64_t kLongestBlockSide = 2048;
/// An interrupt waits for one call, so a call takes only as much of k as gives this many terms.
constexpr std::int64_t kMostBlasTerms = std::int64_t{1} << 32;
constexpr std::int64_t kMostSlowTerms = std::int64_t{1} << 29;
constexpr std::int64_t kLongestDepth = 1 << 20;
/// Inputs that must be widened first take less, to stay in cache.
constexpr std::int64_t kLongestWidenedDepth = 512;
/// Against one vector: how many elements of the matrix one call takes, and its longest line.
constexpr std::int64_t kStripElements = 256 << 10;
constexpr std::int64_t kWidenedStripElements = 32 << 10;
constexpr std::int64_t kLongestLine = 4096;
/// A plain loop finishes this many terms before BLAS has started.
constexpr double kFewTerms = 256;
/// Terms that take as long as one byte of a copy.
constexpr double kTermsPerByte = 4;

template <class T>
void multiply_plainly(const Product& product) {
  const Product p = product;
  constexpr std::int64_t kSize = sizeof(T);
  const auto add_term = [](T sum, const std::byte* a, const std::byte* b) {
    return combine<ReduceOp::sum>(sum, combine<ReduceOp::prod>(load<T>(a), load<T>(b)));
  };
  for (std::int64_t i = 0; i < p.m; ++i) {
    std::byte* __restrict const out = p.out.data + i * row_step(p.out) * kSize;
    const std::byte* const a = p.a.data + i * row_step(p.a) * kSize;
    const std::int64_t a_step = column_step(p.a) * kSize;
    if (!p.adds) std::memset(out, 0, p.n * kSize);
    for (std::int64_t line = 0; line < (p.b.form.transposed ? p.n : p.k); ++line) {
      const std::byte* const b = p.b.data + line * p.b.form.leading * kSize;
      if (p.b.form.transposed) {
        T sum = load<T>(out + line * kSize);
        for (std::int64_t l = 0; l < p.k; ++l) sum = add_term(sum, a + l * a_step, b + l * kSize);
        store(out + line * kSize, sum);
      } else {
        for (std::int64_t j = 0; j < p.n * kSize; j += kSize) {
          store(out + j, add_term(load<T>(out + j), a + line * a_step, b + j));
        }
      }
    }
  }
}

using PlainProduct = void (*)(const Product&);

/// Null for complex dtypes. Integers wrap, so their sign does not matter.
PlainProduct plain_product(DType dtype) {
  if (is_complex(dtype)) return nullptr;
  if (dtype == DType::float32) return multiply_plainly<float>;
  if (dtype == DType::float64) return multiply_plainly<double>;
  if (dtype == DType::int64) return multiply_plainly<std::int64_t>;
  if (dtype == DType::int32) return multiply_plainly<std::int32_t>;
  return dtype == DType::int16 ? multiply_plainly<std::int16_t> : multiply_plainly<std::uint8_t>;
}

class Matmul {
 public:
  explicit Matmul(Tensors tensors)
      : tensors_(tensors),
        dtype_(tensors[1].dtype()),
        wide_(accumulator_of(dtype_)),
        m_(tensors[0].size(-2)),
        n_(tensors[0].size(-1)),
        k_(tensors[1].size(-1)),
        matrices_(tensors[0].numel() / m_ / n_),
        forms_{BlasForm{false, n_}, blas_form(tensors[1]).value(), blas_form(tensors[2]).value()} {
    if (is_integer(dtype_) || terms() <= kFewTerms) plain_ = plain_product(wide_);
    if (plain_ == nullptr) blas_.emplace();
    plain_ == nullptr && (m_ == 1 || n_ == 1) ? choose_strips() : choose_blocks();
  }

  void run() const {
    // Against one vector, the time goes into reading the matrix.
    const double per_byte = m_ == 1 || n_ == 1 ? 1.0 / sizeof(float) : kTermsPerByte;
    const double work = std::min(terms() * static_cast<double>(matrices_) / per_byte, 1e18);
    const auto threads = static_cast<int>(
        std::min<std::int64_t>(threads_for(static_cast<std::int64_t>(work)), block_count()));
    const std::int64_t floats = rows_ * columns_ + (rows_ + columns_) * depth_;
    const DenseTensor scratch = dtype_ == wide_ ? DenseTensor() : empty({threads, floats}, wide_);
    Interruption interruption;
    for_each_task(block_count(), threads, interruption, [&](std::int64_t block, int thread) {
      const std::int64_t offset = dtype_ == wide_ ? 0 : thread * floats * element_size(wide_);
      run_block(block, scratch.raw_data() + offset, interruption);
    });
  }

 private:
  double terms() const { return static_cast<double>(m_ * n_) * static_cast<double>(k_); }
  std::int64_t block_count() const {
    return matrices_ * ceil_div(m_, rows_) * ceil_div(n_, columns_);
  }

  void choose_blocks() {
    rows_ = n_ > INT32_MAX ? 1 : m_;  // BLAS could not step from one row to the next.
    columns_ = n_;
    for (;;) {
      std::int64_t& side = rows_ >= columns_ ? rows_ : columns_;
      const bool wanted = side >= 2 * kShortestBlockSide && block_count() < kEnoughBlocks;
      if (side <= kLongestBlockSide && !wanted) break;
      side = ceil_div(side, 32) * 16;  // Half, in whole vectors.
    }
    const bool is_slow = plain_ != nullptr || is_complex(dtype_);
    depth_ = std::min({k_, dtype_ == wide_ ? kLongestDepth : kLongestWidenedDepth,
                       (is_slow ? kMostSlowTerms : kMostBlasTerms) / (rows_ * columns_)});
  }

  /// For a matrix and one vector. A strip has long lines, which the processor prefetches.
  void choose_strips() {
    const bool has_dots = m_ == 1 ? forms_[2].transposed : !forms_[1].transposed;
    const std::int64_t line = std::min(has_dots ? k_ : m_ * n_, kLongestLine);
    const std::int64_t elements = dtype_ == wide_ ? kStripElements : kWidenedStripElements;
    const std::int64_t lines = elements / line / 8 * 8;  // BLAS takes several at a time.
    rows_ = std::min(m_, has_dots ? lines : line);
    columns_ = std::min(n_, has_dots ? lines : line);
    depth_ = std::min(k_, has_dots ? line : lines);
  }

  /// The part of one operand's matrix from (row, column) on.
  Matrix part_of(int operand, std::int64_t matrix, std::int64_t row, std::int64_t column) const {
    const DenseTensor& x = tensors_[operand];
    Matrix part{x.raw_data(), forms_[operand]};
    std::int64_t offset = row * row_step(part) + column * column_step(part);
    for (int d = x.ndim() - 3; matrix > 0; --d) {
      offset += matrix % x.shape()[d] * x.strides()[d];
      matrix /= x.shape()[d];
    }
    part.data += offset * element_size(x.dtype());
    return part;
  }

  /// A float32 copy of x at `scratch`, in the same order.
  Matrix widened(const Matrix& x, std::int64_t rows, std::int64_t columns,
                 std::byte* scratch) const {
    const std::int64_t length = x.form.transposed ? rows : columns;
    const RowFunction widen = simd().widen(dtype_);
    for (std::int64_t line = 0; line < (x.form.transposed ? columns : rows); ++line) {
      widen({scratch + line * length * element_size(wide_),
             x.data + line * x.form.leading * element_size(dtype_)},
            length);
    }
    return {scratch, {x.form.transposed, length}};
  }

  void run_block(std::int64_t block, std::byte* scratch, Interruption& interruption) const {
    const std::int64_t across = ceil_div(n_, columns_);
    const std::int64_t down = ceil_div(m_, rows_);
    const std::int64_t matrix = block / across / down;
    const std::int64_t row = block / across % down * rows_;
    const std::int64_t column = block % across * columns_;
    const std::int64_t m = std::min(rows_, m_ - row);
    const std::int64_t n = std::min(columns_, n_ - column);
    Matrix out = part_of(0, matrix, row, column);
    if (m == 1) out.form.leading = n;
    const bool narrows = tensors_[0].dtype() != wide_;
    for (std::int64_t l = 0; l < k_; l += depth_) {
      if (l > 0 && interruption.is_due()) return;
      const std::int64_t k = std::min(depth_, k_ - l);
      Product p{out, part_of(1, matrix, row, l), part_of(2, matrix, l, column), m, n, k, l > 0};
      if (dtype_ != wide_) {
        if (narrows) p.out = {scratch, {false, n}};
        p.a = widened(p.a, m, k, scratch + m * n * element_size(wide_));
        p.b = widened(p.b, k, n, p.a.data + m * k * element_size(wide_));
      }
      if (plain_ != nullptr) {
        plain_(p);
      } else {
        blas_->multiply(wide_, p);
      }
    }
    for (std::int64_t i = 0; narrows && i < m; ++i) {
      simd().narrow(dtype_)(
          {out.data + i * n_ * element_size(dtype_), scratch + i * n * element_size(wide_)}, n);
    }
  }

  Tensors tensors_;
  DType dtype_;
  DType wide_;
  std::int64_t m_;
  std::int64_t n_;
  std::int64_t k_;
  std::int64_t matrices_;
  std::array<BlasForm, 3> forms_;
  std::int64_t rows_ = 0;  // Of a block.
  std::int64_t columns_ = 0;
  std::int64_t depth_ = 0;  // How much of k one call takes.
  PlainProduct plain_ = nullptr;
  std::optional<SerialBlas> blas_;
};

}  // namespace

void matmul_kernel(Tensors tensors, Attributes /*attributes*/) { Matmul(tensors).run(); }

}  // namespace stridemesh::detail::cpu
