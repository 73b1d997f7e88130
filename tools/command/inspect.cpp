#include <iostream>

#include <boost/json/object.hpp>
#include <boost/json/serialize.hpp>
#include <boost/json/value.hpp>

#include <stridemesh/dense/error.h>
#include <stridemesh/dense/text.h>
#include <stridemesh/io/convert.h>
#include <stridemesh/tools/command/commands.h>
#include <stridemesh/tools/command/progress_line.h>
#include <stridemesh/tools/command/text.h>

namespace stridemesh::command {
namespace {

using detail::concat;
using detail::printable;
namespace json = boost::json;

std::int64_t total_bytes(const FileInfo& info) {
  std::int64_t bytes = 0;
  for (const TensorInfo& tensor : info.tensors) bytes += tensor.nbytes();
  return bytes;
}

std::string file_name(const FileInfo& info, const TensorInfo& tensor) {
  return printable(info.files[tensor.file].filename().native());
}

std::string counted(std::size_t count, std::string_view noun) {
  return concat(count, " ", noun, count == 1 ? "" : "s");
}

/// One huge name must not widen every row.
std::string shortened(std::string_view text) {
  constexpr std::size_t kLongestCell = 200;
  return concat(text.substr(0, kLongestCell), text.size() > kLongestCell ? "..." : "");
}

std::string as_text(const FileInfo& info, std::optional<std::size_t> verified) {
  Table rows{{"name", "dtype", "shape", "size"}};
  if (info.files.size() > 1) rows.front().emplace_back("file");
  std::string notes;
  std::size_t summed = 0;
  for (const TensorInfo& tensor : info.tensors) {
    const std::string name = printable(shortened(tensor.name));
    rows.push_back({name.empty() ? "-" : name,
                    concat(tensor.dtype, tensor.big_endian ? ", big-endian" : ""),
                    concat(tensor.shape, tensor.fortran_order ? ", Fortran order" : ""),
                    format_bytes(tensor.nbytes())});
    if (info.files.size() > 1) rows.back().push_back(file_name(info, tensor));
    for (const std::string& alias : tensor.aliases) {
      notes += concat("alias ", printable(shortened(alias)), ": ", name, "\n");
    }
    if (tensor.checksum) ++summed;
  }
  for (const auto& [name, value] : info.values) {
    notes += concat("value ", printable(shortened(name)), ": ",
                    detail::printable_json(shortened(value.json())), "\n");
  }
  for (const auto& [name, cause] : info.unreadable) {
    notes += concat("unreadable ", printable(shortened(name)), ": it ", cause, "\n");
  }
  const std::string of_all = concat(" of ", counted(info.tensors.size(), "tensor"), "\n");
  notes += concat("stridemesh checksums: ", summed, of_all);
  if (verified) notes += concat("verified by checksum or CRC: ", *verified, of_all);
  for (const auto& [key, value] : info.metadata) {
    notes += concat("metadata ", printable(key), ": ", printable(value), "\n");
  }
  return concat(format_table(rows), "\n", notes, format_totals(info), "\n");
}

json::object as_json_object(const std::map<std::string, std::string>& texts) {
  json::object object;
  for (const auto& [key, text] : texts) object[key] = text;
  return object;
}

std::string as_json(const FileInfo& info, std::optional<std::size_t> verified) {
  json::array tensors;
  for (const TensorInfo& tensor : info.tensors) {
    tensors.push_back(
        json::object{{"name", tensor.name},
                     {"dtype", to_string(tensor.dtype)},
                     {"shape", json::array(tensor.shape.begin(), tensor.shape.end())},
                     {"bytes", tensor.nbytes()},
                     {"file", file_name(info, tensor)},
                     {"aliases", json::array(tensor.aliases.begin(), tensor.aliases.end())},
                     {"has_checksum", tensor.checksum.has_value()}});
  }
  json::object values;  // As text, since they may hold NaN.
  for (const auto& [name, value] : info.values) values[name] = value.json();
  json::object report{{"tensors", tensors},
                      {"metadata", as_json_object(info.metadata)},
                      {"values", values},
                      {"unreadable", as_json_object(info.unreadable)},
                      {"bytes", total_bytes(info)}};
  if (verified) report["verified"] = *verified;
  return detail::printable_json(json::serialize(report)) + '\n';
}

}  // namespace

std::string format_totals(const FileInfo& info) {
  return concat(counted(info.tensors.size(), "tensor"), ", ", format_bytes(total_bytes(info)),
                " in ", counted(info.files.size(), "file"));
}

int inspect(const InspectOptions& options) {
  const FileInfo info = stridemesh::inspect(options.path);
  std::optional<std::size_t> verified;
  try {
    ProgressLine line("verifying", true);
    if (options.verify) verified = verify_checksums(options.path, line.callback());
  } catch (const IoError& error) {
    std::cerr << concat("stridemesh: ", error.what(), "\n");
    return kFailure;
  }
  std::cout << (options.json ? as_json(info, verified) : as_text(info, verified)) << std::flush;
  return kSuccess;
}

}  // namespace stridemesh::command
