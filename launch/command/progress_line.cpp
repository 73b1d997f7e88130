#include <cstdlib>
#include <iostream>

#include <unistd.h>

#include <stridemesh/dense/error.h>
#include <stridemesh/launch/command/progress_line.h>
#include <stridemesh/launch/command/text.h>

namespace stridemesh::command {
namespace {

constexpr const char* kVariable = "STRIDEMESH_PROGRESS";
constexpr std::string_view kWipeLine = "\r\x1b[K";
constexpr std::int64_t kSmallestShown = 16 << 20;

bool wants_progress() {
  const char* value = std::getenv(kVariable);
  return value != nullptr ? std::string_view(value) == "1" : isatty(STDERR_FILENO) != 0;
}

}  // namespace

void pass_terminal_to_ranks() { setenv(kVariable, wants_progress() ? "1" : "0", /*replace=*/1); }

ProgressLine::ProgressLine(std::string verb, bool speaks)
    : verb_(std::move(verb)), enabled_(speaks && wants_progress()) {}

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

}  // namespace stridemesh::command
