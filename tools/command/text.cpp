#include <algorithm>
#include <array>
#include <cstdio>

#include <stridemesh/dense/error.h>
#include <stridemesh/dist/layout/dist_attr.h>
#include <stridemesh/tools/command/text.h>

namespace stridemesh::command {

std::vector<std::string_view> split_text(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  for (std::size_t begin = 0; !text.empty() && begin <= text.size();) {
    const std::size_t end = std::min(text.find(separator, begin), text.size());
    parts.push_back(text.substr(begin, end - begin));
    begin = end + 1;
  }
  return parts;
}

std::string format_bytes(std::int64_t bytes) {
  if (bytes < 1024) return detail::concat(bytes, " B");
  constexpr std::array kUnits{"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  double amount = static_cast<double>(bytes) / 1024;
  std::size_t unit = 0;
  for (; amount >= 1024; amount /= 1024) ++unit;
  std::array<char, 32> text{};
  std::snprintf(text.data(), text.size(), "%.1f %s", amount, kUnits.at(unit));
  return text.data();
}

std::string format_held(const DistAttr& attr, int rank) {
  if (!attr.is_present(rank)) return "nothing";
  std::vector<std::string> dims;
  for (int dim = 0; dim < attr.shape().ndim(); ++dim) {
    const std::string runs = to_string(attr.held(rank, dim));
    dims.push_back(runs.find(',') == std::string::npos ? runs : detail::concat("(", runs, ")"));
  }
  return detail::concat("[", detail::join(dims), "]");
}

}  // namespace stridemesh::command
