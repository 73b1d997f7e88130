#include "report.h"

#include <algorithm>
#include <cmath>
#include <cstdio>

namespace stridemesh::bench {
namespace {

struct Goals {
  double mean;
  double worst;
  double median;
};
constexpr Goals kCpuGoals{0.70, 0.50, 0.60};
constexpr Goals kGpuGoals{0.92, 0.80, 0.80};
constexpr double kShareOfPeer = 0.95;

using Values = std::vector<double>;

double lowest(const Values& values) {
  return values.empty() ? 0 : *std::min_element(values.begin(), values.end());
}

double geometric_mean(const Values& values) {
  double sum = 0;
  for (const double value : values) sum += std::log(value);
  return std::exp(sum / static_cast<double>(values.size()));
}

void print_goal(const char* what, const Values& values, double figure, double goal) {
  if (values.empty()) return;
  std::printf("%-36s %5zu %8.2f %6.2f  %s\n", what, values.size(), figure, goal,
              figure >= goal ? "met" : "MISSED");
}

void print_row(const Result& result) {
  std::printf("%-26s %9.3f %9.3f %6.2f", full_name(*result.of).c_str(), 1e3 * result.floor,
              1e3 * result.time, result.score());
  if (result.two_threads > 0) std::printf(" %10.2f", result.floor / result.two_threads);
  if (result.of->group == Group::random) {
    const DenseTensor& x = result.of->view;
    std::printf("  %s\n", detail::concat(result.of->writes_view ? "to " : "from ", x.dtype(), " ",
                                         x.shape(), " strides ", x.strides())
                              .c_str());
  } else {
    std::printf("\n");
  }
}

}  // namespace

std::string full_name(const Case& c) {
  constexpr std::array kGroups{"read/", "write/", "random/"};
  return kGroups.at(static_cast<std::size_t>(c.group)) + c.name;
}

void print_report(DeviceType device, const std::vector<Result>& results) {
  std::printf("\n%-26s %9s %9s %6s %10s\n", "case", "floor ms", "copy ms", "score", "2 threads");
  Values reads;
  Values writes;
  Values randoms;
  Values against_peer;
  Values speedups;
  for (const Result& result : results) {
    print_row(result);
    const Group group = result.of->group;
    (group == Group::read    ? reads
     : group == Group::write ? writes
                             : randoms)
        .push_back(result.score());
    if (result.of->peer > 0) against_peer.push_back(result.score() / result.of->peer);
    if (result.two_threads > 0) speedups.push_back(result.time / result.two_threads);
  }

  const Goals goals = device == DeviceType::cpu ? kCpuGoals : kGpuGoals;
  std::printf("\n%-36s %5s %8s %6s\n", "goal", "cases", "measured", "least");
  print_goal("read: geometric mean", reads, geometric_mean(reads), goals.mean);
  print_goal("read: lowest score", reads, lowest(reads), goals.worst);
  print_goal("read: lowest share of recorded peer", against_peer, lowest(against_peer),
             kShareOfPeer);
  print_goal("read: lowest speedup of 2 threads", speedups, lowest(speedups), 1);
  print_goal("write: median", writes, median(writes), goals.median);
  print_goal("random: median", randoms, median(randoms), goals.median);
}

}  // namespace stridemesh::bench
