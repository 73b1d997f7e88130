#include <algorithm>

#include <stridemesh/launch/command/verify/case.h>

namespace stridemesh::command::cases {
namespace {

/// A fault's position holds its line above this many bits, and its element below.
constexpr int kLineShift = 40;

}  // namespace

Word::Word(const std::vector<Variable>& list) {
  for (const Variable& x : list) text.append(text.empty() ? "[" : ", ").append(x.name);
  text += text.empty() ? "[]" : "]";
}

Word::Word(const Placements& placements) : text(detail::concat("[", placements, "]")) {}

std::string call_text(std::string_view name, const std::vector<Word>& arguments) {
  std::string text = std::string(name).append("(");
  for (const Word& word : arguments) text.append(text.back() == '(' ? "" : ", ").append(word.text);
  return text.append(")");
}

Case::Case(Context context, std::uint64_t seed, Tally& tally)
    : random(seed),
      moves_bits(random.one_in(4)),
      context_(std::move(context)),
      tally_(tally),
      is_wide_(random.one_in(16)),
      home_mesh_(random.bits()),
      home_dtype_(random.bits()) {}

void Case::count(std::string_view op) {
  const auto known = tally_.ops.find(op);
  ++(known != tally_.ops.end() ? known->second : tally_.ops[std::string(op)]);
}

void Case::define(std::string_view op, const std::vector<Word>& arguments) {
  define_as(op, call_text(op, arguments));
}

void Case::define_as(std::string_view op, const std::string& text) {
  count(op);
  lines_.push_back(detail::concat("t", ++names_, " = ", text));
}

void Case::state(std::string_view op, const std::vector<Word>& arguments) {
  count(op);
  lines_.push_back(call_text(op, arguments));
}

Variable Case::expect(const DistTensor& result, Expected expected, Depth depth) {
  check(result, expected, depth);
  Variable x{detail::concat("t", names_), result, std::move(expected.values)};
  const bool has_wild_addends = expected.is_computed && result.dist_attr().pending();
  const bool is_as_modelled = result.shape() == Dims(x.shape()) && result.dtype() == x.dtype();
  if (expected.allowed.empty() && !has_wild_addends && is_as_modelled) variables_.push_back(x);
  return x;
}

void Case::check(const DistTensor& x, const Expected& expected, Depth depth) {
  const Reference& model = expected.values;
  if (x.dtype() != model.dtype || x.shape() != Dims(model.shape)) {
    return report(detail::Difference{-1, detail::concat("it should be ", model.dtype, " of shape ",
                                                        Dims(model.shape))},
                  x);
  }
  const detail::PlainArray values{model.shape, model.dtype, row_major_bytes(model)};
  detail::Allowance allowance;
  if (!moves_bits || !expected.allowed.empty()) {
    allowance = [&](std::int64_t position, const Scalar& /*value*/) {
      return expected.allowed.empty() ? 0 : expected.allowed[position];
    };
  }
  const bool is_partial = x.dist_attr().pending().has_value();
  if (!is_partial) report(detail::compare_shard(x, values, allowance), x);
  if (!expected.allowed.empty()) report(detail::compare_replicas(x, nullptr), x);
  if (is_partial || depth == Depth::gathered) {
    report(detail::compare_gathered(x, values, allowance), x);
  }
  ++tally_.tensors;
  tally_.elements += x.numel();
}

void Case::expect_written(const Variable& target, const Expected& expected) {
  if (!expected.allowed.empty() || (expected.is_computed && target.tensor.dist_attr().pending())) {
    is_over_ = true;
    return check(target.tensor, expected);
  }
  write_through(target.model, expected.values);
  check_aliases(target);
}

void Case::check_aliases(const Variable& target) {
  for (const Variable& x : variables_) {
    if (x.model.bytes != target.model.bytes) continue;
    const bool was_clean = !fault_;
    check(x.tensor, {x.model}, x.name == target.name ? Depth::gathered : Depth::shards);
    if (was_clean && fault_) fault_->text = detail::concat("in ", x.name, ", ", fault_->text);
  }
}

void Case::report(const detail::Finding& finding, const DistTensor& x) {
  if (!finding) return;
  keep_first(finding->position, detail::concat(finding->text, "\nthe tensor is ", x));
}

Expected Case::estimated(const Shape& shape, DType dtype, const Estimates& estimates,
                         Rounding rounding) const {
  return expected_from(shape, dtype, estimates, rounding, context_.world_size());
}

void Case::note_refusal() {
  ++tally_.refusals;
  lines_.back() += "  # refused";
}

void Case::note_error(const std::exception& error) {
  is_over_ = true;
  keep_first(-1, detail::concat("rank ", context_.rank(), " got an error: ", error.what()));
}

void Case::keep_first(std::int64_t position, std::string text) {
  if (fault_) return;
  fault_ = detail::Difference{(std::ssize(lines_) << kLineShift) + position + 1, std::move(text)};
}

std::vector<std::string> Case::program_until(const detail::Difference& fault) const {
  return {lines_.begin(), lines_.begin() + std::min<std::int64_t>(fault.position >> kLineShift,
                                                                  std::ssize(lines_))};
}

}  // namespace stridemesh::command::cases
