#include <array>
#include <cmath>
#include <numbers>

#include <stridemesh/dist/ops/creation.h>
#include <stridemesh/tools/verify/steps.h>

namespace stridemesh::command::cases {
namespace {

/// The bits of an element of the random stream, at the top of the word. random_stream.h defines it.
std::uint64_t stream_bits(std::uint64_t seed, bool is_normal, bool is_double,
                          std::uint64_t number) {
  constexpr std::uint64_t kLow = 0xFFFFFFFF;
  std::array<std::uint64_t, 4> words{number / (is_double ? 2 : 4), 0, is_normal, 0};
  for (std::uint64_t round = 0; round < 10; ++round) {
    const std::uint64_t a = 0xD2511F53 * words[0];
    const std::uint64_t b = 0xCD9E8D57 * words[2];
    words = {((b >> 32) ^ words[1] ^ (seed + round * 0x9E3779B9)) & kLow, b & kLow,
             ((a >> 32) ^ words[3] ^ ((seed >> 32) + round * 0xBB67AE85)) & kLow, a & kLow};
  }
  return is_double ? words[number % 2 * 2 + 1] << 32 | words[number % 2 * 2]
                   : words[number % 4] << 32;
}

Estimate stream_value(std::uint64_t seed, bool is_normal, bool is_double, std::uint64_t number) {
  const auto bits = [&](std::uint64_t of) { return stream_bits(seed, is_normal, is_double, of); };
  if (!is_normal) {
    const double fraction = static_cast<double>(bits(number)) * 0x1p-64;
    return {fraction, fraction + 0x1p-8};
  }
  const std::uint64_t odd = bits(number & ~1ULL) | 1ULL << (is_double ? 1 : 33);
  const double radius = std::sqrt(-2 * std::log(static_cast<double>(odd >> (is_double ? 1 : 33)) *
                                                (is_double ? 0x1p-63 : 0x1p-31)));
  const std::uint64_t turn = bits(number | 1);
  const double quarters = static_cast<double>(turn >> 62) +
                          static_cast<double>(static_cast<std::int64_t>(turn << 2)) * 0x1p-64;
  const Number pair = std::polar(radius, quarters * std::numbers::pi / 2);
  return {number % 2 == 0 ? pair.real() : pair.imag(), radius + 1 / radius};
}

}  // namespace

void creation_step(Case& c) {
  enum Kind : std::uint8_t { kFull, kArange, kRand, kRandn };
  const std::int64_t kind = c.random.between(kFull, kRandn);
  const DType dtype =
      c.draw_dtype(kind == kFull ? 0 : (kind == kArange ? detail::kNumbers : detail::kFloats));
  const Shape shape = kind == kArange ? Shape{c.random.below(100)} : c.draw_shape();
  const ProcessMesh mesh = c.draw_mesh();
  const Placements placements = c.draw_placements(mesh, shape, dtype);
  const Scalar filler = c.draw_number(dtype);
  const std::int64_t seed = c.random.below(std::int64_t{1} << 40);

  Estimates values;
  for (std::int64_t i = 0; i < count_of(shape); ++i) {
    values.push_back(kind >= kRand ? stream_value(seed, kind == kRandn, dtype == DType::float64, i)
                                   : Estimate{kind == kFull ? filler.to<Number>() : Number(i)});
  }
  Expected expected = c.estimated(shape, dtype, values, Rounding::of_any);
  if (kind == kFull) {
    c.define("full", {shape, filler, mesh, placements, dtype});
    c.expect(full(shape, filler, mesh, placements, dtype), std::move(expected));
  } else if (kind == kArange) {
    c.define("arange", {shape[0], mesh, placements, dtype});
    c.check(arange(shape[0], mesh, placements, dtype), expected);
  } else {
    c.define(kind == kRand ? "rand" : "randn", {shape, seed, mesh, placements, dtype});
    c.check(kind == kRand ? rand(shape, seed, mesh, placements, dtype)
                          : randn(shape, seed, mesh, placements, dtype),
            expected);
  }
}

}  // namespace stridemesh::command::cases
