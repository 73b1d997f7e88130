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
[[noreturn]] void refuse_rule(const Kernel& kernel, const Parts&... cause) {
  fail<ValueError>(kernel.op, "under the rule \"", kernel.rule.dims, "\", ", cause...);
}

std::string_view letters_of(std::string_view term) {
  return term.substr(term.starts_with(kLeading) ? kLeading.size() : 0);
}

std::vector<std::string_view> split_terms(std::string_view side) {
  std::vector<std::string_view> terms;
  for (std::size_t comma = side.find(','); comma != side.npos; comma = side.find(',')) {
    terms.push_back(side.substr(0, comma));
    side.remove_prefix(comma + 1);
  }
  terms.push_back(side);
  return terms;
}

/// The term of each argument.
std::vector<std::string_view> terms_of(const Kernel& kernel) {
  const std::string_view dims = kernel.rule.dims;
  const std::size_t arrow = dims.find("->");
  if (arrow == dims.npos) refuse_rule(kernel, "\"->\" must part the inputs from the outputs");
  const std::vector<std::string_view> inputs = split_terms(dims.substr(0, arrow));
  const std::vector<std::string_view> outputs = split_terms(dims.substr(arrow + 2));
  const auto all_but = [&](Access access) {
    return std::count_if(kernel.args.begin(), kernel.args.end(),
                         [&](const ArgNeeds& needs) { return needs.access != access; });
  };
  if (std::ssize(inputs) != all_but(Access::out) || std::ssize(outputs) != all_but(Access::in)) {
    refuse_rule(kernel, "the kernel would read ", inputs.size(), " tensors and write ",
                outputs.size(), ", but it reads ", all_but(Access::out), " and writes ",
                all_but(Access::in));
  }
  std::vector<std::string_view> terms;
  auto input = inputs.begin();
  auto output = outputs.begin();
  for (const ArgNeeds& needs : kernel.args) {
    terms.push_back(needs.access == Access::out ? *output++ : *input++);
    if (needs.access == Access::in_out && *output++ != terms.back()) {
      refuse_rule(kernel, "the in-out argument \"", terms.back(), "\" differs on the two sides");
    }
  }
  return terms;
}

Dims labels_of(const Kernel& kernel, std::string_view term, int leading_dims) {
  const std::string_view letters = letters_of(term);
  if (letters == term) leading_dims = 0;
  check_ndim(kernel.op, leading_dims + letters.size());
  Dims labels;
  for (int d = 0; d < leading_dims; ++d) labels.push_back(std::ssize(kLetters) + d);
  for (const char letter : letters) {
    labels.push_back(static_cast<std::int64_t>(kLetters.find(letter)));
  }
  return labels;
}

/// A rank can take part of a label only if it reads that part, and each output either has the label
/// or starts afresh and is reduced over it.
std::uint64_t whole_labels(const Kernel& kernel, const std::vector<Dims>& labels) {
  std::uint64_t read = 0;
  std::uint64_t whole = 0;
  for (const char letter : kernel.rule.whole) whole |= std::uint64_t{1} << kLetters.find(letter);
  for (std::size_t i = 0; i < labels.size(); ++i) {
    const Access access = kernel.args[i].access;
    if (access != Access::out) read |= label_bits(labels[i]);
    if (access == Access::in_out || (access == Access::out && !kernel.rule.reduce)) {
      whole |= ~label_bits(labels[i]);
    }
  }
  return whole | ~read;
}

}  // namespace

std::uint64_t label_bits(const Dims& labels) {
  std::uint64_t bits = 0;
  for (const std::int64_t label : labels) bits |= label == kNoLabel ? 0 : std::uint64_t{1} << label;
  return bits;
}

void check_rule(const Kernel& kernel) {
  for (const std::string_view term : terms_of(kernel)) {
    const std::string_view letters = letters_of(term);
    for (std::size_t i = 0; i < letters.size(); ++i) {
      if (kLetters.find(letters[i]) == kLetters.npos || letters.find(letters[i]) != i) {
        refuse_rule(kernel, "\"", term, "\" must be distinct letters, after an optional \"...\"");
      }
    }
  }
  for (const char letter : kernel.rule.whole) {
    if (kLetters.find(letter) == kLetters.npos || kernel.rule.dims.find(letter) == kLetters.npos) {
      refuse_rule(kernel, "there is no label '", std::string(1, letter), "' to keep whole");
    }
  }
}

BoundRule bind_rule(const Kernel& kernel, std::span<const Dims* const> shapes) {
  if (kernel.rule.dims.empty()) {
    fail<ValueError>(kernel.op, "the kernel has no dim rule, so only call_kernel() on DenseTensor ",
                     "can run it");
  }
  const std::vector<std::string_view> terms = terms_of(kernel);
  int leading_dims = 0;
  for (std::size_t i = 0; i < terms.size(); ++i) {
    if (shapes[i] == nullptr || !terms[i].starts_with(kLeading)) continue;
    const auto named = static_cast<int>(letters_of(terms[i]).size());
    leading_dims = std::max(leading_dims, shapes[i]->ndim() - named);
  }

  BoundRule bound;
  std::array<std::optional<std::int64_t>, kLabels> sizes;
  for (std::size_t i = 0; i < terms.size(); ++i) {
    const Dims& labels = bound.labels.emplace_back(labels_of(kernel, terms[i], leading_dims));
    if (shapes[i] == nullptr) continue;
    bool fits = shapes[i]->size() == labels.size();
    for (int d = 0; fits && d < labels.ndim(); ++d) {
      fits = sizes[labels[d]].value_or((*shapes[i])[d]) == (*shapes[i])[d];
      sizes[labels[d]] = (*shapes[i])[d];
    }
    if (fits) continue;
    std::vector<Dims> given;
    for (const Dims* shape : shapes) {
      if (shape != nullptr) given.push_back(*shape);
    }
    refuse_rule(kernel, "the shapes ", join(given, " and "), " do not fit together");
  }
  for (std::size_t i = 0; i < terms.size(); ++i) {
    Dims& shape = bound.shapes.emplace_back();
    for (const std::int64_t label : bound.labels[i]) {
      if (!sizes[label]) {
        refuse_rule(kernel, "no input gives the size of \"", terms[i],
                    "\"; pass the output to call_kernel()");
      }
      shape.push_back(sizes[label].value_or(0));
    }
  }
  bound.whole = whole_labels(kernel, bound.labels);
  return bound;
}

}  // namespace stridemesh::detail
