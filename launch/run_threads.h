#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include <stridemesh/dist/execute/context.h>

namespace stridemesh {

/// The options of run_threads().
struct ThreadOptions {
  /// Where every rank puts its shards.
  Device device = {};
  /// The limits and checks of the job.
  ContextOptions context = {};
  /// A made-up host name for each rank, to try out traffic between hosts. Empty: all on one host.
  std::vector<std::string> hosts = {};
};

namespace detail {
class Communicator;

/// Gets a rank's communicator, which moves host memory, and returns the one to use in its place.
using CommunicatorWrapper =
    std::function<std::unique_ptr<Communicator>(std::unique_ptr<Communicator>)>;

void run_on_threads(int ranks, const std::function<void(const Context&)>& body,
                    const ThreadOptions& options, const CommunicatorWrapper& wrap = {});
}  // namespace detail

/// Runs a job whose ranks are threads of this process. It needs no launcher.
/// @param ranks How many threads it starts.
/// @param body Each thread calls it with its own `const Context&`.
/// @return What the ranks returned, in a vector in rank order, unless that is void.
/// @throws ValueError if `ranks` is below 1. If a rank throws, the ranks that wait get a CommError
///     at once, and the first error is rethrown here.
///
/// @code
/// const auto ranks = sm::run_threads(3, [](const sm::Context& own) { return own.rank(); });
/// assert(ranks == std::vector({0, 1, 2}));
/// @endcode
template <class Body>
auto run_threads(int ranks, Body&& body, const ThreadOptions& options = {}) {
  using Result = std::decay_t<std::invoke_result_t<Body&, const Context&>>;
  if constexpr (std::is_void_v<Result>) {
    detail::run_on_threads(ranks, std::ref(body), options);
  } else {
    std::vector<std::optional<Result>> slots(ranks > 0 ? ranks : 0);
    detail::run_on_threads(
        ranks, [&](const Context& context) { slots[context.rank()].emplace(body(context)); },
        options);
    std::vector<Result> results;
    results.reserve(slots.size());
    for (std::optional<Result>& slot : slots) results.push_back(std::move(*slot));
    return results;
  }
}

}  // namespace stridemesh
