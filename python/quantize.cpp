#include "quantize.h"

#include "docstrings.h"
#include "families.h"

namespace stridemesh::python {
namespace {

QuantizeFormat read_format(const Site& site, nb::handle object) {
  if (const auto* format = instance_of<TensorFP8>(object)) return *format;
  if (const auto* format = instance_of<ChannelFP8>(object)) return *format;
  if (const auto* format = instance_of<BlockFP8>(object)) return *format;
  try {
    return read(As<DType>(), site, object);
  } catch (const TypeError&) {
    fail<TypeError>(site.op, site.name,
                    " must be a dtype, TensorFP8(), ChannelFP8() or BlockFP8(size), not ",
                    repr_of(object));
  }
}

/// `parts` gives the constructor's arguments.
template <class Format, class Parts>
void bind_format(Parts parts) {
  const Scope own{nb::type<Format>()};
  bind_equality<Format>(parts);
  own.def_with_gil<Format>("__reduce__", "", [parts](const Format& format) {
    return nb::make_tuple(nb::type<Format>(), parts(format));
  });
  own.def_with_gil<Format>("__repr__", "", [](const Format& format) { return to_string(format); });
}

}  // namespace

QuantizeRules read(As<QuantizeRules>, const Site& site, nb::handle object) {
  if (object.is_none()) return {};
  if (!nb::hasattr(object, "items")) refuse(site, "a dict of patterns and formats", object);
  QuantizeRules rules;
  for (const nb::handle item : object.attr("items")()) {
    const auto pattern =
        convert<std::string>(site.op, concat("each key of ", site.name), nb::object(item[0]));
    rules.emplace_back(pattern, read_format({site.op, concat(site.name, "['", pattern, "']")},
                                            nb::object(item[1])));
  }
  return rules;
}

void bind_quantize(const Scopes& in) {
  const auto no_parts = [](const auto& /*format*/) { return nb::make_tuple(); };
  nb::class_<TensorFP8>(in.module, "TensorFP8",
                        docstring(R"(
The format that stores float8_e4m3fn with one float32 scale for each matrix, under the name
`<name>_scale`. The stored value times its scale gives the weight.
>>> narrow = sm.quantize({'w': sm.full((4, 6), 896.0)}, {'w': sm.TensorFP8()})
>>> narrow['w'].dtype, narrow['w_scale'].item()
(stridemesh.float8_e4m3fn, 2.0))")
                            .c_str())
      .def(nb::init<>());
  bind_format<TensorFP8>(no_parts);
  nb::class_<ChannelFP8>(in.module, "ChannelFP8",
                         docstring(R"(
The format that stores float8_e4m3fn with one float32 scale for each row, under the name
`<name>_scale`. The stored value times its scale gives the weight.
>>> sm.quantize({'w': sm.ones((4, 6))}, {'w': sm.ChannelFP8()})['w_scale'].shape
(4, 1))")
                             .c_str())
      .def(nb::init<>());
  bind_format<ChannelFP8>(no_parts);

  nb::class_<BlockFP8> block(in.module, "BlockFP8",
                             docstring(R"(
The format that stores float8_e4m3fn with one float32 scale for each block of a matrix, under
the name `<name>_scale_inv`. Despite that name, the stored value times its scale gives the
weight.
rows: The height of a block.
columns: Its width, by default the same.
ValueError: A size is not positive.
>>> sm.quantize({'w': sm.ones((4, 5))}, {'w': sm.BlockFP8(2)})['w_scale_inv'].shape
(2, 3))")
                                 .c_str());
  block.def(
      "__init__",
      [](BlockFP8* self, nb::handle rows, nb::handle columns) {
        const auto height = convert<Int>("BlockFP8", "rows", rows);
        const auto width = convert<std::optional<Int>>("BlockFP8", "columns", columns);
        new (self) BlockFP8(height, width.value_or(height));
      },
      nb::sig("def __init__(self, rows: SupportsIndex = 128, "
              "columns: SupportsIndex | None = None) -> None"),
      nb::arg("rows").none() = 128, nb::arg("columns") = nb::none());
  Scope{block}.property<BlockFP8>("rows", "The number of rows in a block.",
                                  std::mem_fn(&BlockFP8::rows));
  Scope{block}.property<BlockFP8>("columns", "The number of columns in a block.",
                                  std::mem_fn(&BlockFP8::columns));
  bind_format<BlockFP8>(
      [](const BlockFP8& format) { return nb::make_tuple(format.rows, format.columns); });

  in.functions.def<std::map<std::string, Tensor>, QuantizeRules>(
      "quantize(tensors, rules)",
      R"(
Converts named weights to narrower formats, each shard where it lies. The bits do not depend on
the layout.
tensors: A dict of tensors.
rules: A dict from glob patterns to formats: a dtype, `TensorFP8`, `ChannelFP8` or
  `BlockFP8`. The first pattern that matches a name applies to it.
Returns: A dict of the tensors and their scales. A weight keeps its layout, and its scale is
  replicated.
Aliases: A tensor that no rule changes is not copied.
Communicates: With DistTensors all ranks call it. Those that share a block exchange its
  maximum.
ValueError: A pattern applies to no name, or the rules differ by rank.
>>> weights = {'up.weight': sm.ones((4, 4)), 'up.bias': sm.ones(4)}
>>> narrow = sm.quantize(weights, {'*.weight': sm.BlockFP8(2), '*': sm.bfloat16})
>>> for name, x in narrow.items():
...     print(name, x.dtype)
up.bias bfloat16
up.weight float8_e4m3fn
up.weight_scale_inv float32)",
      [](const auto& tensors, const QuantizeRules& rules) { return quantize(tensors, rules); });
}

}  // namespace stridemesh::python
