// What the tensor classes tell of themselves, and their way back to Python's values.

#include <stridemesh/dist/ops/distribute.h>
#include <stridemesh/dist/ops/views.h>
#include <stridemesh/transform/copy.h>

#include "arrays.h"
#include "docstrings.h"
#include "families.h"
#include "op_scope.h"

namespace stridemesh::python {
namespace {

std::optional<DenseTensor> if_present(const DenseTensor& x) {
  return x.has_storage() ? std::optional(x) : std::nullopt;
}

/// What is computed from it would silently lack a gradient.
template <class T>
const T& untracked(std::string_view op, const T& x) {
  if (detail::is_recorded(x)) {
    fail<NoGradientError>(
        op, "the tensor requires a gradient, which would stop here; call detach() first");
  }
  return x;
}

nb::object numpy_of(const DenseTensor& x) { return to_numpy(x); }
nb::object numpy_of(const DistTensor& x) {
  DenseTensor gathered;
  {
    const WithoutGil released;
    gathered = gather(x.detach());
  }
  return gathered.has_storage() ? to_numpy(gathered) : nb::none();
}

/// For those who only read the values: an array on PyTorch's memory would forbid resizing it.
nb::object values_of(const DenseTensor& x) {
  return to_numpy(x.device().is_cpu() && !watcher_of(x).is_none() ? clone(x.detach()) : x.detach());
}
nb::object values_of(const DistTensor& x) { return numpy_of(x); }

template <class T>
nb::object number_of(std::string_view op, const T& x) {
  if (x.numel() != 1) {
    fail<ValueError>(op, "the tensor must have one element, but its shape is ", x.shape());
  }
  std::optional<Scalar> value;
  {
    const WithoutGil released;
    value = item(x);
  }
  if (!value) fail<ValueError>(op, "this rank is outside the tensor's mesh, so it has no value");
  return to_python(*value);
}

template <class T>
Int length_of(const T& x) {
  if (x.ndim() == 0) fail<TypeError>("len", "a tensor with no dims has no length");
  return x.shape()[0];
}

void bind_metadata(const Scope& own) {
  own.property<Tensor>(
      "shape",
      "The size of each dim. For a `DistTensor` it is that of the whole tensor, and not of a "
      "shard.",
      [](const auto& x) { return x.shape(); });
  own.property<Tensor>("dtype", "The type of the tensor's elements.",
                       [](const auto& x) { return x.dtype(); });
  own.property<Tensor>("ndim", "The number of dims of the tensor.",
                       [](const auto& x) { return x.ndim(); });
  own.property<Tensor>(
      "nbytes", "The number of elements of the whole tensor, times the bytes that each takes.",
      [](const auto& x) { return x.nbytes(); });
  own.property<Tensor>("device",
                       "The device that holds this rank's elements, such as 'cpu' or 'cuda:1'.",
                       [](const auto& x) { return x.device(); });
  own.property<Tensor>("memory_layout",
                       "The order of the dims in memory: 'nchw', or 'nhwc' for channels last.",
                       [](const auto& x) { return to_string(x.memory_layout()); });
  own.property<Tensor>(
      "is_read_only",
      "Whether ops refuse to write to the tensor and its views. That holds for a copy that an "
      "op has made in place of a view.",
      [](const auto& x) { return x.is_read_only(); });
  own.def_metadata<Tensor>("as_read_only", R"(
Returns a view that ops refuse to write to. It still sees writes to the original.
>>> sm.zeros(2).as_read_only().fill_(1)
Traceback (most recent call last):
ValueError: [fill_] the target of shape (2,) is read-only; call clone() for a copy ...)",
                           [](const auto& x) { return x.as_read_only(); });
  own.def_metadata<Tensor>("numel", R"(
Returns the number of elements of the whole tensor.
>>> sm.zeros((2, 3)).numel()
6)",
                           [](const auto& x) { return x.numel(); });
  own.def_metadata<Tensor>("dim", R"(
Returns the number of dims, which is `ndim`.
>>> sm.zeros((2, 3)).dim()
2)",
                           [](const auto& x) { return x.ndim(); });
  own.def_metadata<Tensor, std::optional<Int>>("size(self, dim=None)", R"(
Returns the shape of the whole tensor, or the size of one dim.
dim: The dim, or None for all.
IndexError: `dim` is out of range.
>>> sm.zeros((2, 3)).size(-1)
3)",
                                               [](const auto& x, std::optional<Int> dim) {
                                                 return dim ? to_python(x.size(*dim))
                                                            : to_python(x.shape());
                                               });
  own.def_metadata<Tensor, MemoryLayout>(
      "is_contiguous(self, layout='nchw')", R"(
Returns whether the elements lie in one block of memory, so that `contiguous()` makes no copy.
layout: The order in memory: 'nchw' is row-major, and 'nhwc' has the channels last.
>>> x = sm.zeros((2, 3))
>>> x.is_contiguous(), x.T.is_contiguous()
(True, False))",
      [](const auto& x, MemoryLayout layout) { return x.is_contiguous(layout); });
  own.def_metadata<Tensor>("__len__", "", [](const auto& x) { return length_of(x); });
  own.def_metadata<Tensor>("__iter__(self) -> Iterator[Self]", "", [](const auto& x) {
    const nb::dict builtins = nb::builtins();
    return builtins["map"](to_python(x).attr("__getitem__"), builtins["range"](length_of(x)));
  });
}

void bind_values(const Scopes& in) {
  in.ops.def<Tensor>("item(x)",
                     R"(
Returns the value of a tensor with one element, as a Python number.
x: The tensor.
Returns: The number, on every rank of the mesh, and None on other ranks.
Communicates: All ranks of a `DistTensor`'s mesh must call it, since the value may lie on
  another rank or be Partial.
ValueError: The tensor does not have exactly one element.
>>> sm.arange(4, mesh, 'S0')[-1].item()
3)",
                     [](const auto& x) { return std::optional<Scalar>(item(x)); });
  in.dense.def_with_gil<Tensor>("numpy(self) -> NDArray[Any]",
                                R"(
Returns the elements as a NumPy array. bfloat16 and float8 need the package `ml_dtypes`.
Aliases: The array shares the tensor's memory. From a GPU it is a copy.
NoGradientError: The tensor requires a gradient. Call `detach()` first.
>>> x = sm.zeros(2)
>>> x.numpy()[0] = 5
>>> x.tolist()
[5.0, 0.0])",
                                [](const auto& x) { return numpy_of(untracked("numpy", x)); });
  in.dist.def_with_gil<DistTensor>(
      "numpy(self) -> NDArray[Any] | Any", R"(
Gathers the whole value into a NumPy array. bfloat16 and float8 need the package `ml_dtypes`.
Returns: A new array on every rank of the mesh, and None on other ranks.
Communicates: Each rank receives all that it lacks, so all ranks of the mesh must call it.
NoGradientError: The tensor requires a gradient. Call `detach()` first.
>>> sm.arange(4, mesh, 'S0').numpy()
array([0, 1, 2, 3]))",
      [](const DistTensor& x) { return numpy_of(untracked("numpy", x)); });
  in.methods.def_with_gil<Tensor>("tolist", R"(
Returns the whole value as nested lists of Python numbers.
Returns: The lists, or a number for a tensor with no dims. Outside the mesh it is None.
Communicates: It gathers a `DistTensor`, so all ranks of the mesh must call it.
>>> sm.arange(4).view(2, 2).tolist()
[[0, 1], [2, 3]])",
                                  [](const auto& x) {
                                    const nb::object array = values_of(x);
                                    return array.is_none() ? array : array.attr("tolist")();
                                  });
  Scope{in.module, nb::type<DistTensor>()}.def<DistTensor>(
      "gather(x)", op_doc(detail::builtin_op("gather.index")).c_str(),
      [](const DistTensor& x) { return if_present(gather(x)); });

  for (const char* type : {"bool", "int", "float", "complex"}) {
    in.methods.def_with_gil<Tensor>(
        concat("__", type, "__(self) -> ", type), "",
        [type](const auto& x) { return nb::builtins()[type](number_of(type, x)); });
  }
  in.methods.def_with_gil<Tensor>("__index__(self) -> int", "", [](const auto& x) {
    if (!is_integer(x.dtype()) || x.ndim() > 0) {
      fail<TypeError>("index", "a ", x.dtype(), " tensor of shape ", x.shape(), " is no integer");
    }
    return number_of("index", x);
  });

  in.dense.def_with_gil<DenseTensor, nb::handle, nb::handle>(
      "__array__(self, dtype=None, copy=None) -> NDArray[Any]", "",
      [](const DenseTensor& x, nb::handle dtype, nb::handle copy) {
        untracked("numpy", x);
        if (copy.is(nb::bool_(false)) && !x.device().is_cpu()) {
          fail<ValueError>("numpy", "a tensor on ", x.device(), " must be copied to the host");
        }
        const nb::object array = copy.is(nb::bool_(true)) ? values_of(x) : to_numpy(x);
        return numpy_attr("array")(array, dtype, nb::arg("copy") = copy);
      });
  // NumPy would otherwise take it for a sequence, and fetch its elements one by one.
  in.dist.def_with_gil<DistTensor, nb::handle, nb::handle>(
      "__array__(self, dtype=None, copy=None) -> NoReturn", "",
      [](const DistTensor&, nb::handle, nb::handle) {
        fail<TypeError>("numpy", "a DistTensor is not gathered unasked; call numpy() on all ranks");
      });
  // Makes `array + tensor` call the tensor's operator.
  nb::setattr(nb::type<DenseTensor>(), "__array_ufunc__", nb::none());
  nb::setattr(nb::type<DistTensor>(), "__array_ufunc__", nb::none());
}

std::string describe_dense(const DenseTensor& x) {
  std::string text = to_string(x);
  if (!x.device().is_cpu() || x.numel() == 0 || detail::is_opaque(x.dtype())) return text;
  const bool is_narrow = is_floating_point(x.dtype()) && element_size(x.dtype()) < 4;
  if (is_narrow && x.numel() > 1000) return text;
  try {
    OpScope::run(true, [&] {
      declare_use("repr", x);
      return nb::none();
    });
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_ValueError)) throw;
    return concat(text, "\n", nb::str(error.value()).c_str());
  }
  const nb::object values = values_of(is_narrow ? to(x, DType::float32) : x);
  return concat(text, "\n", nb::str(values).c_str());
}

void bind_own_parts(const Scopes& in) {
  in.dense.property<DenseTensor>(
      "strides",
      "For each dim, the distance between neighbours in memory. It counts elements, and may be "
      "0 or negative.",
      [](const DenseTensor& x) { return x.strides(); });
  in.dense.property<DenseTensor>(
      "offset", "The place of the first element in the storage, counted in elements.",
      [](const DenseTensor& x) { return x.offset(); });
  in.dense.def_with_gil<DenseTensor>(
      "data_ptr", R"(
Returns the address of the first element, or 0 if there is none.
>>> x = sm.zeros(4)
>>> x[1:].data_ptr() - x.data_ptr()
4)",
      [](const DenseTensor& x) { return reinterpret_cast<std::uintptr_t>(x.raw_data()); });
  in.dense.def_metadata<DenseTensor>("__repr__", "", describe_dense);

  in.dist.property<DistTensor>("dist_attr",
                               "The layout, which says which rank holds which elements.",
                               [](const DistTensor& x) { return x.dist_attr(); });
  in.dist.property<DistTensor>("mesh", "The mesh whose ranks hold the tensor.",
                               [](const DistTensor& x) { return x.mesh(); });
  in.dist.property<DistTensor>("context", "The context that the tensor's mesh belongs to.",
                               [](const DistTensor& x) { return x.context(); });
  in.dist.property<DistTensor>(
      "placements",
      "One placement for each mesh axis, or None where only `dist_attr` can describe the "
      "layout.",
      [](const DistTensor& x) { return x.dist_attr().placements(); });
  in.dist.def_with_gil<DistTensor>(
      "local", R"(
Returns this rank's shard.
Returns: A `DenseTensor`, or None on a rank that has no shard.
Aliases: The shard is the tensor's own memory. A write to it changes this rank's part alone.
Communicates: Nothing.
NoGradientError: The tensor requires a gradient. Call `detach()` first.
>>> sm.arange(4, mesh, 'S0').local().tolist()
[0, 1])",
      [](const DistTensor& x) { return if_present(untracked("local", x).local()); });
  in.dist.def_metadata<DistTensor>("__repr__", "",
                                   [](const DistTensor& x) { return to_string(x); });
}

}  // namespace

void bind_tensors(const Scopes& in) {
  bind_metadata(in.methods);
  bind_values(in);
  bind_own_parts(in);
}

}  // namespace stridemesh::python
