// Loads and saves of DenseTensors, in both formats.

#include <stridemesh/dense/trace.h>
#include <stridemesh/io/dense/npy.h>
#include <stridemesh/io/dense/reader.h>
#include <stridemesh/io/dense/safetensors.h>
#include <stridemesh/io/dense/writer.h>
#include <stridemesh/io/format/pending_save.h>
#include <stridemesh/transform/autograd/autograd.h>
#include <stridemesh/transform/copy.h>

namespace stridemesh {

namespace fs = std::filesystem;

namespace {

using detail::Checkpoint;
using detail::Format;

std::vector<detail::Wanted> wanted_by(const DenseTensorMap& targets) {
  std::vector<detail::Wanted> wanted;
  wanted.reserve(targets.size());
  std::map<const std::byte*, const DenseTensorMap::value_type*> by_address;
  for (const auto& entry : targets) {
    const DenseTensor& x = entry.second;
    const auto& [name, first] = *by_address.emplace(x.raw_data(), &entry).first->second;
    const bool is_tied = x.numel() > 0 && detail::same_elements(x, first);
    wanted.push_back({entry.first, x.dtype(), x.shape(),
                      is_tied && name != entry.first ? name : std::string_view()});
  }
  return wanted;
}

SkippedKeys read_all(const Checkpoint& checkpoint, const DenseTensorMap& targets,
                     const LoadIntoOptions& options) {
  const std::vector<detail::Wanted> wanted = wanted_by(targets);
  detail::Match match = match_targets(checkpoint, wanted, options.strict);
  const auto target_of = [&](const detail::Match::Pair& pair) -> const DenseTensor& {
    return targets.at(std::string(wanted[pair.wanted].name));
  };
  std::vector<std::size_t> tensors;
  tensors.reserve(match.pairs.size());
  std::int64_t bytes = 0;
  for (const detail::Match::Pair& pair : match.pairs) {
    detail::check_writable(checkpoint.op(), target_of(pair));
    tensors.push_back(pair.tensor);
    bytes += checkpoint.info().tensors[pair.tensor].nbytes();
  }
  check_rivals(checkpoint, match, {});
  detail::CheckpointReader reader(checkpoint, tensors, {.verify = options.verify},
                                  {options.progress, bytes, bytes});
  for (const detail::Match::Pair& pair : match.pairs) {
    reader.read_whole(pair.tensor, target_of(pair), pair.scale);
  }
  reader.finish();
  return {std::move(match.missing), std::move(match.unexpected)};
}

DenseTensorMap load_new(std::string_view op, const fs::path& source, Format format, Device device,
                        const LoadOptions& options) {
  const detail::TraceScope span(op);
  const auto names = detail::as_names(options.names);
  const Checkpoint checkpoint(op, source, format, names);
  DenseTensorMap targets;
  std::map<const TensorInfo*, const DenseTensor*> made;  // The names of a tied weight share it.
  for (const auto& chosen : checkpoint.select(names)) {
    const TensorInfo& tensor = *chosen.second;
    const DenseTensor*& first = made[&tensor];
    const auto allocate = [&] {
      return first ? *first : empty(tensor.shape, tensor.dtype, device);
    };
    first = &(targets[chosen.first] =
                  detail::allocating(op, detail::describe(tensor), tensor.nbytes(), allocate));
  }
  read_all(checkpoint, targets, {.progress = options.progress, .verify = options.verify});
  return targets;
}

SkippedKeys load_existing(std::string_view op, const fs::path& source, Format format,
                          const DenseTensorMap& targets, const LoadIntoOptions& options) {
  const detail::TraceScope span(op);
  Checkpoint::Names names;
  for (const auto& entry : targets) names.emplace_back(entry.first);
  return read_all(Checkpoint(op, source, format, names), targets, options);
}

void save_all(std::string_view op, const fs::path& target, Format format,
              const DenseTensorMap& sources, const SaveOptions& options) {
  const detail::TraceScope span(op);
  std::vector<TensorInfo> tensors;
  tensors.reserve(sources.size());
  for (const auto& [name, x] : sources) {
    detail::check_has_storage(op, x);
    tensors.push_back({name, x.dtype(), x.shape()});
  }
  const detail::SavePlan plan =
      plan_save(op, target, format, saves_as_folder(target, format, options), std::move(tensors),
                {}, options);
  detail::PendingSave pending(plan);
  detail::DraftWriter writer(plan, pending.drafts(), detail::File::Mode::write,
                             detail::kLargestBlockBytes,
                             {options.progress, plan.data_bytes(), plan.data_bytes()});
  for (std::size_t i = 0; i < plan.tensors.size(); ++i) {
    writer.write(i, detail::whole_of(plan.tensors[i].shape), sources.at(plan.tensors[i].name));
  }
  pending.commit(writer.finish());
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
  return load_new("load", path, Format::named, device, options);
}

SkippedKeys load_into(const fs::path& path, const DenseTensorMap& targets,
                      const Progress& progress) {
  return load_into(path, targets, LoadIntoOptions{.progress = progress});
}

SkippedKeys load_into(const fs::path& path, const DenseTensorMap& targets,
                      const LoadIntoOptions& options) {
  const GradMode mode = detail::loading_into(targets);
  return load_existing("load_into", path, Format::named, targets, options);
}

void save(const fs::path& path, const DenseTensorMap& tensors, const SaveOptions& options) {
  save_all("save", path, Format::named, tensors, options);
}

}  // namespace stridemesh
