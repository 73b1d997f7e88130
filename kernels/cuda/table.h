#pragma once

// The kernel that runs a table of boxes. table_writer.h makes the tables.
//
// Each box is a list of items of up to 16 bytes a side, and each warp takes the next kItemsPerWarp
// of one box. So blocks have equal work, and a tiny box holds up one warp and not a block. All
// threads of a warp read the same table words and take the same branches.

#include <stridemesh/kernels/cuda/arithmetic.h>
#include <stridemesh/kernels/cuda/words.h>

// NOLINTBEGIN(modernize-avoid-c-arrays): device code cannot call the members of std::array.
namespace stridemesh::detail::cuda {

inline constexpr int kWarpThreads = 32;
inline constexpr int kItemsPerWarp = kWarpThreads * kItemsPerThread;
inline constexpr int kFloatLanes = 8;

/// What an item is.
enum class BoxMode : std::uint8_t {
  rows,      ///< An aligned word of a contiguous row of the target, as in rows.h.
  units,     ///< 1 to 16 bytes, which are only moved.
  floats,    ///< kFloatLanes elements of float32, float16 or bfloat16. The target may be float8.
  elements,  ///< One element of any dtype.
};

// A table is made of words. Each box has an entry, and a record with its BoxKind, a BoxLoop
// for its rows, a BoxLoop for each further loop, and for each operand a BoxOperand followed by its
// strides along those further loops.

struct alignas(kWordBytes) BoxEntry {
  std::uint32_t first_warp;
  std::uint32_t items;
  std::uint32_t record;  ///< In words from the table's start.
  std::uint32_t values;
};

struct alignas(kWordBytes) BoxKind {
  BoxMode mode;
  DType to;
  DType from;
  DType carried;
  ReduceOp op;
  std::uint8_t unit;
  std::uint8_t depth;  ///< The loops around the rows.
};

struct alignas(kWordBytes) BoxLoop {
  Divisor steps;       ///< For rows: their items.
  std::uint32_t size;  ///< For rows: their elements, or in BoxMode::rows their bytes.
};

struct alignas(kWordBytes) BoxOperand {
  std::byte* data;
  std::int64_t step;  ///< Along a row.
};

/// An element whose dtype is known only at run time. The long functions exist once in the kernel.
struct AnyElement {
  std::uint64_t bits[2];

  template <class T>
  STRIDEMESH_THREAD_CODE static AnyElement of(T value) {
    AnyElement element{};
    memcpy(element.bits, &value, sizeof(T));
    return element;
  }
  template <class T>
  STRIDEMESH_THREAD_CODE T as() const {
    T value;
    memcpy(&value, bits, sizeof(T));
    return value;
  }

  STRIDEMESH_THREAD_CODE static AnyElement read(const std::byte* address, DType dtype) {
    AnyElement element{};
    on_element_type(dtype, [&](auto tag) { element = of(load<decltype(tag)>(address)); });
    return element;
  }
  STRIDEMESH_THREAD_CODE void write(std::byte* address, DType dtype) const {
    on_element_type(dtype, [&](auto tag) { store(address, as<decltype(tag)>()); });
  }

  /// As AnyCast, through a type that holds the value exactly.
  STRIDEMESH_CALLED_CODE static AnyElement cast(AnyElement x, DType from, DType to) {
    if (from == to) return x;
    bool is_integral = false;
    on_element_type(from, [&](auto tag) {
      using Wide = AnyCast<std::int64_t>::WideOf<decltype(tag)>;
      x = of(convert<Wide>(x.as<decltype(tag)>()));
      is_integral = std::is_integral_v<Wide>;
    });
    on_element_type(to, [&](auto tag) {
      using To = decltype(tag);
      if (!is_integral) {
        x = of(convert<To>(x.as<Complex<double>>()));
      } else if (from == DType::uint64) {
        x = of(convert<To>(x.as<std::uint64_t>()));
      } else {
        x = of(convert<To>(x.as<std::int64_t>()));
      }
    });
    return x;
  }

  STRIDEMESH_THREAD_CODE void reduce(AnyElement other, DType carried, ReduceOp op) {
    on_element_type(carried, [&](auto tag) {
      using T = decltype(tag);
      if constexpr (!kIsSmallFloat<T>) *this = of(Combine<T>{op}.apply(as<T>(), other.as<T>()));
    });
  }
};

/// One thread's work on one box.
class BoxWorker {
 public:
  STRIDEMESH_THREAD_CODE BoxWorker(const std::byte* table, const BoxEntry& entry,
                                   std::uint32_t first_item)
      : record_(table + std::int64_t{entry.record} * kWordBytes),
        items_(entry.items),
        values_(entry.values),
        first_item_(first_item),
        kind_(load<BoxKind>(record_)),
        row_(load<BoxLoop>(record_ + kWordBytes)) {}

  /// The words of a record before its operands, and of each operand.
  STRIDEMESH_HOST_DEVICE static int head_words(int depth) { return 2 + depth; }
  STRIDEMESH_HOST_DEVICE static int operand_words(int depth) { return 1 + (depth + 1) / 2; }

  STRIDEMESH_THREAD_CODE void run() const {
    if (kind_.mode == BoxMode::rows) {
      move_rows();
    } else if (kind_.mode == BoxMode::units) {
      move_units();
    } else if (kind_.mode == BoxMode::floats) {
      STRIDEMESH_ROLLED
      for (int k = 0; k < kItemsPerThread && has_item(k); k += kFloatItems) reduce_floats(k);
    } else {
      STRIDEMESH_ROLLED
      for (int k = 0; k < kItemsPerThread && has_item(k); ++k) reduce_element(k);
    }
  }

 private:
  /// Those in flight at a time, which is as many as the registers allow.
  static constexpr int kFloatItems = 2;

  template <int kCount>
  struct Items {
    std::uint32_t row[kCount];
    std::uint32_t column[kCount];
  };

  template <int kCount>
  struct Rows {
    std::byte* start[kCount];
    std::int64_t step;

    STRIDEMESH_THREAD_CODE std::byte* at(int k, std::uint32_t element) const {
      return start[k] + element * step;
    }
  };

  STRIDEMESH_THREAD_CODE std::uint32_t item(int k) const { return first_item_ + k * kWarpThreads; }
  STRIDEMESH_THREAD_CODE bool has_item(int k) const { return item(k) < items_; }

  template <int kCount>
  STRIDEMESH_THREAD_CODE Items<kCount> items_from(int first) const {
    Items<kCount> items;
    STRIDEMESH_UNROLLED
    for (int k = 0; k < kCount; ++k) {
      items.row[k] = has_item(first + k) ? item(first + k) : 0;
      items.column[k] = row_.steps.take(items.row[k]);
    }
    return items;
  }

  template <int kCount>
  STRIDEMESH_THREAD_CODE Rows<kCount> rows_of(std::uint32_t operand, Items<kCount> items) const {
    const int depth = kind_.depth;
    const std::byte* words =
        record_ + std::int64_t{head_words(depth) + operand * operand_words(depth)} * kWordBytes;
    const auto first = load<BoxOperand>(words);
    Rows<kCount> rows;
    rows.step = first.step;
    STRIDEMESH_UNROLLED
    for (int k = 0; k < kCount; ++k) rows.start[k] = first.data;
    STRIDEMESH_ROLLED
    for (int level = 0; level < depth; ++level) {
      const auto loop = load<BoxLoop>(record_ + std::int64_t{head_words(level)} * kWordBytes);
      const auto stride = load<std::int64_t>(words + kWordBytes + level * sizeof(std::int64_t));
      STRIDEMESH_UNROLLED
      for (int k = 0; k < kCount; ++k) rows.start[k] += loop.steps.take(items.row[k]) * stride;
    }
    return rows;
  }

  STRIDEMESH_THREAD_CODE void move_rows() const {
    const auto items = items_from<kItemsPerThread>(0);
    const auto to = rows_of(0, items);
    const auto from = rows_of(1, items);
    Window windows[kItemsPerThread] = {};
    int positions[kItemsPerThread];
    const auto size = static_cast<int>(row_.size);
    STRIDEMESH_UNROLLED
    for (int k = 0; k < kItemsPerThread; ++k) {
      const int position =
          static_cast<int>(items.column[k]) * kWordBytes - misalignment(to.start[k]);
      positions[k] = has_item(k) ? position : size;
      if (positions[k] >= size) continue;
      windows[k] = fetch(from.start[k] + position, position < 0 ? -position : 0,
                         lesser(size - position, int{kWordBytes}));
    }
    STRIDEMESH_UNROLLED
    for (int k = 0; k < kItemsPerThread; ++k) {
      const int position = positions[k];
      if (position >= size) continue;
      store_part(to.start[k] + position, windows[k].word(), -position, size - position);
    }
  }

  STRIDEMESH_THREAD_CODE void move_units() const {
    const auto items = items_from<kItemsPerThread>(0);
    const auto to = rows_of(0, items);
    const auto from = rows_of(1, items);
    const auto move = [&](auto tag) {
      if (kind_.unit != sizeof(tag)) return;
      decltype(tag) values[kItemsPerThread] = {};
      STRIDEMESH_UNROLLED
      for (int k = 0; k < kItemsPerThread; ++k) {
        if (has_item(k)) values[k] = load<decltype(tag)>(from.at(k, items.column[k]));
      }
      STRIDEMESH_UNROLLED
      for (int k = 0; k < kItemsPerThread; ++k) {
        if (has_item(k)) store(to.at(k, items.column[k]), values[k]);
      }
    };
    move(Unit<1>{});
    move(Unit<2>{});
    move(Unit<4>{});
    move(Unit<8>{});
    move(Unit<16>{});
  }

  using Floats = Pack<float, kFloatLanes>;
  using Halves = Pack<std::uint16_t, kFloatLanes>;
  using Bytes = Pack<std::uint8_t, kFloatLanes>;
  struct TwoWords {
    Word low;
    Word high;
  };

  template <class T>
  STRIDEMESH_THREAD_CODE static Floats widened(const Word& word) {
    const auto pack = same_bits<Pack<T, kFloatLanes>>(word);
    return Cast<float, T>{}(&pack);
  }
  STRIDEMESH_THREAD_CODE static Floats widened(const TwoWords& words, DType dtype) {
    if (dtype == DType::float32) return same_bits<Floats>(words);
    return dtype == DType::bfloat16 ? widened<BFloat16>(words.low) : widened<Float16>(words.low);
  }
  STRIDEMESH_THREAD_CODE static Halves rounded(const Floats& x, DType dtype) {
    return dtype == DType::bfloat16 ? same_bits<Halves>(Cast<BFloat16, float>{}(&x))
                                    : same_bits<Halves>(Cast<Float16, float>{}(&x));
  }

  STRIDEMESH_THREAD_CODE static Bytes rounded_to_float8(const Floats& x, DType dtype) {
    return dtype == DType::float8_e5m2 ? same_bits<Bytes>(Cast<Float8E5M2, float>{}(&x))
                                       : same_bits<Bytes>(Cast<Float8E4M3FN, float>{}(&x));
  }

  STRIDEMESH_THREAD_CODE void reduce_floats(int first) const {
    constexpr int kHalf = kFloatLanes / 2;
    const auto items = items_from<kFloatItems>(first);
    int lanes[kFloatItems];
    STRIDEMESH_UNROLLED
    for (int k = 0; k < kFloatItems; ++k) {
      const int left = lanes_from<kFloatLanes>(items.column[k] * kFloatLanes, row_.size);
      lanes[k] = has_item(first + k) ? left : 0;
    }

    Floats totals[kFloatItems] = {};
    STRIDEMESH_ROLLED
    for (std::uint32_t value = 1; value <= values_; ++value) {
      const auto from = rows_of(value, items);
      TwoWords words[kFloatItems] = {};
      STRIDEMESH_UNROLLED
      for (int k = 0; k < kFloatItems; ++k) {
        const std::byte* address = from.at(k, items.column[k] * kFloatLanes);
        if (kind_.from == DType::float32) {
          words[k].low = load_lanes<float, kHalf>(address, from.step, lesser(lanes[k], int{kHalf}));
          words[k].high =
              load_lanes<float, kHalf>(address + kHalf * from.step, from.step, lanes[k] - kHalf);
        } else {
          words[k].low = load_lanes<std::uint16_t, kFloatLanes>(address, from.step, lanes[k]);
        }
      }
      STRIDEMESH_UNROLLED
      for (int k = 0; k < kFloatItems; ++k) {
        const Floats terms[2] = {totals[k], widened(words[k], kind_.from)};
        totals[k] = value == 1 ? terms[1] : Combine<float>{kind_.op}(terms);
      }
    }

    const auto to = rows_of(0, items);
    STRIDEMESH_UNROLLED
    for (int k = 0; k < kFloatItems; ++k) {
      if (values_ > 1 && kind_.from != kind_.to && kind_.from != DType::float32) {
        totals[k] = widened({same_bits<Word>(rounded(totals[k], kind_.from)), {}}, kind_.from);
      }
      std::byte* address = to.at(k, items.column[k] * kFloatLanes);
      if (kind_.to == DType::float32) {
        const auto words = same_bits<TwoWords>(totals[k]);
        store_lanes(address, to.step, lesser(lanes[k], int{kHalf}), words.low);
        store_lanes(address + kHalf * to.step, to.step, lanes[k] - kHalf, words.high);
      } else if (kind_.to == DType::float16 || kind_.to == DType::bfloat16) {
        store_lanes(address, to.step, lanes[k], rounded(totals[k], kind_.to));
      } else {
        store_lanes(address, to.step, lanes[k], rounded_to_float8(totals[k], kind_.to));
      }
    }
  }

  STRIDEMESH_THREAD_CODE void reduce_element(int k) const {
    const auto items = items_from<1>(k);
    AnyElement total{};
    STRIDEMESH_ROLLED
    for (std::uint32_t value = 1; value <= values_; ++value) {
      auto term = AnyElement::read(rows_of(value, items).at(0, items.column[0]), kind_.from);
      if (kind_.carried != kind_.from) term = AnyElement::cast(term, kind_.from, kind_.carried);
      if (value == 1) {
        total = term;
      } else {
        total.reduce(term, kind_.carried, kind_.op);
      }
    }
    if (kind_.carried != kind_.from) total = AnyElement::cast(total, kind_.carried, kind_.from);
    if (kind_.to != kind_.from) total = AnyElement::cast(total, kind_.from, kind_.to);
    total.write(rows_of(0, items).at(0, items.column[0]), kind_.to);
  }

  const std::byte* record_;
  std::uint32_t items_;
  std::uint32_t values_;
  std::uint32_t first_item_;
  BoxKind kind_;
  BoxLoop row_;
};

struct TableKernel {
  static constexpr int kSharedBytes = 0;
  static constexpr int kWarps = kThreads / kWarpThreads;

  /// The entries of the first and the last warp of a section.
  using Section = Pack<std::uint32_t, 2>;

  STRIDEMESH_THREAD_CODE void run(const Thread& thread) const {
    const std::uint32_t warp = thread.block * kWarps + thread.index / kWarpThreads;
    if (warp >= warps) return;
    // There are more sections than entries, so most warps have no search to make.
    const auto section = load<Section>(table + sections + (warp >> shift) * sizeof(Section));
    std::uint32_t low = section.lane[0];
    for (std::uint32_t high = section.lane[1]; low < high;) {
      const std::uint32_t middle = (low + high + 1) / 2;
      if (entry(middle).first_warp <= warp) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    const BoxEntry box = entry(low);
    const std::uint32_t item =
        (warp - box.first_warp) * kItemsPerWarp + thread.index % kWarpThreads;
    if (item < box.items) BoxWorker(table, box, item).run();
  }

  STRIDEMESH_THREAD_CODE BoxEntry entry(std::uint32_t index) const {
    return load<BoxEntry>(table + entries + index * sizeof(BoxEntry));
  }

  const std::byte* table = nullptr;
  // In bytes from the table's start.
  std::int64_t entries = 0;
  std::int64_t sections = 0;
  std::uint32_t shift = 0;  ///< A section has 2^shift warps.
  std::uint32_t warps = 0;
  std::int64_t blocks = 0;
};

}  // namespace stridemesh::detail::cuda
// NOLINTEND(modernize-avoid-c-arrays)
