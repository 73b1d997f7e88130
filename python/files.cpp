#include <set>

#include <stridemesh/io/format/contents.h>
#include <stridemesh/io/npy.h>
#include <stridemesh/io/safetensors.h>

#include "families.h"
#include "file_call.h"

namespace stridemesh::python {
namespace {

PlacementRule rule_from(nb::handle placements, FileCall& call) {
  if (placements.is_none()) return {};
  if (PyCallable_Check(placements.ptr()) == 0) {
    return convert<PlacementRule::Table>("load", "placements", placements);
  }
  return [placements, &call](const std::string& name, const Dims& shape) {
    std::optional<Placements> chosen;
    call.call_back([&] {
      chosen = convert<std::optional<Placements>>("load", "what `placements` returns",
                                                  placements(to_python(name), to_python(shape)));
    });
    return chosen.value_or(Placements());
  };
}

nb::object load_tensors(const Path& path, const MaybeMesh& mesh, nb::handle placements,
                        const std::optional<std::vector<std::string>>& names,
                        std::optional<Device> device, nb::handle progress, bool verify) {
  check_destination("load", mesh.has_value(), !placements.is_none(), device.has_value());
  FileCall call("load", progress);
  const PlacementRule rule = rule_from(placements, call);
  const auto read_to = [&](const auto&... where) {
    const WithoutGil released;
    return call.run([&](const Progress& listener) {
      return load(path, where..., {names, listener, verify});
    });
  };
  return mesh ? to_python(read_to(*mesh, rule)) : to_python(read_to(device.value_or(Device())));
}

AnyTensor load_array(const Path& path, const MaybeMesh& mesh,
                     const std::optional<Placements>& placements, std::optional<Device> device,
                     nb::handle progress) {
  check_destination("load_npy", mesh.has_value(), placements.has_value(), device.has_value());
  return FileCall("load_npy", progress).run([&](const Progress& listener) -> AnyTensor {
    if (!mesh) return AnyTensor(load_npy(path, device.value_or(Device()), listener));
    return AnyTensor(load_npy(path, *mesh, or_replicated(placements, *mesh), listener));
  });
}

/// A dict of DistTensors and plain tensors, of which some may be PerRank.
template <class Entry>
class FlatState {
 public:
  FlatState(std::string_view op, std::string_view argument, nb::handle named) : op_(op) {
    const nb::object marker = nb::module_::import_("stridemesh._per_rank").attr("PerRank");
    nb::object unwrapped = nb::borrow(named);
    if (nb::hasattr(named, "items")) {
      unwrapped = nb::dict();
      for (const nb::handle item : named.attr("items")()) {
        const bool is_marked = nb::isinstance(item[1], marker);
        if (is_marked) per_rank_.insert(convert<std::string>(op, "each name", item[0]));
        unwrapped[item[0]] = is_marked ? nb::object(item[1].attr("value")) : nb::object(item[1]);
      }
    }
    entries_ = convert<std::map<std::string, Entry>>(op, argument, unwrapped);
  }

  /// That of the first DistTensor, or null if all are dense.
  const Context* context() const {
    for (const auto& entry : entries_) {
      if (entry.second.dist != nullptr) return &entry.second.dist->context();
    }
    if (per_rank_.empty()) return nullptr;
    fail<ValueError>(op_, "PerRank needs a DistTensor beside it, which says who the ranks are");
  }

  DenseTensorMap dense() const {
    DenseTensorMap tensors;
    for (const auto& [name, x] : entries_) tensors.emplace_hint(tensors.end(), name, *x.dense);
    return tensors;
  }

  StateDict state() const {
    StateDict state;
    for (const auto& [name, x] : entries_) {
      if (x.dist != nullptr && per_rank_.contains(name)) {
        fail<TypeError>(op_, "'", name, "' is a DistTensor, so it cannot be PerRank");
      } else if (x.dist != nullptr) {
        state.add(name, *x.dist);
      } else if (per_rank_.contains(name)) {
        state.add(name, PerRank{*x.dense});
      } else if (x.dense->has_storage()) {  // gather() gives none outside its mesh.
        state.add(name, *x.dense);
      }
    }
    return state;
  }

 private:
  std::string_view op_;
  std::map<std::string, Entry> entries_;
  std::set<std::string> per_rank_;
};

void save_tensors(const Path& path, nb::handle named, const std::optional<Metadata>& metadata,
                  std::optional<ByteCount> max_file_bytes, nb::handle progress,
                  std::optional<DType> dtype, std::optional<Int> keep_last) {
  const FlatState<Tensor> tensors("save", "tensors", named);
  FileCall call("save", progress);
  const WithoutGil released;
  call.run([&](const Progress& listener) {
    const SaveOptions options{metadata.value_or(Metadata()), bytes_of(max_file_bytes), listener,
                              dtype, as_count(keep_last)};
    const Context* const context = tensors.context();
    if (context == nullptr) return save(path, tensors.dense(), options);
    detail::save_each_name("save", *context, path, detail::Format::named, tensors.state(), options);
  });
}

SaveHandle save_in_background(const Path& path, nb::handle named,
                              const std::optional<Metadata>& metadata,
                              std::optional<ByteCount> max_file_bytes, std::optional<DType> dtype,
                              std::optional<Int> keep_last) {
  const FlatState<Tensor> tensors("save_async", "tensors", named);
  const Context* const context = tensors.context();
  if (context == nullptr) fail<TypeError>("save_async", "it needs at least one DistTensor");
  return awaited_at_exit([&] {
    const WithoutGil released;
    return save_async(*context, path, tensors.state(),
                      {metadata.value_or(Metadata()), bytes_of(max_file_bytes), nullptr, dtype,
                       as_count(keep_last)});
  }());
}

SkippedKeys load_into_tensors(const Path& path, nb::handle named, nb::handle progress, bool strict,
                              bool verify, bool skip_per_rank) {
  const FlatState<Target> targets("load_into", "targets", named);
  FileCall call("load_into", progress);
  const WithoutGil released;
  return call.run([&](const Progress& listener) {
    const LoadIntoOptions options{strict, listener, verify, skip_per_rank};
    const Context* const context = targets.context();
    if (context == nullptr) return load_into(path, targets.dense(), options);
    StateDict state = targets.state();
    return load_into(*context, path, state, options);
  });
}

void bind_skipped_keys(nb::module_& module) {
  nb::class_<SkippedKeys> type(
      module, "SkippedKeys",
      "What load_into() or copy_state_dict_() left out. As in PyTorch, it unpacks to\n"
      "(missing_keys, unexpected_keys).");
  type.def(
      "__init__",
      [](SkippedKeys* self, nb::handle missing, nb::handle unexpected) {
        using Names = std::vector<std::string>;
        new (self) SkippedKeys{convert<Names>("SkippedKeys", "missing_keys", missing),
                               [names = convert<Names>("SkippedKeys", "unexpected_keys",
                                                       unexpected)] { return names; }};
      },
      nb::sig("def __init__(self, missing_keys: Iterable[str], unexpected_keys: Iterable[str]) "
              "-> None"),
      nb::arg("missing_keys"), nb::arg("unexpected_keys"));
  const auto both = [](const SkippedKeys& keys) {
    return to_python(std::pair(keys.missing_keys(), keys.unexpected_keys()));
  };
  const Scope own{type};
  own.property<SkippedKeys>("missing_keys", "The targets that the source lacks.",
                            [](const SkippedKeys& keys) { return keys.missing_keys(); });
  own.property<SkippedKeys>("unexpected_keys", "The tensors of the source that have no target.",
                            [](const SkippedKeys& keys) { return keys.unexpected_keys(); });
  own.def_with_gil<SkippedKeys>("__iter__(self) -> Iterator[list[str]]", "",
                                [both](const SkippedKeys& keys) { return nb::iter(both(keys)); });
  own.def_with_gil<SkippedKeys>("__repr__(self) -> str", "", [both](const SkippedKeys& keys) {
    return nb::str("SkippedKeys(missing_keys={!r}, unexpected_keys={!r})")
        .attr("format")(*both(keys));
  });
}

}  // namespace

nb::dict describe_contents(const FileInfo& info) {
  std::vector<nb::object> files;
  files.reserve(info.files.size());
  for (const Path& file : info.files) files.push_back(to_python(file.string()));
  const nb::dict tensors;
  for (const TensorInfo& tensor : info.tensors) {
    const nb::dict entry;
    entry["dtype"] = tensor.dtype;
    entry["shape"] = to_python(tensor.shape);
    entry["file"] = files[tensor.file];
    if (!tensor.aliases.empty()) entry["aliases"] = to_python(tensor.aliases);
    tensors[to_python(tensor.name)] = entry;
  }
  const nb::dict values;
  for (const auto& [name, value] : info.values) values[to_python(name)] = to_python(value.json());
  nb::dict result;
  result["tensors"] = tensors;
  result["metadata"] = to_python(info.metadata);
  if (!info.values.empty()) result["values"] = values;
  if (!info.unreadable.empty()) result["unreadable"] = to_python(info.unreadable);
  return result;
}

void bind_files(const Scopes& in) {
  using MaybeDevice = std::optional<Device>;
  const Scope& files = in.functions;
  bind_skipped_keys(in.module);
  files.def<Path, MaybeMesh, std::optional<Placements>, MaybeDevice, nb::handle>(
      "load_npy(path, mesh=None, placements=None, device=None, progress: _Progress=None) -> "
      "_Tensor",
      "Reads an .npy file. With a mesh, all ranks of the context call it and each reads its own\n"
      "shard. progress(done, total) hears of the bytes.",
      load_array);
  files.def<Path, Target, nb::handle>(
      "load_npy_into(path, target, progress: _Progress=None)",
      "Fills a tensor or view of the file's shape, with a cast if the dtypes differ.",
      [](const Path& path, const auto& target, nb::handle progress) {
        FileCall("load_npy_into", progress).run([&](const Progress& listener) {
          load_npy_into(path, target, listener);
        });
      });
  files.def<Path, Tensor, nb::handle>(
      "save_npy(path, x, progress: _Progress=None)",
      "Saves the values, atomically. For a DistTensor, all ranks of the context call it.",
      [](const Path& path, const auto& x, nb::handle progress) {
        FileCall("save_npy", progress).run([&](const Progress& listener) {
          save_npy(path, x, listener);
        });
      });

  files.def_with_gil<Path, MaybeMesh, nb::handle, std::optional<std::vector<std::string>>,
                     MaybeDevice, nb::handle, bool>(
      "load(path, mesh=None, placements: _PlacementRule=None, names=None, device=None, "
      "progress: _Progress=None, verify=True) -> dict[str, _Tensor]",
      "Reads a file or folder of named tensors: all of them, or `names`. With a mesh, all ranks\n"
      "of the context call it. `placements` is a function (name, shape) -> list or a dict by\n"
      "name; a tensor that gets none is replicated. With `verify`, checksums are checked.",
      load_tensors);
  files.def_with_gil<Path, nb::handle, nb::handle, bool, bool, bool>(
      "load_into(path, targets: _State, progress: _Progress=None, strict=True, verify=True, "
      "skip_per_rank=False)",
      "Fills each tensor or view from the one of its name and shape, with a cast if need be.\n"
      "Unless `strict`, a target that the file lacks is left as it is. Returns what it skipped.\n"
      "With `skip_per_rank`, so are PerRank targets that another number of ranks saved.",
      load_into_tensors);
  using MaybeInt = std::optional<Int>;
  files.def_with_gil<Path, nb::handle, std::optional<Metadata>, std::optional<ByteCount>,
                     nb::handle, std::optional<DType>, MaybeInt>(
      "save(path, tensors: _State, metadata=None, max_file_bytes=None, progress: _Progress=None, "
      "dtype=None, keep_last=None)",
      "Saves a dict as safetensors, atomically. The result is a folder if `path` is one, ends in\n"
      "a slash or comes with `max_file_bytes`. For DistTensors, all ranks of the context call it,\n"
      "and the plain tensors beside them must be equal on all, or PerRank. Floats are stored as\n"
      "`dtype`. `keep_last` removes all but so many of step-100, step-200 and so on.",
      save_tensors);
  files.def_with_gil<Path, nb::handle, std::optional<Metadata>, std::optional<ByteCount>,
                     std::optional<DType>, MaybeInt>(
      "save_async(path, tensors: _State, metadata=None, max_file_bytes=None, dtype=None, "
      "keep_last=None)",
      "save() that returns once it has copied the shards, which may then change. A tied weight is\n"
      "stored once. If the save fails, all ranks raise at wait(), or at their next save or load.",
      save_in_background);
  files.def_with_gil<Path>(
      "inspect(path) -> dict[str, Any]",
      "Reads only the headers of a file or folder. 'tensors' gives each name's 'dtype', 'shape',\n"
      "'file' and any 'aliases'; 'metadata' is that of safetensors. Where there are any, 'values'\n"
      "has the JSON of a state's other entries, and 'unreadable' the tensors of unknown dtypes.",
      [](const Path& path) {
        return describe_contents([&] {
          const WithoutGil released;
          return inspect(path);
        }());
      });
}

}  // namespace stridemesh::python
