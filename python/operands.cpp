#include "operands.h"

#include <algorithm>
#include <variant>

#include <stridemesh/dist/ops/copy.h>

#include "arrays.h"
#include "families.h"
#include "gil.h"
#include "op_scope.h"
#include "torch_autograd.h"

namespace stridemesh::python {
namespace {

constexpr std::string_view kTensorOrArray = "a tensor, an array, a list or a number";

void hold(Tensor& x, DenseTensor value) {
  x.owner = nb::cast(std::move(value));
  x.dense = nb::inst_ptr<DenseTensor>(x.owner);
}

/// False if `object` is no tensor of ours.
bool read_own(Tensor& x, const Site& site, nb::handle object) {
  x.dist = instance_of<DistTensor>(object);
  if (x.dist == nullptr) x.dense = instance_of<DenseTensor>(object);
  if (x.dist == nullptr && x.dense == nullptr) return false;
  x.owner = nb::borrow(object);
  x.dist != nullptr ? declare_use(site.op, *x.dist) : declare_use(site.op, *x.dense);
  return true;
}

void read_foreign(Tensor& x, const Site& site, nb::handle object, std::string_view wanted,
                  bool may_copy = true) {
  if (const nb::handle modes = torch_modes(); modes && is_grad_enabled()) {
    modes.attr("check_operand")(to_python(std::string(site.op)), object);
  }
  std::optional<DenseTensor> value = as_dense(site, object, may_copy);
  if (!value && instance_of<SparseRows>(object) != nullptr) {
    fail<TypeError>(site.op, site.name, " is a SelectedRows, such as a sparse gradient; call its ",
                    "to_dense(), or add it to a tensor with += or sparse_add_()");
  }
  if (!value) refuse(site, wanted, object);
  hold(x, std::move(*value));
  x.is_foreign = true;
}

/// As in Python, a bound beyond 64 bits is as good as the largest.
std::optional<std::int64_t> slice_bound(const Site& site, PyObject* bound) {
  if (bound == Py_None) return std::nullopt;
  if (PyIndex_Check(bound) == 0) refuse({site.op, "a slice"}, "made of integers or None", bound);
  const Py_ssize_t value = PyNumber_AsSsize_t(bound, nullptr);
  if (value == -1 && PyErr_Occurred() != nullptr) throw nb::python_error();
  return std::max(value, -PY_SSIZE_T_MAX);
}

void add_entry(Key& key, const Site& site, nb::handle entry) {
  PyObject* raw = entry.ptr();
  if (PySlice_Check(raw)) {
    const auto [start, stop, step] = slice_parts(entry);
    key.entries.emplace_back(Slice(slice_bound(site, start), slice_bound(site, stop),
                                   slice_bound(site, step).value_or(1)));
  } else if (raw == Py_None) {
    key.entries.emplace_back(NewAxis());
  } else if (raw == Py_Ellipsis) {
    key.entries.emplace_back(Ellipsis());
  } else if (!PyBool_Check(raw) && is_integer_like(entry)) {
    const Py_ssize_t value = PyNumber_AsSsize_t(raw, PyExc_IndexError);
    if (value == -1 && PyErr_Occurred() != nullptr) throw nb::python_error();
    key.entries.emplace_back(std::int64_t{value});
  } else if (is_operand(entry) && !PyFloat_Check(raw)) {
    key.arrays.emplace_back(key.entries.size(), read(As<Ids>(), {site.op, "an index"}, entry));
    key.entries.emplace_back();
  } else {
    refuse({site.op, "an index"}, "an integer, a slice, None, ..., or an array", entry);
  }
}

}  // namespace

DenseTensor assign(const DenseTensor& target, const Operand& value) {
  return value.number ? fill_(target, *value.number) : copy_(target, *value.dense);
}

DistTensor assign(const DistTensor& target, const Operand& value) {
  if (value.number) return fill_(target, *value.number);
  return value.dist != nullptr ? copy_(target, *value.dist) : copy_(target, *value.dense);
}

const std::vector<Index>& Key::basic(std::string_view op) const {
  if (!is_basic()) fail<TypeError>(op, "the index must hold only integers, slices, None and ...");
  return entries;
}

template <class T>
std::vector<AdvancedIndex<T>> Key::advanced() const {
  const auto widen = [](const auto& entry) { return AdvancedIndex<T>(entry); };
  std::vector<AdvancedIndex<T>> result;
  result.reserve(entries.size());
  auto array = arrays.begin();
  for (const Index& entry : entries) {
    if (array != arrays.end() && array->first == result.size()) {
      result.push_back((array++)->second.visit<T>(widen));
    } else {
      result.push_back(std::visit(widen, entry));
    }
  }
  return result;
}
template std::vector<AdvancedIndex<DenseTensor>> Key::advanced<DenseTensor>() const;
template std::vector<AdvancedIndex<DistTensor>> Key::advanced<DistTensor>() const;

bool is_operand(nb::handle object) {
  return is_tensor(object) || is_literal(object) || nb::hasattr(object, "__dlpack__");
}

Tensor read(As<Tensor>, const Site& site, nb::handle object) {
  Tensor x;
  if (!read_own(x, site, object)) read_foreign(x, site, object, kTensorOrArray);
  return x;
}

Target read(As<Target>, const Site& site, nb::handle object) {
  constexpr std::string_view kWanted = "a tensor or an array to write to";
  Target x;
  if (read_own(x, site, object)) return x;
  if (is_literal(object)) refuse(site, kWanted, object);
  read_foreign(x, site, object, kWanted, false);
  return x;
}

Operand read(As<Operand>, const Site& site, nb::handle object) {
  Operand x;
  if (read_own(x, site, object)) return x;
  x.number = as_scalar(site, object);
  if (!x.number) read_foreign(x, site, object, kTensorOrArray);
  return x;
}

Ids read(As<Ids>, const Site& site, nb::handle object) {
  Ids x{read(As<Tensor>(), site, object)};
  // An empty list says nothing of its dtype.
  if (x.is_foreign && x.dense->numel() == 0 && is_literal(object)) {
    hold(x, empty(x.dense->shape(), DType::int64));
  }
  return x;
}

Key read(As<Key>, const Site& site, nb::handle object) {
  Key key;
  if (!PyTuple_Check(object.ptr())) {
    add_entry(key, site, object);
    return key;
  }
  key.entries.reserve(nb::len(object));
  for (const nb::handle entry : nb::borrow<nb::tuple>(object)) add_entry(key, site, entry);
  return key;
}

Indices read(As<Indices>, const Site& site, nb::handle object) {
  if (PyList_Check(object.ptr())) {
    const nb::tuple entries(object);
    for (const nb::handle entry : entries) {
      if (!as_scalar(site, entry)) return {read(As<Key>(), site, entries)};
    }
  }
  return {read(As<Key>(), site, object)};
}

DenseTensor read(As<DenseTensor>, const Site& site, nb::handle object) {
  const Tensor x = read(As<Tensor>(), site, object);
  if (x.dist != nullptr) refuse(site, "a DenseTensor or an array", object);
  return *x.dense;
}

DistTensor& read(As<DistTensor>, const Site& site, nb::handle object) {
  auto* x = instance_of<DistTensor>(object);
  if (x == nullptr) refuse(site, "a DistTensor", object);
  declare_use(site.op, *x);
  return *x;
}

void OperandFitter::note(const Tensor& x) {
  if (dist_ == nullptr) dist_ = x.dist;
  is_recorded_ |= x.dist != nullptr ? detail::is_recorded(*x.dist)
                                    : x.dense != nullptr && detail::is_recorded(*x.dense);
  if (x.dense != nullptr && device_.is_cpu()) device_ = x.dense->device();
}

void OperandFitter::note(const Target& x) {
  note(static_cast<const Tensor&>(x));
  target_ = x.owner;
}

void OperandFitter::note(const Key& key) {
  for (const auto& array : key.arrays) note(array.second);
}

void OperandFitter::keep(Tensor& x) const {
  if (is_recorded_ && x.is_foreign) hold(x, clone(*x.dense));
}

// Beside a DistTensor an array stays on the host, where the ranks can compare it.
void OperandFitter::follow(Tensor& x) const {
  keep(x);
  if (dist_ != nullptr || device_.is_cpu()) return;
  if (x.is_foreign && x.dense->device().is_cpu()) hold(x, to(*x.dense, device_));
}

const DenseTensor& OperandFitter::fit(As<DenseTensor>, Tensor& x) const {
  follow(x);
  return *x.dense;
}

const DistTensor& OperandFitter::fit(As<DistTensor>, Tensor& x) const {
  if (x.dist != nullptr) return *x.dist;
  keep(x);
  x.owner = nb::cast([&] {
    const WithoutGil released;
    const DistTensor unsharded = detail::replicated(*x.dense, dist_->mesh());
    const bool follows = x.is_foreign && unsharded.device().is_cpu();
    return (follows ? to(unsharded, dist_->device().type) : unsharded).as_read_only();
  }());
  x.dense = nullptr;
  x.dist = nb::inst_ptr<DistTensor>(x.owner);
  return *x.dist;
}

const DistTensor& OperandFitter::sharded_target(const Tensor& x) const {
  if (x.dist == nullptr) {
    fail<TypeError>(op_,
                    "the target is dense, but an operand is a DistTensor; gather() that first");
  }
  return *x.dist;
}

}  // namespace stridemesh::python
