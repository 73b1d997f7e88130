// Loads and saves of DenseTensors, in both formats.

#include <stridemesh/dense/trace.h>
#include <stridemesh/io/dense/blocks.h>
#include <stridemesh/io/dense/npy.h>
#include <stridemesh/io/dense/safetensors.h>
#include <stridemesh/io/format/checkpoint.h>
#include <stridemesh/io/format/pending_save.h>
#include <stridemesh/transform/autograd/autograd.h>

namespace stridemesh {

namespace fs = std::filesystem;

namespace {

using detail::Checkpoint;
using detail::Format;

detail::BlockOptions reporting_to(const detail::ProgressMeter& meter, const TensorInfo& tensor) {
  return {.on_block = [&](double fraction) { meter.within(tensor, fraction); }};
}

void read_all(const Checkpoint& checkpoint, std::span<const TensorInfo> tensors,
              const DenseTensorMap& targets, const Progress& progress) {
  detail::ProgressMeter meter(progress, tensors);
  for (const TensorInfo& tensor : tensors) {
    read_part(*checkpoint.open(tensor.file), tensor, {}, targets.at(tensor.name),
              reporting_to(meter, tensor));
    meter.finish(tensor);
  }
}

DenseTensorMap load_new(std::string_view op, const fs::path& source, Format format, Device device,
                        const LoadOptions& options) {
  const detail::TraceScope span(op);
  const Checkpoint checkpoint(op, source, format);
  const std::vector<TensorInfo> tensors = checkpoint.select(options.names);
  DenseTensorMap targets;
  for (const TensorInfo& tensor : tensors) {
    targets.emplace(tensor.name, empty(tensor.shape, tensor.dtype, device));
  }
  read_all(checkpoint, tensors, targets, options.progress);
  return targets;
}

SkippedKeys load_existing(std::string_view op, const fs::path& source, Format format,
                          const DenseTensorMap& targets, const LoadIntoOptions& options) {
  const detail::TraceScope span(op);
  const Checkpoint checkpoint(op, source, format);
  auto [tensors, skipped] = checkpoint.match(detail::infos_of(targets), options.strict);
  for (const TensorInfo& tensor : tensors) detail::check_writable(op, targets.at(tensor.name));
  read_all(checkpoint, tensors, targets, options.progress);
  return std::move(skipped);
}

void save_all(std::string_view op, const fs::path& target, Format format,
              const DenseTensorMap& sources, const SaveOptions& options) {
  const detail::TraceScope span(op);
  for (const auto& [name, x] : sources) detail::check_has_storage(op, x);
  const detail::SavePlan plan =
      plan_save(op, target, format, saves_as_folder(target, format, options),
                detail::infos_of(sources), options);
  detail::PendingSave pending(plan);
  detail::ProgressMeter meter(options.progress, plan.tensors);
  auto tensor = plan.tensors.begin();
  for (std::size_t k = 0; k < plan.files.size(); ++k) {
    const detail::File file = open_draft(plan, pending.drafts(), k, detail::File::Mode::write);
    for (; tensor != plan.tensors.end() && tensor->file == k; ++tensor) {
      write_part(file, *tensor, {}, sources.at(tensor->name), reporting_to(meter, *tensor));
      meter.finish(*tensor);
    }
    file.sync();
  }
  pending.commit();
}

}  // namespace

DenseTensor load_npy(const fs::path& path, Device device, const Progress& progress) {
  return load_new("load_npy", path, Format::npy, device, {.progress = progress}).at("");
}

void load_npy_into(const fs::path& path, const DenseTensor& target, const Progress& progress) {
  const GradMode mode = detail::loading_into(target);
  load_existing("load_npy_into", path, Format::npy, {{"", target}}, {.progress = progress});
}

void save_npy(const fs::path& path, const DenseTensor& x, const Progress& progress) {
  save_all("save_npy", path, Format::npy, {{"", x}}, {.progress = progress});
}

DenseTensorMap load(const fs::path& path, Device device, const LoadOptions& options) {
  return load_new("load", path, Format::safetensors, device, options);
}

SkippedKeys load_into(const fs::path& path, const DenseTensorMap& targets,
                      const Progress& progress) {
  return load_into(path, targets, LoadIntoOptions{.progress = progress});
}

SkippedKeys load_into(const fs::path& path, const DenseTensorMap& targets,
                      const LoadIntoOptions& options) {
  const GradMode mode = detail::loading_into(targets);
  return load_existing("load_into", path, Format::safetensors, targets, options);
}

void save(const fs::path& path, const DenseTensorMap& tensors, const SaveOptions& options) {
  save_all("save", path, Format::safetensors, tensors, options);
}

}  // namespace stridemesh
