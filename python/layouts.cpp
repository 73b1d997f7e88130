// Meshes, placements, DistAttr and LayoutSpec.

#include <stridemesh/dense/parse.h>
#include <stridemesh/dist/execute/context.h>
#include <stridemesh/dist/layout/layout_spec.h>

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
  nb::class_<Shard> shard(
      in.module, "Shard",
      "Shards tensor dim `dim` along a mesh axis, in parts of ceil(n / ranks) or of these sizes.\n"
      "With `block` it is block-cyclic: index i belongs to part (i // block) % ranks.");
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
  Scope{shard}.property<Shard>("dim", "", std::mem_fn(&Shard::dim));
  Scope{shard}.property<Shard>("sizes", "", sizes_of);
  Scope{shard}.property<Shard>("block", "", [](const Shard& s) { return s.block; });
  const auto arguments_of = [sizes_of](const Shard& s) {
    return nb::make_tuple(s.dim, to_python(sizes_of(s)), to_python(s.block));
  };
  bind_as_value<Shard>(arguments_of, "block=");

  nb::class_<Replicate>(in.module, "Replicate", "Every rank along the axis holds the same values.")
      .def(nb::init<>());
  bind_as_value<Replicate>([](const Replicate&) { return nb::tuple(); });

  nb::class_<Partial> partial(
      in.module, "Partial",
      "The value is the 'sum', 'prod', 'max' or 'min' of what the ranks along the axis hold.\n"
      "from_local() also takes 'avg'.");
  partial.def(
      "__init__",
      [](Partial* self, nb::handle op) {
        new (self) Partial(detail::folded(convert<std::string>("Partial", "op", op)));
      },
      nb::sig("def __init__(self, op: str = 'sum') -> None"), "op"_a.none() = "sum");
  Scope{partial}.property<Partial>("op", "", [](const Partial& p) { return p.name(); });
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
  nb::class_<Mesh> type(
      in.module, "ProcessMesh",
      "Ranks of a context as a grid, row by row: any subset in any order, by default all.\n"
      "Meshes with the same context, shape and rank order are equal.");
  type.def("__init__", construct_mesh,
           nb::sig("def __init__(self, ctx: Context, shape: _Dims, "
                   "names: Iterable[str] | None = None, "
                   "ranks: Iterable[SupportsIndex] | None = None) -> None"),
           "ctx"_a.none(), "shape"_a.none(), "names"_a = nb::none(), "ranks"_a = nb::none());
  const Scope own{type};
  own.property<Mesh>("context", "", std::mem_fn(&Mesh::context));
  own.property<Mesh>("shape", "", std::mem_fn(&Mesh::shape));
  own.property<Mesh>("ndim", "", std::mem_fn(&Mesh::ndim));
  own.property<Mesh>("size", "The number of ranks.", std::mem_fn(&Mesh::size));
  own.property<Mesh>("names", "",
                     [](const Mesh& mesh) { return Tuple<std::string>{mesh.names()}; });
  own.property<Mesh>("ranks", "", [](const Mesh& mesh) { return Tuple<int>{mesh.ranks()}; });
  own.property<Mesh>("coordinate", "This rank's, or None outside the mesh.", own_coordinate);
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
  own.property<Layout>("shape", "", std::mem_fn(&Layout::shape));
  own.property<Layout>("placements",
                       "None if reversed, held by one rank, or striped but not block-cyclic.",
                       std::mem_fn(&Layout::placements));
  own.property<Layout>("pending", "The op of the Partial axes, if there are any.",
                       [](const Layout& attr) {
                         const std::optional<ReduceOp> op = attr.pending();
                         return op ? std::optional(to_string(*op)) : std::nullopt;
                       });
  own.def_with_gil<Layout, int>("is_present(self, rank)",
                                "Whether `rank` has a shard, even an empty one.",
                                std::mem_fn(&Layout::is_present));
  own.def_with_gil<Layout, int, Int>(
      "held(self, rank, dim)", "The indices of `dim` that `rank` holds, as runs (start, stop).",
      held_runs<Layout>);
  own.def_with_gil<Layout, int>("local_shape(self, rank)", "The shape of that rank's shard.",
                                std::mem_fn(&Layout::local_shape));
  own.def_with_gil<Layout, int>("replicas(self, rank)",
                                "The ranks that hold the same values as `rank`, itself included.",
                                std::mem_fn(&Layout::replicas));
  bind_equality<Layout>(std::mem_fn(&Layout::shape));
}

void bind_dist_attr(const Scopes& in) {
  nb::class_<DistAttr> type(in.module, "DistAttr",
                            "Says which rank holds which elements. It is equal on all ranks, and\n"
                            "can describe any view of a sharded tensor, which placements cannot.");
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
  own.property<DistAttr>("mesh", "", std::mem_fn(&DistAttr::mesh));
  bind_queries<DistAttr>(own);
  own.def_with_gil<DistAttr>("__repr__", "",
                             [](const DistAttr& attr) { return concat("DistAttr(", attr, ")"); });
}

void bind_layout_spec(const Scopes& in) {
  nb::class_<LayoutSpec> type(in.module, "LayoutSpec",
                              "A DistAttr as plain data, with no Context. It can be pickled, and "
                              "str() gives a line of text\n"
                              "that the constructor checks and reads back.");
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
  own.property<LayoutSpec>("mesh_shape", "", std::mem_fn(&LayoutSpec::mesh_shape));
  own.property<LayoutSpec>("ranks", "Those of the mesh that it came from.",
                           [](const LayoutSpec& spec) { return Tuple<int>{spec.ranks()}; });
  own.def_with_gil<LayoutSpec, ProcessMesh>(
      "bind(self, mesh)", "This layout on `mesh`, which has `mesh_shape` and may have other ranks.",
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
