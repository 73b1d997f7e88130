#include <algorithm>
#include <map>
#include <mutex>

#include <stridemesh/dense/fork.h>
#include <stridemesh/transform/op_def.h>

namespace stridemesh {
namespace {

using detail::fail;

struct OpTables {
  detail::ForkSafe<> mutex;
  std::map<std::string, OpDef, std::less<>> builtin;
  std::map<std::string, OpDef, std::less<>> users;
};

OpTables& op_tables() {
  return detail::lasting([] { return OpTables(); });
}

/// How each term of a LabelRule is used: the parameters that hold tensors, then the new outputs.
std::vector<Access> accesses_of(const OpDef& op, std::string_view dims) {
  std::vector<Access> accesses;
  for (const OpParam& param : op.params) {
    if (detail::holds_tensors(param.type)) accesses.push_back(param.access);
  }
  const std::string_view outputs = dims.substr(std::min(dims.find("->"), dims.size()));
  const auto written = std::ssize(accesses) - std::ranges::count(accesses, Access::in);
  const auto added = std::max<std::ptrdiff_t>(std::ranges::count(outputs, ',') + 1 - written, 0);
  accesses.insert(accesses.end(), added, Access::out);
  return accesses;
}

/// The first of KernelArgs::inputs that belongs to a parameter, and how many do.
std::pair<std::size_t, std::size_t> inputs_of(const OpArgs& args, ArgKey key) {
  const std::size_t wanted = args.place_of(key);
  std::pair<std::size_t, std::size_t> found;
  args.for_each_tensor([&](std::size_t place, const AnyTensor& /*x*/) {
    found.first += place < wanted ? 1 : 0;
    found.second += place == wanted ? 1 : 0;
  });
  return found;
}

}  // namespace

std::size_t OpArgs::find(std::string_view parameter) const {
  const auto found = std::ranges::find(op.params, parameter, &OpParam::name);
  if (found == op.params.end()) fail<ValueError>(name, "there is no parameter '", parameter, "'");
  return found - op.params.begin();
}

void OpArgs::refuse(std::size_t place) const {
  fail<TypeError>(name, "`", op.params[place].name, "` is ",
                  values[place].is_none() ? "missing" : "of the wrong type");
}

Dims OpArgs::dims(ArgKey key) const {
  if (!has(key)) return {};
  return (*this)[key].get_if<Scalar>() != nullptr ? Dims{integer(key)} : get<Dims>(key);
}

const DenseTensor& KernelArgs::input(ArgKey key) const {
  args.tensor(key);
  return *inputs[inputs_of(args, key).first];
}

std::vector<DenseTensor> KernelArgs::input_list(ArgKey key) const {
  const auto [first, count] = inputs_of(args, key);
  std::vector<DenseTensor> list;
  for (const DenseTensor* x : inputs.subspan(first, count)) list.push_back(*x);
  return list;
}

std::int64_t KernelArgs::offset(char label) const {
  const std::int64_t number = detail::label_of(label);
  const auto has_it = [&](const Dims& labels) { return std::ranges::count(labels, number) > 0; };
  if (number == kNoLabel || (std::ranges::none_of(rule.labels, has_it) &&
                             std::ranges::none_of(rule.outputs, has_it, &OpOutput::labels))) {
    fail<ValueError>(args.name, "the rule has no label '", std::string(1, label), "'");
  }
  return offsets.empty() ? 0 : offsets[number];
}

Dims KernelArgs::output_offset(std::size_t index) const {
  Dims offset = Dims::filled(output(index).ndim(), 0);
  for (int d = 0; d < offset.ndim() && !offsets.empty(); ++d) {
    const std::int64_t label =
        rule.outputs[index].labels.empty() ? d : rule.outputs[index].labels[d];
    if (label != kNoLabel) offset[d] = offsets[label];
  }
  return offset;
}

OpRule LabelRule::operator()(const OpArgs& args) const {
  if (check) check(args);
  const std::vector<Access> accesses = accesses_of(args.op, dims);
  std::vector<detail::RuleOperand> operands;
  std::vector<std::size_t> params;
  std::vector<DType> types;
  std::size_t term = 0;
  for (std::size_t place = 0; place < args.values.size(); ++place) {
    if (!detail::holds_tensors(args.op.params[place].type)) continue;
    args[place].for_each_tensor([&](const AnyTensor& x) {
      operands.push_back({term, accesses[term], &x.shape()});
      params.push_back(place);
      types.push_back(x.dtype());
    });
    ++term;
  }
  const std::vector<Dims> sized = shapes ? shapes(args) : std::vector<Dims>();
  if (shapes && sized.size() != accesses.size() - term) {
    fail<ValueError>(args.name, "there are ", sized.size(), " shapes for ", accesses.size() - term,
                     " new outputs");
  }
  for (std::size_t k = 0; term < accesses.size(); ++k, ++term) {
    const Dims* given = k < args.outputs.size() ? &args.outputs[k].shape() : nullptr;
    operands.push_back({term, Access::out, shapes ? &sized[k] : given});
    types.push_back(k < dtypes.size() ? dtypes[k] : types.at(0));
  }
  const detail::BoundRule bound = detail::bind_rule(args.name, {dims, unsharded, reduce}, accesses,
                                                    operands, {true, accumulates});
  OpRule rule = detail::rule_from(bound, operands, params, [&](std::size_t i) { return types[i]; });
  rule.reduce = reduce.value_or(ReduceOp::sum);
  rule.accumulates = accumulates;
  rule.uses_offsets = true;
  rule.leading_dims = bound.leading_dims;
  return rule;
}

OpRule detail::rule_from(const BoundRule& bound, std::span<const RuleOperand> operands,
                         std::span<const std::size_t> params,
                         const std::function<DType(std::size_t)>& dtype_of) {
  OpRule rule;
  rule.unsharded = bound.unsharded;
  for (std::size_t i = 0; i < operands.size(); ++i) {
    const Access access = operands[i].access;
    if (access != Access::in) {
      rule.outputs.push_back({bound.shapes[i], dtype_of(i), bound.labels[i]});
      if (access == Access::in_out) rule.outputs.back().param = params[rule.labels.size()];
    }
    if (access != Access::out) rule.labels.push_back(bound.labels[i]);
  }
  return rule;
}

const AnyTensor* detail::given_output(const OpArgs& args, const OpRule& rule, std::size_t index) {
  if (const auto& param = rule.outputs[index].param) return &args.tensor(*param);
  if (args.outputs.empty()) return nullptr;
  const auto is_new = [](const OpOutput& output) { return !output.param; };
  return &args.outputs[std::count_if(rule.outputs.data(), &rule.outputs[index], is_new)];
}

void detail::check_definition(const OpDef& op) {
  const auto refuse = [&](const auto&... cause) { fail<ValueError>(op.name, cause...); };
  const auto check_name = [&](const std::string& name) {
    const auto found = std::ranges::find(op.params, name, &OpParam::name);
    if (found == op.params.end() || !holds_tensors(found->type)) {
      refuse("a gradient names '", name, "', which is no tensor parameter");
    }
  };
  if (op.kernels.empty() && !op.composite) refuse("an op needs a kernel or a composite form");
  if (!op.kernels.empty() && !op.rule) refuse("an op with a kernel needs a rule");
  for (const OpParam& param : op.params) {
    if (param.access == Access::in) continue;
    if (param.type != ArgType::tensor || param.fallback) {
      refuse("`", param.name, "` is written, so it must be one tensor that is always given");
    }
    if (param.access == Access::out && !op.kernels.empty()) {
      refuse("`", param.name, "` is only written, so make it a new output of the rule");
    }
  }
  if (const auto* rule = op.rule.target<LabelRule>()) {
    check_rule(op.name, {rule->dims, rule->unsharded}, accesses_of(op, rule->dims));
    if (rule->accumulates && rule->reduce.value_or(ReduceOp::sum) != ReduceOp::sum) {
      refuse("an op that accumulates must reduce by sum");
    }
  }
  for (const OpGradient& gradient : op.gradients) {
    check_name(gradient.of);
    for (const std::string& name : gradient.reads.value_or(std::vector<std::string>())) {
      if (name != "result") check_name(name);
    }
  }
}

const OpDef& detail::define_builtin(OpDef op) {
  const std::string name = op.name;
  return op_tables().builtin.emplace(name, std::move(op)).first->second;
}

const OpDef& detail::builtin_op(std::string_view name) {
  const auto found = op_tables().builtin.find(name);
  if (found == op_tables().builtin.end()) fail<ValueError>(name, "there is no such built-in op");
  return found->second;
}

bool detail::is_builtin(const OpDef& op) {
  const auto found = op_tables().builtin.find(op.name);
  return found != op_tables().builtin.end() && &found->second == &op;
}

const OpDef& register_op(OpDef op) {
  detail::check_definition(op);
  const std::string name = op.name;
  const std::lock_guard lock(op_tables().mutex);
  const auto [entry, is_new] = op_tables().users.emplace(name, std::move(op));
  if (!is_new) fail<ValueError>("register_op", "there is already an op '", name, "'");
  return entry->second;
}

const OpDef& find_op(std::string_view name) {
  OpTables& tables = op_tables();
  const std::lock_guard lock(tables.mutex);
  for (const auto* table : {&tables.users, &tables.builtin}) {
    if (const auto found = table->find(name); found != table->end()) return found->second;
  }
  fail<ValueError>("find_op", "there is no op '", name, "'");
}

std::vector<const OpDef*> builtin_ops() {
  std::vector<const OpDef*> ops;
  for (const auto& [name, op] : op_tables().builtin) {
    if (!name.starts_with('_')) ops.push_back(&op);
  }
  return ops;
}

}  // namespace stridemesh
