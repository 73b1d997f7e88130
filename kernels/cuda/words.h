#pragma once

// 16-byte accesses to bytes at any address.
//
// A load may take in the whole aligned word around a wanted byte. That word lies in the same page,
// so it cannot fault, and the other bytes are dropped. A store never touches a byte not its own.

#include <stridemesh/kernels/cuda/thread.h>

// NOLINTBEGIN(modernize-avoid-c-arrays): device code cannot call the members of std::array.
namespace stridemesh::detail::cuda {

/// The 16 bytes that start `shift` bytes into a pair of words.
struct Window {
  Word low;
  Word high;
  int shift;

  /// Picks by comparison, since a computed index would move the lanes out of registers.
  STRIDEMESH_THREAD_CODE Word word() const {
    if (shift == 0) return low;
    std::uint32_t lanes[8] = {low.lane[0],  low.lane[1],  low.lane[2],  low.lane[3],
                              high.lane[0], high.lane[1], high.lane[2], high.lane[3]};
    STRIDEMESH_UNROLLED
    for (int i = 0; i < 6; ++i) lanes[i] = (shift & 8) != 0 ? lanes[i + 2] : lanes[i];
    STRIDEMESH_UNROLLED
    for (int i = 0; i < 5; ++i) lanes[i] = (shift & 4) != 0 ? lanes[i + 1] : lanes[i];
    Word result;
    STRIDEMESH_UNROLLED
    for (int i = 0; i < 4; ++i) {
      const std::uint64_t pair = (std::uint64_t{lanes[i + 1]} << 32) | lanes[i];
      result.lane[i] = static_cast<std::uint32_t>(pair >> (8 * (shift & 3)));
    }
    return result;
  }
};

/// Starts to load the 16 bytes at `address`, of which [begin, end) are wanted. Nothing waits for
/// memory until word() is called.
STRIDEMESH_THREAD_CODE Window fetch(const std::byte* address, int begin, int end) {
  Window window{{}, {}, misalignment(address)};
  const std::byte* aligned = address - window.shift;
  if (window.shift + begin < kWordBytes) window.low = load<Word>(aligned);
  if (window.shift + end > kWordBytes) window.high = load<Word>(aligned + kWordBytes);
  return window;
}

/// Stores those of the bytes [begin, end) that `word` has. `address` is aligned.
STRIDEMESH_THREAD_CODE void store_part(std::byte* address, const Word& word, int begin, int end) {
  if (begin <= 0 && end >= kWordBytes) {
    store(address, word);
    return;
  }
  STRIDEMESH_UNROLLED
  for (int i = 0; i < 4; ++i) {
    const int first = 4 * i;
    if (begin <= first && end >= first + 4) {
      store(address + first, word.lane[i]);
      continue;
    }
    STRIDEMESH_ROLLED
    for (int at = begin > first ? begin : first; at < lesser(end, first + 4); ++at) {
      store(address + at, static_cast<std::uint8_t>(word.lane[i] >> (8 * (at - first))));
    }
  }
}

/// The word's elements in the opposite order.
STRIDEMESH_THREAD_CODE Word reversed(Word word, int element_bytes) {
  if (element_bytes <= 8) word = {{word.lane[2], word.lane[3], word.lane[0], word.lane[1]}};
  if (element_bytes <= 4) word = {{word.lane[1], word.lane[0], word.lane[3], word.lane[2]}};
  STRIDEMESH_UNROLLED
  for (std::uint32_t& lane : word.lane) {
    if (element_bytes <= 2) lane = (lane << 16) | (lane >> 16);
    if (element_bytes == 1) lane = ((lane & 0x00FF00FFU) << 8) | ((lane >> 8) & 0x00FF00FFU);
  }
  return word;
}

}  // namespace stridemesh::detail::cuda
// NOLINTEND(modernize-avoid-c-arrays)
