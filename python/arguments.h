#pragma once

// From Python objects to the values that ops take. For each type, accepted() gives its annotation,
// and read() converts an object or throws an error that names the op, the parameter and the type.

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include <nanobind/nanobind.h>

#include <stridemesh/dense/dense_tensor.h>
#include <stridemesh/dist/layout/placement.h>

#include "stable_abi.h"

namespace stridemesh::python {

namespace nb = nanobind;
using detail::concat;
using detail::fail;

template <class T>
struct As {};

/// The parameter that an object was passed for.
struct Site {
  std::string_view op;
  std::string_view name;
};

/// The module, or null unless the program has imported it.
nb::handle loaded_torch();

std::string type_name_of(nb::handle object);
std::string repr_of(nb::handle object);
[[noreturn]] void refuse(const Site& site, std::string_view wanted, nb::handle object);

/// The items of a list or tuple, or of any other iterable but a string or a tensor.
nb::tuple items_of(const Site& site, nb::handle object);

/// An int, or an object that stands for one, such as NumPy's integers. Not an array.
bool is_integer_like(nb::handle object);

/// A number of Python's or NumPy's.
std::optional<Scalar> as_scalar(const Site& site, nb::handle object);

/// A device, or a type of device: "cuda:1" or "cuda".
struct DeviceName {
  DeviceType type;
  std::optional<int> index;
  int current_index = 0;

  Device device() const { return {type, index.value_or(current_index)}; }
};
std::optional<DeviceName> as_device(nb::handle object);

/// Seconds, a timedelta, or a text such as "30s".
using Duration = std::chrono::duration<double>;

/// An integer, or a text such as "64M".
struct ByteCount {
  std::int64_t bytes;
};
inline std::optional<std::int64_t> bytes_of(std::optional<ByteCount> count) {
  return count ? std::optional(count->bytes) : std::nullopt;
}

/// The place of a string among `choices`, whatever its case.
int read_choice(const Site& site, nb::handle object, const std::vector<std::string_view>& choices);

bool read(As<bool>, const Site& site, nb::handle object);
int read(As<int>, const Site& site, nb::handle object);
std::int64_t read(As<std::int64_t>, const Site& site, nb::handle object);
std::uint64_t read(As<std::uint64_t>, const Site& site, nb::handle object);
double read(As<double>, const Site& site, nb::handle object);
std::string read(As<std::string>, const Site& site, nb::handle object);
std::filesystem::path read(As<std::filesystem::path>, const Site& site, nb::handle object);
Scalar read(As<Scalar>, const Site& site, nb::handle object);
Dims read(As<Dims>, const Site& site, nb::handle object);
DType read(As<DType>, const Site& site, nb::handle object);
Device read(As<Device>, const Site& site, nb::handle object);
Duration read(As<Duration>, const Site& site, nb::handle object);
ByteCount read(As<ByteCount>, const Site& site, nb::handle object);
MemoryLayout read(As<MemoryLayout>, const Site& site, nb::handle object);
Placement read(As<Placement>, const Site& site, nb::handle object);
Placements read(As<Placements>, const Site& site, nb::handle object);
inline nb::handle read(As<nb::handle>, const Site&, nb::handle object) { return object; }

inline std::string accepted(As<bool>) { return "bool"; }
inline std::string accepted(As<int>) { return "SupportsIndex"; }
inline std::string accepted(As<std::int64_t>) { return "SupportsIndex"; }
inline std::string accepted(As<std::uint64_t>) { return "SupportsIndex"; }
inline std::string accepted(As<double>) { return "float"; }
inline std::string accepted(As<std::string>) { return "str"; }
inline std::string accepted(As<std::filesystem::path>) { return "str | PathLike[str]"; }
inline std::string accepted(As<Scalar>) { return "_Number"; }
inline std::string accepted(As<Dims>) { return "_Dims"; }
inline std::string accepted(As<DType>) { return "_DType"; }
inline std::string accepted(As<Device>) { return "_Device"; }
inline std::string accepted(As<Duration>) { return "_Duration"; }
inline std::string accepted(As<ByteCount>) { return "SupportsIndex | str"; }
inline std::string accepted(As<MemoryLayout>) { return "Literal['nchw', 'nhwc']"; }
inline std::string accepted(As<Placements>) { return "_Placements"; }
inline std::string accepted(As<nb::handle>) { return "object"; }

std::string class_name(nb::handle type);

/// nb::type<T>(), without the search that every operand would pay for.
template <class T>
PyTypeObject* bound_type() {
  static PyTypeObject* type = nullptr;  // The GIL guards it.
  if (type == nullptr) type = reinterpret_cast<PyTypeObject*>(nb::type<T>().ptr());
  return type;
}

/// An instance of a bound class, or null.
template <class T>
T* instance_of(nb::handle object) {
  const bool is_one = PyObject_TypeCheck(object.ptr(), bound_type<T>()) && nb::inst_ready(object);
  return is_one ? nb::inst_ptr<T>(object) : nullptr;
}

template <class T>
T& read(As<T>, const Site& site, nb::handle object) {
  T* instance = instance_of<T>(object);
  if (instance == nullptr) refuse(site, concat("a ", class_name(nb::type<T>())), object);
  return *instance;
}
template <class T>
std::string accepted(As<T>) {
  return class_name(nb::type<T>());
}

template <class T>
std::optional<T> read(As<std::optional<T>>, const Site& site, nb::handle object) {
  if (object.is_none()) return std::nullopt;
  return read(As<T>(), site, object);
}
template <class T>
std::string accepted(As<std::optional<T>>) {
  return concat(accepted(As<T>()), " | None");
}

template <class T>
std::vector<T> read(As<std::vector<T>>, const Site& site, nb::handle object) {
  const nb::tuple items = items_of(site, object);
  const std::string name = concat("each item of ", site.name);
  std::vector<T> values;
  values.reserve(items.size());
  for (const nb::handle item : items) values.push_back(read(As<T>(), {site.op, name}, item));
  return values;
}
template <class T>
std::string accepted(As<std::vector<T>>) {
  return concat("Iterable[", accepted(As<T>()), "]");
}

template <class T>
std::map<std::string, T> read(As<std::map<std::string, T>>, const Site& site, nb::handle object) {
  if (!nb::hasattr(object, "items")) refuse(site, "a dict", object);
  std::map<std::string, T> values;
  for (const nb::handle item : object.attr("items")()) {
    const std::string key =
        read(As<std::string>(), {site.op, concat("each key of ", site.name)}, nb::object(item[0]));
    const std::string name = concat(site.name, "['", key, "']");
    values.emplace(key, read(As<T>(), {site.op, name}, nb::object(item[1])));
  }
  return values;
}
template <class T>
std::string accepted(As<std::map<std::string, T>>) {
  return concat("Mapping[str, ", accepted(As<T>()), "]");
}

/// read(), for code that converts an argument itself.
template <class T>
T convert(std::string_view op, std::string_view name, nb::handle object) {
  return read(As<T>(), Site{op, name}, object);
}

}  // namespace stridemesh::python
