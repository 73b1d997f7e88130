#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

#include <stridemesh/io/format/file_info.h>

namespace stridemesh::command {

/// Tells the ranks that this process starts whether it is on a terminal: their stderr is a pipe.
void pass_terminal_to_ranks();

/// Shows long work on one line of stderr, if that is a terminal, and wipes it at the end.
class ProgressLine {
 public:
  /// Only one rank `speaks`.
  ProgressLine(std::string verb, bool speaks);
  ProgressLine(const ProgressLine&) = delete;
  ProgressLine& operator=(const ProgressLine&) = delete;
  ~ProgressLine();

  /// For a load or a save.
  Progress callback();

  /// Also speaks where stderr is no terminal, with a line every ten seconds.
  void show_count(std::int64_t done, std::int64_t total, std::string_view things);

 private:
  std::string verb_;
  bool enabled_;
  bool logs_;
  std::chrono::steady_clock::time_point last_shown_ = std::chrono::steady_clock::now();
  int percent_shown_ = -1;
};

}  // namespace stridemesh::command
