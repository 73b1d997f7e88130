// The views as ops, for Python and the tests. A view runs no kernel and records nothing, so in C++
// each tensor type's own function is called directly.

#include <stridemesh/transform/copy.h>
#include <stridemesh/transform/ops/definitions.h>

namespace stridemesh::detail {
namespace {

enum class ViewKind : std::uint8_t { instant, may_wait, pieces };

struct ViewDef {
  const char* name;
  const char* doc;
  std::vector<OpParam> params;
  OpResults (*run)(const AnyTensor& x, const OpArgs& args);
  std::vector<OpArg> example;  ///< The arguments after x.
  ViewKind kind = ViewKind::instant;
  DenseTensor (*example_input)() = [] { return sample({4, 1, 6}); };
};

bool define_views(const std::vector<ViewDef>& views) {
  for (ViewDef own : views) {
    own.params.insert(own.params.begin(), {"x"});
    define_builtin({
        .name = own.name,
        .doc = own.doc,
        .params = own.params,
        .composite = [run = own.run](const OpArgs& args) { return run(args.tensor(0), args); },
        .samples =
            [example = own.example, input = own.example_input] {
              OpSamples samples{example};
              samples[0].insert(samples[0].begin(), input());
              return samples;
            },
        .traits = {.is_method = true,
                   .is_instant = own.kind != ViewKind::may_wait,
                   .only_moves_data = true,
                   .returns_list = own.kind == ViewKind::pieces},
    });
  }
  return true;
}

OpResults listed(std::vector<AnyTensor> pieces) {
  return {std::make_move_iterator(pieces.begin()), std::make_move_iterator(pieces.end())};
}

/// Without the copy that a list in braces would make.
OpResults one(AnyTensor x) {
  OpResults results;
  results.push_back(std::move(x));
  return results;
}

using X = const AnyTensor&;
using Args = const OpArgs&;
constexpr ArgType kInt = ArgType::integer;

[[maybe_unused]] const bool has_views = define_views({
    {"narrow",
     "A view of `length` indices of `dim`, from `start` on.",
     {{"dim", kInt}, {"start", kInt}, {"length", kInt}},
     [](X x, Args a) { return one(narrow(x, a.integer(1), a.integer(2), a.integer(3))); },
     {0, 1, 2}},
    {"select",
     "A view without `dim`. If that is sharded, the view lives on the ranks that own `index`.",
     {{"dim", kInt}, {"index", kInt}},
     [](X x, Args a) { return one(select(x, a.integer(1), a.integer(2))); },
     {2, -2}},
    {"flip",
     "A view with these dims reversed.",
     {{"dims", ArgType::dims}},
     [](X x, Args a) { return one(flip(x, a.dims(1))); },
     {Dims{0, 2}}},
    {"permute",
     "A view with the dims in this order.",
     {{"dims", ArgType::dims}},
     [](X x, Args a) { return one(permute(x, a.dims(1))); },
     {Dims{2, 0, 1}}},
    {"transpose",
     "A view with two dims swapped.",
     {{"dim0", kInt}, {"dim1", kInt}},
     [](X x, Args a) { return one(transpose(x, a.integer(1), a.integer(2))); },
     {0, -1}},
    {"diagonal",
     "A view without dim1 and dim2, whose last dim is their diagonal.",
     {{"offset", kInt, 0}, {"dim1", kInt, 0}, {"dim2", kInt, 1}},
     [](X x, Args a) { return one(diagonal(x, a.integer(1), a.integer(2), a.integer(3))); },
     {1, 0, 2},
     ViewKind::may_wait},
    {"unfold",
     "A view of windows along `dim`. Across shards it communicates, and is a read-only copy.",
     {{"dim", kInt}, {"size", kInt}, {"step", kInt}},
     [](X x, Args a) { return one(unfold(x, a.integer(1), a.integer(2), a.integer(3))); },
     {2, 3, 1},
     ViewKind::may_wait},
    {"expand",
     "A view that repeats dims of size 1 and adds leading dims. -1 keeps a size.",
     {{"shape", ArgType::dims}},
     [](X x, Args a) { return one(expand(x, a.dims(1))); },
     {Dims{2, -1, 3, 6}}},
    {"squeeze",
     "A view without those of the dims, by default all, whose size is 1.",
     {{"dim", ArgType::dims, kOptional}},
     [](X x, Args a) { return one(a.has(1) ? squeeze(x, a.dims(1)) : squeeze(x)); },
     {Dims{0, 1}}},
    {"unsqueeze",
     "A view with a new dim of size 1.",
     {{"dim", kInt}},
     [](X x, Args a) { return one(unsqueeze(x, a.integer(1))); },
     {1}},
    {"unbind",
     "select() at each index of `dim`.",
     {{"dim", kInt, 0}},
     [](X x, Args a) { return listed(unbind(x, a.integer(1))); },
     {0},
     ViewKind::pieces},
    {"split",
     "Views along `dim`, all of one size or of the listed sizes.",
     {{"sizes", ArgType::integer}, {"dim", kInt, 0}},
     [](X x, Args a) { return listed(split(x, a.integer(1), a.integer(2))); },
     {4, 2},
     ViewKind::pieces},
    {"view",
     "The same elements in another shape. Raises where one rank has no such view.",
     {{"shape", ArgType::dims}},
     [](X x, Args a) { return one(view(x, a.dims(1))); },
     {Dims{2, 2, 3, 2}},
     ViewKind::may_wait},
    {"reshape",
     "A view if there is one, else a copy. If one rank alone would have had a view, the copy is\n"
     "read-only. `shape` may hold one -1.",
     {{"shape", ArgType::dims}},
     [](X x, Args a) { return one(reshape(x, a.dims(1))); },
     {Dims{3, -1}},
     ViewKind::may_wait},
    {"flatten",
     "reshape() that merges these dims and those between.",
     {{"start_dim", kInt, 0}, {"end_dim", kInt, -1}},
     [](X x, Args a) { return one(flatten(x, a.integer(1), a.integer(2))); },
     {},
     ViewKind::may_wait},
    {"as_real",
     "A view of complex elements as a last dim of size 2.",
     {},
     [](X x, Args) { return one(as_real(x)); },
     {},
     ViewKind::may_wait,
     [] {
       return as_complex(sample({4, 3, 2}));
     }},
    {"as_complex",
     "A view of a last dim of size 2 as complex elements.",
     {},
     [](X x, Args) { return one(as_complex(x)); },
     {},
     ViewKind::may_wait,
     [] {
       return sample({5, 2});
     }},
    {"as_strided",
     "Any view of the storage, or of a sharded one a copy. Strides and the offset count elements.",
     {{"shape", ArgType::dims}, {"strides", ArgType::dims}, {"offset", kInt, kOptional}},
     [](X x, Args a) {
       const auto offset = a.has(3) ? std::optional(a.integer(3)) : std::nullopt;
       return one(as_strided(x, a.dims(1), a.dims(2), offset));
     },
     {Dims{3, 4}, Dims{2, 3}, 1},
     ViewKind::may_wait,
     [] {
       return sample({4, 5});
     }},
});

}  // namespace
}  // namespace stridemesh::detail
