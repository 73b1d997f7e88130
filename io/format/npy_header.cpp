#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <set>

#include <stridemesh/dense/scanner.h>
#include <stridemesh/dense/text.h>
#include <stridemesh/io/format/npy_header.h>
#include <stridemesh/io/format/stored_shape.h>

namespace stridemesh::detail {
namespace {

static_assert(std::endian::native == std::endian::little, "files are written as memory holds them");

constexpr std::string_view kMagic = "\x93NUMPY";
constexpr std::int64_t kLongestHeader = 65535;

/// NumPy's other spellings of a dtype on 64-bit Linux. It reads them, but never writes them.
constexpr auto kNpyAliases = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"?", "b1"},      {"bool_", "b1"},    {"B", "u1"},     {"ubyte", "u1"},     {"H", "u2"},
    {"ushort", "u2"}, {"I", "u4"},        {"uintc", "u4"}, {"L", "u8"},         {"Q", "u8"},
    {"P", "u8"},      {"uint", "u8"},     {"ulong", "u8"}, {"ulonglong", "u8"}, {"uintp", "u8"},
    {"b", "i1"},      {"byte", "i1"},     {"h", "i2"},     {"short", "i2"},     {"i", "i4"},
    {"intc", "i4"},   {"l", "i8"},        {"q", "i8"},     {"p", "i8"},         {"int", "i8"},
    {"long", "i8"},   {"longlong", "i8"}, {"intp", "i8"},  {"e", "f2"},         {"half", "f2"},
    {"f", "f4"},      {"single", "f4"},   {"d", "f8"},     {"double", "f8"},    {"float", "f8"},
    {"F", "c8"},      {"csingle", "c8"},  {"D", "c16"},    {"cdouble", "c16"},  {"complex", "c16"},
});

const DTypeInfo* find_npy_dtype(std::string_view name) {
  for (const auto& [alias, usual] : kNpyAliases) {
    if (name == alias) name = usual;
  }
  const DTypeInfo* const named = find_dtype(&DTypeInfo::name, name);
  return find_dtype(&DTypeInfo::npy, named != nullptr ? named->npy : name);
}

/// Parses the one form of Python literal that a header holds: a dict of three known keys.
class HeaderParser : Scanner {
 public:
  HeaderParser(const File& file, std::string_view text) : Scanner(text), file_(file) {}

  TensorInfo parse() {
    std::set<std::string_view> keys;
    expect("{");
    for (bool more = true; more && !at("}"); more = accept(",")) {
      const std::string_view key = string();
      if (!keys.insert(key).second) file_.fail("the header has ", in_quotes(key), " twice");
      expect(":");
      parse_value(key);
    }
    expect("}");
    peek();
    if (!rest_.empty()) unexpected("the end");
    for (const std::string_view key : {"descr", "fortran_order", "shape"}) {
      if (!keys.contains(key)) file_.fail("the header lacks '", key, "'");
    }
    return tensor_;
  }

 private:
  void parse_value(std::string_view key) {
    if (key == "descr") {
      parse_descr();
    } else if (key == "shape") {
      parse_shape();
    } else if (key == "fortran_order") {
      tensor_.fortran_order = accept("True");
      if (!tensor_.fortran_order && !accept("False")) unexpected("True or False");
    } else {
      file_.fail("the header has the unknown key ", in_quotes(key));
    }
  }

  void parse_descr() {
    if (at("[") || at("(") || at("{")) {
      file_.fail("it has a structured (record) dtype, which a tensor cannot hold; ",
                 "save each field as an array of its own");
    }
    const std::string_view descr = string();
    const std::string_view name = descr.substr(descr.find_first_of("<>=|") == 0 ? 1 : 0);
    tensor_.big_endian = descr.starts_with('>');
    if (const DTypeInfo* const found = find_npy_dtype(name)) {
      tensor_.dtype = found->dtype;
      return;
    }
    if (name.starts_with('O') || name == "object") {
      file_.fail("its dtype ", in_quotes(descr), " means pickled objects, which are never loaded");
    }
    const bool lost_type = name == "V1" || name == "V2" || name == "f1";
    file_.fail("its dtype ", in_quotes(descr), " is not supported",
               lost_type ? "; .npy cannot name bfloat16 or float8, but safetensors can" : "");
  }

  void parse_shape() {
    expect("(");
    for (bool more = true; more && !at(")"); more = accept(",")) {
      if (tensor_.shape.ndim() == kMaxDims) file_.fail("the shape has over ", kMaxDims, " dims");
      std::int64_t size = 0;
      const std::errc error = accept_integer(size);
      if (error == std::errc::result_out_of_range) file_.fail("a size in the shape overflows");
      if (error != std::errc()) unexpected("a size");
      if (size < 0) file_.fail("the shape has the negative size ", size);
      accept("L");  // Python 2's long.
      tensor_.shape.push_back(size);
    }
    expect(")");
  }

  std::string_view string() {
    if (!at("'") && !at("\"")) unexpected("a string");
    const std::size_t end = rest_.find(rest_.front(), 1);
    if (end == std::string_view::npos) unexpected("a closed string");
    const std::string_view text = rest_.substr(1, end - 1);
    rest_.remove_prefix(end + 1);
    return text;
  }

  void expect(std::string_view token) {
    if (!accept(token)) unexpected(in_quotes(token));
  }

  [[noreturn]] void unexpected(std::string_view wanted) const {
    file_.fail("the header is malformed: expected ", wanted, " at ",
               rest_.empty() ? "its end" : in_quotes(rest_.substr(0, 20)));
  }

  const File& file_;
  TensorInfo tensor_;
};

std::string first_bytes(const File& file, std::int64_t count) {
  return file.read_text(0, std::min(count, file.size()));
}

}  // namespace

bool has_npy_magic(const File& file) { return first_bytes(file, kMagic.size()) == kMagic; }

TensorInfo read_npy_header(const File& file) {
  const std::string start = first_bytes(file, 8);
  if (start.starts_with("PK")) file.fail("it is a zip archive, such as .npz; use load()");
  if (!kMagic.starts_with(start.substr(0, kMagic.size()))) file.fail("it is not an .npy file");
  if (file.size() < 12) file.fail("the file is cut off: it has only ", file.size(), " bytes");
  const int major = static_cast<unsigned char>(start[6]);
  const int minor = static_cast<unsigned char>(start[7]);
  if (major < 1 || major > 3 || minor != 0) {
    file.fail(".npy version ", major, ".", minor, " is not supported; 1.0 to 3.0 are");
  }

  std::int64_t length = 0;
  const int length_bytes = major == 1 ? 2 : 4;
  file.read(8, std::as_writable_bytes(std::span(&length, 1)).first(length_bytes));
  if (length > kLongestHeader) {
    file.fail("the header claims ", length, " bytes; the limit is ", kLongestHeader);
  }
  const std::int64_t data_offset = 8 + length_bytes + length;
  if (data_offset > file.size()) {
    file.fail("the file is cut off: its header needs ", data_offset, " bytes, but it has ",
              file.size());
  }

  TensorInfo tensor = HeaderParser(file, file.read_text(8 + length_bytes, length)).parse();
  tensor.offset = data_offset;
  if (shape_overflows(tensor)) file.fail("the shape ", tensor.shape, " overflows");
  if (tensor.nbytes() > file.size() - data_offset) {
    file.fail("the file is cut off: ", tensor.dtype, " of shape ", tensor.shape, " needs ",
              tensor.nbytes(), " bytes of data, but it has ", file.size() - data_offset);
  }
  return tensor;
}

std::string make_npy_header(std::string_view op, DType dtype, const Dims& shape) {
  const std::string_view descr = info_of(dtype).npy;
  if (descr.empty()) {
    fail<TypeError>(op, ".npy has no ", dtype, "; cast with to(), or use save() and safetensors");
  }
  std::string text = concat("{'descr': '", element_size(dtype) == 1 ? "|" : "<", descr,
                            "', 'fortran_order': False, 'shape': ", shape, ", }");
  constexpr std::size_t kPrefix = 10;
  constexpr std::size_t kAlignment = 64;
  text.append(kAlignment - 1 - (kPrefix + text.size()) % kAlignment, ' ');
  text += '\n';
  const std::string version_and_length{1, 0, static_cast<char>(text.size() & 0xff),
                                       static_cast<char>(text.size() >> 8)};
  return concat(kMagic, version_and_length, text);
}

}  // namespace stridemesh::detail
