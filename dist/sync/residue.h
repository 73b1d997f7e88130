#pragma once

#include <cstdint>

namespace stridemesh::detail {

/// A number modulo the prime 2^61 - 1. No product of nonzero residues is 0, so a difference between
/// ranks survives any number of ops. Modulo 2^64, each even factor would drop one of its bits.
class Residue {
 public:
  Residue() = default;
  explicit Residue(std::uint64_t number) : value_(number % kPrime) {}

  explicit operator bool() const { return value_ != 0; }
  Residue& operator+=(Residue other) { return *this = Residue(value_ + other.value_); }
  friend Residue operator+(Residue a, Residue b) { return a += b; }
  friend Residue operator-(Residue a, Residue b) { return Residue(a.value_ + kPrime - b.value_); }
  friend Residue operator*(Residue a, Residue b) {
    const __uint128_t product = __uint128_t{a.value_} * b.value_;
    return Residue(static_cast<std::uint64_t>((product >> 61) + (product & kPrime)));
  }

 private:
  static constexpr std::uint64_t kPrime = (std::uint64_t{1} << 61) - 1;

  std::uint64_t value_ = 0;
};

}  // namespace stridemesh::detail
