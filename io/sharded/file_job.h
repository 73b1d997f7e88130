#pragma once

#include <exception>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <stridemesh/io/safetensors.h>

namespace stridemesh::detail {

/// One rank's side of a load or a save. A rank whose disk fails cannot just throw, since the others
/// would wait for it. It keeps the error, skips its own work, and goes on to the next check().
class FileJob {
 public:
  /// Collective. It waits for the context's save in flight, and throws that one's error.
  FileJob(std::string_view op, Context context);

  std::string_view op() const { return op_; }
  const Context& context() const { return context_; }
  int rank() const { return context_.rank(); }
  /// The size of a block, such that blocks and messages together stay under the staging limit.
  std::int64_t block_bytes() const;

  /// Runs `work`, which must not communicate, unless this rank has failed.
  template <class Work>
  void attempt(const Work& work) {
    if (failure_) return;
    try {
      work();
    } catch (...) {
      keep_failure();
    }
  }

  /// Collective. If any rank has failed, all throw.
  void check();
  /// Collective. Counts bytes of whole tensors, and calls check() every so often: a failure then
  /// ends a long job early, and no rank runs so far ahead that it times out waiting.
  void advance(std::int64_t bytes);
  std::int64_t bytes_per_check() const { return std::int64_t{context_.world_size()} << 30; }

  /// Collective. All throw unless all give the same `digest`, which is of `what`.
  void check_same(const std::filesystem::path& path, std::size_t digest, std::string_view what);
  /// Collective. The text that rank `root` gives.
  std::string from_rank(int root, std::string_view text) const;
  /// Collective. The text of every rank.
  std::vector<std::string> from_each_rank(std::string_view text) const;
  /// Collective. The same, but a text that a lower rank gives too is left empty, and does not
  /// travel.
  std::vector<std::string> distinct_from_each_rank(std::string_view text) const;

 private:
  void keep_failure();

  std::string_view op_;
  Context context_;
  std::exception_ptr failure_;
  std::int64_t unchecked_bytes_ = 0;
};

/// Sums, each of which should be 0 once all ranks have added their terms. While they are, one
/// number from each rank shows it.
class ZeroSums {
 public:
  using Key = std::pair<std::uint64_t, std::uint64_t>;

  void add(Key key, std::uint64_t term) { terms_.push_back({key, term}); }
  /// Collective. The lowest key whose sum is not 0.
  std::optional<Key> find_nonzero(const FileJob& job) const;

 private:
  struct Term {
    Key key;
    std::uint64_t value;
  };

  std::vector<Term> terms_;
};

/// The one context of the tensors, of which there must be some.
const Context& common_context(std::string_view op, const DistTensorMap& tensors);

}  // namespace stridemesh::detail
