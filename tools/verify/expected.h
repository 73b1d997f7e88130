#pragma once

// What a step must give, worked out with plain loops and no kernel.
//
// Note [No false alarms]. Arithmetic is only ever done on "tame" numbers: multiples of 1/8 from -7
// to 7. Every dtype that computes holds them exactly, and float32 holds their sums and products, in
// whatever order the ranks take them. A result that may have been rounded is allowed an error in
// proportion to the size of its terms, and is never used again, so errors do not build up.

#include <complex>
#include <cstdint>
#include <limits>
#include <vector>

#include <stridemesh/dense/scalar.h>
#include <stridemesh/tools/command/reference.h>

namespace stridemesh::command::cases {

using Shape = Reference::Numbers;
using Positions = Reference::Numbers;
using Number = std::complex<double>;

/// A magnitude that allows any result.
inline constexpr double kUnknown = std::numeric_limits<double>::infinity();

/// Added to a magnitude, it allows for the gaps between the smallest numbers of float16.
inline constexpr double kNearZero = 0x1p-12;

struct Estimate {
  Number value;
  double magnitude = 0;  ///< Of the terms that made it. 0 means that it is exact.

  void add(Number term) { add(Estimate{term, std::abs(term.real()) + std::abs(term.imag())}); }
  void add(const Estimate& term) {
    value += term.value;
    magnitude += term.magnitude;
  }
};

using Estimates = std::vector<Estimate>;

enum class Rounding : std::uint8_t {
  of_sums,  ///< Only tame numbers and their products were added, so float32 is exact.
  of_any,
};

struct Expected {
  Reference values;
  std::vector<double> allowed = {};  ///< The error of each element. Empty if there is none.
  bool is_computed = false;          ///< Its partial values, if any, need not be tame.
};

Expected expected_from(const Shape& shape, DType dtype, const Estimates& estimates,
                       Rounding rounding, int ranks);

std::int64_t count_of(const Shape& shape);
/// The same values in memory of their own.
Reference copy_of(const Reference& x);
Reference cast_of(const Reference& x, DType dtype);
Reference reference_from(const Shape& shape, DType dtype, const std::vector<Number>& numbers);
std::vector<Number> numbers_of(const Reference& x);
bool is_tame(const Reference& x);

/// Writes the elements of `values` through `target`, in row-major order.
void write_through(const Reference& target, const Reference& values);

/// For each element of shape `to`, the one of shape `from` that broadcasts to it.
Positions broadcast_positions(const Shape& from, const Shape& to);
Reference broadcast_to(const Reference& x, const Shape& shape);

/// For each element of a reduction of `shape` to `kept`, the positions of its terms, in order.
std::vector<Positions> reduced_rows(const Shape& shape, const Shape& kept);

}  // namespace stridemesh::command::cases
