#pragma once

#include <cstdint>
#include <functional>

#include <boost/container/static_vector.hpp>

#include <stridemesh/io/format/file_info.h>

namespace stridemesh::detail {

/// Runs of at least this many bytes are worth a system call each.
inline constexpr std::int64_t kLongRunBytes = 256 << 10;

struct Run {
  std::int64_t begin = 0;
  std::int64_t length = 0;

  std::int64_t end() const { return begin + length; }
};

/// Names a part of a tensor, which is the product of one set of indices per dim: it gives the first
/// run of the set for `dim` at or after `from`, or an empty run. Unsharded dims are not asked for.
using PartRuns = std::function<Run(int dim, std::int64_t from)>;

/// Walks the bytes that a part of a tensor has in a file, in increasing order.
class FileRuns {
 public:
  /// The part has the shape `local_shape`, which is not empty.
  FileRuns(const TensorInfo& tensor, const Dims& local_shape, const PartRuns& part);

  /// The next consecutive bytes, at most `most` of them. Some must be left.
  Run take(std::int64_t most) {
    if (current_.length == 0) advance();
    const Run taken{current_.begin, most < current_.length ? most : current_.length};
    current_ = {taken.end(), current_.length - taken.length};
    return taken;
  }

  /// Whether the part lies in one piece.
  bool is_one_run() const { return is_one_run_; }

 private:
  struct Level {
    int dim;
    std::int64_t stride;  // In bytes.
    bool is_interval;
    Run first;
    Run rest;  // What is left of the run that the walk is in.
  };

  void advance();
  void locate();

  const PartRuns& part_;
  // From the outermost dim in the file to the innermost one that is sharded.
  boost::container::static_vector<Level, kMaxDims> levels_;
  std::int64_t offset_;
  Run current_;
  bool is_one_run_;
};

}  // namespace stridemesh::detail
