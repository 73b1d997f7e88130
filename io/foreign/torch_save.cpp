#include <algorithm>
#include <array>
#include <set>

#include <stridemesh/dense/text.h>
#include <stridemesh/io/foreign/pickled_value.h>
#include <stridemesh/io/foreign/strided_view.h>
#include <stridemesh/io/foreign/torch_save.h>
#include <stridemesh/io/format/stored_shape.h>

namespace stridemesh::detail {
namespace {

constexpr std::string_view kOldTorchMagic =
    "\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8P\x19.";

constexpr auto kStorageClasses = std::to_array<std::pair<std::string_view, DType>>({
    {"BoolStorage", DType::bool_},
    {"ByteStorage", DType::uint8},
    {"CharStorage", DType::int8},
    {"ShortStorage", DType::int16},
    {"IntStorage", DType::int32},
    {"LongStorage", DType::int64},
    {"HalfStorage", DType::float16},
    {"BFloat16Storage", DType::bfloat16},
    {"FloatStorage", DType::float32},
    {"DoubleStorage", DType::float64},
    {"ComplexFloatStorage", DType::complex64},
    {"ComplexDoubleStorage", DType::complex128},
});

const DTypeInfo* dtype_of_storage(const Pickled& type) {
  if (type.name_in("torch.storage") == "UntypedStorage") return &info_of(DType::uint8);
  for (const auto& [name, dtype] : kStorageClasses) {
    if (type.name_in("torch") == name) return &info_of(dtype);
  }
  return nullptr;
}

/// Finds the bytes of a storage by its key.
using StorageFinder = std::function<ZipEntry(std::string_view key)>;

class StateFlattener {
 public:
  StateFlattener(Pickle& pickle, StorageFinder find_storage, bool is_big_endian)
      : pickle_(pickle), find_storage_(std::move(find_storage)), is_big_endian_(is_big_endian) {}

  Listing run() && {
    const Pickled& root = pickle_.root();
    if (is_pickled_tensor(root)) {
      add("tensor", root, 0);
    } else if (root.is_sequence() || has_names_as_keys(root)) {
      add_items("", root, 0);
    } else {
      pickle_.file().fail("it holds no dict or list of tensors",
                          root.kind == Kind::object ? ", but a " + root.type_name() : "",
                          "; no code in a file is ever run, so save a state_dict()");
    }
    return std::move(listing_);
  }

 private:
  using Kind = Pickled::Kind;

  bool has_names_as_keys(const Pickled& value) {
    if (!value.is_mapping()) return false;
    pickle_.spend(value.items.size());
    for (std::size_t k = 0; k < value.items.size(); k += 2) {
      const Kind kind = value.items[k]->kind;
      if (kind != Kind::string && kind != Kind::integer) return false;
    }
    return true;
  }

  /// As in DCP, a list is taken apart only if there is a tensor or a dict in it.
  bool has_parts(const Pickled& value, int depth) {
    if (!value.is_sequence()) return has_names_as_keys(value);
    pickle_.check_depth(depth);
    pickle_.spend(value.items.size());
    return std::ranges::any_of(value.items, [&](const Pickled* item) {
      return is_pickled_tensor(*item) || has_parts(*item, depth + 1);
    });
  }

  void add_items(const std::string& prefix, const Pickled& value, int depth) {
    for (std::size_t k = 0; k < value.items.size(); ++k) {
      std::string key = std::to_string(k);
      if (value.is_mapping()) {
        const Pickled& own = *value.items[k++];
        key = own.kind == Kind::integer ? std::to_string(own.number)
                                        : std::string(pickle_.string(own, "a name"));
      }
      add(prefix + key, *value.items[k], depth + 1);
    }
  }

  void add(const std::string& name, const Pickled& value, int depth) {
    constexpr std::size_t kWorkOfEntry = 32;
    pickle_.check_depth(depth);
    pickle_.spend(kWorkOfEntry + name.size());
    if (has_parts(value, depth)) return add_items(name + ".", value, depth);
    if (!names_.insert(name).second) pickle_.file().fail(in_quotes(name), " appears twice");
    if (is_pickled_tensor(value)) return add_wrapped(name, *value.items[0], *value.items[1], depth);
    listing_.info.values.emplace(name, to_state_value(pickle_, value));
  }

  /// Looks through Parameters, and through subclasses that hold their own elements.
  void add_wrapped(const std::string& name, const Pickled& maker, const Pickled& arguments,
                   int depth) {
    pickle_.check_depth(depth);
    const std::string what = "tensor " + in_quotes(name);
    const auto argument = [&](std::size_t k) -> const Pickled& {
      return pickle_.item(arguments, k, what);
    };
    const std::string_view function = maker.name_in("torch._utils");
    if (maker.name_in("torch._tensor").starts_with("_rebuild_from_type")) {
      add_wrapped(name, argument(0), argument(2), depth + 1);
    } else if (function.starts_with("_rebuild_parameter") && is_pickled_tensor(argument(0))) {
      add_wrapped(name, *argument(0).items[0], *argument(0).items[1], depth + 1);
    } else if (function == "_rebuild_tensor" || function == "_rebuild_tensor_v2") {
      add_view(name, what, arguments, nullptr);
    } else if (function == "_rebuild_tensor_v3") {
      add_view(name, what, arguments, &argument(6));
    } else {
      listing_.info.unreadable[name] = "is no plain, dense tensor: it needs " + maker.type_name();
    }
  }

  void add_view(const std::string& name, const std::string& what, const Pickled& arguments,
                const Pickled* own_dtype) {
    const Pickled& storage = pickle_.item(arguments, 0, what);
    if (storage.kind != Kind::persistent) pickle_.refuse(what);
    const Pickled& id = *storage.items[0];
    const Pickled& type = own_dtype != nullptr ? *own_dtype : pickle_.item(id, 1, what);
    const DTypeInfo* const dtype = own_dtype != nullptr ? type.dtype() : dtype_of_storage(type);
    const std::size_t flags = own_dtype != nullptr ? 7 : 6;
    if (dtype == nullptr) {
      listing_.info.unreadable[name] = "has the unsupported dtype " + type.type_name();
      return;
    }
    if (flags < arguments.items.size() && !arguments.items[flags]->items.empty()) {
      listing_.info.unreadable[name] = "is a lazily conjugated or negated view";
      return;
    }
    TensorInfo tensor{name, dtype->dtype, pickle_.dims(pickle_.item(arguments, 2, what), what)};
    const Dims strides = pickle_.dims(pickle_.item(arguments, 3, what), what);
    const std::int64_t first = pickle_.count(pickle_.item(arguments, 1, what), what);
    if (strides.ndim() != tensor.shape.ndim() || shape_overflows(tensor)) pickle_.refuse(what);
    tensor.big_endian = is_big_endian_;
    if (tensor.nbytes() == 0) return listing_.add(std::move(tensor), nullptr);

    const ZipEntry entry = find_storage_(pickle_.string(pickle_.item(id, 2, what), what));
    std::int64_t room = entry.bytes / dtype->bytes() - 1 - first;
    for (int d = 0; d < strides.ndim() && room >= 0; ++d) {
      std::int64_t reach = 0;
      room = __builtin_mul_overflow(tensor.shape[d] - 1, strides[d], &reach) ? -1 : room - reach;
    }
    if (room < 0) pickle_.file().fail(what, " reaches past the end of its storage");
    tensor.offset = entry.offset + first * dtype->bytes();

    const auto [view, is_new] = views_.emplace(
        concat(tensor.offset, tensor.dtype, tensor.shape, strides), listing_.info.tensors.size());
    if (!is_new) return listing_.info.tensors[view->second].aliases.push_back(name);
    listing_.add(std::move(tensor), [entry, strides](const std::shared_ptr<const File>& file,
                                                     const TensorInfo& own, const Bounds&) {
      StoredBox box = strided_box(own, strides, file);
      box.entry = entry;
      return box;
    });
  }

  Pickle& pickle_;
  StorageFinder find_storage_;
  bool is_big_endian_;
  Listing listing_;
  std::set<std::string> names_;
  std::map<std::string, std::size_t> views_;  // The tensor that each distinct view has become.
};

/// All entries lie in one folder, which is named after the file that was first written.
std::string in_torch_folder(const ZipArchive& archive, std::string_view name) {
  if (archive.directory().empty()) return std::string(name);
  const std::string& first = archive.directory().begin()->first;
  return concat(first.substr(0, first.find('/') + 1), name);
}

ZipEntry torch_entry(const ZipArchive& archive, std::string_view name) {
  const ZipEntry entry = archive.entry(in_torch_folder(archive, name));
  if (entry.is_deflated) {
    archive.file().fail("the entry ", in_quotes(name),
                        " is compressed, which torch.save never does");
  }
  return entry;
}

std::string torch_entry_text(const ZipArchive& archive, std::string_view name) {
  const ZipEntry entry = torch_entry(archive, name);
  std::string text = read_pickle_text(archive.file(), entry.offset, entry.bytes);
  check_crc(archive.file(), entry, name);
  return text;
}

/// The size of an element of each storage that the pickle mentions, by key.
std::map<std::string_view, std::int64_t> old_element_sizes(Pickle& pickle) {
  std::map<std::string_view, std::int64_t> sizes;
  for (const Pickled& value : pickle.values()) {
    if (value.kind != Pickled::Kind::persistent) continue;
    const Pickled& id = *value.items[0];
    if (pickle.item(id, 0, "a storage").text != "storage") continue;
    const DTypeInfo* const dtype = dtype_of_storage(pickle.item(id, 1, "a storage"));
    const bool is_view = pickle.item(id, 5, "a storage").kind != Pickled::Kind::none;
    if (dtype == nullptr || is_view) pickle.file().fail("it has a storage of an unsupported kind");
    sizes.emplace(pickle.string(*id.items[2], "a storage"), dtype->bytes());
  }
  return sizes;
}

}  // namespace

bool is_torch_archive(const ZipArchive& archive) {
  return archive.directory().contains(in_torch_folder(archive, "data.pkl"));
}

bool has_old_torch_magic(const File& file) {
  const std::int64_t bytes = std::ssize(kOldTorchMagic);
  return file.size() >= bytes && file.read_text(0, bytes) == kOldTorchMagic;
}

Listing read_torch_archive(const ZipArchive& archive) {
  const std::string text = torch_entry_text(archive, "data.pkl");
  Pickle pickle(archive.file(), text);
  const bool is_big_endian = archive.directory().contains(in_torch_folder(archive, "byteorder")) &&
                             torch_entry_text(archive, "byteorder") == "big";
  const std::size_t folder_bytes = in_torch_folder(archive, "").size();
  const auto find_storage = [&](std::string_view key) {
    pickle.spend(folder_bytes);
    return torch_entry(archive, concat("data/", key));
  };
  return StateFlattener(pickle, find_storage, is_big_endian).run();
}

// Five pickles come first: the magic number, a version, facts of the machine, the object, and the
// keys of the storages. Each storage follows as its length and its elements, little-endian.
Listing read_old_torch_file(const File& file) {
  constexpr std::int64_t kLongestStart = 16 << 20;
  const std::string text = file.read_text(0, std::min(file.size(), kLongestStart));
  std::string_view rest = text;
  for (int k = 0; k < 3; ++k) rest.remove_prefix(Pickle(file, rest).size());
  Pickle pickle(file, rest);
  Pickle keys(file, rest.substr(pickle.size()));
  if (!keys.root().is_sequence()) keys.refuse("its storages");

  const std::map<std::string_view, std::int64_t> sizes = old_element_sizes(pickle);
  std::map<std::string_view, ZipEntry> storages;
  auto offset = static_cast<std::int64_t>(text.size() - rest.size() + pickle.size() + keys.size());
  for (const Pickled* key : keys.root().items) {
    const auto size = sizes.find(keys.string(*key, "a storage"));
    if (size == sizes.end()) keys.refuse("a storage");
    std::int64_t count = 0;
    file.read(offset, std::as_writable_bytes(std::span(&count, 1)));
    offset += sizeof count;
    if (count < 0 || count > (file.size() - offset) / size->second) {
      file.fail("the file is cut off in the storage at byte ", offset);
    }
    storages[size->first] = {offset, count * size->second, count * size->second};
    offset += count * size->second;
  }
  const auto find_storage = [&](std::string_view key) {
    if (!storages.contains(key)) file.fail("it lacks the storage ", in_quotes(key));
    return storages.at(key);
  };
  return StateFlattener(pickle, find_storage, false).run();
}

StateValue read_torch_value(const ZipArchive& archive) {
  const std::string text = torch_entry_text(archive, "data.pkl");
  Pickle pickle(archive.file(), text);
  return to_state_value(pickle, pickle.root());
}

}  // namespace stridemesh::detail
