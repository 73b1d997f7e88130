#include <algorithm>
#include <random>
#include <set>

#include <stridemesh/dense/fork.h>
#include <stridemesh/dense/text.h>
#include <stridemesh/io/foreign/dcp.h>
#include <stridemesh/io/foreign/pickle.h>
#include <stridemesh/io/foreign/torch_save.h>
#include <stridemesh/io/format/checksum.h>
#include <stridemesh/io/format/folder_index.h>
#include <stridemesh/io/format/stored_shape.h>

namespace stridemesh::detail {
namespace {

constexpr std::string_view kDcpModule = "torch.distributed.checkpoint.metadata";

/// Whether the chunks cover each element once, in linear time. Each index gets a random weight, and
/// each element the product of those of its indices. A box then weighs the product of differences
/// of prefix sums, and only an exact cover weighs what the tensor does, but for a chance of 2^-57.
bool covers_exactly(const std::vector<Chunk>& chunks, const Dims& shape) {
  constexpr std::uint64_t kPrime = (std::uint64_t{1} << 61) - 1;
  const std::uint64_t seed =
      lasting([] { return std::uint64_t{std::random_device()()} << 32 | std::random_device()(); });
  const auto weight_of = [&](const Bounds& box) {
    std::uint64_t weight = 1;
    for (std::size_t d = 0; d < box.size(); ++d) {
      const auto sum_below = [&](std::int64_t index) {
        return odd_weight(odd_weight(seed + d) + index) % kPrime;
      };
      const __uint128_t side = sum_below(box[d].end) + kPrime - sum_below(box[d].begin);
      weight = static_cast<std::uint64_t>(weight * side % kPrime);
    }
    return weight;
  };
  std::uint64_t sum = 0;
  for (const Chunk& chunk : chunks) sum = (sum + weight_of(chunk.bounds)) % kPrime;
  return sum == weight_of(bounds_of_shape(shape));
}

StoredBox locate_dcp_chunk(const std::shared_ptr<const File>& file, std::int64_t offset,
                           std::int64_t bytes, const TensorInfo& tensor, const Bounds& bounds) {
  Dims origin;
  Dims shape;
  for (const Range& range : bounds) {
    origin.push_back(range.begin);
    shape.push_back(range.size());
  }
  const Listing listing = read_torch_archive(ZipArchive(*file, offset, bytes));
  const std::vector<TensorInfo>& found = listing.info.tensors;
  if (found.size() != 1 || found[0].dtype != tensor.dtype || found[0].shape != shape) {
    file->fail("the chunk of tensor ", in_quotes(tensor.name), " at byte ", offset, " is not the ",
               tensor.dtype, " of shape ", shape, " that ", kDcpMetadataName, " describes");
  }
  StoredBox box = listing.chunks.at(found[0].name).front().locate(file, found[0], bounds);
  box.origin = origin;
  return box;
}

class DcpReader {
 public:
  explicit DcpReader(Pickle& pickle) : pickle_(pickle), file_(pickle.file()) {}

  DcpMetadata run() && {
    const Pickled& root = pickle_.root();
    if (root.maker_in(kDcpModule) != "Metadata") pickle_.refuse("a distributed checkpoint");
    const Pickled& places = field(root, "storage_data");
    const Pickled& entries = field(root, "state_dict_metadata");
    if (!places.is_mapping() || !entries.is_mapping()) pickle_.refuse("its entries");
    for (std::size_t k = 0; k < places.items.size(); k += 2) {
      const Pickled& index = *places.items[k];
      const Pickled* const origin = find_field(index, "offset");
      places_[key_of(pickle_.string(field(index, "fqn"), "a name"),
                     origin != nullptr ? pickle_.dims(*origin, "a chunk") : Dims())] =
          places.items[k + 1];
    }
    std::set<std::string_view> names;
    for (std::size_t k = 0; k < entries.items.size(); k += 2) {
      const std::string name(pickle_.string(*entries.items[k], "a name"));
      if (!names.insert(entries.items[k]->text).second) {
        file_.fail(in_quotes(name), " appears twice");
      }
      if (entries.items[k + 1]->maker_in(kDcpModule) == "BytesStorageMetadata") {
        result_.files[add_item(name, {}) - 1].items.back().value = name;
      } else {
        add_tensor(name, *entries.items[k + 1]);
      }
    }
    for (DcpFile& file : result_.files) check_disjoint(file);
    return std::move(result_);
  }

 private:
  using Key = std::pair<std::string_view, std::vector<std::int64_t>>;

  static Key key_of(std::string_view name, const Dims& origin) {
    return {name, {origin.begin(), origin.end()}};
  }

  /// Null for one that is None or absent.
  const Pickled* find_field(const Pickled& object, std::string_view name) {
    if (object.kind != Pickled::Kind::object || !object.items[2]->is_mapping()) return nullptr;
    const std::vector<const Pickled*>& items = object.items[2]->items;
    pickle_.spend(items.size());
    for (std::size_t k = 0; k < items.size(); k += 2) {
      if (items[k]->text == name && items[k + 1]->kind != Pickled::Kind::none) return items[k + 1];
    }
    return nullptr;
  }

  const Pickled& field(const Pickled& object, std::string_view name) {
    const Pickled* const found = find_field(object, name);
    if (found == nullptr) pickle_.refuse(in_quotes(name));
    return *found;
  }

  /// Returns the number of the file, whose last item it is.
  std::size_t add_item(const std::string& name, const Dims& origin) {
    pickle_.spend(name.size());
    const auto found = places_.find(key_of(name, origin));
    if (found == places_.end()) {
      file_.fail("it does not say where ", in_quotes(name), " is stored",
                 origin.empty() ? "" : concat(" from index ", origin));
    }
    const Pickled& place = *found->second;
    const Pickled* const transforms = find_field(place, "transform_descriptors");
    if (transforms != nullptr && !transforms->items.empty()) {
      file_.fail(in_quotes(name), " is compressed or otherwise encoded by the extension ",
                 in_quotes(transforms->items[0]->text),
                 ", which is not supported; save it without _extensions");
    }
    const std::size_t file = file_number(pickle_.string(field(place, "relative_path"), "a file"));
    const std::int64_t offset = pickle_.count(field(place, "offset"), "an offset");
    const std::int64_t bytes = pickle_.count(field(place, "length"), "a length");
    if (bytes > INT64_MAX - offset) pickle_.refuse("a length");
    result_.files[file - 1].items.push_back({offset, bytes, std::nullopt});
    return file;
  }

  std::size_t file_number(std::string_view path) {
    if (const auto known = numbers_.find(path); known != numbers_.end()) return known->second;
    if (const std::string_view flaw = flaw_of_listed_path(path); !flaw.empty()) {
      file_.fail("it puts data in ", in_quotes(path), ", ", flaw);
    }
    const std::string name = std::filesystem::path(path).lexically_normal();
    const auto [normal, is_new] = numbers_.emplace(name, result_.files.size() + 1);
    if (is_new) result_.files.push_back({name, {}});
    return numbers_.emplace(path, normal->second).first->second;
  }

  void add_tensor(const std::string& name, const Pickled& entry) {
    const std::string what = "tensor " + in_quotes(name);
    const Pickled& properties = field(entry, "properties");
    if (properties.kind != Pickled::Kind::object) pickle_.refuse(what);
    const Pickled& state = *properties.items[2];  // Older versions have a dict.
    const Pickled& type =
        state.is_sequence() ? pickle_.item(state, 0, what) : field(properties, "dtype");
    if (type.dtype() == nullptr) {
      result_.listing.info.unreadable[name] = "has the unsupported dtype " + type.type_name();
      return;
    }
    TensorInfo tensor{name, type.dtype()->dtype, pickle_.dims(field(entry, "size"), what)};
    if (shape_overflows(tensor)) file_.fail(what, " has a shape that overflows");
    const Pickled& listed = field(entry, "chunks");
    if (!listed.is_sequence()) pickle_.refuse(what);
    std::vector<Chunk>& chunks = result_.listing.chunks[name];
    for (const Pickled* chunk : listed.items) add_chunk(tensor, *chunk, what, chunks);
    if (!covers_exactly(chunks, tensor.shape)) {
      file_.fail("the chunks of ", what, " overlap, or do not cover its shape ", tensor.shape);
    }
    result_.listing.info.tensors.push_back(std::move(tensor));
  }

  void add_chunk(TensorInfo& tensor, const Pickled& listed, const std::string& what,
                 std::vector<Chunk>& chunks) {
    pickle_.spend(sizeof(Chunk));
    const Dims origin = pickle_.dims(field(listed, "offsets"), what);
    const Dims shape = pickle_.dims(field(listed, "sizes"), what);
    if (origin.ndim() != tensor.shape.ndim() || shape.ndim() != origin.ndim()) pickle_.refuse(what);
    if (std::ranges::count(shape, 0) > 0) return;
    Bounds bounds;
    for (int d = 0; d < shape.ndim(); ++d) {
      if (shape[d] > tensor.shape[d] - origin[d]) {
        file_.fail(what, " has shape ", tensor.shape, ", but a chunk of shape ", shape, " at ",
                   origin);
      }
      bounds.push_back({origin[d], origin[d] + shape[d]});
    }
    const std::size_t file = add_item(tensor.name, origin);
    const std::int64_t offset = result_.files[file - 1].items.back().offset;
    const std::int64_t bytes = result_.files[file - 1].items.back().bytes;
    if (shape.product() * element_size(tensor.dtype) > bytes) {
      file_.fail("a chunk of ", what, " has shape ", shape, ", but only ", bytes, " bytes");
    }
    if (chunks.empty()) {
      tensor.file = file;
      tensor.offset = offset;
    }
    chunks.push_back({file, std::move(bounds),
                      [offset, bytes](const std::shared_ptr<const File>& opened,
                                      const TensorInfo& own, const Bounds& box) {
                        return locate_dcp_chunk(opened, offset, bytes, own, box);
                      }});
  }

  void check_disjoint(DcpFile& file) const {
    std::ranges::sort(file.items, {}, &DcpFile::Item::offset);
    std::int64_t end = 0;
    for (const DcpFile::Item& item : file.items) {
      if (item.offset < end)
        file_.fail("it puts two entries at byte ", item.offset, " of ", in_quotes(file.name));
      end = item.offset + item.bytes;
    }
  }

  Pickle& pickle_;
  const File& file_;
  DcpMetadata result_;
  std::map<Key, const Pickled*> places_;
  std::map<std::string, std::size_t, std::less<>> numbers_;  // Of the files, by any spelling.
};

}  // namespace

DcpMetadata read_dcp_metadata(const File& file) {
  const std::string text = read_pickle_text(file, 0, file.size());
  Pickle pickle(file, text);
  return DcpReader(pickle).run();
}

ValueMap read_dcp_values(const File& file, const DcpFile& listed) {
  const std::int64_t end = listed.items.back().offset + listed.items.back().bytes;
  if (file.size() < end) {
    file.fail("the file is cut off: ", kDcpMetadataName, " needs ", end,
              " bytes of it, but it has ", file.size());
  }
  ValueMap values;
  for (const DcpFile::Item& item : listed.items) {
    if (!item.value) continue;
    values.emplace(*item.value, read_torch_value(ZipArchive(file, item.offset, item.bytes)));
  }
  return values;
}

}  // namespace stridemesh::detail
