#include <iostream>

#include <stridemesh/dense/error.h>
#include <stridemesh/dense/parse.h>
#include <stridemesh/io/convert.h>
#include <stridemesh/tools/command/commands.h>
#include <stridemesh/tools/command/progress_line.h>

namespace stridemesh::command {

int convert(const ConvertArguments& arguments) {
  ConvertOptions options{.prefix = arguments.prefix.value_or(""),
                         .verify = !arguments.skips_checks};
  if (arguments.dtype) options.dtype = parse_dtype(*arguments.dtype, {"--dtype"});
  if (arguments.max_file_bytes)
    options.max_file_bytes = parse_bytes(*arguments.max_file_bytes, {"--max-file-bytes"});
  {
    ProgressLine line("converting", true);
    options.progress = line.callback();
    stridemesh::convert(arguments.from, arguments.to, options);
  }
  std::cout << "wrote " << format_totals(stridemesh::inspect(arguments.to)) << '\n' << std::flush;
  return kSuccess;
}

}  // namespace stridemesh::command
