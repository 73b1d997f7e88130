#include <algorithm>

#include <stridemesh/dense/text.h>
#include <stridemesh/io/foreign/npz.h>
#include <stridemesh/io/format/npy_header.h>

namespace stridemesh::detail {
namespace {

constexpr std::string_view kArrayEnding = ".npy";

/// What File::fail() was given.
std::string_view cause_of(const IoError& error, const File& file) {
  const std::string start = concat("[", file.op(), "] ", printable(file.shown().native()), ": ");
  const std::string_view text = error.what();
  return text.substr(text.starts_with(start) ? start.size() : 0);
}

void add_array(Listing& listing, const File& file, const ZipEntry& entry, const std::string& name) {
  TensorInfo tensor;
  try {
    tensor = read_npy_header(open_entry(file, entry));
  } catch (const IoError& error) {
    listing.info.unreadable.emplace(name, concat("cannot be read: ", cause_of(error, file)));
    return;
  }
  const std::int64_t header_bytes = tensor.offset;
  if (header_bytes + tensor.nbytes() != entry.bytes) {
    file.fail("the array ", in_quotes(name), " has more bytes than its header says");
  }
  tensor.name = name;
  tensor.offset = entry.offset + (entry.is_deflated ? 0 : header_bytes);
  listing.add(std::move(tensor), [entry, header_bytes](const std::shared_ptr<const File>& opened,
                                                       const TensorInfo& own, const Bounds&) {
    StoredBox box = stored_box(own, opened);
    box.entry = entry;
    if (entry.is_deflated) {
      box.file = std::make_shared<const File>(open_entry(*opened, entry));
      box.offset = header_bytes;
    }
    return box;
  });
}

}  // namespace

Listing read_npz(const ZipArchive& archive) {
  const File& file = archive.file();
  Listing listing;
  for (const auto& listed : archive.directory()) {
    const std::string& name = listed.first;
    if (!name.ends_with(kArrayEnding) || !is_utf8(name)) {
      file.fail("the zip archive is neither an .npz file nor one of torch.save: it holds ",
                in_quotes(name));
    }
    add_array(listing, file, archive.entry(name),
              name.substr(0, name.size() - kArrayEnding.size()));
  }
  return listing;
}

}  // namespace stridemesh::detail
