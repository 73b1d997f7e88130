#include <algorithm>

#include <stridemesh/dist/tensor/dist_access.h>
#include <stridemesh/tools/verify/case.h>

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

Case::Case(Context context, std::uint64_t seed, std::int64_t longest_dim, Tally& tally)
    : random(seed),
      moves_bits(random.one_in(4)),
      context_(std::move(context)),
      tally_(tally),
      is_wide_(random.one_in(16)),
      longest_dim_(longest_dim),
      usual_mesh_(random.bits()),
      usual_dtype_(random.bits()) {}

void Case::begin_step(std::uint64_t seed) {
  random = Random(seed);
  next_id_ = seed;
}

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
  if (result.is_read_only()) report(detail::Difference{-1, "it should be writable"}, result);
  return keep(result, std::move(expected), depth);
}

Variable Case::expect_view(const Variable& x, const DistTensor& view, Reference model,
                           Promise promise, Depth depth) {
  using detail::DistAccess;
  if (promise == Promise::copy) return expect(view, {copy_of(model)}, depth);
  const bool aliases = DistAccess::parts(view).base == DistAccess::parts(x.tensor).base;
  if (view.numel() > 0 && !aliases && promise == Promise::alias) {
    report(detail::Difference{-1, "it is a copy, but should be a view"}, view);
  }
  if (view.numel() > 0 && view.is_read_only() != (!aliases || x.tensor.is_read_only())) {
    report(detail::Difference{-1, "it should be read-only just if it is a snapshot"}, view);
  }
  return keep(view, {std::move(model)}, depth);
}

void Case::expect_refusal(const std::function<void()>& op) {
  try {
    op();
    keep_first(-1, "it should have been refused");
  } catch (const ValueError&) {
    ++tally_.refusals;
    lines_.back() += "  # refused";
  }
}

Variable Case::keep(const DistTensor& result, Expected expected, Depth depth) {
  check(result, expected, depth);
  Variable x{detail::concat("t", names_), result, std::move(expected.values), next_id_++};
  const bool has_wild_partial_values = expected.is_computed && result.dist_attr().pending();
  const bool is_as_modelled = result.shape() == Dims(x.shape()) && result.dtype() == x.dtype();
  if (expected.allowed.empty() && !has_wild_partial_values && is_as_modelled)
    variables_.push_back(x);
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
    check(target.tensor, expected);
    // The reference now knows this memory only roughly.
    std::erase_if(variables_,
                  [&](const Variable& x) { return x.model.bytes == target.model.bytes; });
  } else {
    write_through(target.model, expected.values);
  }
  check_all({target});
}

void Case::check_all(const std::vector<Variable>& targets) {
  const auto is_stale = [&](const Variable& x) {
    const auto is_base = [&](const Variable& target) {
      return target.model.bytes == x.model.bytes;
    };
    return x.tensor.is_read_only() && std::any_of(targets.begin(), targets.end(), is_base);
  };
  for (const Variable& x : variables_) {
    const auto is_x = [&](const Variable& target) { return target.id == x.id; };
    const bool was_clean = !fault_;
    if (is_stale(x)) {
      check_stale(x);
    } else {
      const bool is_target = std::any_of(targets.begin(), targets.end(), is_x);
      check(x.tensor, {x.model}, is_target ? Depth::gathered : Depth::shards);
    }
    if (was_clean && fault_) fault_->text = detail::concat("in ", x.name, ", ", fault_->text);
  }
  std::erase_if(variables_, is_stale);
}

/// A snapshot whose base was written must be refused, unless it shows what a view would.
void Case::check_stale(const Variable& snapshot) {
  try {
    const Reference& model = snapshot.model;
    report(detail::compare_gathered(snapshot.tensor,
                                    {model.shape, model.dtype, row_major_bytes(model)},
                                    [](std::int64_t, const Scalar&) { return 0; }),
           snapshot.tensor);
  } catch (const ValueError&) {
    ++tally_.refusals;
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

void Case::note_error(const std::exception& error) {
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
