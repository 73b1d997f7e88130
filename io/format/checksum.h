#pragma once

// Note [Checksums]
//
// A tensor's checksum is a weighted sum of its 32-bit words, modulo 2^64; docs/files.md has the
// formula. It is linear, so the sums of any parts, down to single bytes, add up to it. Ranks thus
// sum what they write or read anyway, whatever their layout, and exchange one number. No weight is
// even, so a change within one word always shows. It is no defence against a forger.

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

namespace stridemesh::detail {

/// What `bytes` add to the checksum of a tensor, in which they begin at byte `position`.
std::uint64_t checksum_of(std::int64_t position, std::span<const std::byte> bytes);

inline std::uint64_t checksum_of(std::string_view text) {
  return checksum_of(0, std::as_bytes(std::span(text)));
}

/// An odd number that looks random.
constexpr std::uint64_t odd_weight(std::uint64_t key) {
  std::uint64_t z = (key + 1) * 0x9E3779B97F4A7C15ULL;  // SplitMix64.
  z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9ULL;
  z = (z ^ (z >> 27)) * 0x94D049BB133111EBULL;
  return (z ^ (z >> 31)) | 1;
}

}  // namespace stridemesh::detail
