// See Note [Reusing a plan] in torch_survey.h.

#include "torch_survey.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "arguments.h"
#include "tensor_describer.h"
#include "torch_calls.h"
#include "torch_cuda.h"

namespace stridemesh::python {
namespace {

/// What a plan depends on. It refers to no tensor.
struct Structure {
  std::vector<std::int64_t> numbers;
  nb::list specs;  ///< Of the DTensors.
  std::vector<Extent> extents;

  /// For each tensor, the first of those that it overlaps and its distance from that one, and its
  /// alignment.
  std::vector<std::array<std::int64_t, 3>> overlaps() const {
    std::vector<std::pair<std::intptr_t, std::int64_t>> order;
    order.reserve(extents.size());
    for (const Extent& extent : extents) {
      order.emplace_back(reinterpret_cast<std::intptr_t>(extent.begin), order.size());
    }
    std::ranges::sort(order);
    std::vector<std::array<std::int64_t, 3>> result(extents.size());
    std::pair<std::intptr_t, std::int64_t> first;
    std::intptr_t end = 0;
    for (const auto& [begin, index] : order) {
      if (begin >= end) first = {begin, index};
      end = std::max(end, begin + extents[index].bytes);
      result[index] = {first.second, begin - first.first, begin % 16};
    }
    return result;
  }
};

struct Survey {
  static constexpr std::size_t kAhead = 4;

  /// Without `checks_storages`, a tensor may reach beyond a storage that has shrunk in place.
  Survey(const nb::list& all, nb::handle dtensor_type, bool checks_storages = true)
      : tensors(all), sharded_type(nb::borrow(dtensor_type)) {
    const TorchCalls& torch = TorchCalls::get();
    TensorDescriber describer;
    const std::size_t count = all.size();
    locals.reserve(count);
    structure.extents.reserve(count);
    structure.numbers.reserve(8 * count);
    auto* const sharded = reinterpret_cast<PyTypeObject*>(dtensor_type.ptr());
    for (std::size_t i = 0; i < count; ++i) {
      if (i + kAhead < count) TorchCalls::prefetch(NB_LIST_GET_ITEM(all.ptr(), i + kAhead));
      const nb::handle tensor = NB_LIST_GET_ITEM(all.ptr(), i);
      const bool is_sharded = PyObject_TypeCheck(tensor.ptr(), sharded);
      if (is_sharded) structure.specs.append(torch.spec(tensor));
      locals.push_back(is_sharded ? torch.shard(tensor) : nb::borrow(tensor));
      structure.numbers.push_back(is_sharded ? 2 : describer.is_tensor(tensor) ? 1 : 0);
    }
    for (std::size_t i = 0; i < count; ++i) {
      if (i + kAhead < count) TorchCalls::prefetch(locals[i + kAhead]);
      const DLTensor* described = locals[i] ? describer.describe(locals[i]) : nullptr;
      const std::optional<Extent> extent =
          described != nullptr ? extent_of(locals[i], *described, checks_storages) : std::nullopt;
      structure.extents.push_back(extent.value_or(Extent()));
      is_described.push_back(extent.has_value());
      extent ? add_numbers(*described) : structure.numbers.push_back(-1);
    }
  }

  bool is_plain() const { return std::ranges::count(is_described, false) == 0; }

  bool has_same_memory(const Survey& other) const {
    const Structure& a = structure;
    const Structure& b = other.structure;
    return is_plain() && a.numbers == b.numbers && a.extents == b.extents && a.specs.equal(b.specs);
  }

  nb::list tensors;
  nb::object sharded_type;
  std::vector<nb::object> locals;
  std::vector<bool> is_described;
  Structure structure;

 private:
  /// Nothing if a plan cannot use the memory as it is.
  static std::optional<Extent> extent_of(nb::handle tensor, const DLTensor& described,
                                         bool checks_storage) {
    const TorchCalls& torch = TorchCalls::get();
    const DLDevice device = described.device;
    // PyTorch must be told of each tensor that is used on a stream of the program's.
    if (device.device_type == kDLCUDA && !chosen_stream(device.device_id).is_none()) return {};
    if (torch.is_neg(tensor) || (described.dtype.code == kDLComplex && torch.is_conj(tensor))) {
      return {};
    }
    const Extent extent(described);
    if (extent.bytes == 0 || !checks_storage) return extent;
    const nb::object storage = torch.storage(tensor);
    std::byte* const base = storage ? torch.data(storage) : nullptr;
    if (base == nullptr) return {};
    if (extent.begin - base + extent.bytes > torch.bytes(storage)) return {};
    return extent;
  }

  void add_numbers(const DLTensor& described) {
    std::int64_t packed = described.device.device_id;
    for (const int part : {int{described.device.device_type}, int{described.dtype.code},
                           int{described.dtype.bits}, int{described.dtype.lanes}, described.ndim}) {
      packed = packed * 256 + part;
    }
    structure.numbers.push_back(packed);
    for (int d = 0; d < described.ndim; ++d) {
      structure.numbers.push_back(described.shape[d]);
      structure.numbers.push_back(described.strides[d]);
    }
  }
};

/// The memory of a plan, by the indices of a Survey's tensors.
class SurveyBinding {
 public:
  explicit SurveyBinding(const Survey& survey)
      : structure_(survey.structure), overlaps_(structure_.overlaps()) {}

  /// `shard` without its owner, for the plan to use in place of that tensor.
  DenseTensor add(const Survey& survey, std::size_t index, const DenseTensor& shard) {
    const Storage& owned = shard.storage();
    const Storage storage = Storage::borrow(owned.data(), owned.nbytes(), owned.device());
    const Extent extent(owned.data(), owned.nbytes());
    // A stand-in lasts for one call.
    is_lasting_ =
        is_lasting_ && survey.is_described.at(index) && extent == structure_.extents[index];
    storages_.emplace_back(index, storage);
    return {storage, shard.dtype(), shard.shape(), shard.strides(), shard.offset()};
  }

  bool fits(const Survey& survey) const {
    const Structure& other = survey.structure;
    return is_lasting_ && structure_.numbers == other.numbers &&
           structure_.specs.equal(other.specs) &&
           (structure_.extents == other.extents || overlaps_ == other.overlaps());
  }

  /// For a survey that fits.
  void bind(const Survey& survey) {
    structure_.specs = survey.structure.specs;  // The next call may have the same objects.
    if (structure_.extents == survey.structure.extents) return;
    structure_.extents = survey.structure.extents;
    for (const auto& [index, storage] : storages_) {
      storage.block()->data = structure_.extents[index].begin;
    }
  }

  void set_written(const std::vector<int>& indices) { written_ = indices; }

  /// A DTensor counts its writes apart from its shard.
  void count_writes(const Survey& survey) const {
    nb::list counted;
    for (const int index : written_) {
      const nb::object tensor = survey.tensors[index];
      counted.append(tensor);
      if (!survey.locals[index].is(tensor)) counted.append(survey.locals[index]);
    }
    TorchCalls::increment_versions(counted);
  }

 private:
  Structure structure_;
  std::vector<std::array<std::int64_t, 3>> overlaps_;
  std::vector<std::pair<std::size_t, Storage>> storages_;
  std::vector<int> written_;
  bool is_lasting_ = true;
};

/// Whether `tables[i][keys[i]] is values[i]` for each i. The lists are equally long.
bool holds_all(const nb::list& tables, const nb::list& keys, const nb::list& values) {
  const auto at = [](const nb::list& list, std::size_t i) {
    return NB_LIST_GET_ITEM(list.ptr(), i);
  };
  const std::size_t count = std::min({tables.size(), keys.size(), values.size()});
  for (std::size_t i = 0; i < count; ++i) {
    // Each lookup would wait for the dict and then for its entries.
    if (const std::size_t later = i + 4 * Survey::kAhead; later < count) {
      __builtin_prefetch(at(tables, later));
      __builtin_prefetch(at(keys, later));
      prefetch_dict_entries(at(tables, i + 2 * Survey::kAhead));
    }
    PyObject* const table = at(tables, i);
    if (PyDict_CheckExact(table) && PyDict_GetItem(table, at(keys, i)) == at(values, i)) continue;
    const nb::object found = nb::steal(PyObject_GetItem(table, at(keys, i)));
    if (!found) throw nb::python_error();
    if (found.ptr() != at(values, i)) return false;
  }
  return true;
}

}  // namespace

void bind_torch_survey(nb::module_& bridge) {
  bridge.def("holds_all", &holds_all);
  nb::class_<Survey>(bridge, "Survey")
      .def(nb::init<const nb::list&, nb::handle>())
      .def("is_plain", &Survey::is_plain)
      .def("has_same_memory", &Survey::has_same_memory)
      // WatchedMemory checks the storages before each run.
      .def("is_current", [](const Survey& survey) {
        return survey.has_same_memory(Survey(survey.tensors, survey.sharded_type, false));
      });
  nb::class_<SurveyBinding>(bridge, "Binding")
      .def(nb::init<const Survey&>())
      .def("add", &SurveyBinding::add)
      .def("fits", &SurveyBinding::fits)
      .def("bind", &SurveyBinding::bind)
      .def("set_written",
           [](SurveyBinding& binding, nb::handle indices) {
             binding.set_written(convert<std::vector<int>>("set_written", "indices", indices));
           })
      .def("count_writes", &SurveyBinding::count_writes);
}

}  // namespace stridemesh::python
