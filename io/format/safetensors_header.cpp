#include <algorithm>
#include <array>
#include <bitset>
#include <charconv>
#include <utility>

#include <stridemesh/dense/text.h>
#include <stridemesh/io/format/checksum.h>
#include <stridemesh/io/format/json.h>
#include <stridemesh/io/format/safetensors_header.h>
#include <stridemesh/io/format/stored_shape.h>

namespace stridemesh::detail {
namespace {

using Kind = JsonValue::Kind;

constexpr std::string_view kMetadataKey = "__metadata__";
constexpr std::int64_t kLengthBytes = 8;

// Our own fields lie in a tensor's entry. A tool that rewrites the tensors and keeps the metadata
// then drops them, where it would otherwise leave them stale.
enum Field : std::uint8_t { kDType, kShape, kOffsets, kChecksum, kAliases, kOtherField };
constexpr auto kFieldNames = std::to_array<std::string_view>(
    {"dtype", "shape", "data_offsets", "stridemesh.checksum", "stridemesh.aliases"});

constexpr std::string_view kValuePrefix = "stridemesh.value:";
const std::string kValuesChecksumKey = "stridemesh.values-checksum";

std::string to_hex(std::uint64_t number) {
  std::string text(16, '0');
  for (auto digit = text.rbegin(); digit != text.rend(); ++digit, number /= 16) {
    *digit = "0123456789abcdef"[number % 16];
  }
  return text;
}

/// A stored checksum also covers the dtype, since one changed letter makes another of its size.
std::uint64_t checksum_seed(DType dtype) { return checksum_of(info_of(dtype).safetensors); }

std::string values_checksum(const ValueMap& values) {
  std::string text;
  for (const auto& [name, value] : values) text += concat(name, "=", value.json(), "\n");
  return to_hex(checksum_of(text));
}

/// The bytes of an entry, readable or not, from the start of the data.
struct EntryBytes {
  std::int64_t begin;
  std::int64_t end;
  std::string_view name;
};

/// Collects the entries of a header. Each is checked as soon as it ends.
class HeaderReader {
 public:
  explicit HeaderReader(const File& file) : file_(file) {}

  void visit(JsonPath path, const JsonValue& value) {
    if (path.size() == 1) end_entry();
    if (path[0] == kMetadataKey) {
      visit_metadata(path, value);
    } else if (path.size() == 1) {
      in_entry_ = true;
      entry_.tensor.name = path[0];
      if (value.kind != Kind::object) refuse("is not described by an object");
    } else if (path.size() == 2) {
      field_ = static_cast<Field>(std::ranges::find(kFieldNames, path[1]) - kFieldNames.begin());
      if (field_ != kOtherField) begin_field(value);
    } else if (field_ != kOtherField) {
      append_to_field(value);
    }
  }

  /// `spans` point into the result, whose offsets count from the start of the data.
  FileInfo finish(std::vector<EntryBytes>& spans) {
    end_entry();
    const auto is_before = [](const TensorInfo& a, const TensorInfo& b) {
      return a.offset != b.offset ? a.offset < b.offset : a.nbytes() < b.nbytes();
    };
    if (!std::ranges::is_sorted(info_.tensors, is_before)) {
      std::ranges::stable_sort(info_.tensors, is_before);
    }
    spans = std::move(unreadable_);
    spans.reserve(spans.size() + info_.tensors.size());
    for (const TensorInfo& tensor : info_.tensors) {
      spans.push_back({tensor.offset, tensor.offset + tensor.nbytes(), tensor.name});
    }
    const auto stored = info_.metadata.extract(kValuesChecksumKey);
    if (stored && stored.mapped() != values_checksum(info_.values)) {
      file_.fail("the file is corrupt: the values in its metadata do not match their checksum");
    }
    return std::move(info_);
  }

 private:
  struct Entry {
    TensorInfo tensor;
    InlineVector<std::int64_t, 2> offsets;
    std::bitset<kOtherField> fields;
    std::string flaw;  ///< Why it cannot be read.
  };

  void visit_metadata(JsonPath path, const JsonValue& value) {
    const bool fits = path.size() == 1 ? value.kind == Kind::object || value.kind == Kind::null
                                       : value.kind == Kind::string;
    if (path.size() == 1 && std::exchange(has_metadata_, true)) {
      file_.fail(in_quotes(kMetadataKey), " appears twice");
    }
    if (!fits) file_.fail(kMetadataKey, " must map strings to strings");
    if (path.size() == 1) return;
    if (path[1].starts_with(kValuePrefix)) {
      info_.values[path[1].substr(kValuePrefix.size())] =
          StateValue::from_json(std::string(value.text));
    } else {
      info_.metadata[path[1]] = value.text;
    }
  }

  void begin_field(const JsonValue& value) {
    const std::string_view field = kFieldNames[field_];
    if (entry_.fields[field_]) refuse("has '", field, "' twice");
    entry_.fields.set(field_);
    if (field_ != kDType && field_ != kChecksum) {
      if (value.kind != Kind::array) refuse("needs a list as its '", field, "'");
      return;
    }
    if (value.kind != Kind::string) refuse("needs a string as its '", field, "'");
    if (field_ == kChecksum) {
      const char* const end = value.text.data() + value.text.size();
      const auto parsed =
          std::from_chars(value.text.data(), end, entry_.tensor.checksum.emplace(), 16);
      if (parsed.ec != std::errc() || parsed.ptr != end) refuse("has a corrupt checksum");
    } else if (const DTypeInfo* const found = find_dtype(&DTypeInfo::safetensors, value.text)) {
      entry_.tensor.dtype = found->dtype;
    } else {
      entry_.flaw = "has the unsupported dtype " + in_quotes(value.text);
    }
  }

  void append_to_field(const JsonValue& value) {
    if (field_ == kAliases) {
      if (value.kind != Kind::string) refuse("has an alias that is not a string");
      entry_.tensor.aliases.emplace_back(value.text);
    } else if (value.kind != Kind::count) {
      refuse("has an entry in '", kFieldNames[field_],
             "' that is negative, overflows or is not an integer");
    } else if (field_ == kShape) {
      if (entry_.tensor.shape.ndim() == kMaxDims) refuse("has over ", kMaxDims, " dims");
      entry_.tensor.shape.push_back(value.count);
    } else {
      if (entry_.offsets.size() == 2) refuse("needs two data_offsets");
      entry_.offsets.push_back(value.count);
    }
  }

  void end_entry() {
    if (!std::exchange(in_entry_, false)) return;
    for (const Field field : {kDType, kShape, kOffsets}) {
      if (!entry_.fields[field]) refuse("lacks '", kFieldNames[field], "'");
    }
    if (entry_.offsets.size() != 2) refuse("needs two data_offsets");
    TensorInfo& tensor = entry_.tensor;
    // The format counts the last dim of a packed dtype in values.
    if (const int lanes = info_of(tensor.dtype).lanes; lanes > 1) {
      if (!tensor.shape.empty() && tensor.shape.back() % lanes == 0) {
        tensor.shape.back() /= lanes;
      } else {
        entry_.flaw = concat("has the shape ", tensor.shape, ", but ", tensor.dtype,
                             " needs rows of whole bytes");
      }
    }
    entry_.flaw.empty() ? add_tensor() : add_unreadable();
    entry_ = {};
  }

  void add_tensor() {
    TensorInfo& tensor = entry_.tensor;
    if (shape_overflows(tensor)) refuse("has the shape ", tensor.shape, ", which overflows");
    if (entry_.offsets[1] - entry_.offsets[0] != tensor.nbytes()) {
      refuse("needs ", tensor.nbytes(), " bytes for ", tensor.dtype, " of shape ", tensor.shape,
             ", but its data_offsets are [", join(entry_.offsets), "]");
    }
    tensor.offset = entry_.offsets[0];
    if (tensor.checksum) *tensor.checksum -= checksum_seed(tensor.dtype);
    info_.tensors.push_back(std::move(tensor));
  }

  void add_unreadable() {
    if (entry_.offsets[1] < entry_.offsets[0]) refuse("has data_offsets that run backwards");
    const auto [added, is_new] = info_.unreadable.emplace(entry_.tensor.name, entry_.flaw);
    if (!is_new) file_.fail(in_quotes(entry_.tensor.name), " appears twice");
    unreadable_.push_back({entry_.offsets[0], entry_.offsets[1], added->first});
  }

  template <class... Parts>
  [[noreturn]] void refuse(const Parts&... cause) const {
    file_.fail("tensor ", in_quotes(entry_.tensor.name), " ", cause...);
  }

  const File& file_;
  FileInfo info_;
  std::vector<EntryBytes> unreadable_;
  Entry entry_;
  Field field_ = kOtherField;
  bool in_entry_ = false;
  bool has_metadata_ = false;
};

std::int64_t read_header_length(const File& file) {
  if (file.size() < kLengthBytes) {
    file.fail("the file is cut off: it has only ", file.size(), " bytes");
  }
  std::uint64_t length = 0;
  file.read(0, std::as_writable_bytes(std::span(&length, 1)));
  if (length > kLongestJson) {
    // The usual ways in which some other file gets here.
    const std::string start = file.read_text(0, kLengthBytes);
    if (start.starts_with("\x93NUMPY")) file.fail("it is an .npy file; use load_npy()");
    if (start == "version ") file.fail("it is a Git LFS pointer, not the data; run git lfs pull");
    file.fail("it is not a safetensors file, or its header is too large: it claims ", length,
              " bytes, and the limit is ", kLongestJson);
  }
  const auto bytes = static_cast<std::int64_t>(length);
  if (kLengthBytes + bytes > file.size()) {
    file.fail("the file is cut off: its header needs ", kLengthBytes + bytes, " bytes, but it has ",
              file.size());
  }
  return bytes;
}

void check_names(const File& file, std::span<const EntryBytes> entries) {
  std::vector<std::string_view> names;
  names.reserve(entries.size());
  for (const EntryBytes& entry : entries) names.push_back(entry.name);
  if (!std::ranges::is_sorted(names)) std::ranges::sort(names);
  const auto repeated = std::ranges::adjacent_find(names);
  if (repeated != names.end()) file.fail(in_quotes(*repeated), " appears twice");
}

void check_tiling(const File& file, std::span<EntryBytes> entries, std::int64_t data_bytes) {
  const auto range_of = [](const EntryBytes& entry) { return std::pair(entry.begin, entry.end); };
  if (!std::ranges::is_sorted(entries, {}, range_of))
    std::ranges::stable_sort(entries, {}, range_of);
  std::int64_t end = 0;
  for (const EntryBytes& entry : entries) {
    if (entry.begin != end) {
      file.fail("tensor ", in_quotes(entry.name), entry.begin < end ? " overlaps" : " leaves a gap",
                ": it starts at byte ", entry.begin, " of the data, not at ", end);
    }
    end = entry.end;
    if (end > data_bytes) {
      file.fail("the file is cut off: tensor ", in_quotes(entry.name), " ends at byte ", end,
                " of the data, but there are ", data_bytes);
    }
  }
  if (end != data_bytes) file.fail(data_bytes - end, " bytes at the end belong to no tensor");
}

std::string checked_string(std::string_view op, std::string_view text) {
  if (!is_utf8(text)) fail<ValueError>(op, in_quotes(text), " is not UTF-8");
  return json_string(text);
}

/// Empty if there is neither.
std::string metadata_entry(std::string_view op, Metadata metadata, const ValueMap& values) {
  for (const auto& entry : metadata) {
    if (entry.first.starts_with(kValuePrefix) || entry.first == kValuesChecksumKey) {
      fail<ValueError>(op, "the metadata key ", in_quotes(entry.first), " is stridemesh's own");
    }
  }
  for (const auto& [name, value] : values) metadata[concat(kValuePrefix, name)] = value.json();
  if (!values.empty()) metadata[kValuesChecksumKey] = values_checksum(values);
  if (metadata.empty()) return {};
  std::vector<std::string> pairs;
  pairs.reserve(metadata.size());
  for (const auto& [key, value] : metadata) {
    pairs.push_back(concat(checked_string(op, key), ":", checked_string(op, value)));
  }
  return concat(json_string(kMetadataKey), ":{", join(pairs, ","), "}");
}

/// It has one length whatever the checksum is, so the data can be written before that is known.
std::string own_fields(std::string_view op, const TensorInfo& tensor) {
  std::string text =
      concat(",\"", kFieldNames[kChecksum], "\":\"",
             to_hex(tensor.checksum.value_or(0) + checksum_seed(tensor.dtype)), "\"");
  if (tensor.aliases.empty()) return text;
  std::vector<std::string> aliases;
  aliases.reserve(tensor.aliases.size());
  for (const std::string& alias : tensor.aliases) aliases.push_back(checked_string(op, alias));
  return concat(text, ",\"", kFieldNames[kAliases], "\":[", join(aliases, ","), "]");
}

}  // namespace

FileInfo read_safetensors_header(const File& file) {
  const std::int64_t length = read_header_length(file);
  HeaderReader reader(file);
  read_json_object(file, "the header", kLengthBytes, length,
                   [&](JsonPath path, const JsonValue& value) { reader.visit(path, value); });
  std::vector<EntryBytes> entries;
  FileInfo info = reader.finish(entries);
  check_names(file, entries);
  check_tiling(file, entries, file.size() - kLengthBytes - length);
  for (TensorInfo& tensor : info.tensors) tensor.offset += kLengthBytes + length;
  return info;
}

std::string make_safetensors_header(std::string_view op, std::span<TensorInfo> tensors,
                                    const Metadata& metadata, const ValueMap& values) {
  std::vector<std::string> entries{metadata_entry(op, metadata, values)};
  if (entries.front().empty()) entries.clear();

  std::int64_t end = 0;
  for (TensorInfo& tensor : tensors) {
    if (tensor.name == kMetadataKey) fail<ValueError>(op, "a tensor cannot be named ", tensor.name);
    if (info_of(tensor.dtype).safetensors.empty()) {
      fail<TypeError>(op, "tensor ", in_quotes(tensor.name), " is ", tensor.dtype,
                      ", which safetensors lacks",
                      is_complex(tensor.dtype) ? "; save as_real() of it" : "");
    }
    Dims stored = tensor.shape;
    if (const int lanes = info_of(tensor.dtype).lanes; lanes > 1) {
      if (stored.empty()) {
        fail<ValueError>(op, "tensor ", in_quotes(tensor.name), " is ", tensor.dtype,
                         ", which needs a dim to pack its values along");
      }
      stored.back() *= lanes;
    }
    tensor.offset = end;
    end += tensor.nbytes();
    entries.push_back(concat(checked_string(op, tensor.name), R"(:{"dtype":")",
                             info_of(tensor.dtype).safetensors, R"(","shape":[)", join(stored, ","),
                             R"(],"data_offsets":[)", tensor.offset, ",", end, "]",
                             own_fields(op, tensor), "}"));
  }

  std::string text = concat("{", join(entries, ","), "}");
  text.append((8 - text.size() % 8) % 8, ' ');  // Aligns the data.
  const std::int64_t length = std::ssize(text);
  if (length > kLongestJson) {
    fail<ValueError>(op, "the header would have ", length, " bytes; the limit is ", kLongestJson);
  }
  for (TensorInfo& tensor : tensors) tensor.offset += kLengthBytes + length;
  return std::string(reinterpret_cast<const char*>(&length), kLengthBytes) + text;
}

}  // namespace stridemesh::detail
