#include "arguments.h"

#include <complex>

#include <stridemesh/dense/parse.h>
#include <stridemesh/dist/tensor/dist_tensor.h>

#include "arrays.h"
#include "dlpack.h"

namespace stridemesh::python {
namespace {

nb::object checked(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

std::string text_of(nb::handle string) {
  Py_ssize_t size = 0;
  const char* text = PyUnicode_AsUTF8AndSize(string.ptr(), &size);
  if (text == nullptr) throw nb::python_error();
  return {text, static_cast<std::size_t>(size)};
}

nb::object to_int(const Site& site, nb::handle object) {
  // In PyTorch, the False of `x.var(False)` is no dim.
  if (PyBool_Check(object.ptr())) refuse(site, "an integer", object);
  PyObject* value = PyNumber_Index(object.ptr());
  if (value == nullptr) {
    PyErr_Clear();
    refuse(site, "an integer", object);
  }
  return nb::steal(value);
}

[[noreturn]] void refuse_range(const Site& site, nb::handle object) {
  fail<ValueError>(site.op, site.name, " is out of range: ", repr_of(object));
}

bool is_from_torch(nb::handle object, const char* type) {
  const nb::handle torch = loaded_torch();
  return torch && nb::isinstance(object, torch.attr(type));
}

bool is_device_like(nb::handle object) {
  return nb::isinstance<nb::str>(object) || is_from_torch(object, "device");
}

/// Without importing DTensor, which takes seconds.
bool is_torch_placement(nb::handle object) {
  return nb::hasattr(object, "is_shard") && nb::hasattr(object, "is_replicate");
}

/// What "cuda" means to PyTorch, if the program uses its GPUs.
int current_gpu() {
  const nb::handle torch = loaded_torch();
  if (!torch) return 0;
  const nb::object cuda = torch.attr("cuda");
  return nb::bool_(cuda.attr("is_initialized")()) ? nb::cast<int>(cuda.attr("current_device")())
                                                  : 0;
}

}  // namespace

nb::handle loaded_torch() {
  const nb::handle torch = PyDict_GetItemString(PyImport_GetModuleDict(), "torch");
  return torch && nb::hasattr(torch, "Tensor") ? torch : nb::handle();
}

std::string type_name_of(nb::handle object) { return nb::type_name(object.type()).c_str(); }
std::string repr_of(nb::handle object) { return text_of(nb::repr(object)); }
std::string class_name(nb::handle type) { return text_of(nb::getattr(type, "__name__")); }

void refuse(const Site& site, std::string_view wanted, nb::handle object) {
  fail<TypeError>(site.op, site.name, " must be ", wanted, ", not ", type_name_of(object));
}

nb::tuple items_of(const Site& site, nb::handle object) {
  if (!has_iter(object) || nb::isinstance<nb::str>(object) || nb::isinstance<DistTensor>(object)) {
    refuse(site, "a list or tuple", object);
  }
  return nb::steal<nb::tuple>(checked(PySequence_Tuple(object.ptr())).release());
}

bool is_integer_like(nb::handle object) {
  if (PyLong_Check(object.ptr())) return true;
  if (PyIndex_Check(object.ptr()) == 0) return false;
  return is_numpy_scalar(object) || !(speaks_dlpack(object) || nb::isinstance<DistTensor>(object));
}

std::optional<Scalar> as_scalar(const Site& site, nb::handle object) {
  PyObject* raw = object.ptr();
  if (PyFloat_Check(raw)) return float_value(object);
  if (PyBool_Check(raw)) return raw == Py_True;
  if (PyLong_Check(raw)) {
    int overflow = 0;
    const std::int64_t value = PyLong_AsLongLongAndOverflow(raw, &overflow);
    return overflow == 0 ? Scalar(value) : Scalar(read(As<std::uint64_t>(), site, object));
  }
  if (PyComplex_Check(raw)) {
    return std::complex(PyComplex_RealAsDouble(raw), PyComplex_ImagAsDouble(raw));
  }
  if (!is_numpy_scalar(object)) return std::nullopt;
  // A long double's item() is itself.
  const nb::object item = object.attr("item")();
  return is_numpy_scalar(item) ? std::nullopt : as_scalar(site, item);
}

std::optional<DeviceName> as_device(nb::handle object) {
  if (!is_device_like(object)) return std::nullopt;
  const std::optional<detail::TypedDevice> device = detail::match_device(text_of(nb::str(object)));
  if (!device) return std::nullopt;
  const bool is_current = device->type == DeviceType::cuda && !device->index;
  return DeviceName{device->type, device->index, is_current ? current_gpu() : 0};
}

int read_choice(const Site& site, nb::handle object, const std::vector<std::string_view>& choices) {
  const std::string text = read(As<std::string>(), site, object);
  const std::string plain = detail::folded(text);
  int place = 0;
  for (const std::string_view choice : choices) {
    if (choice == text || choice == plain) return place;
    ++place;
  }
  fail<ValueError>(site.op, site.name, " must be '", detail::join(choices, "' or '"), "', not '",
                   text, "'");
}

bool read(As<bool>, const Site& site, nb::handle object) {
  const std::optional<Scalar> value = as_scalar(site, object);
  if (!value || value->dtype() != DType::bool_) refuse(site, "True or False", object);
  return value->to<bool>();
}

int read(As<int>, const Site& site, nb::handle object) {
  const std::int64_t value = read(As<std::int64_t>(), site, object);
  if (value != static_cast<int>(value)) refuse_range(site, object);
  return static_cast<int>(value);
}

std::int64_t read(As<std::int64_t>, const Site& site, nb::handle object) {
  int overflow = 0;
  const std::int64_t value = PyLong_AsLongLongAndOverflow(to_int(site, object).ptr(), &overflow);
  if (overflow != 0) refuse_range(site, object);
  return value;
}

std::uint64_t read(As<std::uint64_t>, const Site& site, nb::handle object) {
  const std::uint64_t value = PyLong_AsUnsignedLongLong(to_int(site, object).ptr());
  if (PyErr_Occurred() != nullptr) {
    PyErr_Clear();
    refuse_range(site, object);
  }
  return value;
}

double read(As<double>, const Site& site, nb::handle object) {
  const std::optional<Scalar> value = as_scalar(site, object);
  if (!value || is_complex(value->dtype())) refuse(site, "a real number", object);
  return value->to<double>();
}

std::string read(As<std::string>, const Site& site, nb::handle object) {
  if (!nb::isinstance<nb::str>(object)) refuse(site, "a string", object);
  return text_of(object);
}

std::filesystem::path read(As<std::filesystem::path>, const Site& site, nb::handle object) {
  if (!nb::isinstance<nb::str>(object) && !nb::isinstance<nb::bytes>(object) &&
      !nb::hasattr(object, "__fspath__")) {
    refuse(site, "a path", object);
  }
  PyObject* bytes = nullptr;
  if (PyUnicode_FSConverter(object.ptr(), &bytes) == 0) throw nb::python_error();
  return nb::steal<nb::bytes>(bytes).c_str();
}

Scalar read(As<Scalar>, const Site& site, nb::handle object) {
  const std::optional<Scalar> value = as_scalar(site, object);
  if (!value) refuse(site, "a number", object);
  return *value;
}

Dims read(As<Dims>, const Site& site, nb::handle object) {
  const bool is_tuple = PyTuple_Check(object.ptr());
  if (!is_tuple && !has_iter(object)) return {read(As<std::int64_t>(), site, object)};
  if (nb::isinstance<nb::str>(object)) return parse_dims(text_of(object), {site.op, site.name});
  const nb::tuple items = is_tuple ? nb::borrow<nb::tuple>(object) : items_of(site, object);
  detail::check_ndim(site.op, items.size());
  Dims dims;
  for (const nb::handle item : items) {
    if (PyIndex_Check(item.ptr()) == 0) refuse(site, "made of integers", item);
    dims.push_back(read(As<std::int64_t>(), site, item));
  }
  return dims;
}

DType read(As<DType>, const Site& site, nb::handle object) {
  DType dtype = DType::float32;
  if (nb::try_cast(object, dtype, false)) return dtype;
  std::string name;
  if (nb::isinstance<nb::str>(object)) {
    name = text_of(object);
  } else if (is_from_torch(object, "dtype")) {
    name = repr_of(object).substr(std::string_view("torch.").size());
  } else if (object.is_type() || nb::isinstance(object, numpy_attr("dtype"))) {
    name = text_of(nb::getattr(numpy_attr("dtype")(object), "name"));
  } else {
    refuse(site, "a dtype", object);
  }
  return parse_dtype(name, {site.op});
}

Device read(As<Device>, const Site& site, nb::handle object) {
  if (const std::optional<DeviceName> name = as_device(object)) return name->device();
  if (!is_device_like(object)) refuse(site, "a string", object);
  return parse_device(text_of(nb::str(object)), {site.op, site.name});  // It throws.
}

Duration read(As<Duration>, const Site& site, nb::handle object) {
  if (nb::isinstance<nb::str>(object)) return parse_duration(text_of(object), {site.op, site.name});
  if (nb::hasattr(object, "total_seconds")) {
    return Duration(read(As<double>(), site, object.attr("total_seconds")()));
  }
  if (!as_scalar(site, object)) refuse(site, "seconds, a timedelta or a string like '30s'", object);
  return Duration(read(As<double>(), site, object));
}

ByteCount read(As<ByteCount>, const Site& site, nb::handle object) {
  // The text of a float such as 5e9 is read exactly, and that of 1.5 is refused.
  if (nb::isinstance<nb::str>(object) || PyFloat_Check(object.ptr())) {
    return {parse_bytes(text_of(nb::str(object)), {site.op, site.name})};
  }
  return {read(As<std::int64_t>(), site, object)};
}

MemoryLayout read(As<MemoryLayout>, const Site& site, nb::handle object) {
  return static_cast<MemoryLayout>(read_choice(site, object, {"nchw", "nhwc"}));
}

Placement read(As<Placement>, const Site& site, nb::handle object) {
  if (const auto* shard = instance_of<Shard>(object)) return *shard;
  if (const auto* partial = instance_of<Partial>(object)) return *partial;
  if (nb::isinstance<Replicate>(object)) return Replicate();
  if (!nb::isinstance<nb::str>(object) && !is_torch_placement(object)) {
    refuse(site, "a list of Shard, Replicate or Partial", object);
  }
  const std::string text = nb::isinstance<nb::str>(object) ? text_of(object) : repr_of(object);
  const Placements placements = parse_placements(text);
  if (placements.size() > 1) {
    detail::refuse_text({site.op}, text, "one placement", "give each mesh axis an item of its own");
  }
  return placements.front();
}

Placements read(As<Placements>, const Site& site, nb::handle object) {
  if (nb::isinstance<nb::str>(object)) return parse_placements(text_of(object));
  if (!has_iter(object)) return {read(As<Placement>(), site, object)};
  Placements placements;
  for (const nb::handle item : items_of(site, object)) {
    placements.push_back(read(As<Placement>(), site, item));
  }
  return placements;
}

}  // namespace stridemesh::python
