#include <stridemesh/transform/cat.h>
#include <stridemesh/transform/ops/copies.h>
#include <stridemesh/transform/ops/definitions.h>

namespace stridemesh::detail {
namespace {

GradientValue piece_of_cat(const AnyTensor& dout, const GradientArgs& args) {
  const std::int64_t dim = args.integer("dim");
  return args.once([&] {
    std::vector<std::int64_t> sizes;
    for (const AnyTensor& x : args.tensors(0)) sizes.push_back(x.size(dim));
    return split(dout, sizes, dim);
  })[args.item];
}

OpRule joined_rule(const OpArgs& args, const std::vector<AnyTensor>& tensors) {
  const Joined joined = describe_cat(args.name, tensors, args.integer("dim"));
  return {.outputs = {{joined.shape, joined.dtype}}};
}

// A copy records itself, so these need no gradients.
[[maybe_unused]] const OpDef& clone_op = define_builtin({
    .name = "clone",
    .doc = "A writable copy with the same layout.",
    .params = {{"x"}},
    .composite = [](const OpArgs& args) -> OpResults { return {clone(args.tensor(0))}; },
    .samples =
        [] {
          return OpSamples{{sample({3, 5})}};
        },
    .traits = {.is_method = true, .only_moves_data = true},
});

[[maybe_unused]] const OpDef& contiguous_op = define_builtin({
    .name = "contiguous",
    .doc = "x if it is one block in that order, else a copy that is.",
    .params = {{"x"},
               {"layout", ArgType::choice, MemoryLayout::nchw, Access::in, {"nchw", "nhwc"}}},
    .composite = [](const OpArgs& args) -> OpResults {
      return {contiguous(args.tensor(0), static_cast<MemoryLayout>(args.integer(1)))};
    },
    .samples =
        [] {
          return OpSamples{{sample({3, 5})}};
        },
    .traits = {.is_method = true, .only_moves_data = true},
});

[[maybe_unused]] const OpDef& to_op = define_builtin({
    .name = "to",
    .doc = "x with another dtype; no copy if nothing changes.",
    .params = {{"x"}, {"dtype", ArgType::dtype}},
    .composite = [](const OpArgs& args) -> OpResults {
      return {to(args.tensor(0), static_cast<DType>(args.integer(1)))};
    },
    .samples =
        [] {
          return OpSamples{{sample({3, 5}), DType::complex128},
                           {id_sample({3, 5}, 9), DType::float64}};
        },
    .traits = {.is_method = true, .only_moves_data = true},
});

}  // namespace

const OpDef& kCopyOp = define_builtin({
    .name = "copy_",
    .doc =
        "Writes `source` into `target`, with broadcasting and a cast, from any layout and mesh.\n"
        "If they overlap, the source is read first. Returns the target.",
    .params = {{"target", ArgType::tensor, {}, Access::out}, {"source", ArgType::operand}},
    .composite = [](const OpArgs& args) -> OpResults {
      const auto* number = args[1].get_if<Scalar>();
      return {number ? fill_(args.tensor(0), *number) : copy_(args.tensor(0), args.tensor(1))};
    },
    .gradients = {{"source", [](const AnyTensor& dout, const GradientArgs&) { return dout; },
                   kReadsNothing}},
    .samples =
        [] {
          return OpSamples{{sample({3, 5}), sample({5})}};
        },
    .traits = {.is_method = true, .only_moves_data = true},
});

const OpDef& kFillOp = define_builtin({
    .name = "fill_",
    .doc = "Sets every element to a number. Returns the target.",
    .params = {{"target", ArgType::tensor, {}, Access::out}, {"value", ArgType::operand}},
    .composite =
        [](const OpArgs& args) {
          if (const auto* value = args[1].get_if<AnyTensor>(); value && value->ndim() > 0) {
            fail<ValueError>(args.name, "the value must be one number; use copy_");
          }
          return kCopyOp.composite(args);
        },
    .gradients = {{"value", kCopyOp.gradients[0].formula, kReadsNothing}},
    .samples =
        [] {
          return OpSamples{{sample({3, 5}), sample({})}};
        },
    .traits = {.is_method = true, .only_moves_data = true},
});

const OpDef& kCatOp = define_builtin({
    .name = "cat",
    .doc = "Joins tensors along `dim`. The result is sharded like the largest.",
    .params = {{"tensors", ArgType::tensors}, {"dim", ArgType::integer, 0}},
    .rule = [](const OpArgs& args) { return joined_rule(args, args.tensors(0)); },
    .composite = [](const OpArgs& args) -> OpResults {
      return {cat(args.tensors(0), args.integer(1))};
    },
    .gradients = {{"tensors", piece_of_cat, kReadsNothing}},
    .samples =
        [] {
          return OpSamples{{std::vector{sample({3, 2}), sample({3, 3})}, 1}};
        },
    .traits = {.only_moves_data = true},
});

const OpDef& kStackOp = define_builtin({
    .name = "stack",
    .doc = "Joins tensors of one shape along a new `dim`.",
    .params = {{"tensors", ArgType::tensors}, {"dim", ArgType::integer, 0}},
    .rule =
        [](const OpArgs& args) {
          return joined_rule(args, unsqueeze_all(args.name, args.tensors(0), args.integer(1)));
        },
    .composite = [](const OpArgs& args) -> OpResults {
      return {stack(args.tensors(0), args.integer(1))};
    },
    .gradients = {{"tensors",
                   [](const AnyTensor& dout, const GradientArgs& args) {
                     return select(dout, args.integer(1), static_cast<std::int64_t>(args.item));
                   },
                   kReadsNothing}},
    .samples =
        [] {
          return OpSamples{{std::vector{sample({3, 2}), sample({3, 2})}, -1}};
        },
    .traits = {.only_moves_data = true},
});

}  // namespace stridemesh::detail
