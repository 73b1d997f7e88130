// prepare_data and what it takes.

#include <array>

#include <stridemesh/dist/ops/indexing/indexing.h>
#include <stridemesh/dist/ops/prepare_data.h>

#include "families.h"

namespace stridemesh::python {
namespace {

using namespace nb::literals;

constexpr std::array<const char*, 3> kAccessNames{"in", "out", "in_out"};

void construct_needs(ArgNeeds* self, bool contiguous, nb::handle dtype, nb::handle device,
                     nb::handle layout, nb::handle access) {
  constexpr std::string_view kOp = "ArgNeeds";
  const int place =
      read_choice({kOp, "access"}, access, {kAccessNames[0], kAccessNames[1], kAccessNames[2]});
  new (self) ArgNeeds{static_cast<Access>(place), contiguous,
                      convert<std::optional<DType>>(kOp, "dtype", dtype),
                      convert<std::optional<Device>>(kOp, "device", device),
                      convert<std::optional<MemoryLayout>>(kOp, "layout", layout)};
}

void bind_needs(const Scopes& in) {
  nb::class_<ArgNeeds> type(
      in.module, "ArgNeeds",
      "What a kernel needs of a tensor. What is None, it takes as it comes. `layout` is 'nchw' or\n"
      "'nhwc', and `access` is 'in', 'out' or 'in_out'.");
  type.def(
      "__init__", construct_needs,
      nb::sig(
          "def __init__(self, contiguous: bool = False, dtype: _DType | None = None, "
          "device: _Device | None = None, layout: str | None = None, access: str = 'in') -> None"),
      "contiguous"_a = false, "dtype"_a = nb::none(), "device"_a = nb::none(),
      "layout"_a = nb::none(), "access"_a = "in");
  const Scope own{type};
  own.property<ArgNeeds>("contiguous", "", [](const ArgNeeds& n) { return n.contiguous; });
  own.property<ArgNeeds>("dtype", "", [](const ArgNeeds& n) { return n.dtype; });
  own.property<ArgNeeds>("device", "", [](const ArgNeeds& n) { return n.device; });
  own.property<ArgNeeds>("layout", "", [](const ArgNeeds& n) {
    return n.layout ? std::optional(to_string(*n.layout)) : std::nullopt;
  });
  own.property<ArgNeeds>("access", "", [](const ArgNeeds& n) {
    return std::string(kAccessNames[static_cast<std::size_t>(n.access)]);
  });

  nb::class_<TransformFlag>(in.module, "TransformFlag",
                            "Which needs prepare_data() may meet. The switches are independent.")
      .def(
          "__init__",
          [](TransformFlag* self, bool contiguous, bool dtype, bool device, bool layout) {
            new (self) TransformFlag{contiguous, dtype, device, layout};
          },
          "contiguous"_a = true, "dtype"_a = true, "device"_a = true, "layout"_a = true)
      .def_static("contiguous_only", &TransformFlag::contiguous_only,
                  "Only the first switch is on.")
      .def_ro("contiguous", &TransformFlag::contiguous)
      .def_ro("dtype", &TransformFlag::dtype)
      .def_ro("device", &TransformFlag::device)
      .def_ro("layout", &TransformFlag::layout);
}

nb::object prepared(nb::handle x, const ArgNeeds& needs, const std::optional<TransformFlag>& flag) {
  const auto prepare = [&](const auto& value) {
    const WithoutGil released;
    return prepare_data(value, needs, flag.value_or(TransformFlag()));
  };
  if (x.is_none()) return nb::none();
  if (PyList_Check(x.ptr()) || PyTuple_Check(x.ptr())) {
    nb::list results;
    for (const nb::handle item : nb::tuple(x)) {
      if (PyList_Check(item.ptr())) refuse({"prepare_data", "each item of x"}, "a tensor", item);
      results.append(prepared(item, needs, flag));
    }
    return results;
  }
  if (nb::isinstance<SparseRows>(x)) {
    return std::visit([&](const auto& rows) { return to_python(SparseRows{prepare(rows)}); },
                      convert<SparseRows>("prepare_data", "x", x).rows);
  }
  const auto tensor = convert<Tensor>("prepare_data", "x", x);
  return tensor.dist != nullptr ? to_python(prepare(*tensor.dist))
                                : to_python(prepare(*tensor.dense));
}

}  // namespace

void bind_transform(const Scopes& in) {
  bind_needs(in);
  in.functions.def_with_gil<nb::handle, ArgNeeds, std::optional<TransformFlag>>(
      "prepare_data(x, needs, flag=None)",
      "Fits a tensor, SelectedRows, None or a list of them to `needs`. What already fits is not\n"
      "copied. Each rank fits its own shard, so nothing communicates.",
      prepared);
  in.functions.def<Target, Tensor>(
      "write_back(original, prepared)",
      "Copies what a kernel wrote to `prepared` into `original`, unless they are one tensor.",
      [](const auto&... args) { write_back(args...); });
}

}  // namespace stridemesh::python
