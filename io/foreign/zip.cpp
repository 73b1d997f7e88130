#include <algorithm>
#include <cstring>
#include <memory>
#include <new>
#include <vector>

#include <zlib.h>

#include <stridemesh/dense/text.h>
#include <stridemesh/io/foreign/zip.h>

namespace stridemesh::detail {
namespace {

constexpr std::int64_t kEndBytes = 22;
constexpr std::int64_t kLocatorBytes = 20;
constexpr std::int64_t kEnd64Bytes = 56;
constexpr std::size_t kListedBytes = 46;
constexpr std::int64_t kLocalBytes = 30;
constexpr std::int64_t kShortestDescriptor = 16;
constexpr std::int64_t kLongestDirectory = 100'000'000;
constexpr std::uint64_t kBestDeflateRatio = 1032;
constexpr std::int64_t kZipPieceBytes = 64 << 10;

std::uint64_t field_at(std::string_view record, std::size_t at, std::size_t bytes) {
  std::uint64_t number = 0;
  std::memcpy(&number, record.data() + at, bytes);
  return number;
}

/// The zip64 numbers among an entry's extra fields.
std::string_view wide_numbers(std::string_view extra) {
  while (extra.size() >= 4) {
    const std::string_view data = extra.substr(4, field_at(extra, 2, 2));
    if (field_at(extra, 0, 2) == 1) return data;
    extra.remove_prefix(4 + data.size());
  }
  return {};
}

uLong add_to_crc(uLong crc, std::span<const std::byte> bytes) {
  return ::crc32_z(crc, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size());
}

/// Reads any bytes of a deflated entry. It keeps some 256 states of the stream to go back to.
class Inflater {
 public:
  explicit Inflater(const ZipEntry& entry) : entry_(entry) {
    if (inflateInit2(&now_.stream, -MAX_WBITS) != Z_OK) throw std::bad_alloc();
    marks_[0].copy(now_);
  }

  void read(const File& file, std::int64_t offset, std::span<std::byte> bytes) {
    State& mark = std::prev(marks_.upper_bound(offset))->second;
    if (offset < now_.position() || mark.position() > now_.position()) now_.copy(mark);
    std::vector<std::byte> skipped(std::min(offset - now_.position(), kZipPieceBytes));
    while (now_.position() < offset) {
      step(file, std::span(skipped).first(std::min(offset - now_.position(), kZipPieceBytes)));
    }
    while (!bytes.empty()) {
      bytes = bytes.subspan(step(file, bytes.first(std::min(std::ssize(bytes), kZipPieceBytes))));
    }
  }

 private:
  struct State {
    State() = default;
    State(const State&) = delete;
    State& operator=(const State&) = delete;
    ~State() { ::inflateEnd(&stream); }

    std::int64_t position() const { return static_cast<std::int64_t>(stream.total_out); }
    void copy(State& other) {
      ::inflateEnd(&stream);
      if (::inflateCopy(&stream, &other.stream) != Z_OK) throw std::bad_alloc();
      stream.avail_in = 0;
      crc = other.crc;
    }

    z_stream stream{};
    uLong crc = 0;
  };

  /// Returns how many bytes it has made.
  std::size_t step(const File& file, std::span<std::byte> out) {
    z_stream& stream = now_.stream;
    if (stream.avail_in == 0) {
      const auto used = static_cast<std::int64_t>(stream.total_in);
      input_.resize(std::min(entry_.stored_bytes - used, kZipPieceBytes));
      file.read_stored(entry_.offset + used, input_);
      stream.next_in = reinterpret_cast<Bytef*>(input_.data());
      stream.avail_in = static_cast<uInt>(input_.size());
    }
    stream.next_out = reinterpret_cast<Bytef*>(out.data());
    stream.avail_out = static_cast<uInt>(out.size());
    const int status = ::inflate(&stream, Z_NO_FLUSH);
    if (status == Z_MEM_ERROR) throw std::bad_alloc();
    const std::size_t made = out.size() - stream.avail_out;
    if (made > 0) now_.crc = add_to_crc(now_.crc, out.first(made));
    const bool is_done = now_.position() == entry_.bytes;
    if (is_done ? now_.crc != entry_.crc : status != Z_OK) {
      file.fail("the file is corrupt: the compressed data at byte ", entry_.offset,
                is_done ? " does not match its CRC" : " cannot be inflated");
    }
    const std::int64_t spacing = std::max<std::int64_t>(entry_.bytes / 256, 1 << 20);
    if (now_.position() >= marks_.rbegin()->first + spacing) marks_[now_.position()].copy(now_);
    return made;
  }

  ZipEntry entry_;
  State now_;
  std::map<std::int64_t, State> marks_;
  std::vector<std::byte> input_;
};

}  // namespace

// A safetensors header of 67,324,752 bytes begins the same, but goes on with four zeros.
bool has_zip_magic(const File& file) {
  if (file.size() < 8) return false;
  const std::string start = file.read_text(0, 8);
  return start.starts_with("PK\5\6") || (start.starts_with("PK\3\4") && field_at(start, 4, 4) != 0);
}

ZipArchive::ZipArchive(const File& file, std::int64_t offset, std::int64_t bytes)
    : file_(file), offset_(offset) {
  std::string tail;
  std::size_t end = std::string::npos;
  for (const std::int64_t comment : {0, 65535}) {
    const std::int64_t count = std::min(bytes, kEnd64Bytes + kLocatorBytes + kEndBytes + comment);
    if (end != std::string::npos || count < kEndBytes) break;
    tail = file.read_text(offset + bytes - count, count);
    end = tail.rfind("PK\5\6", count - kEndBytes);
    if (comment == 0 && end + kEndBytes != tail.size()) end = std::string::npos;
  }
  if (end == std::string::npos) refuse("has no directory at its end; it is cut off or corrupt");
  std::uint64_t count = field_at(tail, end + 10, 2);
  std::uint64_t size = field_at(tail, end + 12, 4);
  std::uint64_t begin = field_at(tail, end + 16, 4);
  if (end >= kEnd64Bytes + kLocatorBytes && tail.compare(end - kLocatorBytes, 4, "PK\6\7") == 0) {
    end -= kEnd64Bytes + kLocatorBytes;
    if (tail.compare(end, 4, "PK\6\6") != 0) refuse("has a corrupt zip64 record");
    count = field_at(tail, end + 32, 8);
    size = field_at(tail, end + 40, 8);
    begin = field_at(tail, end + 48, 8);
  }
  const std::uint64_t room = bytes - tail.size() + end;
  if (size > room || begin != room - size) refuse("has its directory in the wrong place");
  if (size > kLongestDirectory) {
    refuse(concat("has a directory of ", size, " bytes; the limit is ", kLongestDirectory));
  }
  read_directory(static_cast<std::int64_t>(begin), static_cast<std::int64_t>(size), count);
  check_disjoint(offset + static_cast<std::int64_t>(begin));
}

void ZipArchive::read_directory(std::int64_t offset, std::int64_t bytes, std::uint64_t count) {
  const std::string text = file_.read_text(offset_ + offset, bytes);
  for (std::string_view rest = text; !rest.empty();) {
    if (rest.size() < kListedBytes || !rest.starts_with("PK\1\2")) {
      refuse("has a corrupt directory");
    }
    const std::size_t name_bytes = field_at(rest, 28, 2);
    const std::size_t extra_bytes = field_at(rest, 30, 2);
    const std::size_t length = kListedBytes + name_bytes + extra_bytes + field_at(rest, 32, 2);
    if (length > rest.size()) refuse("has a corrupt directory");
    const std::string_view name = rest.substr(kListedBytes, name_bytes);
    const auto require = [&](bool holds, std::string_view flaw) {
      if (!holds) refuse(concat("has the entry ", in_quotes(name), ", which ", flaw));
    };
    std::string_view wide = wide_numbers(rest.substr(kListedBytes + name_bytes, extra_bytes));
    const auto number_at = [&](std::size_t at) {
      if (field_at(rest, at, 4) != UINT32_MAX || wide.size() < 8) return field_at(rest, at, 4);
      return field_at(std::exchange(wide, wide.substr(8)), 0, 8);
    };
    const std::uint64_t size = number_at(24);
    const std::uint64_t stored = number_at(20);
    const std::uint64_t header = number_at(42);
    const std::uint64_t method = field_at(rest, 10, 2);
    require((field_at(rest, 8, 2) & 1) == 0, "is encrypted");
    require(method == 0 || method == Z_DEFLATED, "is compressed by another method than deflate");
    require(std::max(header, stored) <= static_cast<std::uint64_t>(offset), "lies outside it");
    require(method == 0 ? size == stored : size / kBestDeflateRatio <= stored,
            "has an impossible size");
    const ZipEntry entry{offset_ + static_cast<std::int64_t>(header),
                         static_cast<std::int64_t>(stored), static_cast<std::int64_t>(size),
                         static_cast<std::uint32_t>(field_at(rest, 16, 4)), method != 0};
    require(directory_.emplace(name, Listed{entry, 0}).second, "appears twice");
    rest.remove_prefix(length);
  }
  if (directory_.size() != count) refuse("has a corrupt directory");
}

void ZipArchive::check_disjoint(std::int64_t end) {
  std::multimap<std::int64_t, Listed*, std::greater<>> from_last;
  for (auto& named : directory_) from_last.emplace(named.second.entry.offset, &named.second);
  for (const auto& [offset, listed] : from_last) {
    listed->end = std::exchange(end, offset);
    if (offset + kLocalBytes + listed->entry.stored_bytes > listed->end) {
      refuse("has entries that overlap");
    }
  }
}

ZipEntry ZipArchive::entry(const std::string& name) const {
  const auto found = directory_.find(name);
  if (found == directory_.end()) refuse("lacks the entry " + in_quotes(name));
  ZipEntry entry = found->second.entry;
  const std::int64_t room = found->second.end - entry.offset - entry.stored_bytes;
  const std::string header =
      file_.read_text(entry.offset, std::min(room, kLocalBytes + std::ssize(name)));
  const auto length =
      kLocalBytes + static_cast<std::int64_t>(field_at(header, 26, 2) + field_at(header, 28, 2));
  // No CRC covers that length, so see that the data ends at the next entry, or at its descriptor.
  bool fits = length == room;
  if ((field_at(header, 6, 2) & 8) != 0 && room - length >= kShortestDescriptor) {
    const std::string descriptor = file_.read_text(entry.offset + length + entry.stored_bytes, 8);
    fits = descriptor.starts_with("PK\7\10") && field_at(descriptor, 4, 4) == entry.crc;
  }
  if (!header.starts_with("PK\3\4") || header.substr(kLocalBytes) != name || !fits) {
    refuse("has a corrupt header for the entry " + in_quotes(name));
  }
  entry.offset += length;
  return entry;
}

void ZipArchive::refuse(std::string_view cause) const {
  file_.fail("the zip archive ", offset_ > 0 ? concat("at byte ", offset_, " ") : "", cause);
}

File open_entry(const File& file, const ZipEntry& entry) {
  const auto inflater = entry.is_deflated ? std::make_shared<Inflater>(entry) : nullptr;
  return file.decoded(entry.bytes, [inflater, begin = entry.offset](
                                       const File& own, std::int64_t at, std::span<std::byte> out) {
    inflater ? inflater->read(own, at, out) : own.read_stored(begin + at, out);
  });
}

void check_crc(const File& file, const ZipEntry& entry, std::string_view what) {
  if (!entry.has_crc() || entry.bytes == 0) return;
  if (entry.is_deflated) {
    open_entry(file, entry).read_text(entry.bytes - 1, 1);
    return;
  }
  std::vector<std::byte> piece;
  uLong crc = 0;
  for (std::int64_t at = 0; at < entry.bytes; at += kZipPieceBytes) {
    piece.resize(std::min(entry.bytes - at, kZipPieceBytes));
    file.read_stored(entry.offset + at, piece);
    crc = add_to_crc(crc, piece);
  }
  if (crc != entry.crc) file.fail("the file is corrupt: ", what, " does not match its CRC");
}

}  // namespace stridemesh::detail
