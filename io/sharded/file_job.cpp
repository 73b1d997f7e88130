#include <algorithm>
#include <bit>

#include <boost/container_hash/hash.hpp>

#include <stridemesh/dense/text.h>
#include <stridemesh/dist/execute/context_state.h>
#include <stridemesh/dist/sync/control.h>
#include <stridemesh/dist/tensor/dist_access.h>
#include <stridemesh/io/format/checkpoint.h>
#include <stridemesh/io/sharded/file_job.h>

namespace stridemesh::detail {

FileJob::FileJob(std::string_view op, Context context) : op_(op), context_(std::move(context)) {}

std::int64_t FileJob::block_bytes() const {
  const auto quarter = static_cast<std::uint64_t>(
      std::max(context_.options().staging_bytes / 4, element_size(DType::complex128)));
  return std::min(static_cast<std::int64_t>(std::bit_floor(quarter)), kLargestBlockBytes);
}

void FileJob::attempt(const std::function<void()>& work) {
  if (failure_) return;
  try {
    work();
  } catch (...) {
    failure_ = std::current_exception();
  }
}

void FileJob::check() {
  unchecked_bytes_ = 0;
  agree(context_.state().comm(), op_, [&] {
    if (failure_) std::rethrow_exception(failure_);
  });
}

void FileJob::advance(std::int64_t bytes) {
  constexpr std::int64_t kBytesPerRankAndCheck = std::int64_t{1} << 30;
  unchecked_bytes_ += bytes;
  if (unchecked_bytes_ / context_.world_size() >= kBytesPerRankAndCheck) check();
}

void FileJob::check_same(const std::filesystem::path& path, std::string_view tensors) const {
  const std::string mine = std::to_string(std::hash<std::string_view>()(tensors));
  const std::string first = from_rank(0, mine);
  agree(context_.state().comm(), op_, [&] {
    if (mine == first) return;
    fail<ValueError>(op_, printable(path.native()), ": ranks 0 and ", context_.rank(),
                     " disagree about the path, the tensors or their layouts; all ranks must "
                     "pass the same arguments");
  });
}

std::string FileJob::from_rank(int root, std::string_view text) const {
  return broadcast_bytes(context_.state().comm(), op_, root, text);
}

std::vector<std::string> FileJob::from_each_rank(std::string_view text) const {
  return all_gather_bytes(context_.state().comm(), op_, text);
}

const Context& common_context(std::string_view op, const DistTensorMap& tensors) {
  if (tensors.empty()) fail<ValueError>(op, "no tensors were given");
  const auto& [first_name, first] = *tensors.begin();
  for (const auto& [name, x] : tensors) {
    if (x.context() != first.context()) {
      fail<ValueError>(op, "tensors ", in_quotes(first_name), " and ", in_quotes(name),
                       " belong to different contexts");
    }
  }
  return first.context();
}

std::string signature(const TensorInfo& tensor, const DistTensor& x) {
  std::size_t layout = hash_value(DistAccess::layout(x));
  boost::hash_range(layout, x.mesh().shape().begin(), x.mesh().shape().end());
  boost::hash_combine(layout, x.mesh().ranks());
  return concat(tensor.name, " ", tensor.dtype, " ", tensor.file, " ", tensor.offset, " ", layout,
                "\n");
}

PartRuns part_of(const DistTensor& x) {
  std::vector<IndexSet> held(x.ndim());
  for (int d = 0; d < x.ndim(); ++d) held[d] = x.dist_attr().held(x.context().rank(), d);
  return [held = std::move(held)](int dim, std::int64_t from) {
    const Range run = held[dim].next_run(from);
    return Run{run.begin, run.size()};
  };
}

}  // namespace stridemesh::detail
