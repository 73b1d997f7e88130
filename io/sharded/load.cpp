// Each rank reads the headers and its own shards. Only status travels between ranks.

#include <stridemesh/dense/text.h>
#include <stridemesh/dense/trace.h>
#include <stridemesh/dist/tensor/dist_access.h>
#include <stridemesh/dist/tensor/history.h>
#include <stridemesh/io/format/checkpoint.h>
#include <stridemesh/io/npy.h>
#include <stridemesh/io/sharded/copies.h>
#include <stridemesh/io/sharded/file_job.h>
#include <stridemesh/transform/autograd/autograd.h>
#include <stridemesh/transform/copy.h>

namespace stridemesh {

namespace fs = std::filesystem;

namespace detail {
namespace {

/// Of the ranks along Partial axes, the first takes the value and the others the identity.
bool takes_identity(const DistTensor& x) {
  return DistAccess::layout(x).partial.index_at(x.mesh(), x.mesh().position()) != 0;
}

/// Chooses the tensors to read and gives each a target. It must not communicate.
using Prepare = std::function<std::vector<TensorInfo>(const Checkpoint&)>;

void read_all(FileJob job, const fs::path& path, Format format, const Prepare& prepare,
              const DistTensorMap& targets, const Progress& progress) {
  const TraceScope span(job.op());
  std::optional<Checkpoint> checkpoint;
  std::vector<TensorInfo> tensors;
  job.attempt([&] { tensors = prepare(checkpoint.emplace(job.op(), path, format)); });
  job.check();
  // Paths may differ, so that each host can read a copy of its own.
  std::string signatures;
  for (const TensorInfo& tensor : tensors) signatures += signature(tensor, targets.at(tensor.name));
  job.check_same(path, signatures);
  check_same_files(job, *checkpoint, tensors);

  ProgressMeter meter(progress, tensors);
  for (const TensorInfo& tensor : tensors) {
    job.attempt([&] {
      const DistTensor& x = targets.at(tensor.name);
      if (x.has_local() && takes_identity(x)) {
        fill_(x.local(), identity_of(*x.dist_attr().pending(), x.dtype()));
      } else if (x.has_local()) {
        read_part(*checkpoint->open(tensor.file), tensor, part_of(x), x.local(),
                  {job.block_bytes(), [&](double fraction) { meter.within(tensor, fraction); }});
      }
      meter.finish(tensor);
    });
    job.advance(tensor.nbytes());
  }
  job.check();
  for (const TensorInfo& tensor : tensors) {
    record_collective(job.op(), targets.at(tensor.name), tensor.name);
  }
}

DistTensor make_target(std::string_view op, const TensorInfo& tensor, const ProcessMesh& mesh,
                       const PlacementRule& rule) {
  Placements placements = rule(tensor.name, tensor.shape);
  if (placements.empty()) placements.assign(mesh.ndim(), Replicate());
  const std::string label =
      tensor.name.empty() ? std::string(op) : concat(op, " ", in_quotes(tensor.name));
  const Distribution layout = Distribution::from(label, mesh, tensor.shape, placements);
  if (!layout.partial.empty()) check_reducible(label, layout.reduce, tensor.dtype);
  return allocate(label, layout, tensor.dtype, mesh.context().device());
}

DistTensorMap load_new(std::string_view op, const fs::path& path, Format format,
                       const ProcessMesh& mesh, const PlacementRule& rule,
                       const LoadOptions& options) {
  DistTensorMap targets;
  const Prepare prepare = [&](const Checkpoint& checkpoint) {
    checkpoint.select(names_of(rule.table()));  // A misspelt name would quietly replicate a tensor.
    std::vector<TensorInfo> tensors = checkpoint.select(options.names);
    for (const TensorInfo& tensor : tensors) {
      targets.emplace(tensor.name, make_target(op, tensor, mesh, rule));
    }
    return tensors;
  };
  read_all({op, mesh.context()}, path, format, prepare, targets, options.progress);
  return targets;
}

SkippedKeys load_existing(std::string_view op, const fs::path& path, Format format,
                          const DistTensorMap& targets, const LoadIntoOptions& options) {
  Checkpoint::Match match;
  const Prepare prepare = [&](const Checkpoint& checkpoint) {
    match = checkpoint.match(infos_of(targets), options.strict);
    for (const TensorInfo& tensor : match.tensors) check_writable(op, targets.at(tensor.name));
    return match.tensors;
  };
  read_all({op, common_context(op, targets)}, path, format, prepare, targets, options.progress);
  return match.skipped;
}

}  // namespace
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
  const GradMode mode = detail::loading_into(target);
  detail::load_existing("load_npy_into", path, detail::Format::npy, {{"", target}},
                        {.progress = progress});
}

DistTensorMap load(const fs::path& path, const ProcessMesh& mesh, const PlacementRule& placements,
                   const LoadOptions& options) {
  return detail::load_new("load", path, detail::Format::safetensors, mesh, placements, options);
}

SkippedKeys load_into(const fs::path& path, const DistTensorMap& targets,
                      const Progress& progress) {
  return load_into(path, targets, LoadIntoOptions{.progress = progress});
}

SkippedKeys load_into(const fs::path& path, const DistTensorMap& targets,
                      const LoadIntoOptions& options) {
  const GradMode mode = detail::loading_into(targets);
  return detail::load_existing("load_into", path, detail::Format::safetensors, targets, options);
}

}  // namespace stridemesh
