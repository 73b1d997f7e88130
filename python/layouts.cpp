// Meshes, placements, DistAttr and LayoutSpec.

#include <stridemesh/dense/parse.h>
#include <stridemesh/dist/execute/context.h>
#include <stridemesh/dist/layout/layout_spec.h>

#include "docstrings.h"
#include "families.h"

namespace stridemesh::python {
namespace {

using namespace nb::literals;

/// `parts` gives the constructor's arguments, which make up the repr, the hash and the pickle.
/// The repr leaves out those that are None, and writes `keyword` before the next.
template <class T, class Parts>
void bind_as_value(Parts parts, const char* keyword = "") {
  const Scope own{nb::type<T>()};
  bind_equality<T>(parts);
  own.def_with_gil<T>("__reduce__", "", [parts](const T& value) {
    return nb::make_tuple(nb::type<T>(), parts(value));
  });
  own.def_with_gil<T>("__repr__", "", [parts, keyword](const T& value) {
    std::vector<std::string> texts;
    bool has_skipped = false;
    for (const nb::handle part : parts(value)) {
      if (!part.is_none()) texts.push_back(concat(has_skipped ? keyword : "", repr_of(part)));
      has_skipped = part.is_none();
    }
    return concat(class_name(nb::type<T>()), "(", detail::join(texts), ")");
  });
}

void bind_placements(const Scopes& in) {
  using Sizes = std::optional<std::vector<Int>>;
  nb::class_<Shard> shard(in.module, "Shard",
                          docstring(R"(
The placement that divides one dim of a tensor among the ranks along a mesh axis. Its short form
is 'S0', 'S0[1,4,2]' with sizes, or 'S0b32' with a block size.
dim: The dim of the tensor.
sizes: The size of each rank's part. By default the parts have `ceil(n / ranks)` indices, as
  in PyTorch, so the last ones may be short or empty.
block: A block size, which makes the layout block-cyclic: index i belongs to part
  `(i // block) % ranks`.
ValueError: `block` is not positive, or comes with `sizes`.
>>> for shard in sm.Shard(0), sm.Shard(0, sizes=[1, 5]), sm.Shard(0, block=2):
...     print(sm.arange(6, mesh, [shard]).local().tolist())
[0, 1, 2]
[0]
[0, 1, 4, 5])")
                              .c_str());
  shard.def(
      "__init__",
      [](Shard* self, nb::handle dim, nb::handle sizes, nb::handle block) {
        Shard value(convert<Int>("Shard", "dim", dim));
        value.sizes = convert<Sizes>("Shard", "sizes", sizes);
        value.block = convert<std::optional<Int>>("Shard", "block", block);
        detail::check_block("Shard", value);
        new (self) Shard(std::move(value));
      },
      nb::sig("def __init__(self, dim: SupportsIndex, "
              "sizes: Iterable[SupportsIndex] | None = None, "
              "block: SupportsIndex | None = None) -> None"),
      "dim"_a.none(), "sizes"_a = nb::none(), "block"_a = nb::none());
  const auto sizes_of = [](const Shard& s) {
    return s.sizes ? std::optional(Tuple<Int>{*s.sizes}) : std::nullopt;
  };
  Scope{shard}.property<Shard>("dim", "The dim of the tensor that is divided.",
                               std::mem_fn(&Shard::dim));
  Scope{shard}.property<Shard>("sizes", "The size of each part, or None for the default sizes.",
                               sizes_of);
  Scope{shard}.property<Shard>("block", "The block size of a block-cyclic layout, or None.",
                               [](const Shard& s) { return s.block; });
  const auto arguments_of = [sizes_of](const Shard& s) {
    return nb::make_tuple(s.dim, to_python(sizes_of(s)), to_python(s.block));
  };
  bind_as_value<Shard>(arguments_of, "block=");

  nb::class_<Replicate>(in.module, "Replicate",
                        docstring(R"(
The placement in which every rank along a mesh axis holds the same values. Its short form is
'R'.
>>> sm.arange(4, mesh, [sm.Replicate()]).local().tolist()
[0, 1, 2, 3])")
                            .c_str())
      .def(nb::init<>());
  bind_as_value<Replicate>([](const Replicate&) { return nb::tuple(); });

  nb::class_<Partial> partial(in.module, "Partial",
                              docstring(R"(
The placement in which each rank along a mesh axis holds a partial value, and the tensor's value
is their reduction. That is computed whenever an op needs it. Its short form is 'P', or 'Pmax'
and so on.
op: The reduction: 'sum', 'prod', 'max' or 'min'. `from_local()` also takes 'avg'.
ValueError: There is no such reduction.
>>> sm.from_local([ctx.rank + 1], mesh, [sm.Partial('sum')]).tolist()
[3])")
                                  .c_str());
  partial.def(
      "__init__",
      [](Partial* self, nb::handle op) {
        new (self) Partial(detail::folded(convert<std::string>("Partial", "op", op)));
      },
      nb::sig("def __init__(self, op: str = 'sum') -> None"), "op"_a.none() = "sum");
  Scope{partial}.property<Partial>("op", "The name of the reduction, such as 'sum'.",
                                   [](const Partial& p) { return p.name(); });
  bind_as_value<Partial>([](const Partial& p) { return nb::make_tuple(p.name().c_str()); });
}

void construct_mesh(ProcessMesh* self, nb::handle context, nb::handle shape, nb::handle names,
                    nb::handle ranks) {
  constexpr std::string_view kOp = "ProcessMesh";
  using Names = std::vector<std::string>;
  new (self) ProcessMesh(convert<Context>(kOp, "ctx", context), convert<Dims>(kOp, "shape", shape),
                         convert<std::optional<Names>>(kOp, "names", names).value_or(Names()),
                         convert<std::optional<std::vector<int>>>(kOp, "ranks", ranks));
}

std::optional<Dims> own_coordinate(const ProcessMesh& mesh) {
  if (mesh.position() < 0) return std::nullopt;
  Dims coordinate;
  for (int axis = 0; axis < mesh.ndim(); ++axis) {
    coordinate.push_back(mesh.coordinate(mesh.position(), axis));
  }
  return coordinate;
}

void bind_mesh(const Scopes& in) {
  using Mesh = ProcessMesh;
  nb::class_<Mesh> type(in.module, "ProcessMesh",
                        docstring(R"(
Some or all ranks of a context, arranged as a grid. A tensor on it has one placement for each
axis. Meshes with the same context, shape and order of ranks are equal, and `rank in mesh` tests
for a member.
ctx: The context that the ranks belong to.
shape: The number of ranks along each axis.
names: A name for each axis, such as ('dp', 'tp').
ranks: The ranks, row by row: any subset in any order. By default they are all, in order.
Communicates: Nothing. Ranks outside the mesh may make it too.
ValueError: The shape does not fit the ranks or the names, or a rank is repeated or out of
  range.
>>> grid = sm.ProcessMesh(ctx, (1, 2), names=('dp', 'tp'), ranks=[1, 0])
>>> grid.coordinate
(0, 1))")
                            .c_str());
  type.def("__init__", construct_mesh,
           nb::sig("def __init__(self, ctx: Context, shape: _Dims, "
                   "names: Iterable[str] | None = None, "
                   "ranks: Iterable[SupportsIndex] | None = None) -> None"),
           "ctx"_a.none(), "shape"_a.none(), "names"_a = nb::none(), "ranks"_a = nb::none());
  const Scope own{type};
  own.property<Mesh>("context", "The context that the mesh's ranks belong to.",
                     std::mem_fn(&Mesh::context));
  own.property<Mesh>("shape", "The number of ranks along each axis.", std::mem_fn(&Mesh::shape));
  own.property<Mesh>("ndim", "The number of axes of the mesh.", std::mem_fn(&Mesh::ndim));
  own.property<Mesh>("size", "The number of ranks in the mesh.", std::mem_fn(&Mesh::size));
  own.property<Mesh>("names", "The name of each axis, or an empty tuple if none were given.",
                     [](const Mesh& mesh) { return Tuple<std::string>{mesh.names()}; });
  own.property<Mesh>("ranks", "The ranks of the mesh, row by row.",
                     [](const Mesh& mesh) { return Tuple<int>{mesh.ranks()}; });
  own.property<Mesh>("coordinate", "This rank's index along each axis, or None outside the mesh.",
                     own_coordinate);
  own.def_with_gil<Mesh, int>("__contains__(self, rank)", "", std::mem_fn(&Mesh::contains));
  own.def_with_gil<Mesh>("__repr__", "", [](const Mesh& mesh) { return to_string(mesh); });
  bind_equality<Mesh>([](const Mesh& mesh) { return detail::mesh_id(mesh); });
}

template <class Layout>
std::vector<std::pair<Int, Int>> held_runs(const Layout& attr, int rank, Int dim) {
  const IndexSet held = attr.held(rank, dim);
  std::vector<std::pair<Int, Int>> runs;
  for (auto run = held.next_run(); !run.empty(); run = held.next_run(run.end)) {
    runs.emplace_back(run.begin, run.end);
  }
  return runs;
}

/// What a DistAttr and a LayoutSpec both answer.
template <class Layout>
void bind_queries(const Scope& own) {
  own.property<Layout>("shape", "The global shape of the tensor.", std::mem_fn(&Layout::shape));
  own.property<Layout>(
      "placements",
      "One placement for each mesh axis. It is None where placements cannot describe the "
      "layout, as after flipping a sharded dim or selecting one of its indices.",
      std::mem_fn(&Layout::placements));
  own.property<Layout>(
      "pending", "The reduction of the Partial axes, such as 'sum', or None if there are none.",
      [](const Layout& attr) {
        const std::optional<ReduceOp> op = attr.pending();
        return op ? std::optional(to_string(*op)) : std::nullopt;
      });
  own.def_with_gil<Layout, int>("is_present(self, rank)",
                                R"(
Returns whether a rank has a shard, even an empty one. After `select()` on a sharded dim, only
the owners of the index have one.
rank: A rank of the context.
>>> row = sm.zeros((4, 3), mesh, 'S0')[3].dist_attr
>>> row.is_present(0), row.is_present(1)
(False, True))",
                                std::mem_fn(&Layout::is_present));
  own.def_with_gil<Layout, int, Int>("held(self, rank, dim)", R"(
Returns which indices of a dim a rank holds.
rank: A rank of the context.
dim: A dim of the tensor.
Returns: A list of runs `(start, stop)` in increasing order. A run does not include its
  stop.
>>> sm.DistAttr(mesh, (7,), 'S0b2').held(1, 0)
[(2, 4), (6, 7)])",
                                     held_runs<Layout>);
  own.def_with_gil<Layout, int>("local_shape(self, rank)", R"(
Returns the shape of a rank's shard.
rank: A rank of the context.
>>> sm.DistAttr(mesh, (5, 3), 'S0').local_shape(1)
(2, 3))",
                                std::mem_fn(&Layout::local_shape));
  own.def_with_gil<Layout, int>("replicas(self, rank)",
                                R"(
Returns the ranks that hold the same values as a rank, which is among them.
rank: A rank of the mesh.
>>> sm.DistAttr(mesh, (4,), 'R').replicas(0)
[0, 1])",
                                std::mem_fn(&Layout::replicas));
  bind_equality<Layout>(std::mem_fn(&Layout::shape));
}

void bind_dist_attr(const Scopes& in) {
  nb::class_<DistAttr> type(in.module, "DistAttr",
                            docstring(R"(
The layout of a `DistTensor`, which says which rank holds which elements. It is equal on all
ranks, and unlike placements it can describe any view. Nothing that it does communicates.
mesh: The ranks that hold the tensor.
shape: The global shape.
placements: One placement for each mesh axis, or the short form, such as 'S0,R'.
ValueError: The placements do not fit the mesh or the shape.
IndexError: A placement names a dim that the tensor lacks.
>>> attr = sm.DistAttr(mesh, (5, 3), [sm.Shard(0)])
>>> attr.local_shape(0), attr.held(1, 0)
((3, 3), [(3, 5)]))")
                                .c_str());
  type.def(
      "__init__",
      [](DistAttr* self, nb::handle mesh, nb::handle shape, nb::handle placements) {
        constexpr std::string_view kOp = "DistAttr";
        new (self)
            DistAttr(convert<ProcessMesh>(kOp, "mesh", mesh), convert<Dims>(kOp, "shape", shape),
                     convert<Placements>(kOp, "placements", placements));
      },
      nb::sig(
          "def __init__(self, mesh: ProcessMesh, shape: _Dims, placements: _Placements) -> None"),
      "mesh"_a.none(), "shape"_a.none(), "placements"_a.none());
  const Scope own{type};
  own.property<DistAttr>("mesh", "The mesh whose ranks hold the tensor.",
                         std::mem_fn(&DistAttr::mesh));
  bind_queries<DistAttr>(own);
  own.def_with_gil<DistAttr>("__repr__", "",
                             [](const DistAttr& attr) { return concat("DistAttr(", attr, ")"); });
}

void bind_layout_spec(const Scopes& in) {
  nb::class_<LayoutSpec> type(in.module, "LayoutSpec",
                              docstring(R"(
A `DistAttr` as plain data, which needs no running job. It can be pickled, and `str()` gives a
line of text that the constructor reads back.
source: A `DistAttr`, or such a line of text.
ValueError: The text is malformed, or does not give every element exactly one owner.
>>> text = str(sm.LayoutSpec(sm.DistAttr(mesh, (5, 3), 'S0')))
>>> text
'shape 5,3; mesh 2; dim 0 over 0 even 5'
>>> sm.LayoutSpec(text).local_shape(1)
(2, 3))")
                                  .c_str());
  type.def(
      "__init__",
      [](LayoutSpec* self, nb::handle source) {
        const DistAttr* attr = instance_of<DistAttr>(source);
        if (attr == nullptr && !nb::isinstance<nb::str>(source)) {
          refuse({"LayoutSpec", "source"}, "a DistAttr or a str", source);
        }
        new (self) LayoutSpec(attr != nullptr ? LayoutSpec(*attr)
                                              : LayoutSpec::parse(convert<std::string>(
                                                    "LayoutSpec", "source", source)));
      },
      nb::sig("def __init__(self, source: DistAttr | str) -> None"), "source"_a.none());
  const Scope own{type};
  bind_queries<LayoutSpec>(own);
  own.property<LayoutSpec>("mesh_shape", "The shape of the mesh that the layout needs.",
                           std::mem_fn(&LayoutSpec::mesh_shape));
  own.property<LayoutSpec>("ranks", "The ranks of the mesh that the layout came from, row by row.",
                           [](const LayoutSpec& spec) { return Tuple<int>{spec.ranks()}; });
  own.def_with_gil<LayoutSpec, ProcessMesh>("bind(self, mesh)", R"(
Puts the layout on a mesh of a running job.
mesh: A mesh of the shape `mesh_shape`. It may have other ranks than the original one.
Returns: A `DistAttr`, as `empty()` and `from_local()` take it.
ValueError: The mesh has another shape.
>>> attr = sm.LayoutSpec('shape 6; mesh 2; dim 0 over 0 sizes 2,4').bind(mesh)
>>> sm.empty(attr).local().shape
(2,))",
                                            std::mem_fn(&LayoutSpec::bind));
  own.def_with_gil<LayoutSpec>("__str__", "",
                               [](const LayoutSpec& spec) { return to_string(spec); });
  own.def_with_gil<LayoutSpec>(
      "__repr__", "", [](const LayoutSpec& spec) { return concat("LayoutSpec('", spec, "')"); });
  own.def_with_gil<LayoutSpec>("__reduce__", "", [](const LayoutSpec& spec) {
    return nb::make_tuple(nb::type<LayoutSpec>(), nb::make_tuple(to_string(spec).c_str()));
  });
}

}  // namespace

void bind_layouts(const Scopes& in) {
  bind_placements(in);
  bind_mesh(in);
  bind_dist_attr(in);
  bind_layout_spec(in);
}

}  // namespace stridemesh::python
