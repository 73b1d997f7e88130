#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <string>
#include <typeinfo>

#include <stridemesh/transform/ops/derived/table.h>
#include <stridemesh/transform/ops/element_rule.h>

namespace stridemesh::detail::derived {
namespace {

using Text = std::string_view;

/// Removes the text up to the next separator, and returns it without leading spaces.
Text take_until(Text& text, char separator) {
  text.remove_prefix(std::min(text.find_first_not_of(' '), text.size()));
  const Text head = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(head.size() + 1, text.size()));
  return head;
}

/// std::stod would follow the program's locale.
template <class Number>
Number number_in(Text text) {
  Number value = 0;
  std::from_chars(text.begin(), text.end(), value);
  return value;
}

Dims listed_dims(Text text) {
  Dims dims;
  for (text.remove_suffix(1); !text.empty();) dims.push_back(number_in<Int>(take_until(text, ',')));
  return dims;
}

DenseTensor drawn(Text text) {
  const Text kind = take_until(text, '(');
  const Dims shape = listed_dims(text);
  if (kind.empty()) return sample(shape);
  if (kind == "?") return mask_sample(shape);
  if (kind == "+") return positive_sample(shape);
  if (kind == "u") return positive_sample(shape) / 2.5;
  if (kind == "g") return positive_sample(shape) + 1;
  if (kind == "s") return sort(sample(shape)).first;
  if (kind == "r") return view(arange(shape.product() - 1, -1, -1), shape);
  return id_sample(shape, number_in<Int>(kind));
}

OpArg argument_in(const OpParam& param, Text text) {
  if (text == "None") return {};
  if (text == "True" || text == "False") return text == "True";
  if (param.type == ArgType::text) return std::any(std::string(text));
  if (param.type == ArgType::dtype) return parse_dtype(text);
  if (param.type == ArgType::choice) {
    return std::ranges::find(param.choices, text) - param.choices.begin();
  }
  if (param.type == ArgType::indices) return AdvancedIndices<DenseTensor>{drawn(text)};
  if (param.type == ArgType::tensors) {
    std::vector<DenseTensor> list;
    while (!text.empty()) list.push_back(drawn(take_until(text, '&')));
    return list;
  }
  if (text.ends_with(')')) return drawn(text);
  if (text.ends_with(']')) return listed_dims(text.substr(1));
  if (text.find_first_of(".e") != Text::npos) return number_in<double>(text);
  return number_in<Int>(text);
}

OpParam parameter_in(Text text, ArgType usual) {
  // In the order of ArgType.
  constexpr std::array<Text, 14> kTypes{"tensor", "operand", "ids",   "tensors", "indices",
                                        "number", "integer", "real",  "flag",    "dims",
                                        "choice", "object",  "dtype", "text"};
  Text type = take_until(text, '=');
  OpParam param{std::string(take_until(type, ':')), usual};
  if (const auto* found = std::ranges::find(kTypes, type); found != kTypes.end()) {
    param.type = static_cast<ArgType>(found - kTypes.begin());
  } else if (!type.empty()) {
    param.type = ArgType::choice;
    while (!type.empty()) param.choices.emplace_back(take_until(type, '|'));
  }
  if (!text.empty()) param.fallback.emplace(argument_in(param, text));
  return param;
}

OpSamples samples_in(const std::vector<OpParam>& params, Text text) {
  OpSamples samples;
  while (!text.empty()) {
    std::vector<OpArg>& values = samples.emplace_back();
    for (Text call = take_until(text, ';'); !call.empty();) {
      values.push_back(argument_in(params.at(values.size()), take_until(call, ' ')));
    }
  }
  return samples;
}

/// Brings the tensors that are only read to one type, and host ids to the others' device.
void make_alike(A args, std::vector<OpArg>& values) {
  const AnyTensor* leader = &leader_of(args);
  args.for_each_tensor([&](std::size_t, X x) {
    if (!leader->is_distributed() && leader->device().is_cpu()) leader = &x;
  });
  for (std::size_t place = 0; place < values.size(); ++place) {
    const OpParam& param = args.op.params[place];
    if (param.access != Access::in || param.type == ArgType::indices) continue;
    values[place].for_each_tensor([&](AnyTensor& x) {
      if (param.type == ArgType::ids && !leader->is_distributed()) {
        x = AnyTensor(to(x.as<DenseTensor>(), leader->device()));
      }
      x = settled(args.name, beside(args.name, *leader, x));
    });
  }
}

/// Returns the dtype of a result that is a float.
DType promote_operands(A args, std::vector<OpArg>& values, bool to_floats) {
  DType dtype = common_dtype(args);
  if (to_floats && (kind_of(dtype) & kInexact) == 0) dtype = DType::float32;
  for (std::size_t place = 0; place < values.size(); ++place) {
    if (args.op.params[place].type > ArgType::operand) continue;
    if (const auto* number = values[place].get_if<Scalar>()) {
      values[place] = full({}, *number, accumulator_of(dtype));
    }
    values[place].for_each_tensor([&](AnyTensor& x) { x = to(x, accumulator_of(dtype)); });
  }
  return dtype;
}

bool is_new_block(A args, X result) {
  bool is_new = !result.is_read_only() && result.is_contiguous(result.memory_layout());
  args.for_each_tensor([&](std::size_t, X x) {
    is_new &= x.type().storage_id(x) != result.type().storage_id(result);
  });
  return is_new;
}

OpResults run_row(const Row& row, A given) {
  std::vector<OpArg> values(given.values.begin(), given.values.end());
  const OpArgs args{given.op, given.name, values};
  if (row.inputs >= Inputs::copied) make_alike(given, values);
  std::optional<DType> dtype;
  if (row.inputs >= Inputs::promoted) {
    dtype = promote_operands(given, values, row.inputs == Inputs::floats);
  }
  const AnyTensor* first = nullptr;
  args.for_each_tensor([&](std::size_t, X x) { first = first != nullptr ? first : &x; });
  if (first == nullptr) fail<TypeError>(args.name, "at least one operand must be a tensor");

  const auto* gives_one = std::get_if<0>(&row.body);
  OpResults results = gives_one != nullptr ? OpResults{(*gives_one)(*first, args)}
                                           : std::get<1>(row.body)(*first, args);
  if (row.inputs == Inputs::viewed || args.op.params[0].access != Access::in) return results;
  for (AnyTensor& x : results) {
    if (dtype && x.dtype() == accumulator_of(*dtype)) x = to(x, *dtype);
    if (!is_new_block(given, x)) x = clone(x);
  }
  return results;
}

/// An error of an inner op carries the name of the op that was called.
template <class Kind>
void rethrow_as(Text name, const Error& error) {
  if (typeid(error) != typeid(Kind)) return;
  Text cause = error.what();
  take_until(cause, ']');
  throw Kind(concat("[", take_until(name, '.'), "]", cause));
}

AnyTensor operand_as(const GradientArgs& args, std::size_t place, DType dtype) {
  if (const auto* number = args[place].get_if<Scalar>()) return AnyTensor(full({}, *number, dtype));
  return to(settled(args.name, args.tensor(place)), dtype);
}

OpGradient gradient_from(Formula formula, const OpParam& param, const Names& operands) {
  if (formula == no_slope) {
    return {param.name, [](X g, const GradientArgs&) { return zeros_like(g); }, kReadsNothing};
  }
  const auto apply = [formula, last = operands.size() - 1](X g, const GradientArgs& args) {
    const DType dtype = accumulator_of(g.dtype());
    const AnyTensor x = operand_as(args, 0, dtype);
    return formula(g, x, last > 0 ? operand_as(args, 1, dtype) : x);
  };
  return {param.name, apply, operands};
}

}  // namespace

OpDef definition_of(const Row& row, bool is_elementwise) {
  Text text = row.signature;
  const bool is_method = text.starts_with("x.");
  text.remove_prefix(is_method ? 2 : 0);
  OpDef op{.name = std::string(take_until(text, '(')), .doc = row.doc, .params = {}};
  const ArgType usual =
      is_elementwise && row.inputs >= Inputs::promoted ? ArgType::operand : ArgType::tensor;
  if (is_method) op.params.push_back({"x", usual});
  for (Text list = take_until(text, ')'); !list.empty();) {
    op.params.push_back(parameter_in(take_until(list, ','), usual));
  }
  if (op.name.ends_with('_')) op.params[0].access = Access::in_out;

  op.composite = [&row](A args) {
    try {
      return run_row(row, args);
    } catch (const Error& error) {
      rethrow_as<ValueError>(args.name, error);
      rethrow_as<TypeError>(args.name, error);
      rethrow_as<IndexError>(args.name, error);
      throw;
    }
  };
  Names operands;
  for (const Formula formula : row.gradients) {
    if (formula != nullptr) operands.push_back(op.params[operands.size()].name);
  }
  for (std::size_t i = 0; i < operands.size(); ++i) {
    op.gradients.push_back(gradient_from(row.gradients[i], op.params[i], operands));
  }
  op.samples = [&row, params = op.params] { return samples_in(params, row.samples); };

  op.traits = {.is_method = is_method,
               .is_elementwise = is_elementwise,
               .returns_list = text.ends_with("list"),
               .returns_indices = text.ends_with("indices") || text.ends_with("any")};
  op.traits.only_moves_data = !is_elementwise && row.inputs <= Inputs::copied;
  if (text.ends_with("pair")) op.traits.result_type = "tuple[DenseTensor, DenseTensor]";
  if (text.ends_with("indices")) op.traits.result_type = "_ValuesAndIndices[DenseTensor]";
  if (text.ends_with("any")) op.traits.result_type = "Any";
  return op;
}

bool define_rows(std::span<const Row> rows, bool are_elementwise) {
  for (const Row& row : rows) define_builtin(definition_of(row, are_elementwise));
  return true;
}

AnyTensor no_slope(X g, X /*x*/, X /*y*/) { return zeros_like(g); }

int dim_of(X x, A args) { return wrap_dim(args.name, args.integer("dim"), std::max(x.ndim(), 1)); }

DType dtype_or(A args, DType fallback) {
  return args.has("dtype") ? static_cast<DType>(args.integer("dtype")) : fallback;
}

AnyTensor full_as(A args, X x, const Dims& shape, const Scalar& value, DType dtype) {
  return fill_(x.type().empty_as(args.name, x, shape, dtype), value);
}

AnyTensor scaled(X x, const Scalar& factor) {
  if (!is_complex(factor.dtype()) && factor.to<double>() == 1) return x;
  if ((kind_of(x.dtype()) & kInexact) == 0 && (kind_of(factor.dtype()) & kInexact) != 0) {
    fail<TypeError>("scaled", "a factor for ", x.dtype(), " must be an integer, not ", factor);
  }
  return x * factor;
}

Int integer_in(A args, X x) { return item(x.type().gathered(args.name, x)).to<Int>(); }

void check_ids(A args, X ids, Int count) {
  if (kind_of(ids.dtype()) != kIntegers) {
    fail<TypeError>(args.name, "the classes must be integers, not ", ids.dtype());
  }
  if (!checks_indices()) return;
  ids.type().check_shards(args.name, ids, [&](const DenseTensor& shard) {
    for (const Int id : to_vector<Int>(shard)) {
      if (id < 0) fail<IndexError>(args.name, "the class ", id, " is negative");
      if (id < count) continue;
      fail<IndexError>(args.name, "the class ", id, " is out of range for ", count, " classes");
    }
  });
}

void refuse_any(A args, X is_bad, std::string_view text) {
  is_bad.type().check_shards(args.name, is_bad, [&](const DenseTensor& shard) {
    if (item(any(shard)).to<bool>()) fail<ValueError>(args.name, text);
  });
}

}  // namespace stridemesh::detail::derived
