#pragma once

#include <cstdint>

namespace stridemesh::detail {

// Division that rounds toward minus or plus infinity. Divisors are positive.

constexpr std::int64_t floor_div(std::int64_t a, std::int64_t b) {
  return b == 1 ? a : a / b - (a % b < 0 ? 1 : 0);
}

constexpr std::int64_t ceil_div(std::int64_t a, std::int64_t b) {
  return b == 1 ? a : a / b + (a % b > 0 ? 1 : 0);
}

constexpr std::int64_t floor_mod(std::int64_t a, std::int64_t b) {
  return a % b + (a % b < 0 ? b : 0);
}

}  // namespace stridemesh::detail
