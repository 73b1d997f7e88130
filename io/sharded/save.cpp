// Rank 0 creates the drafts, every rank writes its own bytes into them and syncs, and rank 0 writes
// the headers and puts the files in place once all have reported. No byte is written twice.

#include <algorithm>

#include <boost/container_hash/hash.hpp>

#include <stridemesh/dense/in_flight.h>
#include <stridemesh/dense/trace.h>
#include <stridemesh/dist/execute/schedule.h>
#include <stridemesh/io/dense/writer.h>
#include <stridemesh/io/format/match.h>
#include <stridemesh/io/npy.h>
#include <stridemesh/io/sharded/background_save.h>
#include <stridemesh/io/sharded/copies.h>
#include <stridemesh/io/sharded/reports.h>

namespace stridemesh {

namespace fs = std::filesystem;

namespace detail {
namespace {

std::size_t signature_of(const SavePlan& plan) {
  std::size_t digest = std::hash<std::string>()(plan.path);
  boost::hash_combine(digest, plan.keep_last.value_or(0));
  for (const SavePlan::Output& file : plan.files) {
    boost::hash_combine(digest, std::hash<std::string>()(file.header));
  }
  return digest;
}

/// Collective. It checks all that can be checked, and then rank 0 creates the drafts.
AgreedSave agree_on_save(FileJob& job, const StateSide& sources, const StateDict& state,
                         const fs::path& path, Format format, const SaveOptions& options,
                         bool stores_ties_once) {
  const Context& context = job.context();
  const bool leads = job.rank() == 0;
  const bool sees_folder = leads && saves_as_folder(path, format, options);
  const bool is_folder = job.from_rank(0, sees_folder ? "folder" : "file") == "folder";
  ValueMap values = joined_values(job, state);

  AgreedSave save{.plan = nullptr,
                  .rank = job.rank(),
                  .ranks = context.world_size(),
                  .timeout = context.options().timeout};
  job.attempt([&] {
    std::vector<TensorInfo> tensors = tensors_to_save(job.op(), sources, stores_ties_once);
    if (std::ranges::any_of(tensors, is_per_rank_name, &TensorInfo::name) ||
        std::ranges::any_of(values, is_per_rank_name, &ValueMap::value_type::first)) {
      values[kRankCountName] = save.ranks;
    }
    save.plan = std::make_unique<SavePlan>(plan_save(
        job.op(), path, format, is_folder, std::move(tensors), std::move(values), options));
  });
  job.check();
  job.check_same(path, signature_of(*save.plan), "the path or the options");
  check_same_sources(job, sources);

  if (leads) job.attempt([&] { save.pending = std::make_unique<PendingSave>(*save.plan); });
  job.check();
  save.drafts = job.from_rank(0, leads ? save.pending->drafts().native() : "");
  return save;
}

std::int64_t bytes_of(const SavePlan& plan, const Share& share) {
  return share.values.numel() * element_size(plan.tensors[share.tensor].dtype);
}

Handle allocate_host(const FileJob& job, std::string_view what, std::int64_t bytes) {
  return allocating(job.op(), what, bytes, [&] {
    return backend_of(job.op(), job.context().device()).allocate_pinned(std::max(bytes, 1L));
  });
}

/// The pieces in order, as many at a time as fit into a block on every rank. A batch stays within
/// one file.
std::vector<std::span<const GatheredPiece>> batches_of(const FileJob& job, const SavePlan& plan,
                                                       std::span<const GatheredPiece> pieces,
                                                       std::int64_t& own_room) {
  std::vector<std::span<const GatheredPiece>> batches;
  while (!pieces.empty()) {
    std::vector<std::int64_t> rooms(job.context().world_size());
    std::size_t count = 0;
    for (const GatheredPiece& piece : pieces) {
      const std::int64_t room = rooms[piece.rank] + HostArena::room_for(piece.bytes);
      const bool fits = rooms[piece.rank] == 0 || room <= job.block_bytes();
      if (!fits || plan.tensors[piece.tensor].file != plan.tensors[pieces[0].tensor].file) break;
      rooms[piece.rank] = room;
      ++count;
    }
    own_room = std::max(own_room, rooms[job.rank()]);
    batches.push_back(pieces.first(count));
    pieces = pieces.subspan(count);
  }
  return batches;
}

/// Collective. Returns this rank's terms of the checksums.
std::vector<std::uint64_t> write_shares(FileJob& job, const StateSide& sources,
                                        const AgreedSave& save,
                                        const stridemesh::Progress& progress) {
  const SavePlan& plan = *save.plan;
  const Shares shares(job, sources, plan);
  std::int64_t own_bytes = 0;
  for (const Share& share : shares.own) own_bytes += bytes_of(plan, share);
  for (const GatheredPiece& piece : shares.pieces)
    own_bytes += piece.rank == job.rank() ? piece.bytes : 0;
  std::int64_t room = 0;
  const auto batches = batches_of(job, plan, shares.pieces, room);

  std::optional<DraftWriter> writer;
  Handle memory;
  job.attempt([&] {
    if (room > 0) memory = allocate_host(job, "a block", room);
    writer.emplace(plan, save.drafts, save.mode(), job.block_bytes(),
                   ProgressMeter(progress, own_bytes, plan.data_bytes()));
  });
  job.check();  // A rank on another file system fails here, before any work.
  const auto write = [&](const Share& share) {
    job.attempt([&] { writer->write(share.tensor, share.part, share.values); });
  };
  auto share = shares.own.begin();
  auto batch = batches.begin();
  for (std::size_t tensor = 0; tensor < plan.tensors.size(); ++tensor) {
    for (; share != shares.own.end() && share->tensor == tensor; ++share) write(*share);
    for (; batch != batches.end() && batch->back().tensor == tensor; ++batch) {
      HostArena arena(static_cast<std::byte*>(memory.get()));
      std::ranges::for_each(gather_pieces(job, sources, plan, *batch, arena), write);
    }
    job.advance(plan.tensors[tensor].nbytes());
  }
  std::vector<std::uint64_t> checksums;
  job.attempt([&] {
    checksums = writer->finish();
    if (job.rank() > 0) leave_report(plan, save.drafts, job.rank(), checksums);
  });
  writer.reset();
  job.check();
  return checksums;
}

void save_now(std::string_view op, const Context& context, const fs::path& path, Format format,
              const StateDict& state, const SaveOptions& options, bool stores_ties_once) {
  const TraceScope span(op);
  FileJob job(op, context);
  const StateSide sources(job, state, kSource);
  AgreedSave save = agree_on_save(job, sources, state, path, format, options, stores_ties_once);
  std::vector<std::uint64_t> checksums = write_shares(job, sources, save, options.progress);
  job.attempt([&] {
    if (!save.pending) return;
    collect_reports(
        *save.plan, save.drafts, save.ranks, save.timeout, [] { return false; }, checksums);
    save.pending->commit(checksums);
  });
  save.pending.reset();
  job.check();
}

/// Points the shares at copies of their values in the arena, and returns once those are made.
void copy_to_arena(const FileJob& job, const SavePlan& plan, std::vector<Share>& shares,
                   HostArena& arena) {
  std::vector<DenseTensor> sources;
  std::vector<DenseTensor> targets;
  sources.reserve(shares.size());
  targets.reserve(shares.size());
  for (Share& share : shares) {
    targets.push_back(arena.take(plan.tensors[share.tensor].dtype, share.values.shape()));
    sources.push_back(std::exchange(share.values, targets.back()));
  }
  begin_reads(sources);
  Schedule copies(job.context().state(), std::move(sources), std::move(targets), false);
  for (std::size_t i = 0; i < shares.size(); ++i) {
    copies.add_copy(Schedule::Order::blocks, {Box(copies.target(i)), Box(copies.source(i))});
  }
  copies.finish();
  copies.run(job.op(), nullptr);
}

/// Collective. This rank's shares, with their values in the context's snapshot memory.
std::vector<Share> take_snapshot(FileJob& job, const StateSide& sources, const SavePlan& plan) {
  Shares shares(job, sources, plan);
  std::int64_t room = 0;
  for (const Share& share : shares.own) room += HostArena::room_for(bytes_of(plan, share));
  for (const GatheredPiece& piece : shares.pieces) {
    if (piece.rank == job.rank()) room += HostArena::room_for(piece.bytes);
  }
  SaveHistory& history = SaveHistory::of(job.context());
  job.attempt([&] {
    if (history.bytes >= room && history.bytes / 2 <= room) return;
    history = {};
    history.memory = allocate_host(job, "the snapshot", room);
    history.bytes = room;
  });
  job.check();
  HostArena arena(static_cast<std::byte*>(history.memory.get()));
  job.attempt([&] { copy_to_arena(job, plan, shares.own, arena); });
  std::vector<Share> gathered = gather_pieces(job, sources, plan, shares.pieces, arena);
  job.check();
  const auto middle = shares.own.insert(shares.own.end(), gathered.begin(), gathered.end());
  std::ranges::inplace_merge(shares.own, middle, {}, &Share::tensor);
  return std::move(shares.own);
}

StateDict state_of(const DistTensorMap& tensors) {
  StateDict state;
  state.add("", tensors);
  return state;
}

}  // namespace

void save_each_name(std::string_view op, const Context& context, const fs::path& path,
                    Format format, const StateDict& state, const SaveOptions& options) {
  save_now(op, context, path, format, state, options, false);
}

}  // namespace detail

void save_npy(const fs::path& path, const DistTensor& x, const Progress& progress) {
  detail::save_each_name("save_npy", x.context(), path, detail::Format::npy,
                         detail::state_of({{"", x}}), {.progress = progress});
}

void save(const fs::path& path, const DistTensorMap& tensors, const SaveOptions& options) {
  detail::save_each_name("save", detail::common_context("save", tensors), path,
                         detail::Format::named, detail::state_of(tensors), options);
}

void save(const Context& context, const fs::path& path, const StateDict& state,
          const SaveOptions& options) {
  detail::save_now("save", context, path, detail::Format::named, state, options, true);
}

SaveHandle save_async(const Context& context, const fs::path& path, const StateDict& state,
                      const SaveOptions& options) {
  constexpr std::string_view kOp = "save_async";
  const detail::TraceScope span(kOp);
  detail::FileJob job(kOp, context);
  job.attempt([&] {
    if (options.progress) detail::fail<ValueError>(kOp, "it takes no progress function");
  });
  const detail::StateSide sources(job, state, detail::kSource);
  detail::AgreedSave save =
      detail::agree_on_save(job, sources, state, path, detail::Format::named, options, true);
  // A rank on another file system fails here.
  job.attempt([&] { open_draft(*save.plan, save.drafts, 0, save.mode()); });
  std::vector<detail::Share> shares = detail::take_snapshot(job, sources, *save.plan);
  detail::SaveHistory& history = detail::SaveHistory::of(context);
  history.set_last(
      std::make_shared<detail::BackgroundSave>(std::move(save), std::move(shares), history.memory));
  return {context, history.last};
}

SaveHandle save_async(const fs::path& path, const DistTensorMap& tensors,
                      const SaveOptions& options) {
  return save_async(detail::common_context("save_async", tensors), path, detail::state_of(tensors),
                    options);
}

void finish_saves(const Context& context) {
  detail::SaveHistory& history = detail::SaveHistory::of(context);
  history.memory = nullptr;
  history.bytes = 0;
  detail::wait_for_save(context);
}

void SaveHandle::wait() const { save_->wait(context_); }

std::function<void()> SaveHandle::joiner() const {
  return [save = save_] { save->join(); };
}

}  // namespace stridemesh
