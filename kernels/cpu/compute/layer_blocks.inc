// Part of layer_loops.cpp: arithmetic on two vectors of float32 at a time, and rows that load and
// store them in any dtype and of any width.

HWY_BEFORE_NAMESPACE();
namespace stridemesh::detail::cpu::HWY_NAMESPACE::blocks {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::ScalableTag<float>;
using Words = hn::RebindToUnsigned<Floats>;
using Vector = hn::Vec<Floats>;

constexpr std::int64_t kLanes = hn::MaxLanes(Floats());
constexpr std::int64_t kBlock = 2 * kLanes;
static_assert(kLayerStep % kBlock == 0);

constexpr float kInfinity = std::numeric_limits<float>::infinity();

/// kBlock elements, in the order of the format that loaded them.
struct Block {
  HWY_INLINE Block(Vector first, Vector second) : a(first), b(second) {}
  HWY_INLINE Block(float value = 0) : a(hn::Set(Floats(), value)), b(a) {}

  Vector a, b;
};

HWY_INLINE Block operator+(Block x, Block y) { return {hn::Add(x.a, y.a), hn::Add(x.b, y.b)}; }
HWY_INLINE Block operator-(Block x, Block y) { return {hn::Sub(x.a, y.a), hn::Sub(x.b, y.b)}; }
HWY_INLINE Block operator*(Block x, Block y) { return {hn::Mul(x.a, y.a), hn::Mul(x.b, y.b)}; }
HWY_INLINE Block operator/(Block x, Block y) { return {hn::Div(x.a, y.a), hn::Div(x.b, y.b)}; }
HWY_INLINE Block root(Block x) { return {hn::Sqrt(x.a), hn::Sqrt(x.b)}; }
HWY_INLINE Block minus_abs(Block x) {
  return {hn::Or(x.a, hn::SignBit(Floats())), hn::Or(x.b, hn::SignBit(Floats()))};
}
/// These two may drop a NaN.
HWY_INLINE Block greater(Block x, Block y) { return {hn::Max(x.a, y.a), hn::Max(x.b, y.b)}; }
HWY_INLINE Block lesser(Block x, Block y) { return {hn::Min(x.a, y.a), hn::Min(x.b, y.b)}; }
/// z + x * y, and z - x * y.
HWY_INLINE Block add_product(Block z, Block x, Block y) {
  return {hn::MulAdd(x.a, y.a, z.a), hn::MulAdd(x.b, y.b, z.b)};
}
HWY_INLINE Block sub_product(Block z, Block x, Block y) {
  return {hn::NegMulAdd(x.a, y.a, z.a), hn::NegMulAdd(x.b, y.b, z.b)};
}
/// x < y ? yes : no, and x < y ? 0 : no.
HWY_INLINE Block if_less(Block x, Block y, Block yes, Block no) {
  return {hn::IfThenElse(hn::Lt(x.a, y.a), yes.a, no.a),
          hn::IfThenElse(hn::Lt(x.b, y.b), yes.b, no.b)};
}
HWY_INLINE Block zero_if_less(Block x, Block y, Block no) {
  return {hn::IfThenZeroElse(hn::Lt(x.a, y.a), no.a), hn::IfThenZeroElse(hn::Lt(x.b, y.b), no.b)};
}

HWY_INLINE float sum_of(Block x) {
  return hn::GetLane(hn::SumOfLanes(Floats(), hn::Add(x.a, x.b)));
}
HWY_INLINE float greatest_of(Block x) {
  return hn::GetLane(hn::MaxOfLanes(Floats(), hn::Max(x.a, x.b)));
}

/// A quotient of exponentials loses this factor. It keeps them all normal numbers, so that one
/// power of two scales each.
constexpr float kExpScale = 0x1p40F;

/// kExpScale * exp(x) for x up to 0, within 2 ulp. It is 0 where exp(x) rounds to 0.
HWY_INLINE Block scaled_exp(Block x) {
  // Adding it rounds to a whole number, and leaves that in the low bits as a biased exponent.
  const Block shifter = 0x1.8p23F + 127 + 40;
  const Block shifted = add_product(shifter, x, 1.44269504F);
  const Block n = shifted - shifter;
  const Block r = sub_product(sub_product(x, n, 0.693145751953125F), n, 1.42860682e-6F);
  // A minimax fit, with a relative error of 9.2e-8.
  Block series = add_product(0.0418981206F, r, 0.00829029324F);
  series = add_product(0.166676376F, r, series);
  series = add_product(0.499991481F, r, series);
  series = add_product(0.999999706F, r, series);
  series = add_product(1, r, series);
  const Block power{hn::BitCast(Floats(), hn::ShiftLeft<23>(hn::BitCast(Words(), shifted.a))),
                    hn::BitCast(Floats(), hn::ShiftLeft<23>(hn::BitCast(Words(), shifted.b)))};
  return zero_if_less(x, -104, series * power);
}

template <class D>
HWY_INLINE void put(hn::Vec<D> values, D d, std::byte* to, bool streams) {
  auto* const lanes = reinterpret_cast<hn::TFromD<D>*>(to);
  streams ? hn::Stream(values, d, lanes) : hn::StoreU(values, d, lanes);
}

/// The high half of each word is the nearest bfloat16. A NaN's low half must be 0, as it is when
/// the NaN came from a bfloat16 or from arithmetic.
HWY_INLINE hn::Vec<Words> round_high_halves(Vector x) {
  const auto bits = hn::BitCast(Words(), x);
  const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(Words(), 1));
  return hn::Add(hn::Add(bits, hn::Set(Words(), 0x7FFF)), odd);
}

// A format says how the tensors of a job are loaded. in_order() and to_order() move float32 that is
// in the order of the elements.

struct AllFloat32 {
  static HWY_INLINE std::int64_t size(DType /*dtype*/) { return sizeof(float); }
  static HWY_INLINE Block in_order(const float* from) {
    return {hn::LoadU(Floats(), from), hn::LoadU(Floats(), from + kLanes)};
  }
  static HWY_INLINE void to_order(Block x, float* to) {
    hn::StoreU(x.a, Floats(), to);
    hn::StoreU(x.b, Floats(), to + kLanes);
  }
  static HWY_INLINE Block load(const std::byte* from, DType /*dtype*/) {
    return in_order(reinterpret_cast<const float*>(from));
  }
  static HWY_INLINE void store(Block x, std::byte* to, DType /*dtype*/, bool streams) {
    put(x.a, Floats(), to, streams);
    put(x.b, Floats(), to + sizeof(Vector), streams);
  }
  static HWY_INLINE Block places() { return {hn::Iota(Floats(), 0), hn::Iota(Floats(), kLanes)}; }
};

/// One vector has the even elements and the other the odd ones, which needs no shuffle.
struct AllBFloat16 {
  static HWY_INLINE std::int64_t size(DType /*dtype*/) { return 2; }
  static HWY_INLINE Block in_order(const float* from) {
    const Block x = AllFloat32::in_order(from);
    return {hn::ConcatEven(Floats(), x.b, x.a), hn::ConcatOdd(Floats(), x.b, x.a)};
  }
  static HWY_INLINE void to_order(Block x, float* to) {
    hn::StoreInterleaved2(x.a, x.b, Floats(), to);
  }
  static HWY_INLINE Block load(const std::byte* from, DType /*dtype*/) {
    return unpack(hn::BitCast(Words(), hn::LoadU(Halves(), as_halves(from))));
  }
  static HWY_INLINE Block unpack(hn::Vec<Words> pairs) {
    return {hn::BitCast(Floats(), hn::ShiftLeft<16>(pairs)),
            hn::BitCast(Floats(), hn::And(pairs, hn::Set(Words(), 0xFFFF0000)))};
  }
  static HWY_INLINE void store(Block x, std::byte* to, DType /*dtype*/, bool streams) {
    const auto even = hn::BitCast(Halves(), hn::ShiftRight<16>(round_high_halves(x.a)));
    put(hn::OddEven(hn::BitCast(Halves(), round_high_halves(x.b)), even), Halves(), to, streams);
  }
  static HWY_INLINE Block places() {
    const Vector even = hn::Mul(hn::Iota(Floats(), 0), hn::Set(Floats(), 2));
    return {even, hn::Add(even, hn::Set(Floats(), 1))};
  }

 private:
  using Halves = hn::Repartition<std::uint16_t, Floats>;
  static HWY_INLINE const std::uint16_t* as_halves(const std::byte* bytes) {
    return reinterpret_cast<const std::uint16_t*>(bytes);
  }
};

/// Each tensor has a dtype of its own. The branches on it are well predicted.
struct AnyFloats : AllFloat32 {
  static HWY_INLINE std::int64_t size(DType dtype) { return dtype == DType::float32 ? 4 : 2; }
  static HWY_INLINE Block load(const std::byte* from, DType dtype) {
    if (dtype == DType::float32) return AllFloat32::load(from, dtype);
    if (dtype == DType::float16) return {load_float16(from), load_float16(from + 2 * kLanes)};
    return {load_bfloat16(from), load_bfloat16(from + 2 * kLanes)};
  }
  static HWY_INLINE void store(Block x, std::byte* to, DType dtype, bool streams) {
    if (dtype == DType::float32) return AllFloat32::store(x, to, dtype, streams);
    if (dtype == DType::float16) {
      put(hn::DemoteTo(Float16s(), x.a), Float16s(), to, false);
      return put(hn::DemoteTo(Float16s(), x.b), Float16s(), to + 2 * kLanes, false);
    }
    store_bfloat16(x.a, to);
    store_bfloat16(x.b, to + 2 * kLanes);
  }

 private:
  using Float16s = hn::Rebind<hwy::float16_t, Floats>;
  using Halves = hn::Rebind<std::uint16_t, Floats>;

  static HWY_INLINE Vector load_float16(const std::byte* from) {
    const auto* const elements = reinterpret_cast<const hwy::float16_t*>(from);
    return hn::PromoteTo(Floats(), hn::LoadU(Float16s(), elements));
  }
  static HWY_INLINE Vector load_bfloat16(const std::byte* from) {
    const auto bits = hn::LoadU(Halves(), reinterpret_cast<const std::uint16_t*>(from));
    return hn::BitCast(Floats(), hn::ShiftLeft<16>(hn::PromoteTo(Words(), bits)));
  }
  static HWY_INLINE void store_bfloat16(Vector x, std::byte* to) {
    const Vector nan = hn::Set(Floats(), std::numeric_limits<float>::quiet_NaN());
    const auto bits = hn::ShiftRight<16>(round_high_halves(hn::IfThenElse(hn::IsNaN(x), nan, x)));
    put(hn::DemoteTo(Halves(), hn::BitCast(hn::RebindToSigned<Floats>(), bits)), Halves(), to,
        false);
  }
};

// load_short() gives fewer than kBlock elements, and then zeros. Neither it nor store_short()
// touches the memory past them.

#if HWY_TARGET == HWY_AVX3
using Bytes = hn::Repartition<std::uint8_t, Floats>;
constexpr std::int64_t kVectorBytes = sizeof(Vector);

template <class Format>
HWY_INLINE Block load_short(const std::byte* from, std::int64_t count, DType dtype) {
  const auto* const in = reinterpret_cast<const std::uint8_t*>(from);
  const std::int64_t bytes = count * Format::size(dtype);
  const auto beyond = hn::FirstN(Bytes(), std::max<std::int64_t>(bytes - kVectorBytes, 0));
  std::array<std::uint8_t, sizeof(Block)> padded;
  hn::StoreU(hn::MaskedLoad(hn::FirstN(Bytes(), bytes), Bytes(), in), Bytes(), padded.data());
  hn::StoreU(hn::MaskedLoad(beyond, Bytes(), in + kVectorBytes), Bytes(), &padded[kVectorBytes]);
  return Format::load(reinterpret_cast<const std::byte*>(padded.data()), dtype);
}

template <class Format>
HWY_INLINE void store_short(Block x, std::byte* to, std::int64_t count, DType dtype) {
  auto* const out = reinterpret_cast<std::uint8_t*>(to);
  const std::int64_t bytes = count * Format::size(dtype);
  std::array<std::uint8_t, sizeof(Block)> padded{};
  Format::store(x, reinterpret_cast<std::byte*>(padded.data()), dtype, false);
  // AnyFloats stores half vectors, and a load that spans two recent stores stalls.
  const std::conditional_t<std::is_same_v<Format, AnyFloats>, hn::Half<Bytes>, Bytes> d;
  constexpr std::int64_t kPiece = hn::MaxLanes(d);
  for (std::int64_t i = 0; i < std::ssize(padded) && i < bytes; i += kPiece) {
    hn::BlendedStore(hn::LoadU(d, &padded[i]), hn::FirstN(d, bytes - i), d, out + i);
  }
}
#else
template <class Format>
HWY_NOINLINE Block load_by_copy(const std::byte* from, std::int64_t count, DType dtype) {
  std::array<std::byte, sizeof(Block)> padded{};
  std::memcpy(padded.data(), from, count * Format::size(dtype));
  return Format::load(padded.data(), dtype);
}

template <class Format>
HWY_NOINLINE void store_by_copy(Block x, std::byte* to, std::int64_t count, DType dtype) {
  std::array<std::byte, sizeof(Block)> padded;
  Format::store(x, padded.data(), dtype, false);
  std::memcpy(to, padded.data(), count * Format::size(dtype));
}

/// AVX2 has masked moves of 32-bit words that leave the other lanes' memory alone. NEON has none.
template <class Format>
constexpr bool kHasMasks = HWY_ARCH_X86 != 0 && !std::is_same_v<Format, AnyFloats>;

HWY_INLINE hn::Mask<Words> first_words(std::int64_t count) {
  const hn::RebindToSigned<Words> d;
  return hn::RebindMask(Words(),
                        hn::Lt(hn::Iota(d, 0), hn::Set(d, static_cast<std::int32_t>(count))));
}

template <class Format>
HWY_INLINE Block load_short(const std::byte* from, std::int64_t count, DType dtype) {
  const auto* const words = reinterpret_cast<const std::uint32_t*>(from);
  if constexpr (!kHasMasks<Format>) {
    return load_by_copy<Format>(from, count, dtype);
  } else if constexpr (std::is_same_v<Format, AllFloat32>) {
    return {hn::BitCast(Floats(), hn::MaskedLoad(first_words(count), Words(), words)),
            hn::BitCast(Floats(),
                        hn::MaskedLoad(first_words(count - kLanes), Words(), words + kLanes))};
  } else {
    std::uint16_t last = 0;
    std::memcpy(&last, from + 2 * (count - 1), 2);
    const auto pairs = hn::MaskedLoad(first_words(count / 2), Words(), words);
    const auto lone = hn::AndNot(first_words(count / 2), first_words((count + 1) / 2));
    return Format::unpack(hn::IfThenElse(lone, hn::Set(Words(), last), pairs));
  }
}

template <class Format>
HWY_INLINE void store_short(Block x, std::byte* to, std::int64_t count, DType dtype) {
  auto* const words = reinterpret_cast<std::uint32_t*>(to);
  if constexpr (!kHasMasks<Format>) {
    store_by_copy<Format>(x, to, count, dtype);
  } else if constexpr (std::is_same_v<Format, AllFloat32>) {
    hn::BlendedStore(hn::BitCast(Words(), x.a), first_words(count), Words(), words);
    if (count <= kLanes) return;
    hn::BlendedStore(hn::BitCast(Words(), x.b), first_words(count - kLanes), Words(),
                     words + kLanes);
  } else {
    std::array<std::byte, sizeof(Vector)> packed;
    Format::store(x, packed.data(), dtype, false);
    const auto pairs = hn::LoadU(Words(), reinterpret_cast<const std::uint32_t*>(packed.data()));
    hn::BlendedStore(pairs, first_words(count / 2), Words(), words);
    std::memcpy(to + 2 * (count - 1), &packed[2 * (count - 1)], 2);
  }
}
#endif

/// The block at element i of a row, and the last one if it is short.
struct Full {
  std::int64_t i;
};
struct Short {
  std::int64_t i;
  std::int64_t count;
};

template <class Body>
HWY_INLINE void for_each_block(std::int64_t begin, std::int64_t end, const Body& body) {
  for (; begin + kBlock <= end; begin += kBlock) body(Full{begin});
  if (begin < end) body(Short{begin, end - begin});
}

/// x, with `fill` past the row's end.
template <class Format>
HWY_INLINE Block within(Full /*at*/, Block x, float /*fill*/) {
  return x;
}
template <class Format>
HWY_INLINE Block within(Short at, Block x, float fill) {
  return if_less(Format::places(), static_cast<float>(at.count), x, fill);
}

/// Sums of this many elements are joined in float64, so the error does not grow with a row's width.
constexpr std::int64_t kPart = 1024;

/// The sums of what `body(at, sums)` adds to kCount blocks.
template <std::size_t kCount, class Body>
HWY_INLINE std::array<float, kCount> sums_over(std::int64_t width, const Body& body) {
  std::array<double, kCount> totals{};
  for (std::int64_t begin = 0; begin < width; begin += kPart) {
    Block sums[kCount] = {};  // NOLINT(modernize-avoid-c-arrays): std::array has no vector code.
    for_each_block(begin, std::min(begin + kPart, width), [&](auto at) { body(at, sums); });
    for (std::size_t k = 0; k < kCount; ++k) totals[k] += sum_of(sums[k]);
  }
  std::array<float, kCount> rounded{};
  for (std::size_t k = 0; k < kCount; ++k) rounded[k] = static_cast<float>(totals[k]);
  return rounded;
}

/// The same for one sum of terms that take few steps, which would wait for its additions. So every
/// other block has a sum of its own.
template <class Add>
HWY_INLINE float quick_sum_over(std::int64_t width, const Add& add) {
  double total = 0;
  for (std::int64_t begin = 0; begin < width; begin += kPart) {
    const std::int64_t end = std::min(begin + kPart, width);
    Block even;
    Block odd;
    std::int64_t i = begin;
    for (; i + 2 * kBlock <= end; i += 2 * kBlock) {
      even = add(Full{i}, even);
      odd = add(Full{i + kBlock}, odd);
    }
    for_each_block(i, end, [&](auto at) { even = add(at, even); });
    total += sum_of(even + odd);
  }
  return static_cast<float>(total);
}

template <class Format>
class Row {
 public:
  HWY_INLINE Row(const layers::FloatRows& rows, std::int64_t row, bool streams = false)
      : data_(rows.data + row * rows.stride),
        dtype_(rows.dtype),
        streams_(streams && reinterpret_cast<std::uintptr_t>(data_) % sizeof(Vector) == 0) {}

  HWY_INLINE explicit operator bool() const { return data_ != nullptr; }

  HWY_INLINE Block operator[](Full at) const { return Format::load(address(at.i), dtype_); }
  /// It is 0 past the row's end.
  HWY_INLINE Block operator[](Short at) const {
    return load_short<Format>(address(at.i), at.count, dtype_);
  }
  /// A row that streams is written from a multiple of kBlock on.
  HWY_INLINE void set(Full at, Block x) const { Format::store(x, address(at.i), dtype_, streams_); }
  HWY_INLINE void set(Short at, Block x) const {
    store_short<Format>(x, address(at.i), at.count, dtype_);
  }

  HWY_INLINE float element(std::int64_t i) const {
    return hn::GetLane(load_short<Format>(address(i), 1, dtype_).a);
  }

  /// Starts to load what lies `bytes` further on, so that memory works during the arithmetic.
  template <class At>
  HWY_INLINE void prefetch(At at, std::int64_t bytes) const {
    const std::uintptr_t first = reinterpret_cast<std::uintptr_t>(address(at.i)) + bytes;
    for (std::int64_t line = 0; line < kBlock * Format::size(dtype_); line += kCacheLine) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr): it may lie past the tensor.
      __builtin_prefetch(reinterpret_cast<const void*>(first + line));
    }
  }

 private:
  HWY_INLINE std::byte* address(std::int64_t i) const { return data_ + i * Format::size(dtype_); }

  std::byte* data_;
  DType dtype_;
  bool streams_;
};

/// A row of scratch memory, which holds blocks as they are.
struct ScratchRow {
  template <class At>
  HWY_INLINE Block operator[](At at) const {
    return AllFloat32::in_order(data + at.i);
  }
  template <class At>
  HWY_INLINE void set(At at, Block x) const {
    AllFloat32::to_order(x, data + at.i);
  }

  float* data;
};

}  // namespace stridemesh::detail::cpu::HWY_NAMESPACE::blocks
HWY_AFTER_NAMESPACE();
