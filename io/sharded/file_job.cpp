#include <algorithm>
#include <bit>
#include <map>
#include <new>

#include <stridemesh/dense/text.h>
#include <stridemesh/dist/execute/context_state.h>
#include <stridemesh/dist/sync/control.h>
#include <stridemesh/dist/transfer/record.h>
#include <stridemesh/io/dense/blocks.h>
#include <stridemesh/io/format/checksum.h>
#include <stridemesh/io/sharded/background_save.h>
#include <stridemesh/io/sharded/file_job.h>

namespace stridemesh::detail {

FileJob::FileJob(std::string_view op, Context context) : op_(op), context_(std::move(context)) {
  wait_for_save(context_);
}

std::int64_t FileJob::block_bytes() const {
  const auto quarter = static_cast<std::uint64_t>(
      std::max(context_.options().staging_bytes / 4, element_size(DType::complex128)));
  return std::min(static_cast<std::int64_t>(std::bit_floor(quarter)), kLargestBlockBytes);
}

void FileJob::keep_failure() {
  try {
    throw;
  } catch (const std::bad_alloc&) {
    failure_ = std::make_exception_ptr(
        DeviceError(concat("[", op_, "] rank ", rank(), " is out of host memory")));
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
  unchecked_bytes_ += bytes;
  if (unchecked_bytes_ >= bytes_per_check()) check();
}

void FileJob::check_same(const std::filesystem::path& path, std::size_t digest,
                         std::string_view what) {
  const std::string first = from_rank(0, std::to_string(digest));
  attempt([&] {
    if (std::to_string(digest) == first) return;
    fail<ValueError>(op_, printable(path.native()), ": ranks 0 and ", rank(), " disagree about ",
                     what, "; all ranks must pass the same arguments");
  });
  check();
}

std::string FileJob::from_rank(int root, std::string_view text) const {
  return broadcast_bytes(context_.state().comm(), op_, root, text);
}

std::vector<std::string> FileJob::from_each_rank(std::string_view text) const {
  return all_gather_bytes(context_.state().comm(), op_, text);
}

std::vector<std::string> FileJob::distinct_from_each_rank(std::string_view text) const {
  const std::vector<std::string> digests =
      from_each_rank(concat(std::hash<std::string_view>()(text), " ", text.size()));
  const bool speaks = std::ranges::find(digests, digests[rank()]) == digests.begin() + rank();
  return from_each_rank(speaks ? text : std::string_view());
}

std::optional<ZeroSums::Key> ZeroSums::find_nonzero(const FileJob& job) const {
  std::uint64_t own = 0;
  for (const Term& term : terms_) {
    own += odd_weight(odd_weight(term.key.first) + term.key.second) * term.value;
  }
  std::uint64_t total = 0;
  for (const std::string& text : job.from_each_rank(std::to_string(own)))
    total += std::stoull(text);
  if (total == 0) return std::nullopt;

  RecordWriter out;
  for (const Term& term : terms_) {
    for (const std::uint64_t number : {term.key.first, term.key.second, term.value}) {
      out.number(number);
    }
  }
  std::map<Key, std::uint64_t> sums;
  for (const std::string& terms : job.from_each_rank(out.bytes())) {
    for (RecordReader in(terms); !in.has_ended();) {
      std::uint64_t& sum = sums[Key{in.number<std::uint64_t>(), in.number<std::uint64_t>()}];
      sum += in.number<std::uint64_t>();
    }
  }
  return std::ranges::find_if(sums, [](const auto& sum) { return sum.second != 0; })->first;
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

}  // namespace stridemesh::detail
