#include <algorithm>
#include <new>
#include <set>

#include <boost/container_hash/hash.hpp>
#include <sys/resource.h>

#include <stridemesh/dense/text.h>
#include <stridemesh/dist/transfer/scales.h>
#include <stridemesh/io/foreign/dcp.h>
#include <stridemesh/io/foreign/folder_names.h>
#include <stridemesh/io/foreign/npz.h>
#include <stridemesh/io/foreign/torch_save.h>
#include <stridemesh/io/format/contents.h>
#include <stridemesh/io/format/folder.h>
#include <stridemesh/io/format/folder_index.h>
#include <stridemesh/io/format/npy_header.h>
#include <stridemesh/io/format/safetensors_header.h>

namespace stridemesh::detail {

namespace fs = std::filesystem;

namespace {

class ContentsReader {
 public:
  ContentsReader(std::string_view op, Contents& contents, OpenFiles& files)
      : op_(op), contents_(contents), files_(files) {}

  void add(const fs::path& path, Format format) {
    std::error_code ignored;
    if (format == Format::npy) {
      File file(op_, path);
      Listing header{{{}, {read_npy_header(file)}, {}}};
      add_file(path, std::move(file), std::move(header));
    } else if (fs::is_directory(path, ignored)) {
      add_folder(path);
    } else {
      add_named_file(path);
    }
  }

 private:
  void add_named_file(const fs::path& path) {
    File file(op_, path);
    if (path.extension() == ".json") return add_indexed_files(path, file.stamp(), read_index(file));
    if (path.filename() == kDcpMetadataName) return add_dcp_files(path, std::move(file));
    Listing header = read_header(file);
    add_file(path, std::move(file), std::move(header));
  }

  /// It goes by the first bytes, since ".bin" and ".ckpt" can be anything.
  Listing read_header(const File& file) {
    const bool is_zip = has_zip_magic(file);
    if (!is_zip && !has_old_torch_magic(file)) return {read_safetensors_header(file)};
    contents_.is_foreign = true;
    if (!is_zip) return read_old_torch_file(file);
    const ZipArchive archive(file, 0, file.size());
    return is_torch_archive(archive) ? read_torch_archive(archive) : read_npz(archive);
  }

  void add_file(const fs::path& path, File file, Listing listing) {
    FileInfo& info = contents_.info;
    FileInfo& header = listing.info;
    for (TensorInfo& tensor : header.tensors) {
      tensor.file += info.files.size();
      auto own = listing.chunks.extract(tensor.name);
      if (!own) continue;
      for (Chunk& chunk : own.mapped()) chunk.file += info.files.size();
      contents_.chunks.insert(std::move(own));
    }
    if (info.tensors.empty()) {
      info.tensors = std::move(header.tensors);
    } else {
      std::ranges::move(header.tensors, std::back_inserter(info.tensors));
    }
    info.metadata.merge(header.metadata);
    info.values.merge(header.values);
    info.unreadable.merge(header.unreadable);
    info.files.push_back(path);
    contents_.stamps.push_back(file.stamp());
    files_.push_back(kept_open(std::move(file)));
  }

  void add_dcp_files(const fs::path& path, File file) {
    contents_.is_foreign = true;
    DcpMetadata metadata = read_dcp_metadata(file);
    add_file(path, std::move(file), std::move(metadata.listing));
    for (const DcpFile& listed : metadata.files) {
      const fs::path own_path = path.parent_path() / listed.name;
      File own(op_, own_path);
      Listing values{{{}, {}, {}, read_dcp_values(own, listed)}};
      add_file(own_path, std::move(own), std::move(values));
    }
  }

  /// What a save writes comes first, so a save to a folder of another kind is what loads next.
  void add_folder(const fs::path& folder) {
    const fs::path index_path = folder / kIndexName;
    refresh_name(index_path);
    contents_.guides.emplace_back(folder, stamp_of(folder));
    const bool has_only_file = is_taken(folder / kOnlyFileName);
    if (is_taken(index_path)) {
      const File file(op_, index_path);
      const FolderIndex index = read_index(file);
      if (!has_only_file || index.outranks_only_file()) {
        return add_indexed_files(index_path, file.stamp(), index);
      }
    } else if (!has_only_file) {
      return add_named_file(find_foreign_checkpoint(op_, folder));
    }
    add_named_file(folder / kOnlyFileName);
  }

  void add_indexed_files(const fs::path& index_path, const FileStamp& stamp,
                         const FolderIndex& index) {
    std::map<std::string_view, std::set<std::string_view>> names_by_file;
    for (const auto& [name, file_name] : index.files) names_by_file[file_name].insert(name);

    for (auto& listed : names_by_file) {
      std::set<std::string_view>& names = listed.second;
      const fs::path path = index_path.parent_path() / listed.first;
      File file(op_, path);
      Listing listing = read_header(file);
      FileInfo& header = listing.info;
      std::erase_if(header.tensors, [&](const TensorInfo& t) { return names.erase(t.name) == 0; });
      std::erase_if(header.unreadable, [&](const auto& t) { return names.erase(t.first) == 0; });
      // The index of pytorch_model.bin also lists tied weights, and entries that are not tensors.
      for (const TensorInfo& tensor : header.tensors) {
        for (const std::string& alias : tensor.aliases) names.erase(alias);
      }
      for (const auto& entry : header.values) names.erase(entry.first);
      if (!names.empty()) {
        file.fail("it lacks tensor ", in_quotes(*names.begin()), ", which the index puts in it");
      }
      add_file(path, std::move(file), std::move(listing));
    }
    // A save replaces the index before any file that it lists, so these files belong together.
    refresh_name(index_path);
    File(op_, index_path).check_unchanged(stamp);
    contents_.guides.emplace_back(index_path, stamp);
  }

  std::string_view op_;
  Contents& contents_;
  OpenFiles& files_;
};

void make_lookups(Contents& contents) {
  const std::vector<TensorInfo>& tensors = contents.info.tensors;
  auto& by_name = contents.by_name;
  by_name.reserve(tensors.size());
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    by_name.emplace_back(tensors[i].name, i);
    if (is_scale_name(tensors[i].name)) contents.scales.emplace(scale_owner(tensors[i].name), i);
  }
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    for (const std::string& alias : tensors[i].aliases) by_name.emplace_back(alias, i);
  }
  // A tensor's own name outranks another's alias.
  const auto is_before = [](const auto& a, const auto& b) { return a.first < b.first; };
  const auto is_same = [](const auto& a, const auto& b) { return a.first == b.first; };
  std::stable_sort(by_name.begin(), by_name.end(), is_before);
  by_name.erase(std::unique(by_name.begin(), by_name.end(), is_same), by_name.end());

  contents.metadata_digest = boost::hash_value(contents.info.metadata);
  for (const auto& [name, value] : contents.info.values) {
    boost::hash_combine(contents.metadata_digest, name);
    boost::hash_combine(contents.metadata_digest, value.json());
  }
}

}  // namespace

std::optional<std::size_t> Contents::find(std::string_view name) const {
  const auto found =
      std::lower_bound(by_name.begin(), by_name.end(), name,
                       [](const auto& entry, auto key) { return entry.first < key; });
  if (found == by_name.end() || found->first != name) return std::nullopt;
  return found->second;
}

std::shared_ptr<const Contents> read_contents(std::string_view op, const fs::path& path,
                                              Format format, OpenFiles& files) try {
  const auto contents = std::make_shared<Contents>();
  files.clear();
  ContentsReader(op, *contents, files).add(path, format);
  if (contents->is_foreign) {
    std::ranges::stable_sort(contents->info.tensors, {},
                             [](const TensorInfo& t) { return std::pair(t.file, t.offset); });
  }
  make_lookups(*contents);
  return contents;
} catch (const std::bad_alloc&) {
  fail<DeviceError>(op, printable(path.native()), ": out of host memory for the headers of ",
                    files.size(), " files");
}

// The lowest free descriptor is handed out first, so its number tells how many are in use.
std::shared_ptr<const File> kept_open(File file) {
  struct rlimit limit {};
  const bool has_room = ::getrlimit(RLIMIT_NOFILE, &limit) == 0 &&
                        static_cast<rlim_t>(file.descriptor()) < limit.rlim_cur / 4 * 3;
  return has_room ? std::make_shared<const File>(std::move(file)) : nullptr;
}

}  // namespace stridemesh::detail
