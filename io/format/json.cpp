#include <algorithm>
#include <new>
#include <utility>
#include <vector>

#include <boost/json/basic_parser_impl.hpp>
#include <boost/json/parse.hpp>

#include <stridemesh/dense/text.h>
#include <stridemesh/io/format/json.h>

namespace stridemesh::detail {
namespace {

namespace bj = boost::json;
using Kind = JsonValue::Kind;
using Status = boost::system::error_code;

/// Turns the parser's events into complete values with their paths.
class Handler {
 public:
  // NOLINTBEGIN(readability-identifier-naming): the parser asks for these names.
  static constexpr std::size_t max_object_size = kLongestJson;
  static constexpr std::size_t max_array_size = kLongestJson;
  static constexpr std::size_t max_key_size = kLongestJson;
  static constexpr std::size_t max_string_size = kLongestJson;
  // NOLINTEND(readability-identifier-naming)

  explicit Handler(const JsonVisitor& visit) : visit_(visit) {}

  bool on_object_begin(Status& /*status*/) { return open(Kind::object); }
  bool on_array_begin(Status& /*status*/) { return open(Kind::array); }
  bool on_object_end(std::size_t /*size*/, Status& /*status*/) { return close(); }
  bool on_array_end(std::size_t /*size*/, Status& /*status*/) { return close(); }

  bool on_key_part(bj::string_view part, std::size_t /*size*/, Status& /*status*/) {
    return append(part);
  }
  bool on_key(bj::string_view part, std::size_t /*size*/, Status& /*status*/) {
    append(part);
    path_.back().swap(text_);
    text_.clear();
    return true;
  }
  bool on_string_part(bj::string_view part, std::size_t /*size*/, Status& /*status*/) {
    return append(part);
  }
  bool on_string(bj::string_view part, std::size_t /*size*/, Status& /*status*/) {
    append(part);
    emit({Kind::string, text_});
    text_.clear();
    return true;
  }

  bool on_int64(std::int64_t number, bj::string_view /*text*/, Status& /*status*/) {
    return emit({number < 0 ? Kind::other : Kind::count, {}, number});
  }
  bool on_uint64(std::uint64_t /*number*/, bj::string_view /*text*/, Status& /*status*/) {
    return emit({Kind::other});
  }
  bool on_double(double /*number*/, bj::string_view /*text*/, Status& /*status*/) {
    return emit({Kind::other});
  }
  bool on_bool(bool /*value*/, Status& /*status*/) { return emit({Kind::other}); }
  bool on_null(Status& /*status*/) { return emit({Kind::null}); }

  static bool on_document_begin(Status& /*status*/) { return true; }
  static bool on_document_end(Status& /*status*/) { return true; }
  static bool on_number_part(bj::string_view /*text*/, Status& /*status*/) { return true; }
  static bool on_comment_part(bj::string_view /*text*/, Status& /*status*/) { return true; }
  static bool on_comment(bj::string_view /*text*/, Status& /*status*/) { return true; }

 private:
  bool emit(const JsonValue& value) {
    visit_(path_, value);
    return true;
  }
  bool open(Kind kind) {
    emit({kind});
    path_.emplace_back();
    return true;
  }
  bool close() {
    path_.pop_back();
    return true;
  }
  bool append(bj::string_view part) {
    text_.append(part.data(), part.size());
    return true;
  }

  const JsonVisitor& visit_;
  std::vector<std::string> path_;
  std::string text_;
};

}  // namespace

void read_json_object(const File& file, std::string_view what, std::int64_t offset,
                      std::int64_t bytes, const JsonVisitor& visit) try {
  if (bytes > kLongestJson) file.fail(what, " has ", bytes, " bytes; the limit is ", kLongestJson);
  const JsonVisitor visit_inside = [&](JsonPath path, const JsonValue& value) {
    if (!path.empty()) return visit(path, value);
    if (value.kind != Kind::object) file.fail(what, " is not a JSON object");
  };
  bj::parse_options options;
  options.max_depth = kDeepestJson;
  bj::basic_parser<Handler> parser(options, visit_inside);

  constexpr std::int64_t kPiece = 64 << 10;
  const std::int64_t end = offset + bytes;
  do {
    const std::string piece = file.read_text(offset, std::min(kPiece, end - offset));
    const bool more = offset + std::ssize(piece) < end;
    Status status;
    const std::size_t used = parser.write_some(more, piece.data(), piece.size(), status);
    offset += static_cast<std::int64_t>(used);
    if (status == bj::error::too_deep) {
      file.fail(what, " is nested too deeply; the limit is ", kDeepestJson, " levels");
    }
    if (status || used < piece.size()) {
      file.fail(what, " is not valid JSON at byte ", offset, ": ",
                status ? status.message() : "extra data");
    }
  } while (offset < end);
} catch (const std::bad_alloc&) {
  fail<DeviceError>(file.op(), printable(file.shown().native()), ": out of host memory for ", what,
                    ", which has ", bytes, " bytes");
}

std::optional<std::string> parse_json_string(std::string_view json) {
  Status status;
  const bj::value value = bj::parse({json.data(), json.size()}, status);
  if (status || !value.is_string()) return std::nullopt;
  return std::string(value.get_string().data(), value.get_string().size());
}

}  // namespace stridemesh::detail
