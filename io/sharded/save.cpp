// Rank 0 creates the drafts, every rank writes its own bytes into them and syncs, and rank 0 puts
// them in place once all have reported success. No byte is written twice.

#include <algorithm>

#include <stridemesh/dense/trace.h>
#include <stridemesh/dist/ops/views.h>
#include <stridemesh/dist/tensor/dist_access.h>
#include <stridemesh/dist/tensor/lockstep.h>
#include <stridemesh/dist/tensor/move.h>
#include <stridemesh/io/format/pending_save.h>
#include <stridemesh/io/npy.h>
#include <stridemesh/io/sharded/copies.h>
#include <stridemesh/io/sharded/file_job.h>

namespace stridemesh {

namespace fs = std::filesystem;

namespace detail {
namespace {

/// Whether the shard of `rank` lies in the file in one run, or in long ones.
bool has_long_runs(const DistTensor& x, int rank) {
  const Dims local = x.dist_attr().local_shape(rank);
  if (!x.dist_attr().is_present(rank) || local.product() == 0) return true;
  std::int64_t count = 1;  // Elements in a run.
  for (int d = x.ndim() - 1; d >= 0; --d) {
    if (local[d] == x.shape()[d]) {
      count *= local[d];
      continue;
    }
    const IndexSet held = x.dist_attr().held(rank, d);
    const Range first = held.next_run();
    count *= std::max(first.size(), held.next_run(first.end).size());  // The first may be clipped.
    break;
  }
  return count == local.product() || count * element_size(x.dtype()) >= kLongRunBytes;
}

/// Equal on all ranks.
bool can_write_in_place(const DistTensor& x) {
  const std::vector<int>& ranks = x.mesh().ranks();
  return !DistAccess::layout(x).is_pending() &&
         std::all_of(ranks.begin(), ranks.end(), [&](int rank) { return has_long_runs(x, rank); });
}

/// A copy of `slab` that is sharded along its first dim over the whole mesh.
DistTensor by_rows(std::string_view op, const DistTensor& slab) {
  const ProcessMesh& mesh = slab.mesh();
  Placements placements(mesh.ndim(), Replicate());
  if (slab.ndim() > 0) std::fill(placements.begin(), placements.end(), Shard(0));
  const Distribution layout = Distribution::from(op, mesh, slab.shape(), placements);
  DenseTensor shard(Storage(), slab.dtype(), {0}, {1});
  if (mesh.position() >= 0) {
    const Geometry block = Geometry::dense(layout.local_shape(mesh.position()));
    const std::int64_t bytes = pooled_size(block.numel() * element_size(slab.dtype()));
    shard = {Storage::allocate(bytes, slab.device()), slab.dtype(), block.shape, block.strides};
  }
  DistTensor rows = from_dense_shards(layout, shard, slab.device());
  move_into(op, rows, slab);
  return rows;
}

/// Writes this rank's bytes into the drafts.
class DraftWriter {
 public:
  DraftWriter(FileJob& job, const SavePlan& plan, const Progress& progress)
      : job_(job), plan_(plan), meter_(progress, plan.tensors) {}

  void write_all(const fs::path& drafts, const DistTensorMap& sources) {
    const File::Mode mode =
        job_.context().world_size() > 1 ? File::Mode::write_shared : File::Mode::write;
    auto tensor = plan_.tensors.begin();
    for (std::size_t k = 0; k < plan_.files.size(); ++k) {
      job_.attempt([&] { file_ = open_draft(plan_, drafts, k, mode); });
      if (k == 0) job_.check();  // A rank on another file system fails here, before any work.
      for (; tensor != plan_.tensors.end() && tensor->file == k; ++tensor) {
        write(*tensor, sources.at(tensor->name));
      }
      job_.attempt([&] { file_->sync(); });
    }
    file_.reset();
    job_.check();
  }

 private:
  void write(const TensorInfo& tensor, const DistTensor& x) {
    if (x.numel() == 0 || can_write_in_place(x)) {
      write_shard(tensor, x, [&](double fraction) { meter_.within(tensor, fraction); });
    } else {
      write_slabs(tensor, x);
    }
    job_.attempt([&] { meter_.finish(tensor); });
  }

  /// Column shards would take a system call per row, and partial values must be reduced. So
  /// consecutive slabs of the file are resharded by rows, which leaves each rank one block to
  /// write.
  void write_slabs(const TensorInfo& tensor, const DistTensor& x) {
    const int partial_values = DistAccess::layout(x).partial.count(x.mesh());
    const std::int64_t elements =
        std::max<std::int64_t>(job_.block_bytes() / element_size(x.dtype()) / partial_values, 1);
    TensorInfo place = tensor;
    std::int64_t done = 0;
    for_each_block(x, elements, x.mesh().size(), [&](const DistTensor& slab) {
      place.shape = slab.shape();
      place.offset = tensor.offset + done * element_size(x.dtype());
      write_shard(place, by_rows(job_.op(), slab), nullptr);
      done += slab.numel();
      job_.attempt([&] {
        meter_.within(tensor, static_cast<double>(done) / static_cast<double>(x.numel()));
      });
    });
  }

  void write_shard(const TensorInfo& place, const DistTensor& x,
                   const std::function<void(double)>& on_block) {
    ++rotation_;  // So that small tensors do not all fall to the first replica.
    job_.attempt([&] {
      if (!x.has_local()) return;
      const Axes replicated = DistAccess::layout(x).replicated_axes();
      const std::int64_t count = replicated.count(x.mesh());
      const std::int64_t index = replicated.index_at(x.mesh(), x.mesh().position());
      write_part(*file_, place, part_of(x), x.local(), {job_.block_bytes(), on_block},
                 {(index + rotation_) % count, count});
    });
    job_.advance(place.nbytes());
  }

  FileJob& job_;
  const SavePlan& plan_;
  ProgressMeter meter_;
  std::optional<File> file_;
  std::int64_t rotation_ = 0;
};

std::string plan_signature(const SavePlan& plan, const DistTensorMap& sources,
                           const DenseTensorMap& plain) {
  std::string text = plan.path;
  for (const auto& entry : plain) text += entry.first + '\n';
  for (const SavePlan::Output& file : plan.files) text += file.header;
  for (const TensorInfo& tensor : plan.tensors) text += signature(tensor, sources.at(tensor.name));
  return text;
}

void save_all(std::string_view op, const fs::path& path, Format format,
              const DistTensorMap& sources, const SaveOptions& options,
              const DenseTensorMap& plain = {}) {
  const TraceScope span(op);
  FileJob job(op, common_context(op, sources));
  const bool leads = job.context().rank() == 0;
  const bool sees_folder = leads && saves_as_folder(path, format, options);
  const bool is_folder = job.from_rank(0, sees_folder ? "folder" : "file") == "folder";

  SavePlan plan;
  job.attempt([&] { plan = plan_save(op, path, format, is_folder, infos_of(sources), options); });
  job.check();
  job.check_same(path, plan_signature(plan, sources, plain));
  if (!plain.empty()) check_same_values(job, plain, sources.at(plain.begin()->first).mesh());
  check_same_tensors(op, job.context(), sources);

  std::optional<PendingSave> pending;
  if (leads) job.attempt([&] { pending.emplace(plan); });
  job.check();
  const fs::path drafts = job.from_rank(0, pending ? pending->drafts().native() : "");
  DraftWriter(job, plan, options.progress).write_all(drafts, sources);

  if (pending) job.attempt([&] { pending->commit(); });
  pending.reset();
  job.check();
}

}  // namespace

void save_with_plain(const fs::path& path, const DistTensorMap& tensors,
                     const DenseTensorMap& plain, const SaveOptions& options) {
  save_all("save", path, Format::safetensors, tensors, options, plain);
}

}  // namespace detail

void save_npy(const fs::path& path, const DistTensor& x, const Progress& progress) {
  detail::save_all("save_npy", path, detail::Format::npy, {{"", x}}, {.progress = progress});
}

void save(const fs::path& path, const DistTensorMap& tensors, const SaveOptions& options) {
  detail::save_all("save", path, detail::Format::safetensors, tensors, options);
}

}  // namespace stridemesh
