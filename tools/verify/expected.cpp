#include <algorithm>
#include <cmath>
#include <cstring>

#include <stridemesh/tools/verify/expected.h>

namespace stridemesh::command::cases {
namespace {

struct Format {
  double roundoff;  ///< Half the gap after 1. It is 0 for integers.
  double largest;   ///< For integers, the largest that the reference's doubles count to.
};

Format format_of(DType dtype) {
  switch (dtype) {
    case DType::float8_e4m3fn:
      return {0x1p-4, 448};
    case DType::float8_e5m2:
      return {0x1p-3, 57344};
    case DType::float16:
      return {0x1p-11, 65504};
    case DType::bfloat16:
      return {0x1p-8, 0x1p127};
    case DType::float32:
    case DType::complex64:
      return {0x1p-24, 0x1p127};
    case DType::float64:
    case DType::complex128:
      return {0x1p-53, 0x1p1023};
    default:
      return {0, 0x1p53};
  }
}

Number number_at(const Reference& x, std::size_t position) {
  return Scalar(x.dtype, x.bytes->data() + x.places[position]).to<Number>();
}

}  // namespace

Expected expected_from(const Shape& shape, DType dtype, const Estimates& estimates,
                       Rounding rounding, int ranks) {
  const auto [roundoff, largest] = format_of(dtype);
  const bool is_narrow = roundoff > 0x1p-24;
  // Narrow floats are carried in float32, but each rank may round its partial value once.
  const double relative = is_narrow ? (2 + std::min(ranks, 30)) * roundoff : 1024 * roundoff;
  constexpr double kExactSums = 0x1p17;  // Multiples of 1/64 below it fit in float32.

  std::vector<Number> values;
  std::vector<double> allowed;
  for (const auto& [value, magnitude] : estimates) {
    // The sign of an infinity may hang on that of a zero, which a reduction does not keep.
    const bool is_known = 2 * magnitude < largest && std::abs(value) < kUnknown;
    const bool is_exact = rounding == Rounding::of_sums && !is_narrow && magnitude < kExactSums;
    values.push_back(value);
    allowed.push_back(!is_known ? kUnknown : (is_exact ? 0 : relative * magnitude));
  }
  if (std::ranges::all_of(allowed, [](double error) { return error == 0; })) {
    allowed.clear();
  }
  return {reference_from(shape, dtype, values), std::move(allowed), true};
}

std::int64_t count_of(const Shape& shape) {
  std::int64_t count = 1;
  for (const std::int64_t size : shape) count *= size;
  return count;
}

Reference copy_of(const Reference& x) {
  return Reference::from_row_major(x.shape, x.dtype, row_major_bytes(x));
}

Reference cast_of(const Reference& x, DType dtype) {
  if (dtype == x.dtype) return copy_of(x);
  std::string bytes;
  for (const std::int64_t place : x.places) {
    const Scalar value = Scalar(x.dtype, x.bytes->data() + place).to(dtype);
    bytes.append(reinterpret_cast<const char*>(value.data()), element_size(dtype));
  }
  return Reference::from_row_major(x.shape, dtype, std::move(bytes));
}

Reference reference_from(const Shape& shape, DType dtype, const std::vector<Number>& numbers) {
  const std::string bytes(reinterpret_cast<const char*>(numbers.data()),
                          numbers.size() * sizeof(Number));
  return cast_of(Reference::from_row_major(shape, DType::complex128, bytes), dtype);
}

std::vector<Number> numbers_of(const Reference& x) {
  std::vector<Number> numbers(x.places.size());
  for (std::size_t i = 0; i < numbers.size(); ++i) numbers[i] = number_at(x, i);
  return numbers;
}

bool is_tame(const Reference& x) {
  for (std::size_t i = 0; i < x.places.size(); ++i) {
    const Number number = number_at(x, i);
    for (const double part : {number.real(), number.imag()}) {
      if (std::abs(part) > 7 || 8 * part != std::trunc(8 * part)) return false;
    }
  }
  return true;
}

void write_through(const Reference& target, const Reference& values) {
  const std::string bytes = row_major_bytes(values);  // They may overlap.
  const std::size_t size = element_size(target.dtype);
  for (std::size_t i = 0; i < target.places.size(); ++i) {
    std::memcpy(target.bytes->data() + target.places[i], &bytes[i * size], size);
  }
}

Positions broadcast_positions(const Shape& from, const Shape& to) {
  const std::size_t added = to.size() - from.size();
  Positions positions;
  for_each_index(to, [&](const Shape& index) {
    std::int64_t position = 0;
    for (std::size_t dim = 0; dim < from.size(); ++dim) {
      position = position * from[dim] + (from[dim] == 1 ? 0 : index[added + dim]);
    }
    positions.push_back(position);
  });
  return positions;
}

Reference broadcast_to(const Reference& x, const Shape& shape) {
  Reference result{shape, x.dtype, x.bytes, broadcast_positions(x.shape, shape)};
  for (std::int64_t& place : result.places) place = x.places[place];
  return result;
}

std::vector<Positions> reduced_rows(const Shape& shape, const Shape& kept) {
  std::vector<Positions> rows(count_of(kept));
  std::int64_t position = 0;
  for (const std::int64_t row : broadcast_positions(kept, shape)) rows[row].push_back(position++);
  return rows;
}

}  // namespace stridemesh::command::cases
