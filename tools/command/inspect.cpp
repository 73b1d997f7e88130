#include <iostream>

#include <boost/json/object.hpp>
#include <boost/json/serialize.hpp>
#include <boost/json/value.hpp>

#include <stridemesh/dense/error.h>
#include <stridemesh/dense/text.h>
#include <stridemesh/io/format/file_info.h>
#include <stridemesh/tools/command/commands.h>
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

std::string as_text(const FileInfo& info) {
  constexpr std::size_t kLongestCell = 200;  // One huge name must not widen every row.
  Table rows{{"name", "dtype", "shape", "size"}};
  if (info.files.size() > 1) rows.front().emplace_back("file");
  for (const TensorInfo& tensor : info.tensors) {
    const std::string name = concat(printable(tensor.name.substr(0, kLongestCell)),
                                    tensor.name.size() > kLongestCell ? "..." : "");
    rows.push_back({name.empty() ? "-" : name,
                    concat(tensor.dtype, tensor.big_endian ? ", big-endian" : ""),
                    concat(tensor.shape, tensor.fortran_order ? ", Fortran order" : ""),
                    format_bytes(tensor.nbytes())});
    if (info.files.size() > 1) rows.back().push_back(file_name(info, tensor));
  }
  std::string text = concat(format_table(rows), "\n");
  for (const auto& [key, value] : info.metadata) {
    text += concat("metadata ", printable(key), ": ", printable(value), "\n");
  }
  return concat(text, counted(info.tensors.size(), "tensor"), ", ", format_bytes(total_bytes(info)),
                " in ", counted(info.files.size(), "file"), "\n");
}

std::string as_json(const FileInfo& info) {
  json::array tensors;
  for (const TensorInfo& tensor : info.tensors) {
    tensors.push_back(json::object{{"name", tensor.name},
                                   {"dtype", to_string(tensor.dtype)},
                                   {"shape", json::array(tensor.shape.begin(), tensor.shape.end())},
                                   {"bytes", tensor.nbytes()},
                                   {"file", file_name(info, tensor)}});
  }
  json::object metadata;
  for (const auto& [key, value] : info.metadata) metadata[key] = value;
  const json::object report{
      {"tensors", tensors}, {"metadata", metadata}, {"bytes", total_bytes(info)}};
  return detail::printable_json(json::serialize(report)) + '\n';
}

}  // namespace

int inspect(const InspectOptions& options) {
  const FileInfo info = stridemesh::inspect(options.path);
  std::cout << (options.json ? as_json(info) : as_text(info)) << std::flush;
  return kSuccess;
}

}  // namespace stridemesh::command
