#include <algorithm>
#include <cstring>
#include <map>

#include <boost/container_hash/hash.hpp>

#include <stridemesh/dense/text.h>
#include <stridemesh/dist/tensor/history_check.h>
#include <stridemesh/dist/tensor/lockstep.h>
#include <stridemesh/dist/transfer/record.h>
#include <stridemesh/io/dense/reader.h>
#include <stridemesh/io/format/checksum.h>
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
  std::size_t checksums = 0;
};

Copy copy_of(const Checkpoint& checkpoint, std::span<const std::size_t> tensors) {
  Copy copy{checkpoint.contents()->metadata_digest};
  for (const std::size_t tensor : tensors) {
    boost::hash_combine(copy.checksums, checkpoint.info().tensors[tensor].checksum.value_or(1));
  }
  for (const FileStamp& stamp : checkpoint.contents()->stamps) {
    boost::hash_combine(copy.times, std::pair(stamp.size, stamp.modified));
    boost::hash_combine(copy.identity, std::pair(stamp.inode, stamp.inode_changed));
  }
  boost::hash_combine(copy.identity, copy.times);
  return copy;
}

/// The runs of a stored box, from its start, by which copies are compared.
std::vector<Run> runs_to_compare(std::int64_t bytes, bool samples_do) {
  constexpr std::int64_t kSample = 4096;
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
                         std::span<const std::size_t> tensors, bool samples_do, WorkShare share) {
  std::size_t sum = 0;
  std::int64_t number = 0;
  std::string bytes;
  for (const std::size_t index : tensors) {
    const TensorInfo& tensor = checkpoint.info().tensors[index];
    const auto add_box = [&](const StoredBox& box) {
      const std::vector<Run> runs =
          runs_to_compare(box.shape.product() * element_size(tensor.dtype), samples_do);
      // Each rank takes one stretch, which the disk can read ahead in.
      const std::int64_t turn = (share.turn + number) % share.count;
      const std::int64_t end = std::ssize(runs) * (turn + 1) / share.count;
      for (std::int64_t k = std::ssize(runs) * turn / share.count; k < end; ++k) {
        bytes.resize(runs[k].length);
        box.file->read(box.offset + runs[k].begin, std::as_writable_bytes(std::span(bytes)));
        std::size_t term = boost::hash_value(std::pair(number, k));
        for (const Dims* dims : {&box.origin, &box.shape, &box.order}) {
          boost::hash_range(term, dims->begin(), dims->end());
        }
        boost::hash_combine(term, std::hash<std::string>()(bytes));
        sum += term;
      }
      ++number;
    };
    job.attempt([&] { checkpoint.for_each_box(index, bounds_of_shape(tensor.shape), add_box); });
    job.advance(tensor.nbytes());
  }
  job.check();
  return sum;
}

/// All of a tensor, or of one box of it, as one rank or one mesh holds it.
struct Replica {
  int rank;        ///< The first that holds a part.
  int entry = -1;  ///< This rank's, if it counts towards the replica's checksum.
};

/// Those that should be equal, for each box. It is empty where there is nothing to compare.
std::vector<std::vector<Replica>> replicas_of(const FileJob& job, const NamedTensor& tensor) {
  const NamedTensor::Holders& holders = tensor.sides[kSource];
  if (holders.blocks.empty() && holders.versions.size() == 1) return {};
  std::map<std::vector<std::int64_t>, std::vector<Replica>> by_box;
  for (const Version& version : holders.versions) {
    const Distribution& layout = *version.layout;
    if (layout.is_pending()) {
      fail<ValueError>(job.op(), in_quotes(tensor.name),
                       " is Partial on one of its several copies, ",
                       "so they cannot be compared; reshard it first");
    }
    const int entry = version.index_on(job.rank());
    const bool counts =
        entry >= 0 && layout.replicated_axes().index_at(layout.mesh, layout.mesh.position()) == 0;
    by_box[{}].push_back({layout.mesh.ranks().front(), counts ? entry : -1});
  }
  for (const Holder& block : holders.blocks) {
    std::vector<std::int64_t> key;
    for (const Range& range : block.entry->box) key.insert(key.end(), {range.begin, range.end});
    if (is_whole(block, tensor.shape)) key.clear();
    std::vector<Replica>& replicas = by_box[key];
    for (const int rank : block.group->ranks) {
      replicas.push_back({rank, rank == job.rank() ? block.index : -1});
    }
  }
  std::vector<std::vector<Replica>> sets;
  for (auto& box : by_box) {
    if (box.second.size() > 1) sets.push_back(std::move(box.second));
  }
  return sets;
}

void check_same_histories(const FileJob& job, const StateSide& sources) {
  const auto check = std::make_shared<HistoryCheck>(job.context());
  HistoryRef unknown;
  unknown.history = new_history();
  for (const NamedTensor& tensor : sources.catalog().tensors()) {
    for (const Version& version : tensor.sides[kSource].versions) {
      if (!version.has_history) continue;
      const int entry = version.index_on(job.rank());
      check->add(entry < 0 ? unknown : history_of(*sources.own()[entry]), version.layout->mesh,
                 tensor.name.empty() ? "the tensor" : concat("the tensor '", tensor.name, "'"));
    }
  }
  check_same_tensors(job.op(), job.context(), check);
}

}  // namespace

std::vector<std::size_t> check_same_files(FileJob& job, const Checkpoint& checkpoint,
                                          std::span<const std::size_t> tensors, bool verifies) {
  const int rank = job.context().rank();
  const std::vector<Copy> copies = from_all_ranks(job, copy_of(checkpoint, tensors));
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
  std::vector<std::size_t> identities(copies.size());
  std::ranges::transform(copies, identities.begin(), &Copy::identity);
  if (all_have_equal(&Copy::identity)) return identities;

  const bool have_same_checksums = all_have_equal(&Copy::checksums);
  std::vector<std::size_t> doubtful(tensors.begin(), tensors.end());
  std::erase_if(doubtful, [&](std::size_t tensor) {
    return verifies && have_same_checksums && checkpoint.info().tensors[tensor].checksum;
  });
  const bool samples_do = have_same_checksums && all_have_equal(&Copy::times);

  // The ranks that read one copy share the work.
  WorkShare share{0, 0};
  for (int other = 0; other < std::ssize(copies); ++other) {
    if (other == rank) share.turn = share.count;
    if (copies[other].identity == copies[rank].identity) ++share.count;
  }
  const std::vector<std::size_t> terms =
      from_all_ranks(job, digest_share(job, checkpoint, doubtful, samples_do, share));
  std::map<std::size_t, std::size_t> sums;
  for (std::size_t k = 0; k < copies.size(); ++k) sums[copies[k].identity] += terms[k];
  require(sums[copies[rank].identity] == sums[copies[0].identity], "values");
  return identities;
}

void check_same_sources(FileJob& job, const StateSide& sources) {
  check_same_histories(job, sources);
  // Each replica is compared with the next, so that no rank has a term for every other.
  ZeroSums differences;
  HostBlock host;
  const std::deque<NamedTensor>& tensors = sources.catalog().tensors();
  const auto pair_of = [](const std::vector<Replica>& replicas, std::size_t k) {
    return static_cast<std::uint64_t>(replicas[k].rank) << 32 | replicas[k + 1].rank;
  };
  job.attempt([&] {
    for (std::size_t t = 0; t < tensors.size(); ++t) {
      for (const std::vector<Replica>& replicas : replicas_of(job, tensors[t])) {
        for (std::size_t k = 0; k < replicas.size(); ++k) {
          if (replicas[k].entry < 0) continue;
          const TransferEntry& entry = *sources.own()[replicas[k].entry];
          const std::uint64_t sum =
              for_each_run({"", entry.local.dtype(), entry.shape}, part_of(entry), values_of(entry),
                           job.block_bytes(), host, nullptr);
          if (k > 0) differences.add({t, pair_of(replicas, k - 1)}, -sum * odd_weight(k - 1));
          if (k + 1 < replicas.size())
            differences.add({t, pair_of(replicas, k)}, sum * odd_weight(k));
        }
      }
    }
  });
  job.check();
  if (const std::optional<ZeroSums::Key> found = differences.find_nonzero(job)) {
    fail<ValueError>(
        job.op(), in_quotes(tensors[found->first].name),
        " counts as replicated, but its values on ranks ", found->second >> 32, " and ",
        found->second & UINT32_MAX,
        " differ; to keep each rank's, pass it as PerRank or give each a name of its own");
  }
}

ValueMap joined_values(FileJob& job, const StateDict& state) {
  RecordWriter shared;
  RecordWriter own;
  for (const auto& [name, value] : state.values()) {
    RecordWriter& out = state.is_per_rank(name) ? own : shared;
    out.text(state.is_per_rank(name) ? name_on_rank(name, job.rank()) : name);
    out.text(value.json());
  }
  ValueMap values;
  std::map<std::string_view, std::size_t> givers;
  for (const RecordWriter* out : {&shared, &own}) {
    const std::vector<std::string> texts = job.distinct_from_each_rank(out->bytes());
    for (std::size_t rank = 0; rank < texts.size(); ++rank) {
      for (RecordReader in(texts[rank]); !in.has_ended();) {
        const std::string name(in.text());
        const StateValue value = StateValue::from_json(std::string(in.text()));
        const auto& [kept_name, kept] = *values.emplace(name, value).first;
        const std::size_t giver = givers.emplace(kept_name, rank).first->second;
        if (kept == value) continue;
        fail<ValueError>(job.op(), in_quotes(name), " is ", in_quotes(kept.json()), " on rank ",
                         giver, " but ", in_quotes(value.json()), " on rank ", rank,
                         "; to keep each rank's, pass it as PerRank");
      }
    }
  }
  return values;
}

}  // namespace stridemesh::detail
