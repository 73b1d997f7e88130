#include <algorithm>

#include <stridemesh/dense/dense_tensor.h>
#include <stridemesh/dense/lod.h>

namespace stridemesh {

using detail::fail;

LoD LoD::from_offsets(Levels offsets) {
  if (offsets.empty()) fail<ValueError>("LoD", "there must be at least one level");
  for (std::size_t k = 0; k < offsets.size(); ++k) {
    const std::vector<std::int64_t>& level = offsets[k];
    if (level.empty() || level.front() != 0) {
      fail<ValueError>("LoD", "level ", k, " must start at 0, but it is [",
                       detail::abbreviate(level), "]");
    }
    if (const auto fall = std::is_sorted_until(level.begin(), level.end()); fall != level.end()) {
      fail<ValueError>("LoD", "level ", k, " falls from ", fall[-1], " to ", *fall);
    }
    if (k > 0 && offsets[k - 1].back() != std::ssize(level) - 1) {
      fail<ValueError>("LoD", "level ", k - 1, " ends at ", offsets[k - 1].back(), ", but level ",
                       k, " has ", level.size() - 1, " sequences");
    }
  }
  return LoD(std::move(offsets));
}

LoD LoD::from_lengths(const Levels& lengths) {
  Levels offsets(lengths.size(), {0});
  for (std::size_t k = 0; k < lengths.size(); ++k) {
    for (const std::int64_t length : lengths[k]) {
      if (length < 0 || length > INT64_MAX - offsets[k].back()) {
        fail<ValueError>("LoD", "level ", k, " cannot have a sequence of length ", length);
      }
      offsets[k].push_back(offsets[k].back() + length);
    }
  }
  return from_offsets(std::move(offsets));
}

LoD::Levels LoD::lengths() const {
  Levels result(offsets_.size());
  for (std::size_t k = 0; k < offsets_.size(); ++k) {
    for (std::size_t i = 1; i < offsets_[k].size(); ++i) {
      result[k].push_back(offsets_[k][i] - offsets_[k][i - 1]);
    }
  }
  return result;
}

LoD LoD::slice(std::int64_t begin, std::int64_t end) const {
  if (begin < 0 || begin > end || end > sequences()) {
    fail<IndexError>("LoD", "sequences ", begin, ":", end, " are not among the ", sequences());
  }
  Levels result;
  for (const std::vector<std::int64_t>& level : offsets_) {
    for (std::int64_t& offset : result.emplace_back(&level[begin], &level[end] + 1)) {
      offset -= level[begin];
    }
    begin = level[begin];
    end = level[end];
  }
  return LoD(std::move(result));
}

std::vector<LoD> LoD::split(int parts) const {
  if (parts < 1) fail<ValueError>("LoD", "cannot split into ", parts, " parts");
  std::vector<std::int64_t> first_rows = offsets_.front();
  for (std::size_t k = 1; k < offsets_.size(); ++k) {
    for (std::int64_t& first : first_rows) first = offsets_[k][first];
  }
  std::vector<LoD> groups;
  std::int64_t begin = 0;
  for (int part = 1; part < parts; ++part) {
    const std::int64_t share = rows() / parts * part + rows() % parts * part / parts;
    std::int64_t end =
        std::lower_bound(first_rows.begin() + begin, first_rows.end(), share) - first_rows.begin();
    if (end > begin && share - first_rows[end - 1] < first_rows[end] - share) --end;
    groups.push_back(slice(begin, end));
    begin = end;
  }
  groups.push_back(slice(begin, sequences()));
  return groups;
}

std::string to_string(const LoD& lod) {
  std::vector<std::string> levels;
  for (const auto& level : lod.offsets()) {
    levels.push_back(detail::concat("[", detail::abbreviate(level), "]"));
  }
  return detail::concat("LoD(", detail::join(levels), ")");
}

DenseTensor DenseTensor::with_lod(const LoD& lod) const {
  if (ndim() == 0 || shape()[0] != lod.rows()) {
    fail<ValueError>("with_lod", lod, " covers ", lod.rows(), " rows, but the shape is ", shape());
  }
  DenseTensor result = *this;
  result.lod_ = std::make_shared<const LoD>(lod);
  return result;
}

DenseTensor DenseTensor::without_lod() const {
  DenseTensor result = *this;
  result.lod_ = nullptr;
  return result;
}

}  // namespace stridemesh
