#include <charconv>

#include <stridemesh/dense/error.h>
#include <stridemesh/dist/layout/placement.h>

namespace stridemesh {
namespace {

class PlacementParser {
 public:
  explicit PlacementParser(std::string_view text) : text_(text), rest_(text) {}

  Placements parse() {
    Placements placements{placement()};
    while (take(',')) placements.push_back(placement());
    if (!rest_.empty()) refuse();
    return placements;
  }

 private:
  [[noreturn]] void refuse() const {
    detail::fail<ValueError>("placements", "cannot read '", text_,
                             "'; give one of S<dim>, S<dim>[sizes], R, P or P<op> per mesh axis");
  }

  bool take(char expected) {
    while (rest_.starts_with(' ')) rest_.remove_prefix(1);
    if (!rest_.starts_with(expected)) return false;
    rest_.remove_prefix(1);
    return true;
  }

  std::int64_t integer() {
    while (rest_.starts_with(' ')) rest_.remove_prefix(1);
    std::int64_t value = 0;
    const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), value);
    if (error != std::errc()) refuse();
    rest_.remove_prefix(end - rest_.data());
    return value;
  }

  Placement placement() {
    if (take('R')) return Replicate();
    if (take('P')) {
      const std::string_view name = rest_.substr(0, rest_.find_first_of(", "));
      rest_.remove_prefix(name.size());
      return name.empty() ? Partial() : Partial(name);
    }
    if (!take('S')) refuse();
    const std::int64_t dim = integer();
    if (!take('[')) return Shard(dim);
    std::vector<std::int64_t> sizes{integer()};
    while (take(',')) sizes.push_back(integer());
    if (!take(']')) refuse();
    return Shard(dim, std::move(sizes));
  }

  std::string_view text_;
  std::string_view rest_;
};

}  // namespace

std::string to_string(const Placement& placement) {
  if (const auto* shard = std::get_if<Shard>(&placement)) {
    return detail::concat(
        "S", shard->dim,
        shard->sizes ? detail::concat("[", detail::join(*shard->sizes, ","), "]") : "");
  }
  if (const auto* partial = std::get_if<Partial>(&placement)) {
    return *partial == Partial() ? "P" : detail::concat("P", partial->name());
  }
  return "R";
}

std::string to_string(const Placements& placements) { return detail::join(placements, ","); }

Placements parse_placements(std::string_view text) { return PlacementParser(text).parse(); }

}  // namespace stridemesh
