#pragma once

// Splits interleaved pixels, such as RGB, into planes, and merges planes into pixels. A step of a
// few elements is the same thing with one plane.
//
// A block keeps a run of pixels in shared memory just as it lies on the packed side, misalignment
// included. So both sides move aligned words, and only shared memory is touched by the element.

#include <optional>

#include <stridemesh/kernels/cuda/indexing.h>
#include <stridemesh/kernels/cuda/words.h>

// NOLINTBEGIN(modernize-avoid-c-arrays): device code cannot call the members of std::array.
namespace stridemesh::detail::cuda {

/// In elements. Wider pixels fill the tiles of a transpose well enough.
inline constexpr int kWidestPixel = 32;

struct Planes {
  int packed_operand = 0;  ///< 1 splits, and 0 merges.
  std::byte* packed = nullptr;
  std::byte* planar = nullptr;
  std::uint32_t pixels = 0;
  int pitch = 0;  ///< Bytes from pixel to pixel on the packed side. It may be negative.
  std::uint32_t planes = 0;
  std::int64_t plane_stride = 0;
  LoopNest<2> batch;
};

/// The copy as a split or a merge, if it is one and has enough pixels to fill blocks.
inline std::optional<Planes> find_planes(CopyPlan plan) {
  const std::int64_t size = plan.element_bytes[0];
  const bool crosses = plan.kind == CopyClass::transpose || plan.kind == CopyClass::interleave;
  if (crosses) {
    read_forwards(plan, plan.loops[1]);
  } else if (plan.kind != CopyClass::general || plan.loops[0].strides[0] != size || size >= 4) {
    return std::nullopt;  // Wider elements need no help to use their cache lines.
  }
  const Loop along_out = plan.loops[0];
  const Loop along_in = crosses ? plan.loops[1] : Loop{};

  for (const int packed : {1, 0}) {
    const Loop& pixel = packed == 1 ? along_out : along_in;
    const Loop& plane = packed == 1 ? along_in : along_out;
    const std::int64_t pitch = std::abs(pixel.strides[packed]);
    const std::int64_t used = plane.size * size;
    // Gaps between pixels can be read, but never written.
    const bool dense = packed == 1 ? used <= pitch && pitch <= 4 * used : used == pitch;
    if (dense && pitch <= std::min<std::int64_t>(kWidestPixel * size, 128) &&
        pixel.size * pitch >= 2048) {
      return Planes{packed,
                    plan.data[packed],
                    plan.data[1 - packed],
                    static_cast<std::uint32_t>(pixel.size),
                    static_cast<int>(pixel.strides[packed]),
                    static_cast<std::uint32_t>(plane.size),
                    plane.strides[1 - packed],
                    LoopNest<2>(plan, crosses ? 2 : 1)};
    }
  }
  return std::nullopt;
}

template <int kBytes, bool kSplits>
struct PlanesKernel {
  static constexpr int kPerWord = kWordBytes / kBytes;
  /// Room for the pixels that a plane's first and last word hold beyond the block's own.
  static constexpr int kMargin = kWidestPixel * kWordBytes;
  static constexpr int kSharedBytes = kItemsPerBlock * kWordBytes + 2 * kMargin;
  /// A cell is a bank, or an element if that is wider. A line spans all the banks.
  static constexpr int kCellBytes = std::max(kBytes, 4);
  static constexpr int kLineBytes = 128;

  explicit PlanesKernel(const Planes& found) : layout(found) {
    const int elements = std::abs(layout.pitch) / kBytes;
    // One word of each plane is spare, for a start that is not aligned.
    const int words = (kItemsPerBlock / elements - 1) / 8 * 8;
    pixels_per_block = words * kPerWord;
    words_per_plane = Divisor(words + 1);
    const std::int64_t runs = ceil_div(layout.pixels, pixels_per_block);
    runs_per_image = Divisor(runs);
    blocks = runs * layout.batch.count();

    // Threads are an odd multiple of `stride` bytes apart, so they meet on every `stride`-th byte
    // of a line. Each line permutes its cells within that distance, which parts them.
    const int stride = kWordBytes * (elements & -elements);
    swizzle_mask = std::min(stride, kLineBytes) - kCellBytes;
    swizzle_shift = std::countr_zero<unsigned>(std::max(stride, kLineBytes) / kCellBytes);
  }

  STRIDEMESH_THREAD_CODE void run(const Thread& thread) const {
    const Run run = run_of(thread.block);
    Item items[kItemsPerThread];
    Word words[kItemsPerThread] = {};
    STRIDEMESH_UNROLLED
    for (int k = 0; k < kItemsPerThread; ++k) {
      items[k] = item_of<kSplits>(run, thread.local_item(k));
      if (items[k].end > 0) words[k] = load<Word>(items[k].address);
    }
    STRIDEMESH_UNROLLED
    for (int k = 0; k < kItemsPerThread; ++k) {
      if (items[k].end <= 0) continue;
      const auto parts = same_bits<Parts<kSplits>>(words[k]);
      int position = items[k].position;
      STRIDEMESH_UNROLLED
      for (const auto& part : parts.lane) {
        store(in_shared(thread, position), part);
        position += kSplits ? kCellBytes : layout.pitch;
      }
    }
  }

  STRIDEMESH_THREAD_CODE void finish(const Thread& thread) const {
    const Run run = run_of(thread.block);
    STRIDEMESH_UNROLLED
    for (int k = 0; k < kItemsPerThread; ++k) {
      const Item item = item_of<!kSplits>(run, thread.local_item(k));
      if (item.end <= 0) continue;
      Parts<!kSplits> parts;
      int position = item.position;
      STRIDEMESH_UNROLLED
      for (auto& part : parts.lane) {
        part = load<std::remove_reference_t<decltype(part)>>(in_shared(thread, position));
        position += kSplits ? layout.pitch : kCellBytes;
      }
      store_part(item.address, same_bits<Word>(parts), item.begin, item.end);
    }
  }

  Planes layout;
  std::uint32_t pixels_per_block = 0;
  Divisor words_per_plane;
  Divisor runs_per_image;
  std::uint32_t swizzle_mask = 0;
  std::uint32_t swizzle_shift = 0;
  std::int64_t blocks = 0;

 private:
  /// The pieces in which a word of either side enters or leaves shared memory.
  template <bool kPacked>
  using Parts = std::conditional_t<kPacked, Pack<Unit<kCellBytes>, kWordBytes / kCellBytes>,
                                   Pack<Unit<kBytes>, kPerWord>>;

  /// A block's pixels. Positions count from the aligned word `packed`.
  struct Run {
    std::byte* packed;
    std::byte* planar;
    int pixels;
    int begin;
    int end;
    int first_pixel;
  };

  /// Bytes [begin, end) of the aligned word at `address`, and the position of its byte 0.
  struct Item {
    std::byte* address;
    int begin;
    int end;
    int position;
  };

  STRIDEMESH_THREAD_CODE Run run_of(std::uint32_t block) const {
    const std::uint32_t first = runs_per_image.take(block) * pixels_per_block;
    const auto offsets = layout.batch.at(block);
    const auto pixels = static_cast<int>(lesser(layout.pixels - first, pixels_per_block));
    const int reach = (pixels - 1) * layout.pitch;
    const int below = reach < 0 ? -reach : 0;
    std::byte* lowest =
        layout.packed + offsets.of[kSplits ? 1 : 0] + std::int64_t{first} * layout.pitch - below;
    const int lead = misalignment(lowest);
    return {lowest - lead,
            layout.planar + offsets.of[kSplits ? 0 : 1] + std::int64_t{first} * kBytes,
            pixels,
            lead,
            lead + (reach < 0 ? below : reach) + static_cast<int>(layout.planes) * kBytes,
            lead + below};
  }

  template <bool kPacked>
  STRIDEMESH_THREAD_CODE Item item_of(const Run& run, std::uint32_t item) const {
    if constexpr (kPacked) {
      const int position = static_cast<int>(item) * kWordBytes;
      return {run.packed + position, run.begin - position, run.end - position, position};
    } else {
      std::uint32_t plane = item;
      const auto word = static_cast<int>(words_per_plane.take(plane));
      if (plane >= layout.planes) return {};
      std::byte* start = run.planar + plane * layout.plane_stride;
      const int offset = word * kWordBytes - misalignment(start);
      return {start + offset, -offset, run.pixels * kBytes - offset,
              run.first_pixel + offset / kBytes * layout.pitch + static_cast<int>(plane) * kBytes};
    }
  }

  STRIDEMESH_THREAD_CODE std::byte* in_shared(const Thread& thread, int position) const {
    const auto at = static_cast<std::uint32_t>(position + kMargin);
    return thread.shared + (at ^ ((at >> swizzle_shift) & swizzle_mask));
  }
};

}  // namespace stridemesh::detail::cuda
// NOLINTEND(modernize-avoid-c-arrays)
