// Each rank reads the headers and its own shards. Only status and checksums travel between ranks.

#include <algorithm>
#include <map>

#include <boost/container_hash/hash.hpp>

#include <stridemesh/dense/text.h>
#include <stridemesh/dense/trace.h>
#include <stridemesh/dist/execute/context_state.h>
#include <stridemesh/dist/sync/supervisor.h>
#include <stridemesh/dist/tensor/dist_access.h>
#include <stridemesh/dist/transfer/record.h>
#include <stridemesh/io/dense/reader.h>
#include <stridemesh/io/npy.h>
#include <stridemesh/io/sharded/copies.h>
#include <stridemesh/transform/copy.h>

namespace stridemesh {

namespace fs = std::filesystem;

namespace detail {
namespace {

class Load {
 public:
  Load(FileJob& job, StateDict& state, const LoadIntoOptions& options)
      : job_(job), state_(state), options_(options), targets_(job, state, kTarget) {
    for (const NamedTensor& tensor : targets_.catalog().tensors()) add_wanted(tensor);
  }

  Checkpoint::Names names() const {
    Checkpoint::Names names(wanted_.size());
    std::ranges::transform(wanted_, names.begin(), &Wanted::name);
    return names;
  }

  /// `checkpoint` is empty on a rank that has failed to open it.
  SkippedKeys run(const fs::path& path, const std::optional<Checkpoint>& checkpoint) {
    job_.attempt([&] { find_in(*checkpoint); });
    job_.check();
    // Paths may differ, so that each host can read a copy of its own.
    job_.check_same(path, signature(*checkpoint), "the path, the tensors or their options");
    std::vector<std::size_t> tensors(match_.pairs.size());
    std::ranges::transform(match_.pairs, tensors.begin(), &Match::Pair::tensor);
    copies_ = check_same_files(job_, *checkpoint, tensors, options_.verify);
    if (!match_.rivals.empty()) {
      job_.attempt([&] {
        check_rivals(*checkpoint, match_, {job_.rank(), job_.context().world_size()});
      });
      job_.check();
    }
    share_missing_values();
    read_all(*checkpoint, tensors);
    record_histories();
    for (auto& [name, value] : values_) state_.values()[name] = std::move(value);
    return {std::move(match_.missing), std::move(match_.unexpected)};
  }

 private:
  void add_wanted(const NamedTensor& tensor) {
    const NamedTensor* const tie = targets_.tie_of(tensor);
    const std::size_t first = wanted_.size();
    const auto add = [&](DType dtype) {
      if (std::ranges::count(std::span(wanted_).subspan(first), dtype, &Wanted::dtype) > 0) return;
      wanted_.push_back({tensor.name, dtype, tensor.shape, tie != nullptr ? tie->name : ""});
      named_.push_back(&tensor);
    };
    for (const Version& version : tensor.sides[kTarget].versions) add(version.dtype);
    for (const Holder& block : tensor.sides[kTarget].blocks) add(block.entry->dtype);
  }

  void find_in(const Checkpoint& checkpoint) {
    const ValueMap& stored = checkpoint.info().values;
    const auto count = stored.find(kRankCountName);
    const int ranks = job_.context().world_size();
    const bool has_other_ranks = count != stored.end() && count->second != StateValue(ranks);
    const auto is_skipped = [&](std::string_view name) {
      if (!has_other_ranks || !is_per_rank_name(name)) return false;
      if (options_.skip_per_rank) return true;
      fail<ValueError>(job_.op(), in_quotes(name.substr(0, name.rfind('@'))), " is PerRank, and ",
                       printable(checkpoint.path().native()), " has it for ", count->second.json(),
                       " ranks, not ", ranks, "; skip_per_rank leaves such entries as they are");
    };
    for (Wanted& target : wanted_) target.is_skipped = is_skipped(target.name);
    for (const auto& entry : state_.values()) {
      const bool is_own = state_.is_per_rank(entry.first);
      const std::string name = is_own ? name_on_rank(entry.first, job_.rank()) : entry.first;
      const bool skips = is_skipped(name);
      if (const auto found = stored.find(name); found != stored.end() && !skips) {
        values_.emplace(entry.first, found->second);
      } else if (options_.strict && !skips) {
        fail<ValueError>(job_.op(), printable(checkpoint.path().native()), " has no value ",
                         in_quotes(name),
                         stored.contains(name_on_rank(name, 0)) ? "; it was saved as PerRank" : "");
      } else {
        missing_values_.text(name);
      }
    }
    match_ = match_targets(checkpoint, wanted_, options_.strict);
  }

  std::size_t signature(const Checkpoint& checkpoint) const {
    std::size_t digest = options_.verify ? 1 : 0;
    for (const Match::Pair& pair : match_.pairs) {
      const TensorInfo& tensor = checkpoint.info().tensors[pair.tensor];
      boost::hash_combine(digest,
                          std::tuple(pair.wanted, tensor.dtype, tensor.file, tensor.offset));
    }
    return digest;
  }

  void share_missing_values() {
    std::vector<std::string>& names = match_.missing;
    for (const std::string& text : job_.distinct_from_each_rank(missing_values_.bytes())) {
      for (RecordReader in(text); !in.has_ended();) names.emplace_back(in.text());
    }
    for (std::string& name : names) {
      if (is_per_rank_name(name)) name.resize(name.rfind('@'));
    }
    std::ranges::sort(names);
    names.erase(std::unique(names.begin(), names.end()), names.end());
  }

  /// Calls `visit(entry, holder)` for this rank's targets of a pair.
  template <class Visit>
  void for_own_targets(const Match::Pair& pair, const Visit& visit) const {
    const auto consider = [&](const Holder& holder) {
      if (holder.group->is_own && holder.entry->dtype == wanted_[pair.wanted].dtype) {
        visit(*targets_.own()[holder.index], holder);
      }
    };
    const NamedTensor::Holders& holders = named_[pair.wanted]->sides[kTarget];
    for (const Version& version : holders.versions)
      std::ranges::for_each(version.holders, consider);
    std::ranges::for_each(holders.blocks, consider);
  }

  void read_all(const Checkpoint& checkpoint, std::span<const std::size_t> tensors) {
    const std::vector<TensorInfo>& stored = checkpoint.info().tensors;
    std::int64_t own_bytes = 0;
    std::int64_t all_bytes = 0;
    std::vector<std::size_t> own_tensors;
    for (const Match::Pair& pair : match_.pairs) {
      all_bytes += stored[pair.tensor].nbytes();
      for_own_targets(pair, [&](const TransferEntry& entry, const Holder& holder) {
        if (holder.entry->is_empty) return;
        own_bytes += entry.local.numel() * element_size(stored[pair.tensor].dtype);
        own_tensors.push_back(pair.tensor);
      });
    }
    CheckpointReader reader(checkpoint, own_tensors, {options_.verify, job_.block_bytes()},
                            {options_.progress, own_bytes, all_bytes});
    // The ranks of a host start at different places, so that they do not all wait for the same
    // pages to come from the disk.
    const Hosts& hosts = job_.context().state().hosts;
    const std::vector<int>& neighbours = hosts.ranks_on(hosts.host_of(job_.rank()));
    const std::int64_t turn = std::ranges::find(neighbours, job_.rank()) - neighbours.begin();
    for (std::size_t begin = 0, end = 0; begin < tensors.size(); begin = end) {
      std::vector<std::int64_t> starts{0};
      while (end < tensors.size() && starts.back() < job_.bytes_per_check()) {
        starts.push_back(starts.back() + stored[tensors[end++]].nbytes());
      }
      const std::size_t first =
          std::ranges::lower_bound(starts, starts.back() / std::ssize(neighbours) * turn) -
          starts.begin();
      for (std::size_t step = 0; step < end - begin; ++step) {
        const std::size_t k = begin + (first + step) % (end - begin);
        job_.attempt([&] { read_pair(reader, k, stored[tensors[k]].checksum.value_or(0)); });
      }
      job_.advance(starts.back());
    }
    job_.attempt([&] { reader.finish(); });
    job_.check();
    if (const auto found = errors_.find_nonzero(job_))
      refuse_corrupt(checkpoint, tensors[found->first]);
  }

  void read_pair(CheckpointReader& reader, std::size_t number, std::uint64_t checksum) {
    const Match::Pair& pair = match_.pairs[number];
    bool has_read_part = false;
    for_own_targets(pair, [&](const TransferEntry& entry, const Holder& holder) {
      const DenseTensor target = values_of(entry);
      begin_write(target);
      if (entry.attr) {
        read_shard(reader, number, entry, checksum);
      } else if (is_whole(holder, entry.shape)) {
        reader.read_whole(pair.tensor, target, pair.scale);
      } else {
        reader.read(pair.tensor, part_of(entry), target, pair.scale);
        has_read_part = true;
      }
    });
    if (has_read_part && reader.verifies(pair.tensor)) sum_for_blocks(reader, number, checksum);
  }

  /// The shards of each replica cover the tensor once, so their sums make up its checksum.
  void read_shard(CheckpointReader& reader, std::size_t number, const TransferEntry& entry,
                  std::uint64_t checksum) {
    const Match::Pair& pair = match_.pairs[number];
    const Distribution& layout = DistAccess::layout(*entry.attr);
    const int position = layout.mesh.position();
    const DenseTensor target = values_of(entry);
    // Of the ranks along Partial axes, the first takes the value and the others the identity.
    if (layout.partial.index_at(layout.mesh, position) != 0) {
      if (target.numel() > 0) fill_(target, identity_of(layout.reduce, target.dtype()));
      return;
    }
    const std::uint64_t sum = reader.read(pair.tensor, part_of(entry), target, pair.scale);
    if (!reader.verifies(pair.tensor)) return;
    const int first = layout.replicated_axes().offset_at(layout.mesh, position);
    errors_.add({number, layout.mesh.ranks()[first]}, sum - (position == first ? checksum : 0));
  }

  /// Blocks may overlap or leave gaps, so the ranks that read them from one copy of the file share
  /// one more pass over the whole tensor.
  void sum_for_blocks(CheckpointReader& reader, std::size_t number, std::uint64_t checksum) {
    const Match::Pair& pair = match_.pairs[number];
    const Wanted& wanted = wanted_[pair.wanted];
    std::set<int> readers;
    for (const Holder& block : named_[pair.wanted]->sides[kTarget].blocks) {
      if (is_whole(block, wanted.shape) || block.entry->dtype != wanted.dtype) continue;
      for (const int rank : block.group->ranks) {
        if (copies_[rank] == copies_[job_.rank()]) readers.insert(rank);
      }
    }
    const WorkShare share{std::distance(readers.begin(), readers.find(job_.rank())),
                          std::ssize(readers)};
    errors_.add({number, *readers.begin()},
                reader.sum(pair.tensor, share) - (share.turn == 0 ? checksum : 0));
  }

  void record_histories() const {
    const RankSet& ranks = job_.context().state().supervisor().rank_sets().of({});
    for (const TransferEntry& entry : state_.tensors().entries()) {
      if (!entry.history || std::ranges::binary_search(match_.missing, entry.name)) continue;
      const Distribution& layout = DistAccess::layout(*entry.attr);
      Origin(entry.name.empty() ? job_.op() : concat(job_.op(), " of '", entry.name, "'"),
             layout.mesh)
          .add_turn(ranks, ranks.last_turn())
          .record_write(history_of(entry), layout, 0, true);
    }
  }

  FileJob& job_;
  StateDict& state_;
  const LoadIntoOptions& options_;
  StateSide targets_;
  std::vector<Wanted> wanted_;             // Of all ranks.
  std::vector<const NamedTensor*> named_;  // For each of those.
  Match match_;
  ValueMap values_;
  RecordWriter missing_values_;
  std::vector<std::size_t> copies_;
  ZeroSums errors_;
};

DistTensor make_target(std::string_view op, const std::string& name, const TensorInfo& tensor,
                       const ProcessMesh& mesh, const PlacementRule& rule, const DistTensor* tied) {
  Placements placements = rule(name, tensor.shape);
  if (placements.empty()) placements.assign(mesh.ndim(), Replicate());
  const std::string label = name.empty() ? std::string(op) : concat(op, " ", in_quotes(name));
  const Distribution layout = Distribution::from(label, mesh, tensor.shape, placements);
  if (tied != nullptr && DistAccess::layout(*tied) == layout) return *tied;
  return allocating(op, "a shard of " + describe(tensor), tensor.nbytes(),
                    [&] { return allocate(label, layout, tensor.dtype, mesh.context().device()); });
}

DistTensorMap load_new(std::string_view op, const fs::path& path, Format format,
                       const ProcessMesh& mesh, const PlacementRule& rule,
                       const LoadOptions& options) {
  const TraceScope span(op);
  FileJob job(op, mesh.context());
  std::optional<Checkpoint> checkpoint;
  DistTensorMap targets;
  StateDict state;
  job.attempt([&] {
    const auto names = as_names(options.names);
    checkpoint.emplace(op, path, format, names);
    // A misspelt name would quietly replicate a tensor.
    for (const auto& entry : rule.table()) checkpoint->at(entry.first);
    std::map<const TensorInfo*, const DistTensor*> made;
    for (const auto& [name, tensor] : checkpoint->select(names)) {
      const DistTensor*& last = made[tensor];
      last = &targets.emplace(name, make_target(op, name, *tensor, mesh, rule, last)).first->second;
    }
    state.add("", targets);
  });
  const LoadIntoOptions own{.progress = options.progress, .verify = options.verify};
  Load(job, state, own).run(path, checkpoint);
  return targets;
}

SkippedKeys load_existing(std::string_view op, const Context& context, const fs::path& path,
                          Format format, StateDict& state, const LoadIntoOptions& options) {
  const TraceScope span(op);
  FileJob job(op, context);
  Load load(job, state, options);
  std::optional<Checkpoint> checkpoint;
  job.attempt([&] { checkpoint.emplace(op, path, format, load.names()); });
  return load.run(path, checkpoint);
}

}  // namespace

FileInfo inspect_together(std::string_view op, const Context& context, const fs::path& path) {
  FileJob job(op, context);
  std::optional<Checkpoint> checkpoint;
  job.attempt([&] { checkpoint.emplace(op, path, Format::named); });
  job.check();
  return checkpoint->info();
}

}  // namespace detail

Placements PlacementRule::operator()(const std::string& name, const Dims& shape) const {
  if (function_) return function_(name, shape);
  const auto found = table_.find(name);
  return found == table_.end() ? Placements() : found->second;
}

DistTensor load_npy(const fs::path& path, const ProcessMesh& mesh, const Placements& placements,
                    const Progress& progress) {
  return detail::load_new("load_npy", path, detail::Format::npy, mesh, {{"", placements}},
                          {.progress = progress})
      .at("");
}

void load_npy_into(const fs::path& path, const DistTensor& target, const Progress& progress) {
  StateDict state;
  state.add("", target);
  detail::load_existing("load_npy_into", target.context(), path, detail::Format::npy, state,
                        {.progress = progress});
}

DistTensorMap load(const fs::path& path, const ProcessMesh& mesh, const PlacementRule& placements,
                   const LoadOptions& options) {
  return detail::load_new("load", path, detail::Format::named, mesh, placements, options);
}

SkippedKeys load_into(const fs::path& path, const DistTensorMap& targets,
                      const Progress& progress) {
  return load_into(path, targets, LoadIntoOptions{.progress = progress});
}

SkippedKeys load_into(const fs::path& path, const DistTensorMap& targets,
                      const LoadIntoOptions& options) {
  StateDict state;
  state.add("", targets);
  return load_into(detail::common_context("load_into", targets), path, state, options);
}

SkippedKeys load_into(const Context& context, const fs::path& path, StateDict& state,
                      const LoadIntoOptions& options) {
  return detail::load_existing("load_into", context, path, detail::Format::named, state, options);
}

std::optional<fs::path> latest_checkpoint(const Context& context, const fs::path& folder) {
  detail::FileJob job("latest_checkpoint", context);
  std::optional<fs::path> found;
  if (job.rank() == 0) job.attempt([&] { found = latest_checkpoint(folder); });
  job.check();
  const std::string name = job.from_rank(0, found ? found->filename().native() : "");
  return name.empty() ? std::nullopt : std::optional(folder / name);
}

}  // namespace stridemesh
