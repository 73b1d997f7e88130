#pragma once

#include <cstdint>

#include <stridemesh/dense/small_float.h>

namespace stridemesh::detail {

/// A checksum is the sum, modulo 2^64, of this term over the bytes of a contiguous tensor. It
/// changes when bytes trade places, yet threads can add it up in any order.
STRIDEMESH_HOST_DEVICE inline std::uint64_t checksum_term(std::uint64_t position,
                                                          std::uint8_t byte) {
  const std::uint64_t mixed = (position * 256 + byte + 1) * 0x9E3779B97F4A7C15ULL;
  return (mixed ^ (mixed >> 32)) * 0x9E3779B97F4A7C15ULL;
}

}  // namespace stridemesh::detail
