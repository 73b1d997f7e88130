#pragma once

// The work of `stridemesh verify`, on a context of any kind.

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include <stridemesh/dist/execute/context.h>

namespace stridemesh::command::cases {

/// What was checked. It is equal on all ranks.
struct Tally {
  std::int64_t cases = 0;  ///< That have passed.
  std::int64_t tensors = 0;
  std::int64_t elements = 0;
  std::int64_t refusals = 0;  ///< That the docs predict.
  std::map<std::string, std::int64_t, std::less<>> ops;
};

struct Failure {
  std::uint64_t seed;
  std::vector<std::string> program;  ///< Its last line went wrong.
  std::string fault;
  bool is_agreed;  ///< All ranks have this one. Otherwise they have lost touch.
};

struct Outcome {
  Tally tally;
  std::optional<Failure> failure;
};

/// Runs the cases with the seeds `first`, `first + 1` and so on, until one fails, which is then
/// shrunk. All ranks of the context call it together. `progress` gets the number of cases that are
/// through.
Outcome run_cases(const Context& context, std::uint64_t first, std::int64_t count,
                  const std::function<void(std::int64_t)>& progress = {});

}  // namespace stridemesh::command::cases
