#include <algorithm>
#include <cstring>
#include <map>
#include <sstream>

#include <boost/container_hash/hash.hpp>

#include <stridemesh/dense/text.h>
#include <stridemesh/io/sharded/copies.h>

namespace stridemesh::detail {
namespace {

/// Collective. Each rank's `value`.
template <class T>
std::vector<T> from_all_ranks(const FileJob& job, const T& value) {
  const auto texts = job.from_each_rank({reinterpret_cast<const char*>(&value), sizeof value});
  std::vector<T> values(texts.size());
  for (std::size_t k = 0; k < texts.size(); ++k)
    std::memcpy(&values[k], texts[k].data(), sizeof(T));
  return values;
}

/// Digests of what a rank knows of its files without reading their data.
struct Copy {
  std::size_t metadata = 0;
  std::size_t times = 0;     ///< Of the sizes and modification times, which `cp -p` keeps.
  std::size_t identity = 0;  ///< Equal for ranks that read the very same files.
};

Copy copy_of(const Checkpoint& checkpoint) {
  Copy copy{boost::hash_value(checkpoint.info().metadata)};
  for (const FileStamp& stamp : checkpoint.stamps()) {
    boost::hash_combine(copy.times, std::pair(stamp.size, stamp.modified));
    boost::hash_combine(copy.identity, std::pair(stamp.inode, stamp.inode_changed));
  }
  boost::hash_combine(copy.identity, copy.times);
  return copy;
}

/// The runs of `tensor`, from its start, by which copies are compared.
std::vector<Run> runs_to_compare(const TensorInfo& tensor, bool samples_do) {
  constexpr std::int64_t kSample = 4096;
  const std::int64_t bytes = tensor.nbytes();
  if (samples_do && bytes > 3 * kSample) {
    return {{0, kSample}, {bytes / 2, kSample}, {bytes - kSample, kSample}};
  }
  std::vector<Run> runs;
  for (std::int64_t at = 0; at < bytes; at += kLongRunBytes) {
    runs.push_back({at, std::min(kLongRunBytes, bytes - at)});
  }
  return runs;
}

/// This rank's term of a sum that stands for the values in its copy.
std::size_t digest_share(FileJob& job, const Checkpoint& checkpoint,
                         std::span<const TensorInfo> tensors, bool samples_do, WorkShare share) {
  std::size_t sum = 0;
  std::int64_t number = 0;
  std::string bytes;
  for (const TensorInfo& tensor : tensors) {
    job.attempt([&] {
      const std::shared_ptr<const File> file = checkpoint.open(tensor.file);
      const std::vector<Run> runs = runs_to_compare(tensor, samples_do);
      // Each rank takes one stretch, which the disk can read ahead in.
      const std::int64_t turn = (share.turn + number) % share.count;
      const std::int64_t end = std::ssize(runs) * (turn + 1) / share.count;
      for (std::int64_t k = std::ssize(runs) * turn / share.count; k < end; ++k) {
        bytes.resize(runs[k].length);
        file->read(tensor.offset + runs[k].begin, std::as_writable_bytes(std::span(bytes)));
        std::size_t term = boost::hash_value(std::pair(number, k));
        boost::hash_combine(term, std::hash<std::string>()(bytes));
        sum += term;
      }
    });
    ++number;
    job.advance(tensor.nbytes());
  }
  job.check();
  return sum;
}

}  // namespace

void check_same_files(FileJob& job, const Checkpoint& checkpoint,
                      std::span<const TensorInfo> tensors) {
  const int rank = job.context().rank();
  const std::vector<Copy> copies = from_all_ranks(job, copy_of(checkpoint));
  const auto all_have_equal = [&](std::size_t Copy::*digest) {
    return std::ranges::all_of(copies,
                               [&](const Copy& c) { return c.*digest == copies[0].*digest; });
  };
  const auto require = [&](bool is_same, std::string_view what) {
    job.attempt([&] {
      if (is_same) return;
      fail_file(job.op(), checkpoint.path(),
                concat("ranks 0 and ", rank, " find different ", what,
                       " in it; they read copies of different checkpoints, or it was replaced "
                       "while they opened it"));
    });
    job.check();
  };
  if (!all_have_equal(&Copy::metadata))
    require(copies[rank].metadata == copies[0].metadata, "metadata");
  if (all_have_equal(&Copy::identity)) return;

  // The ranks that read one copy share the work.
  WorkShare share{0, 0};
  for (int other = 0; other < std::ssize(copies); ++other) {
    if (other == rank) share.turn = share.count;
    if (copies[other].identity == copies[rank].identity) ++share.count;
  }
  const std::vector<std::size_t> terms = from_all_ranks(
      job, digest_share(job, checkpoint, tensors, all_have_equal(&Copy::times), share));
  std::map<std::size_t, std::size_t> sums;
  for (std::size_t k = 0; k < copies.size(); ++k) sums[copies[k].identity] += terms[k];
  require(sums[copies[rank].identity] == sums[copies[0].identity], "values");
}

void check_same_values(FileJob& job, const DenseTensorMap& tensors, const ProcessMesh& mesh) {
  const int first = mesh.ranks().front();
  std::vector<std::optional<std::size_t>> digests;
  std::string text;
  for (const auto& entry : tensors) {
    std::optional<std::size_t>& digest = digests.emplace_back();
    const DenseTensor& x = entry.second;
    job.attempt([&] {
      if (mesh.position() >= 0) check_has_storage(job.op(), x);
      if (x.has_storage()) digest = digest_of(x, job.block_bytes());
    });
    text += concat(digest.value_or(0), " ");
  }
  std::istringstream expected(job.from_rank(first, text));
  job.check();
  job.attempt([&] {
    auto digest = digests.begin();
    for (const auto& entry : tensors) {
      std::size_t wanted = 0;
      expected >> wanted;
      if ((digest++)->value_or(wanted) == wanted) continue;
      fail<ValueError>(job.op(), in_quotes(entry.first), " is a plain tensor, so it counts as ",
                       "replicated, but its values on ranks ", first, " and ", job.context().rank(),
                       " differ; to keep each rank's, pass from_local() of them with a Shard");
    }
  });
  job.check();
}

}  // namespace stridemesh::detail
