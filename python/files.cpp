#include <set>

#include <stridemesh/io/format/contents.h>
#include <stridemesh/io/npy.h>
#include <stridemesh/io/safetensors.h>

#include "docstrings.h"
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
  check_destination("load", mesh, !placements.is_none(), device);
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
  check_destination("load_npy", mesh, placements.has_value(), device);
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
  nb::class_<SkippedKeys> type(module, "SkippedKeys",
                               docstring(R"(
The names that `load_into()` or `copy_state_dict_()` has left out. As in PyTorch, it unpacks to
`(missing_keys, unexpected_keys)`.
missing_keys: The names of the targets that the source lacks.
unexpected_keys: The names of the source's tensors that have no target.
>>> sm.save('w.safetensors', {'a': sm.ones(2)})
>>> missing, unexpected = sm.load_into('w.safetensors', {'b': sm.zeros(2)}, strict=False)
>>> missing, unexpected
(['b'], ['a']))")
                                   .c_str());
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
  own.property<SkippedKeys>("missing_keys", "The names of the targets that the source lacks.",
                            [](const SkippedKeys& keys) { return keys.missing_keys(); });
  own.property<SkippedKeys>("unexpected_keys",
                            "The names of the source's tensors that have no target.",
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
      R"(
Reads an .npy file into a new tensor.
path: The file, which NumPy may have written in any order and endianness.
mesh: The ranks that will hold the tensor. Without one it is a `DenseTensor`.
placements: One placement for each mesh axis, by default replicated.
device: The device of a `DenseTensor`, by default the CPU.
progress: A function that is called with the bytes that are done, and their total.
Returns: A tensor with the shape and dtype of the file.
Communicates: With a mesh, all ranks of the context call it. Each reads its own shard, so no
  data travels.
OSError: The file is missing, damaged or of a dtype that stridemesh lacks.
>>> sm.save_npy('x.npy', sm.arange(4, mesh, 'S0'))
>>> sm.load_npy('x.npy', mesh, 'S0').local().tolist()
[0, 1])",
      load_array);
  files.def<Path, Target, nb::handle>(
      "load_npy_into(path, target, progress: _Progress=None)",
      R"(
Reads an .npy file into a tensor that exists already.
path: The file.
target: A tensor or view of the file's shape. The values are cast if its dtype differs.
progress: A function that is called with the bytes that are done, and their total.
Aliases: It writes the target in place.
Communicates: For a `DistTensor`, all ranks of the context call it. Each reads its own
  shard.
OSError: The file is missing or damaged. If a read fails midway, the target is partly
  filled.
ValueError: The shapes differ.
>>> np.save('x.npy', [1, 2])
>>> x = sm.zeros(4)
>>> sm.load_npy_into('x.npy', x[::2])
>>> x.tolist()
[1.0, 0.0, 2.0, 0.0])",
      [](const Path& path, const auto& target, nb::handle progress) {
        FileCall("load_npy_into", progress).run([&](const Progress& listener) {
          load_npy_into(path, target, listener);
        });
      });
  files.def<Path, Tensor, nb::handle>(
      "save_npy(path, x, progress: _Progress=None)",
      R"(
Saves the values of a tensor as an .npy file. The file is replaced atomically.
path: The file. For a `DistTensor` it is on a file system that all ranks share.
x: Any view in any layout. The format has no bfloat16 or float8.
progress: A function that is called with the bytes that are done, and their total.
Communicates: For a `DistTensor`, all ranks of the context call it, and each writes a part
  of the file.
OSError: The file cannot be written. All ranks raise it, and an earlier file stays as it
  was.
>>> sm.save_npy('x.npy', sm.arange(4, mesh, 'S0')[::-1])
>>> np.load('x.npy')
array([3, 2, 1, 0]))",
      [](const Path& path, const auto& x, nb::handle progress) {
        FileCall("save_npy", progress).run([&](const Progress& listener) {
          save_npy(path, x, listener);
        });
      });

  files.def_with_gil<Path, MaybeMesh, nb::handle, std::optional<std::vector<std::string>>,
                     MaybeDevice, nb::handle, bool>(
      "load(path, mesh=None, placements: _PlacementRule=None, names=None, device=None, "
      "progress: _Progress=None, verify=True) -> dict[str, _Tensor]",
      R"(
Reads named tensors into new ones, in any layout. No code in a file is ever run.
path: A safetensors, .npz or `torch.save` file, a Hugging Face folder, or a folder of
  `torch.distributed.checkpoint`.
mesh: The ranks that will hold the tensors. Without one they are DenseTensors.
placements: A dict of placements by name, or a function `(name, shape)` that returns them. A
  tensor that gets none is replicated.
names: The tensors to read, by default all.
device: The device of DenseTensors, by default the CPU.
progress: A function that is called with the bytes that are done, and their total.
verify: Whether to check the checksums that `save()` has stored.
Returns: A dict of tensors by name.
Communicates: With a mesh, all ranks of the context call it. Each reads its own shards, so
  no data travels.
OSError: The checkpoint is missing or damaged. All ranks raise it.
>>> sm.save('w.safetensors', {'w': sm.arange(4, mesh, 'R')})
>>> sm.load('w.safetensors', mesh, {'w': 'S0'})['w'].local().tolist()
[0, 1])",
      load_tensors);
  files.def_with_gil<Path, nb::handle, nb::handle, bool, bool, bool>(
      "load_into(path, targets: _State, progress: _Progress=None, strict=True, verify=True, "
      "skip_per_rank=False)",
      R"(
Reads named tensors into ones that exist already, whatever layout they were saved from.
path: A file or folder, as for `load()`.
targets: A dict of tensors or views in the saved shapes. The values are cast if a dtype
  differs. Mark with `PerRank` those that were saved so.
progress: A function that is called with the bytes that are done, and their total.
strict: Whether a target that the checkpoint lacks is an error. Otherwise it stays as it is.
verify: Whether to check the checksums that `save()` has stored.
skip_per_rank: Whether `PerRank` targets stay as they are if another number of ranks saved
  them, which is otherwise an error.
Returns: A `SkippedKeys` with the targets that were not filled, and the saved tensors that
  have no target.
Aliases: It writes the targets in place.
Communicates: With DistTensors, all ranks of the context call it. Each reads its own shards.
OSError: The checkpoint is missing or damaged. After a wrong checksum, the targets are
  wrongly filled.
ValueError: A target is not in the checkpoint, or has another shape.
>>> sm.save('w.safetensors', {'w': sm.arange(4, mesh, 'R')})
>>> w = sm.zeros(4, mesh, 'S0')
>>> skipped = sm.load_into('w.safetensors', {'w': w})
>>> w.local().tolist()
[0.0, 1.0])",
      load_into_tensors);
  using MaybeInt = std::optional<Int>;
  files.def_with_gil<Path, nb::handle, std::optional<Metadata>, std::optional<ByteCount>,
                     nb::handle, std::optional<DType>, MaybeInt>(
      "save(path, tensors: _State, metadata=None, max_file_bytes=None, progress: _Progress=None, "
      "dtype=None, keep_last=None)",
      R"(
Saves named tensors as safetensors, atomically and with checksums. The files hold the values and
nothing about ranks, so any job or library can read them.
path: A file. It is a folder if it is one already, ends in a slash or comes with
  `max_file_bytes`. All ranks must share its file system.
tensors: A dict of tensors in any layouts. Plain tensors beside DistTensors must be equal on
  all ranks, or be marked with `PerRank`.
metadata: A dict of strings to store in the header.
max_file_bytes: The size at which a folder's files are divided, by default 5 GB.
progress: A function that is called with the bytes that are done, and their total.
dtype: The dtype in which floats of 16 bits or more are stored, by default their own.
keep_last: How many checkpoints of a series, such as step-100 and step-200, to keep. Older
  ones are removed.
Communicates: With DistTensors, all ranks of the context call it. Each writes a part, and
  nothing is gathered.
OSError: A file cannot be written. All ranks raise it, and an earlier checkpoint stays as it
  was.
ValueError: A plain tensor differs between ranks.
>>> sm.save('w.safetensors', {'w': sm.arange(4, mesh, 'S0')})
>>> sm.load('w.safetensors')['w'].tolist()
[0, 1, 2, 3])",
      save_tensors);
  files.def_with_gil<Path, nb::handle, std::optional<Metadata>, std::optional<ByteCount>,
                     std::optional<DType>, MaybeInt>(
      "save_async(path, tensors: _State, metadata=None, max_file_bytes=None, dtype=None, "
      "keep_last=None)",
      R"(
Starts `save()` in the background. It returns once it has copied the shards to host memory, and
the tensors may then change. A tied weight is stored once.

If the save fails, all ranks raise in `wait()`, or else in the context's next save or load,
which waits for it.
path: A file or folder, as for `save()`.
tensors: A dict of tensors as for `save()`, with at least one `DistTensor`.
metadata: A dict of strings to store in the header.
max_file_bytes: The size at which a folder's files are divided, by default 5 GB.
dtype: The dtype in which floats of 16 bits or more are stored, by default their own.
keep_last: How many checkpoints of a series to keep. Older ones are removed.
Returns: A `SaveHandle` to wait for.
Communicates: All ranks of the context call it. The background threads send no messages.
TypeError: None of the tensors is a `DistTensor`.
>>> w = sm.ones(2, mesh, 'S0')
>>> handle = sm.save_async('w.safetensors', {'w': w})
>>> w += 1
>>> handle.wait()
>>> sm.load('w.safetensors')['w'].tolist()
[1.0, 1.0])",
      save_in_background);
  files.def_with_gil<Path>("inspect(path) -> dict[str, Any]",
                           R"(
Describes a file or folder of tensors from its headers, without reading the data.
path: A file or folder, as for `load()`, or an .npy file.
Returns: A dict. 'tensors' gives each name's 'dtype', 'shape', 'file' and any 'aliases', and
  'metadata' is that of safetensors. Where there are any, 'values' has the JSON of a state's
  other entries, and 'unreadable' the tensors of unknown dtypes.
Communicates: Nothing.
OSError: The checkpoint is missing or damaged.
>>> sm.save('w.safetensors', {'w': sm.ones((2, 3))})
>>> sm.inspect('w.safetensors')['tensors']['w']['shape']
(2, 3))",
                           [](const Path& path) {
                             return describe_contents([&] {
                               const WithoutGil released;
                               return inspect(path);
                             }());
                           });
}

}  // namespace stridemesh::python
