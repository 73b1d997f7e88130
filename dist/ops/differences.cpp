#include <algorithm>
#include <cmath>
#include <complex>
#include <cstring>
#include <vector>

#include <stridemesh/dense/device_backend.h>
#include <stridemesh/dist/execute/context_state.h>
#include <stridemesh/dist/ops/differences.h>
#include <stridemesh/dist/ops/distribute.h>
#include <stridemesh/dist/sync/control.h>

namespace stridemesh::detail {
namespace {

constexpr std::string_view kCompareOp = "compare";

/// For each dim, a term for each of its indices.
using Terms = std::vector<std::vector<std::int64_t>>;

/// For each index in row-major order, the sum of its dims' terms.
std::vector<std::int64_t> sums_of(const Terms& terms) {
  std::vector<std::int64_t> sums{0};
  for (const std::vector<std::int64_t>& dim : terms) {
    std::vector<std::int64_t> longer;
    longer.reserve(sums.size() * dim.size());
    for (const std::int64_t sum : sums) {
      for (const std::int64_t term : dim) longer.push_back(sum + term);
    }
    sums = std::move(longer);
  }
  return sums;
}

/// Where each element of this rank's shard lies in the whole tensor, in row-major order.
std::vector<std::int64_t> shard_positions(const DistTensor& x) {
  Terms terms(x.ndim());
  std::int64_t stride = 1;
  for (int dim = x.ndim() - 1; dim >= 0; stride *= x.shape()[dim--]) {
    const IndexSet held = x.dist_attr().held(x.context().rank(), dim);
    for (std::int64_t i = held.bounds().begin; i < held.bounds().end; ++i) {
      if (held.contains(i)) terms[dim].push_back(i * stride);
    }
  }
  return sums_of(terms);
}

Dims index_at(const Dims& shape, std::int64_t position) {
  Dims index = shape;
  for (int dim = shape.ndim() - 1; dim >= 0; position /= shape[dim--]) {
    index[dim] = position % shape[dim];
  }
  return index;
}

std::string name_owners(const DistTensor& x, std::int64_t position) {
  const Dims index = index_at(x.shape(), position);
  std::vector<int> owners;
  for (const int rank : x.mesh().ranks()) {
    bool holds = x.dist_attr().is_present(rank);
    for (int dim = 0; holds && dim < x.ndim(); ++dim) {
      holds = x.dist_attr().held(rank, dim).contains(index[dim]);
    }
    if (holds) owners.push_back(rank);
  }
  return concat(x.dist_attr().pending() ? "its partial values are on rank" : "it is held by rank",
                owners.size() > 1 ? "s " : " ", abbreviate(owners));
}

bool lies_within(const Scalar& found, const Scalar& expected, double allowance) {
  if (std::isinf(allowance)) return true;
  // A double cannot tell large integers apart.
  if (allowance < 1 && is_integer(found.dtype()) && is_integer(expected.dtype())) {
    return to_string(found) == to_string(expected);
  }
  const auto gap = [](double a, double b) {
    return a == b || (std::isnan(a) && std::isnan(b)) ? 0 : a - b;
  };
  const auto a = found.to<std::complex<double>>();
  const auto b = expected.to<std::complex<double>>();
  return std::hypot(gap(a.real(), b.real()), gap(a.imag(), b.imag())) <= allowance;
}

/// Element i of `found` should be element `positions[i]` of `expected`, or i if there are none.
Finding first_wrong(const PlainArray& found, const PlainArray& expected, const Allowance& allowance,
                    const std::vector<std::int64_t>& positions = {}) {
  const bool same_dtype = found.dtype == expected.dtype;
  if (same_dtype && positions.empty() && found.bytes == expected.bytes) return std::nullopt;
  const std::int64_t size = element_size(found.dtype);
  const std::int64_t count = found.shape.product();
  for (std::int64_t i = 0; i < count; ++i) {
    const std::int64_t position = positions.empty() ? i : positions[i];
    const char* is = &found.bytes[i * size];
    const char* should_be = &expected.bytes[position * element_size(expected.dtype)];
    if (same_dtype && std::memcmp(is, should_be, size) == 0) continue;
    const Scalar value(found.dtype, is);
    const Scalar wanted(expected.dtype, should_be);
    const double allowed = allowance ? allowance(position, wanted) : 0;
    if (allowance && lies_within(value, wanted, allowed)) continue;
    return Difference{
        position, concat(value, ", not ", to_string(value) == to_string(wanted) ? "another " : "",
                         wanted, allowed > 0 ? concat(" +- ", Scalar(allowed)) : "")};
  }
  return std::nullopt;
}

Finding compare_shapes(const Dims& shape, const Dims& expected) {
  if (shape == expected) return std::nullopt;
  return Difference{-1, concat("the shape is ", shape, ", not ", expected)};
}

}  // namespace

PlainArray PlainArray::of(const DenseTensor& x) {
  check_has_storage(kCompareOp, x);
  PlainArray result{x.shape(), x.dtype(), std::string(x.nbytes(), '\0')};
  if (x.numel() == 0) return result;

  const std::int64_t size = element_size(x.dtype());
  const auto [begin, end] = DenseAccess::geometry(x).reach(kCompareOp);
  const void* first = x.storage().data() + begin * size;
  std::string staged;
  if (!x.device().is_cpu()) {
    staged.resize((end - begin) * size);
    backend_of(kCompareOp, x.device())
        .copy_to_host(x.device().index, staged.data(), first, staged.size());
    first = staged.data();
  }
  const char* origin = static_cast<const char*>(first) + (x.offset() - begin) * size;
  if (x.is_contiguous()) {
    std::memcpy(result.bytes.data(), origin, result.bytes.size());
    return result;
  }
  Terms terms(x.ndim());
  for (int dim = 0; dim < x.ndim(); ++dim) {
    for (std::int64_t i = 0; i < x.size(dim); ++i) terms[dim].push_back(i * x.strides()[dim]);
  }
  std::int64_t count = 0;
  for (const std::int64_t offset : sums_of(terms)) {
    std::memcpy(&result.bytes[count++ * size], origin + offset * size, size);
  }
  return result;
}

Finding compare_unsharded(const DenseTensor& x, const PlainArray& expected,
                          const Allowance& allowance) {
  if (Finding wrong = compare_shapes(x.shape(), expected.shape)) return wrong;
  Finding wrong = first_wrong(PlainArray::of(x), expected, allowance);
  if (wrong) {
    wrong->text = concat("element ", index_at(x.shape(), wrong->position), " is ", wrong->text);
  }
  return wrong;
}

Finding compare_shard(const DistTensor& x, const PlainArray& expected, const Allowance& allowance) {
  if (Finding wrong = compare_shapes(x.shape(), expected.shape)) return wrong;
  const int rank = x.context().rank();
  const DistAttr& attr = x.dist_attr();
  if (x.has_local() != attr.is_present(rank) ||
      (x.has_local() && x.local().shape() != attr.local_shape(rank))) {
    return Difference{-1, concat("rank ", rank, " has the shard ", x.local(), " of ", attr)};
  }
  if (!x.has_local() || x.local().numel() == 0) return std::nullopt;
  Finding wrong = first_wrong(PlainArray::of(x.local()), expected, allowance, shard_positions(x));
  if (wrong) {
    wrong->text = concat("element ", index_at(x.shape(), wrong->position), " on rank ", rank,
                         " is ", wrong->text, "; ", name_owners(x, wrong->position));
  }
  return wrong;
}

Finding compare_gathered(const DistTensor& x, const PlainArray& expected,
                         const Allowance& allowance) {
  const DenseTensor gathered = gather(x);
  const int rank = x.context().rank();
  if (!x.mesh().contains(rank)) return std::nullopt;
  Finding wrong = compare_unsharded(gathered, expected, allowance);
  if (wrong && wrong->position >= 0) {
    wrong->text = concat(wrong->text, ", once gathered on rank ", rank, "; ",
                         name_owners(x, wrong->position));
  }
  return wrong;
}

Finding compare_replicas(const DistTensor& x, const Allowance& allowance) {
  const int rank = x.context().rank();
  if (!x.has_local()) return std::nullopt;
  const std::vector<int> replicas = x.dist_attr().replicas(rank);
  if (replicas.size() == 1) return std::nullopt;

  Communicator& comm = x.context().state().comm();
  const PlainArray own = PlainArray::of(x.local());
  const PlainArray first{own.shape, own.dtype,
                         broadcast_bytes(comm, kCompareOp, replicas.front(), own.bytes, replicas)};
  Finding wrong = first_wrong(own, first, allowance);
  if (wrong) {
    wrong->position = shard_positions(x)[wrong->position];
    wrong->text = concat("replicas differ: element ", index_at(x.shape(), wrong->position),
                         " on rank ", rank, " is ", wrong->text, " as on rank ", replicas.front());
  }
  return wrong;
}

Finding first_among(const Context& context, const Finding& own, std::span<const int> ranks) {
  const std::string text = own ? concat(own->position, " ", own->text) : "";
  Finding first;
  for (const std::string& each :
       all_gather_bytes(context.state().comm(), kCompareOp, text, ranks)) {
    if (each.empty()) continue;
    const std::int64_t position = std::stoll(each);
    if (!first || position < first->position) {
      first = Difference{position, each.substr(each.find(' ') + 1)};
    }
  }
  return first;
}

}  // namespace stridemesh::detail
