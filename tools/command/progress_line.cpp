#include <cstdlib>
#include <iostream>

#include <unistd.h>

#include <stridemesh/dense/error.h>
#include <stridemesh/dense/parse.h>
#include <stridemesh/tools/command/progress_line.h>
#include <stridemesh/tools/command/text.h>

namespace stridemesh::command {
namespace {

constexpr const char* kVariable = "STRIDEMESH_PROGRESS";
constexpr std::string_view kWipeLine = "\r\x1b[K";
constexpr std::int64_t kSmallestShown = 16 << 20;

/// "1" for a line that is redrawn, "log" for a file or a pipe, and "0" for silence.
std::string progress_style() {
  const char* value = std::getenv(kVariable);
  if (value == nullptr) return isatty(STDERR_FILENO) != 0 ? "1" : "log";
  if (detail::folded(value) == "log") return "log";
  return parse_switch(value, {"init", kVariable}) ? "1" : "0";
}

}  // namespace

void pass_terminal_to_ranks() { setenv(kVariable, progress_style().c_str(), /*replace=*/1); }

// Every rank reads the variable, so that all refuse a bad value.
ProgressLine::ProgressLine(std::string verb, bool speaks)
    : verb_(std::move(verb)),
      enabled_(progress_style() == "1" && speaks),
      logs_(speaks && progress_style() == "log") {}

ProgressLine::~ProgressLine() {
  if (percent_shown_ >= 0) std::cerr << kWipeLine;
}

Progress ProgressLine::callback() {
  return [this](std::int64_t done, std::int64_t total) {
    if (!enabled_ || total < kSmallestShown) return;
    const auto percent = static_cast<int>(done / (total / 100));
    if (percent == percent_shown_) return;
    percent_shown_ = percent;
    std::cerr << detail::concat(kWipeLine, verb_, " ", format_bytes(done), " of ",
                                format_bytes(total), " (", percent, "%)");
  };
}

void ProgressLine::show_count(std::int64_t done, std::int64_t total, std::string_view things) {
  using namespace std::chrono_literals;
  if (!enabled_ && !logs_) return;
  const auto now = std::chrono::steady_clock::now();
  const bool is_first = enabled_ && percent_shown_ < 0;
  if (!is_first && now - last_shown_ < (logs_ ? 10000ms : 100ms)) return;
  last_shown_ = now;
  const auto percent =
      static_cast<int>(100.0 * static_cast<double>(done) / static_cast<double>(total));
  if (enabled_) percent_shown_ = percent;
  std::cerr << detail::concat(logs_ ? "" : kWipeLine, verb_, " ", done, " of ", total, " ", things,
                              " (", percent, "%)", logs_ ? "\n" : "");
}

}  // namespace stridemesh::command
