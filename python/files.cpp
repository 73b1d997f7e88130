#include <exception>
#include <functional>

#include <stridemesh/io/npy.h>
#include <stridemesh/io/safetensors.h>

#include "families.h"

namespace stridemesh::python {
namespace {

using Path = std::filesystem::path;

/// Runs a file op that may call back into Python. The library turns what a callback raises into an
/// error on every rank; the rank that raised it gets the original.
class FileCall {
 public:
  /// Handles are borrowed from the call's arguments.
  FileCall(std::string_view op, nb::handle progress) : progress_(progress) {
    if (progress.is_none()) return;
    const WithGil held;
    if (PyCallable_Check(progress.ptr()) == 0) refuse({op, "progress"}, "a function", progress);
  }

  void call_back(const std::function<void()>& callback) {
    const WithGil held;
    try {
      callback();
    } catch (const nb::python_error&) {
      raised_ = std::current_exception();
      throw;
    }
  }

  template <class Op>
  auto run(const Op& op) {
    Progress listener;
    if (!progress_.is_none()) {
      listener = [this](Int done, Int total) { call_back([&] { progress_(done, total); }); };
    }
    try {
      return op(listener);
    } catch (const Error&) {
      if (raised_) std::rethrow_exception(raised_);
      throw;
    }
  }

 private:
  nb::handle progress_;
  std::exception_ptr raised_;
};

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
                        std::optional<Device> device, nb::handle progress) {
  check_destination("load", mesh.has_value(), !placements.is_none(), device.has_value());
  FileCall call("load", progress);
  const PlacementRule rule = rule_from(placements, call);
  const auto read_to = [&](const auto&... where) {
    const WithoutGil released;
    return call.run([&](const Progress& listener) {
      return load(path, where..., {names, listener});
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

void save_tensors(const Path& path, nb::handle named, const std::optional<Metadata>& metadata,
                  std::optional<Int> max_file_bytes, nb::handle progress) {
  auto tensors = convert<std::map<std::string, Tensor>>("save", "tensors", named);
  OperandFitter fitter("save");
  fitter.consider(tensors);
  FileCall call("save", progress);
  const auto write_with = [&](const auto& write) {
    const WithoutGil released;
    call.run([&](const Progress& listener) {
      write({metadata.value_or(Metadata()), max_file_bytes, listener});
    });
  };
  if (!fitter.is_sharded()) {
    const DenseTensorMap dense = fitter.fit(As<DenseTensor>(), tensors);
    return write_with([&](const SaveOptions& options) { save(path, dense, options); });
  }
  DenseTensorMap plain;
  for (const auto& [name, x] : tensors) {
    if (x.dist == nullptr) plain.emplace(name, *x.dense);
  }
  const DistTensorMap all = fitter.fit(As<DistTensor>(), tensors);
  write_with(
      [&](const SaveOptions& options) { detail::save_with_plain(path, all, plain, options); });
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
                               convert<Names>("SkippedKeys", "unexpected_keys", unexpected)};
      },
      nb::sig("def __init__(self, missing_keys: Iterable[str], unexpected_keys: Iterable[str]) "
              "-> None"),
      nb::arg("missing_keys"), nb::arg("unexpected_keys"));
  const auto both = [](const SkippedKeys& keys) {
    return to_python(std::pair(keys.missing_keys, keys.unexpected_keys));
  };
  const Scope own{type};
  own.property<SkippedKeys>("missing_keys", "The targets that the source lacks.",
                            [](const SkippedKeys& keys) { return keys.missing_keys; });
  own.property<SkippedKeys>("unexpected_keys", "The tensors of the source that have no target.",
                            [](const SkippedKeys& keys) { return keys.unexpected_keys; });
  own.def_with_gil<SkippedKeys>("__iter__(self) -> Iterator[list[str]]", "",
                                [both](const SkippedKeys& keys) { return nb::iter(both(keys)); });
  own.def_with_gil<SkippedKeys>("__repr__(self) -> str", "", [both](const SkippedKeys& keys) {
    return nb::str("SkippedKeys(missing_keys={!r}, unexpected_keys={!r})")
        .attr("format")(*both(keys));
  });
}

nb::dict describe_file(const Path& path) {
  FileInfo info;
  {
    const WithoutGil released;
    info = inspect(path);
  }
  const nb::dict tensors;
  for (const TensorInfo& tensor : info.tensors) {
    const nb::dict entry;
    entry["dtype"] = tensor.dtype;
    entry["shape"] = to_python(tensor.shape);
    entry["file"] = to_python(info.files[tensor.file].string());
    tensors[to_python(tensor.name)] = entry;
  }
  nb::dict result;
  result["tensors"] = tensors;
  result["metadata"] = to_python(info.metadata);
  return result;
}

}  // namespace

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
                     MaybeDevice, nb::handle>(
      "load(path, mesh=None, placements: _PlacementRule=None, names=None, device=None, "
      "progress: _Progress=None) -> dict[str, _Tensor]",
      "Reads a safetensors file or a Hugging Face folder: all its tensors, or `names`. With a "
      "mesh,\n"
      "all ranks of the context call it. `placements` is a function (name, shape) -> list or a "
      "dict\n"
      "by name; a tensor that gets none is replicated.",
      load_tensors);
  files.def<Path, std::map<std::string, Target>, nb::handle, bool>(
      "load_into(path, targets, progress: _Progress=None, strict=True)",
      "Fills each tensor or view from the one of its name and shape, with a cast if need be.\n"
      "Unless `strict`, a target that the file lacks is left as it is. Returns what it skipped.",
      [](const Path& path, const auto& targets, nb::handle progress, bool strict) {
        return FileCall("load_into", progress).run([&](const Progress& listener) {
          return load_into(path, targets, LoadIntoOptions{strict, listener});
        });
      });
  files.def_with_gil<Path, nb::handle, std::optional<Metadata>, std::optional<Int>, nb::handle>(
      "save(path, tensors: Mapping[str, DistTensor | _Array], metadata=None, max_file_bytes=None, "
      "progress: _Progress=None)",
      "Saves a dict as safetensors, atomically. The result is a folder if `path` is one, ends in\n"
      "a slash or comes with `max_file_bytes`. For DistTensors, all ranks of the context call it,\n"
      "and the plain tensors beside them must be equal on all.",
      save_tensors);
  files.def_with_gil<Path>("inspect(path) -> dict[str, Any]",
                           "Reads only the headers of a file or folder. 'tensors' gives each "
                           "name's 'dtype', 'shape' and\n"
                           "'file'; 'metadata' is that of safetensors.",
                           describe_file);
}

}  // namespace stridemesh::python
