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
    .doc = R"(
Returns a writable copy of a tensor. Gradients flow through it.
Returns: A tensor with the values, dtype and sharding of `x`.
Communicates: Nothing.
>>> x = sm.arange(3)
>>> sm.clone(x).zero_().tolist(), x.tolist()
([0, 0, 0], [0, 1, 2]))",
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
    .doc = R"(
Returns a tensor whose elements lie in one block of memory, on each rank.
layout: The order in memory: 'nchw' is row-major, and 'nhwc' has the channels last.
Returns: A tensor with the values and sharding of `x`.
Aliases: The result shares the memory of `x` if that is contiguous already.
Communicates: Nothing.
>>> x = sm.zeros((2, 3)).T
>>> x.strides, sm.contiguous(x).strides
((1, 3), (2, 1)))",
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
    .doc = R"(
Returns a tensor with another dtype. Gradients flow through it.
dtype: The new dtype.
Returns: A tensor with the shape and sharding of `x`, except that a cast makes Partial axes
  replicated.
Aliases: The result shares the memory of `x` if nothing changes.
Communicates: Only to reduce a Partial tensor before a cast.
>>> sm.to([1.9, -1.9], sm.int32).numpy()
array([ 1, -1], dtype=int32))",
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
        R"(
Writes a tensor into another, with broadcasting and a cast. If they overlap in memory, the
source is read first.
target: The tensor or view to write.
source: A tensor in any layout and on any mesh, or a number.
Communicates: Each rank of the target receives the elements that it lacks. The ranks of both
  meshes call it.
ValueError: The source does not broadcast to the target, or the target is read-only or
  overlaps itself.
>>> x = sm.zeros(4, mesh, 'S0')
>>> _ = sm.copy_(x[::-1], sm.arange(4, mesh, 'S0'))
>>> x.tolist()
[3.0, 2.0, 1.0, 0.0])",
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
    .doc = R"(
Sets every element of a tensor or view to one value.
target: The tensor or view to write.
value: A number, or a tensor with no dims.
Communicates: Nothing for a number.
ValueError: The value has dims, or the target is read-only or overlaps itself.
>>> x = sm.zeros((2, 2))
>>> _ = sm.fill_(x.diagonal(), 7)
>>> x.tolist()
[[7.0, 0.0], [0.0, 7.0]])",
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
    .doc = R"(
Joins tensors along one of their dims.
tensors: The tensors, whose other dims have equal sizes.
dim: The dim to join along.
Returns: A tensor that is sharded like the largest input, with default shard boundaries on
  `dim`.
Communicates: Each rank receives the elements of its part of the result that it lacks.
ValueError: There are no tensors, or their shapes do not fit.
>>> tensors = [np.zeros(2), np.ones(3)]
>>> sm.cat(tensors).numpy()
array([0., 0., 1., 1., 1.]))",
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
    .doc = R"(
Joins tensors of one shape along a new dim.
tensors: The tensors, all of one shape.
dim: The place of the new dim in the result.
Like: cat
Returns: A tensor with one more dim, which is sharded like the inputs.
>>> tensors = [np.zeros(2), np.ones(2)]
>>> sm.stack(tensors, 1).numpy()
array([[0., 1.],
       [0., 1.]]))",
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
