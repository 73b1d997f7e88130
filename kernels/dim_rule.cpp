#include <algorithm>
#include <array>
#include <optional>
#include <string>

#include <stridemesh/kernels/dim_rule.h>

namespace stridemesh::detail {
namespace {

constexpr std::string_view kLetters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
constexpr std::string_view kLeading = "...";
constexpr int kLabels = 64;
static_assert(kLetters.size() + kMaxDims <= kLabels);

template <class... Parts>
[[noreturn]] void refuse_rule(std::string_view op, const DimRule& rule, const Parts&... cause) {
  fail<ValueError>(op, "under the rule \"", rule.dims, "\", ", cause...);
}

std::string_view letters_of(std::string_view term) {
  return term.substr(term.starts_with(kLeading) ? kLeading.size() : 0);
}

std::vector<std::string_view> split_terms(std::string_view side) {
  std::vector<std::string_view> terms;
  for (std::size_t begin = 0; begin <= side.size();) {
    const std::size_t end = std::min(side.find(',', begin), side.size());
    std::string_view term = side.substr(begin, end - begin);
    while (term.starts_with(' ')) term.remove_prefix(1);
    terms.push_back(term.substr(0, term.find_last_not_of(' ') + 1));
    begin = end + 1;
  }
  return terms;
}

/// The term of each argument.
std::vector<std::string_view> terms_of(std::string_view op, const DimRule& rule,
                                       std::span<const Access> accesses) {
  const std::string_view dims = rule.dims;
  const std::size_t arrow = dims.find("->");
  if (arrow == dims.npos) refuse_rule(op, rule, "\"->\" must part the inputs from the outputs");
  const std::vector<std::string_view> inputs = split_terms(dims.substr(0, arrow));
  const std::vector<std::string_view> outputs = split_terms(dims.substr(arrow + 2));
  const std::size_t read = accesses.size() - std::ranges::count(accesses, Access::out);
  const std::size_t written = accesses.size() - std::ranges::count(accesses, Access::in);
  if (inputs.size() != read || outputs.size() != written) {
    refuse_rule(op, rule, "the kernel would read ", inputs.size(), " tensors and write ",
                outputs.size(), ", but it reads ", read, " and writes ", written);
  }
  std::vector<std::string_view> terms;
  auto input = inputs.begin();
  auto output = outputs.begin();
  for (const Access access : accesses) {
    terms.push_back(access == Access::out ? *output++ : *input++);
    if (access == Access::in_out && *output++ != terms.back()) {
      refuse_rule(op, rule, "the in-out argument \"", terms.back(), "\" differs on the two sides");
    }
  }
  return terms;
}

/// A rank can take part of a label only if it reads that part, and each output either has the label
/// or is reduced over it.
std::uint64_t unsharded_labels(const DimRule& rule, std::span<const RuleOperand> operands,
                               const std::vector<Dims>& labels, RuleForm form) {
  std::uint64_t read = 0;
  std::uint64_t unsharded = 0;
  for (const char letter : rule.whole) unsharded |= label_bits({label_of(letter)});
  for (std::size_t i = 0; i < labels.size(); ++i) {
    const Access access = operands[i].access;
    if (access != Access::out) read |= label_bits(labels[i]);
    if (access == Access::in_out ? !form.accumulates : access == Access::out && !rule.reduce) {
      unsharded |= ~label_bits(labels[i]);
    }
  }
  return unsharded | ~read;
}

}  // namespace

std::int64_t label_of(char letter) {
  const std::size_t place = kLetters.find(letter);
  return place == kLetters.npos ? kNoLabel : static_cast<std::int64_t>(place);
}

std::uint64_t label_bits(const Dims& labels) {
  std::uint64_t bits = 0;
  for (const std::int64_t label : labels) bits |= label == kNoLabel ? 0 : std::uint64_t{1} << label;
  return bits;
}

Dims broadcast_labels(const Dims& shape, const Dims& joint) {
  const int added = joint.ndim() - shape.ndim();
  Dims labels;
  for (int d = 0; d < shape.ndim(); ++d) {
    labels.push_back(shape[d] == joint[added + d] ? added + d : kNoLabel);
  }
  return labels;
}

bool broadcast_with(Dims& shape, const Dims& other) {
  if (shape.empty()) {
    shape = other;
    return true;
  }
  while (shape.size() < other.size()) shape.insert_at(0, 1);
  const int added = shape.ndim() - other.ndim();
  for (int d = 0; d < other.ndim(); ++d) {
    std::int64_t& size = shape[added + d];
    if (size != 1 && other[d] != 1 && size != other[d]) return false;
    if (size == 1) size = other[d];
  }
  return true;
}

void check_rule(std::string_view op, const DimRule& rule, std::span<const Access> accesses) {
  for (const std::string_view term : terms_of(op, rule, accesses)) {
    const std::string_view letters = letters_of(term);
    for (std::size_t i = 0; i < letters.size(); ++i) {
      if (label_of(letters[i]) == kNoLabel || letters.find(letters[i]) != i) {
        refuse_rule(op, rule, "\"", term, "\" must be distinct letters, after an optional \"...\"");
      }
    }
  }
  for (const char letter : rule.whole) {
    if (label_of(letter) == kNoLabel || rule.dims.find(letter) == kLetters.npos) {
      refuse_rule(op, rule, "there is no label '", std::string(1, letter), "' to keep unsharded");
    }
  }
}

BoundRule bind_rule(std::string_view op, const DimRule& rule, std::span<const Access> accesses,
                    std::span<const RuleOperand> operands, RuleForm form) {
  const std::vector<std::string_view> terms = terms_of(op, rule, accesses);
  const auto refuse_shapes = [&] {
    std::vector<Dims> given;
    for (const RuleOperand& operand : operands) {
      if (operand.shape != nullptr) given.push_back(*operand.shape);
    }
    refuse_rule(op, rule, "the shapes ", join(given, " and "), " do not fit together");
  };

  Dims joint;
  std::vector<std::optional<Dims>> leading;
  std::array<std::optional<std::int64_t>, kLabels> sizes;
  for (const auto& [term, access, shape] : operands) {
    std::optional<Dims>& own = leading.emplace_back();
    if (shape == nullptr) continue;
    const std::string_view letters = letters_of(terms[term]);
    const int extra = shape->ndim() - static_cast<int>(letters.size());
    if (extra < 0 || (extra > 0 && letters == terms[term])) refuse_shapes();
    for (int d = extra; d < shape->ndim(); ++d) {
      std::optional<std::int64_t>& size = sizes[label_of(letters[d - extra])];
      if (size.value_or((*shape)[d]) != (*shape)[d]) refuse_shapes();
      size = (*shape)[d];
    }
    own = Dims(std::span(shape->data(), extra));
    const bool counts = access != Access::out || !form.broadcasts;
    if (counts && !broadcast_with(joint, *own)) refuse_shapes();
  }

  BoundRule bound;
  for (std::size_t i = 0; i < operands.size(); ++i) {
    const std::string_view term = terms[operands[i].term];
    const bool leads = term.starts_with(kLeading);
    Dims& shape = bound.shapes.emplace_back(leads ? leading[i].value_or(joint) : Dims());
    const bool may_broadcast = form.broadcasts && operands[i].access == Access::in;
    if (leads && !may_broadcast && shape != joint) refuse_shapes();
    bound.leading_dims.push_back(leads ? shape.ndim() : -1);
    Dims& labels = bound.labels.emplace_back(broadcast_labels(shape, joint));
    for (std::int64_t& label : labels) label += label == kNoLabel ? 0 : std::ssize(kLetters);
    check_ndim(op, shape.size() + letters_of(term).size());
    for (const char letter : letters_of(term)) {
      labels.push_back(label_of(letter));
      if (!sizes[labels.back()]) {
        refuse_rule(op, rule, "no input gives the size of \"", term,
                    "\"; pass the output, or give the rule its shape");
      }
      shape.push_back(sizes[labels.back()].value_or(0));
    }
  }
  bound.unsharded = unsharded_labels(rule, operands, bound.labels, form);
  return bound;
}

}  // namespace stridemesh::detail
