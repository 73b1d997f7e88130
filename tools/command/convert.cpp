#include <charconv>
#include <iostream>
#include <map>

#include <stridemesh/dense/error.h>
#include <stridemesh/dense/text.h>
#include <stridemesh/io/convert.h>
#include <stridemesh/tools/command/commands.h>
#include <stridemesh/tools/command/progress_line.h>

namespace stridemesh::command {
namespace {

/// Such as "2GB", "1.5GiB" or "4096".
std::int64_t parse_file_bytes(const std::string& text) {
  const std::map<std::string_view, double> units{
      {"", 1},      {"B", 1},        {"KB", 1e3},     {"MB", 1e6},     {"GB", 1e9},
      {"TB", 1e12}, {"KiB", 0x1p10}, {"MiB", 0x1p20}, {"GiB", 0x1p30}, {"TiB", 0x1p40}};
  double number = 0;
  const auto unit = units.find(std::from_chars(text.data(), text.data() + text.size(), number).ptr);
  const double bytes = unit == units.end() ? 0 : number * unit->second;
  if (!(bytes >= 1 && bytes < 0x1p62)) {
    detail::fail<ValueError>("--max-file-bytes", "expected a size such as 2GB or 512MiB, but got ",
                             detail::in_quotes(text));
  }
  return static_cast<std::int64_t>(bytes);
}

}  // namespace

int convert(const ConvertArguments& arguments) {
  ConvertOptions options{.prefix = arguments.prefix.value_or(""),
                         .verify = !arguments.skips_checks};
  if (arguments.dtype) options.dtype = parse_dtype(*arguments.dtype);
  if (arguments.max_file_bytes)
    options.max_file_bytes = parse_file_bytes(*arguments.max_file_bytes);
  {
    ProgressLine line("converting", true);
    options.progress = line.callback();
    stridemesh::convert(arguments.from, arguments.to, options);
  }
  std::cout << "wrote " << format_totals(stridemesh::inspect(arguments.to)) << '\n' << std::flush;
  return kSuccess;
}

}  // namespace stridemesh::command
