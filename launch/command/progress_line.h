#pragma once

#include <cstdint>
#include <string>

#include <stridemesh/dense/format/file_info.h>

namespace stridemesh::command {

/// Tells the ranks that this process starts whether it is on a terminal: their stderr is a pipe.
void pass_terminal_to_ranks();

/// Shows a long load or save on one line of stderr, if that is a terminal, and wipes it at the end.
class ProgressLine {
 public:
  /// Only one rank `speaks`.
  ProgressLine(std::string verb, bool speaks);
  ProgressLine(const ProgressLine&) = delete;
  ProgressLine& operator=(const ProgressLine&) = delete;
  ~ProgressLine();

  Progress callback();

 private:
  std::string verb_;
  bool enabled_;
  int percent_shown_ = -1;
};

}  // namespace stridemesh::command
