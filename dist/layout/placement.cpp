#include <charconv>

#include <stridemesh/dense/error.h>
#include <stridemesh/dense/parse.h>
#include <stridemesh/dense/scanner.h>
#include <stridemesh/dense/text.h>
#include <stridemesh/dist/layout/placement.h>

namespace stridemesh {
namespace {

/// Reads the short form, and what Python prints for our placements and for DTensor's.
class PlacementParser : detail::Scanner {
 public:
  PlacementParser(std::string_view plain, std::string_view typed) : Scanner(plain), typed_(typed) {}

  Placements parse() {
    Placements placements;
    const auto add = [&] { placements.push_back(placement()); };
    if (!accept_list(add)) {
      add();
      while (accept(",")) add();
    }
    if (!rest_.empty()) refuse("expected a comma");
    return placements;
  }

 private:
  [[noreturn]] void refuse(std::string_view cause) const {
    const std::string place = rest_.empty() ? "the end" : detail::in_quotes(rest_);
    detail::refuse_text(
        {"placements"}, typed_, "placements",
        detail::concat(cause, " at ", place, "; give one of S<dim>, S<dim>[sizes], ",
                       "S<dim>b<block>, R, P or P<op> per mesh axis"));
  }

  void expect(std::string_view token) {
    if (!accept(token)) refuse(detail::concat("expected '", token, "'"));
  }

  /// One item or more in brackets, with commas between them and perhaps one after them.
  template <class Item>
  bool accept_list(const Item& item) {
    const std::string_view close = accept("(") ? ")" : accept("[") ? "]" : accept("{") ? "}" : "";
    if (close.empty()) return false;
    item();
    while (accept(",") && !at(close)) item();
    expect(close);
    return true;
  }

  bool accept_keyword(std::string_view name) {
    if (!accept(name)) return false;
    expect("=");
    return true;
  }

  std::int64_t integer() {
    std::int64_t value = 0;
    if (accept_integer(value) != std::errc()) refuse("expected a number");
    return value;
  }

  Placement placement() {
    if (!accept("sm.")) accept("stridemesh.");
    if (at("_stridedshard") || at("_s("))
      refuse("there is no placement for DTensor's strided shard");
    if (accept("replicated") || accept("replicate") || accept("r")) {
      if (accept("(")) expect(")");
      return Replicate();
    }
    if (accept("partial") || accept("p")) return partial();
    if (!accept("shard") && !accept("s")) refuse("expected a placement");
    return shard();
  }

  Partial partial() {
    const bool is_call = accept("(");
    if (is_call && !accept_keyword("reduce_op")) accept_keyword("op");
    const std::string_view quote = accept("'") ? "'" : accept("\"") ? "\"" : "";
    const std::string_view name = rest_.substr(0, rest_.find_first_of(",()[]{}'\" "));
    rest_.remove_prefix(name.size());
    if (!quote.empty()) expect(quote);
    if (is_call) expect(")");
    return name.empty() ? Partial() : Partial(name);
  }

  Shard shard() {
    const bool is_call = accept("(");
    if (is_call) accept_keyword("dim");
    Shard result(integer());
    const auto accept_sizes = [&] {
      std::vector<std::int64_t> sizes;
      if (accept_list([&] { sizes.push_back(integer()); })) result.sizes = std::move(sizes);
    };
    if (is_call && accept(",")) {
      if (accept_keyword("block")) {
        result.block = integer();
      } else {
        accept_keyword("sizes");
        accept_sizes();
      }
    } else if (!is_call && accept("b")) {
      result.block = integer();
    } else if (!is_call && at("[")) {
      accept_sizes();
    }
    if (is_call) expect(")");
    detail::check_block("Shard", result);
    return result;
  }

  std::string_view typed_;
};

}  // namespace

Shard Shard::cyclic(std::int64_t tensor_dim, std::int64_t block_size) {
  Shard shard(tensor_dim);
  shard.block = block_size;
  detail::check_block("Shard", shard);
  return shard;
}

void detail::check_block(std::string_view op, const Shard& shard) {
  if (!shard.block) return;
  if (*shard.block <= 0) {
    fail<ValueError>(op, "the block size of dim ", shard.dim, " must be positive, not ",
                     *shard.block);
  }
  if (shard.sizes) {
    fail<ValueError>(op, "dim ", shard.dim, " has both the block size ", *shard.block,
                     " and the sizes ", join(*shard.sizes, ","), "; give one of them");
  }
}

std::string to_string(const Placement& placement) {
  if (const auto* shard = std::get_if<Shard>(&placement)) {
    return detail::concat(
        "S", shard->dim, shard->block ? detail::concat("b", *shard->block) : "",
        shard->sizes ? detail::concat("[", detail::join(*shard->sizes, ","), "]") : "");
  }
  if (const auto* partial = std::get_if<Partial>(&placement)) {
    return *partial == Partial() ? "P" : detail::concat("P", partial->name());
  }
  return "R";
}

std::string to_string(const Placements& placements) { return detail::join(placements, ","); }

Placements parse_placements(std::string_view text) {
  return PlacementParser(detail::folded(text), text).parse();
}

}  // namespace stridemesh
