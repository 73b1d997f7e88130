#pragma once

#include <exception>
#include <functional>
#include <span>
#include <string>
#include <string_view>

#include <stridemesh/io/dense/blocks.h>
#include <stridemesh/io/safetensors.h>

namespace stridemesh::detail {

/// One rank's side of a load or a save. A rank whose disk fails cannot just throw, since the others
/// would wait for it. It keeps the error, skips its own work, and goes on to the next check().
class FileJob {
 public:
  FileJob(std::string_view op, Context context);

  std::string_view op() const { return op_; }
  const Context& context() const { return context_; }
  /// The size of a block, such that blocks and messages together stay under the staging limit.
  std::int64_t block_bytes() const;

  /// Runs `work`, which must not communicate, unless this rank has failed.
  void attempt(const std::function<void()>& work);

  /// Collective. If any rank has failed, all throw.
  void check();
  /// Collective. Counts bytes of whole tensors, and calls check() every so often: a failure then
  /// ends a long job early, and no rank runs so far ahead that it times out waiting.
  void advance(std::int64_t bytes);

  /// Collective. All throw unless all give the same path, and the same text for the tensors.
  void check_same(const std::filesystem::path& path, std::string_view tensors) const;
  /// Collective. The text that rank `root` gives.
  std::string from_rank(int root, std::string_view text) const;
  /// Collective. The text of every rank.
  std::vector<std::string> from_each_rank(std::string_view text) const;

 private:
  std::string_view op_;
  Context context_;
  std::exception_ptr failure_;
  std::int64_t unchecked_bytes_ = 0;
};

/// The one context of the tensors, of which there must be some.
const Context& common_context(std::string_view op, const DistTensorMap& tensors);

/// What ranks must agree on about a tensor and its place in a file.
std::string signature(const TensorInfo& tensor, const DistTensor& x);

/// This rank's shard of `x`, as a part of the global tensor.
PartRuns part_of(const DistTensor& x);

}  // namespace stridemesh::detail
