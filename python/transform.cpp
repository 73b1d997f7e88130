// prepare_data and what it takes.

#include <array>

#include <stridemesh/dist/ops/indexing/indexing.h>
#include <stridemesh/dist/ops/prepare_data.h>

#include "docstrings.h"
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
  nb::class_<ArgNeeds> type(in.module, "ArgNeeds",
                            docstring(R"(
What a kernel needs of one tensor, for `prepare_data()`. Where a need is None, any tensor will
do.
contiguous: Whether the elements must lie in one block of memory.
dtype: The dtype that the kernel computes in.
device: The device that the kernel runs on.
layout: The order in memory: 'nchw' is row-major, and 'nhwc' has the channels last.
access: Whether the kernel reads the tensor ('in'), writes it ('out') or does both
  ('in_out').
>>> sm.prepare_data(sm.zeros((2, 3)).T, sm.ArgNeeds(contiguous=True)).strides
(2, 1))")
                                .c_str());
  type.def(
      "__init__", construct_needs,
      nb::sig(
          "def __init__(self, contiguous: bool = False, dtype: _DType | None = None, "
          "device: _Device | None = None, layout: str | None = None, access: str = 'in') -> None"),
      "contiguous"_a = false, "dtype"_a = nb::none(), "device"_a = nb::none(),
      "layout"_a = nb::none(), "access"_a = "in");
  const Scope own{type};
  own.property<ArgNeeds>("contiguous", "Whether the elements must lie in one block of memory.",
                         std::mem_fn(&ArgNeeds::contiguous));
  own.property<ArgNeeds>("dtype", "The dtype that the kernel needs, or None for any.",
                         std::mem_fn(&ArgNeeds::dtype));
  own.property<ArgNeeds>("device", "The device that the kernel needs, or None for any.",
                         std::mem_fn(&ArgNeeds::device));
  own.property<ArgNeeds>("layout", "The order in memory that the kernel needs, or None for any.",
                         [](const ArgNeeds& n) {
                           return n.layout ? std::optional(to_string(*n.layout)) : std::nullopt;
                         });
  own.property<ArgNeeds>("access", "How the kernel uses the tensor: 'in', 'out' or 'in_out'.",
                         [](const ArgNeeds& n) {
                           return std::string(kAccessNames[static_cast<std::size_t>(n.access)]);
                         });

  nb::class_<TransformFlag>(in.module, "TransformFlag",
                            docstring(R"(
Says which needs `prepare_data()` meets. It ignores those whose switch is off.
contiguous: Whether it may copy a tensor into one block of memory.
dtype: Whether it may cast a tensor.
device: Whether it may move a tensor to another device.
layout: Whether it may change the order of the dims in memory.
>>> needs = sm.ArgNeeds(dtype=sm.float64)
>>> sm.prepare_data(sm.zeros(2), needs, sm.TransformFlag(dtype=False)).dtype
stridemesh.float32)")
                                .c_str())
      .def(
          "__init__",
          [](TransformFlag* self, bool contiguous, bool dtype, bool device, bool layout) {
            new (self) TransformFlag{contiguous, dtype, device, layout};
          },
          "contiguous"_a = true, "dtype"_a = true, "device"_a = true, "layout"_a = true)
      .def_static("contiguous_only", &TransformFlag::contiguous_only,
                  docstring(R"(
Returns a flag that allows only the copy into one block of memory.
>>> flag = sm.TransformFlag.contiguous_only()
>>> flag.contiguous, flag.dtype
(True, False))")
                      .c_str())
      .def_ro("contiguous", &TransformFlag::contiguous,
              "Whether a tensor may be copied into one block of memory.")
      .def_ro("dtype", &TransformFlag::dtype, "Whether a tensor may be cast to another dtype.")
      .def_ro("device", &TransformFlag::device, "Whether a tensor may be moved to another device.")
      .def_ro("layout", &TransformFlag::layout,
              "Whether a tensor may be given another order in memory.");
}

bool is_list(nb::handle x) { return PyList_Check(x.ptr()) || PyTuple_Check(x.ptr()); }

nb::object prepared(nb::handle x, const ArgNeeds& needs, TransformFlag flag) {
  const auto prepare = [&](const auto& value) {
    const WithoutGil released;
    return prepare_data(value, needs, flag);
  };
  if (x.is_none()) return nb::none();
  if (is_list(x)) {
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

nb::object prepared_arguments(nb::handle x, const std::vector<ArgNeeds>& needs,
                              TransformFlag flag) {
  auto args = convert<std::vector<Tensor>>("prepare_data", "x", x);
  OperandFitter fitter("prepare_data");
  fitter.consider(args);
  const auto prepare = [&](const auto& tensors) {
    const WithoutGil released;
    return prepare_data(tensors, needs, flag);
  };
  return fitter.is_sharded() ? to_python(prepare(fitter.fit(As<DistTensor>(), args)))
                             : to_python(prepare(fitter.fit(As<DenseTensor>(), args)));
}

constexpr std::string_view kWriteBack = "write_back";

void write_tensor_back(nb::handle original, nb::handle fitted) {
  auto target = convert<Target>(kWriteBack, "original", original);
  auto source = convert<Tensor>(kWriteBack, "prepared", fitted);
  OperandFitter fitter(kWriteBack);
  fitter.consider(target);
  fitter.consider(source);
  const auto write = [&](auto type) {
    const auto& to = fitter.fit(type, target);
    const auto& from = fitter.fit(type, source);
    const WithoutGil released;
    write_back(to, from);
  };
  fitter.is_sharded() ? write(As<DistTensor>()) : write(As<DenseTensor>());
}

void write_any_back(nb::handle original, nb::handle fitted,
                    const std::optional<std::vector<ArgNeeds>>& needs) {
  if (original.is_none() && fitted.is_none()) return;
  if (is_list(original) || needs) {
    const nb::tuple targets = items_of({kWriteBack, "original"}, original);
    const nb::tuple sources = items_of({kWriteBack, "prepared"}, fitted);
    detail::check_one_each(kWriteBack, targets.size(), sources.size(), "prepared ones");
    if (needs) detail::check_one_each(kWriteBack, targets.size(), needs->size(), "needs");
    for (std::size_t i = 0; i < targets.size(); ++i) {
      const nb::object target = targets[i];
      if (PyList_Check(target.ptr())) {
        refuse({kWriteBack, "each item of original"}, "a tensor", target);
      }
      if (!needs || (*needs)[i].access != Access::in)
        write_any_back(target, nb::object(sources[i]), {});
    }
  } else if (nb::isinstance<SparseRows>(original) && nb::isinstance<SparseRows>(fitted)) {
    write_tensor_back(nb::getattr(original, "values"), nb::getattr(fitted, "values"));
  } else {
    write_tensor_back(original, fitted);
  }
}

}  // namespace

void bind_transform(const Scopes& in) {
  bind_needs(in);
  in.functions.def_with_gil<nb::handle, nb::handle, std::optional<TransformFlag>>(
      "prepare_data(x, needs: ArgNeeds | Sequence[ArgNeeds], flag=None)",
      R"(
Fits tensors to the dtype, device and order in memory that a kernel needs.
x: A tensor, a `SelectedRows`, None, or a list of those.
needs: An `ArgNeeds` for all of `x`. With a list of one for each tensor, `x` is the
  arguments of one call, and an input that shares memory with an output is copied.
flag: A `TransformFlag` that says which needs to meet, by default all.
Returns: The fitted tensors, in the form of `x`. Pass those that the kernel writes to
  `write_back()`.
Aliases: A tensor that fits already is not copied.
Communicates: Nothing. Each rank fits its own shard.
>>> fitted = sm.prepare_data(sm.zeros((2, 3)).T, sm.ArgNeeds(contiguous=True, dtype='float64'))
>>> fitted.strides, fitted.dtype
((2, 1), stridemesh.float64))",
      [](nb::handle x, nb::handle needs, const std::optional<TransformFlag>& given) {
        constexpr std::string_view kOp = "prepare_data";
        const TransformFlag flag = given.value_or(TransformFlag());
        if (!is_list(needs)) return prepared(x, convert<ArgNeeds>(kOp, "needs", needs), flag);
        return prepared_arguments(x, convert<std::vector<ArgNeeds>>(kOp, "needs", needs), flag);
      });
  in.functions.def_with_gil<nb::handle, nb::handle, std::optional<std::vector<ArgNeeds>>>(
      "write_back(original, prepared, needs=None)",
      R"(
Copies what a kernel has written into the tensors that `prepare_data()` stood in for. Where that
made no copy, there is nothing to do.
original: What was passed to `prepare_data()`.
prepared: What it returned.
needs: The list of needs, if there was one. Then only the tensors that the kernel writes are
  copied.
Aliases: It writes `original` in place.
Communicates: Nothing.
ValueError: The two do not fit each other.
>>> x = sm.zeros(4)
>>> fitted = sm.prepare_data(x[::2], sm.ArgNeeds(contiguous=True, access='out'))
>>> sm.write_back(x[::2], fitted.fill_(7))
>>> x.tolist()
[7.0, 0.0, 7.0, 0.0])",
      write_any_back);
}

}  // namespace stridemesh::python
