#include <algorithm>
#include <cmath>
#include <complex>

#include <stridemesh/tools/command/run_check.h>

namespace stridemesh::command {
namespace {

using detail::concat;
using Numbers = Reference::Numbers;

Reference shard_of(const Reference& unsharded, const DistAttr& attr, int rank) {
  std::vector<Numbers> indices(unsharded.shape.size());
  for (int dim = 0; dim < std::ssize(indices); ++dim) {
    const IndexSet held = attr.held(rank, dim);
    for (std::int64_t i = 0; i < unsharded.shape[dim]; ++i) {
      if (held.contains(i)) indices[dim].push_back(i);
    }
  }
  return unsharded.take(indices);
}

/// A Partial tensor starts with its values on coordinate 0, and the op's identity elsewhere.
bool holds_identity(const RunOutcome& outcome, int rank) {
  const ProcessMesh& mesh = outcome.view.mesh();
  for (int axis = 0; outcome.view.pending() && axis < mesh.ndim(); ++axis) {
    if (std::holds_alternative<Partial>(outcome.placements[axis]) &&
        mesh.coordinate(mesh.position_of(rank), axis) != 0) {
      return true;
    }
  }
  return false;
}

Reference view_shard(const RunOutcome& outcome, const Reference& expected, int rank) {
  Reference shard = shard_of(expected, outcome.view, rank);
  if (holds_identity(outcome, rank)) {
    const Scalar identity = detail::identity_of(*outcome.view.pending(), shard.dtype);
    shard.bytes = std::make_shared<std::string>(reinterpret_cast<const char*>(identity.data()),
                                                element_size(shard.dtype));
    std::fill(shard.places.begin(), shard.places.end(), 0);
  }
  return shard;
}

/// A reduction keeps a value, but not the bits of a NaN, of a zero or of true.
bool same_number(const Scalar& a, const Scalar& b) {
  if (is_integer(a.dtype())) return false;  // Their bits have already been found to differ.
  const auto same = [](double p, double q) { return p == q || (std::isnan(p) && std::isnan(q)); };
  const auto left = a.to<std::complex<double>>();
  const auto right = b.to<std::complex<double>>();
  return same(left.real(), right.real()) && same(left.imag(), right.imag());
}

std::string judge_values(const Reference& gathered, const Reference& expected, bool was_reduced) {
  std::string fault;
  std::size_t position = 0;
  for_each_index(expected.shape, [&](const Numbers& index) {
    const std::string_view found = gathered.element(position);
    const std::string_view wanted = expected.element(position++);
    if (found == wanted || !fault.empty()) return;
    const Scalar found_value(expected.dtype, found.data());
    const Scalar wanted_value(expected.dtype, wanted.data());
    if (was_reduced && same_number(found_value, wanted_value)) return;
    fault = concat("element ", Dims(index), " is ", found_value, ", not ", wanted_value);
  });
  return fault;
}

std::string judge_checksums(const RunOutcome& outcome, const Reference& expected,
                            const Reference& result) {
  const std::uint64_t gathered_checksum = result.checksum();
  for (int rank = 0; rank < std::ssize(outcome.ranks); ++rank) {
    const RankReport& report = outcome.ranks[rank];
    if (outcome.view.is_present(rank) &&
        report.view_checksum != view_shard(outcome, expected, rank).checksum()) {
      return concat("rank ", rank, " has a wrong shard of the view");
    }
    // Only their reduction says what the shards of a Partial result must be.
    if (outcome.result.is_present(rank) && !outcome.result.pending() &&
        report.result_checksum != shard_of(result, outcome.result, rank).checksum()) {
      return concat("rank ", rank, " has a wrong shard of the result");
    }
    if (outcome.result.mesh().contains(rank) && report.gathered_checksum != gathered_checksum) {
      return concat("rank ", rank, " has gathered a wrong tensor");
    }
  }
  return "";
}

}  // namespace

Verdict judge(const RunOutcome& outcome, const Reference& expected) {
  const DenseTensor& result = outcome.gathered;
  const Dims shape(expected.shape);
  if (result.shape() != shape || outcome.view.shape() != shape ||
      result.dtype() != expected.dtype) {
    const std::string fault = concat("the result is ", result.dtype(), " of shape ", result.shape(),
                                     ", not ", expected.dtype, " of shape ", shape);
    return {fault, fault};
  }
  const auto* bytes = reinterpret_cast<const char*>(result.raw_data());
  const Reference gathered =
      Reference::from_row_major(expected.shape, expected.dtype, {bytes, bytes + result.nbytes()});
  const bool was_reduced = outcome.view.pending() || outcome.result.pending();
  std::string values = judge_values(gathered, expected, was_reduced);
  // Once the gathered values are known to be right, their bits are what every rank must have.
  return {judge_checksums(outcome, expected, values.empty() ? gathered : expected), values};
}

}  // namespace stridemesh::command
