#pragma once

#include <cstdint>
#include <span>

#include <boost/container/small_vector.hpp>
#include <boost/container/static_vector.hpp>

#include <stridemesh/dist/layout/index_set.h>
#include <stridemesh/io/format/checkpoint.h>

namespace stridemesh::detail {

/// Runs of at least this many bytes are worth a system call each.
inline constexpr std::int64_t kLongRunBytes = 256 << 10;

struct Run {
  std::int64_t begin = 0;
  std::int64_t length = 0;

  std::int64_t end() const { return begin + length; }
};

/// Some elements of a tensor: the product of one set of indices for each dim.
using TensorPart = boost::container::small_vector<IndexSet, 2>;

TensorPart whole_of(const Dims& shape);
Dims shape_of(const TensorPart& part);

/// Walks the bytes that a part of a tensor has in a file, in increasing order.
class FileRuns {
 public:
  /// `part` lies inside the box, is not empty, and outlives this.
  FileRuns(const StoredBox& box, std::int64_t element_bytes, const TensorPart& part);

  /// The next consecutive bytes, at most `most` of them. Some must be left.
  Run take(std::int64_t most) {
    if (current_.length == 0) advance();
    const Run taken{current_.begin, most < current_.length ? most : current_.length};
    current_ = {taken.end(), current_.length - taken.length};
    return taken;
  }

  /// Runs of one length, `stride` apart.
  struct Rows {
    Run first;
    std::int64_t count;
    std::int64_t stride;
  };
  /// take() of as many runs as follow at equal distances, which spares the walk for each of them.
  Rows take_rows(std::int64_t most);

  /// Whether the part lies in one piece.
  bool is_one_run() const { return is_one_run_; }

 private:
  struct Level {
    const IndexSet* indices;
    std::int64_t stride;  // In bytes.
    Range first;
    Range rest;  // What is left of the run that the walk is in.
  };

  void advance();
  void locate();

  // From the outermost dim in the file to the innermost one that is sharded.
  boost::container::static_vector<Level, kMaxDims> levels_;
  std::int64_t offset_;  // Of where the tensor's first element would be.
  Run current_;
  bool is_one_run_;
};

}  // namespace stridemesh::detail
