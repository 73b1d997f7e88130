#pragma once

#include <ctime>

#include <benchmark/benchmark.h>

#include "cases.h"

namespace stridemesh::bench {

/// Median times, in seconds.
struct Result {
  const Case* of;
  double floor = 0;
  double time = 0;
  double two_threads = 0;  ///< 0 if it was not measured.

  double score() const { return floor / time; }
};

/// Random bytes and room for an output, shared by all cases.
class Workbench {
 public:
  Workbench(Device device, clockid_t clock, const std::vector<Case>& cases);

  /// Checks the copy, then times it and its floor in turn. Throws if the output is wrong.
  Result measure(const Case& c, benchmark::State& state) const;

 private:
  /// Compares with an index loop. Returns the bytes in cache lines read, plus the bytes written.
  std::int64_t check(const DenseTensor& target, const DenseTensor& source) const;

  template <class Work>
  double seconds(const Work& work) const;

  Device device_;
  clockid_t clock_;
  DenseTensor host_input_;
  DenseTensor input_;
  DenseTensor output_;
};

double median(std::vector<double> values);

}  // namespace stridemesh::bench
