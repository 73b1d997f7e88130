#include <stridemesh/dense/error.h>
#include <stridemesh/dense/parse.h>
#include <stridemesh/dense/text.h>
#include <stridemesh/io/format/checkpoint.h>
#include <stridemesh/io/npy.h>
#include <stridemesh/io/safetensors.h>
#include <stridemesh/tools/command/run_files.h>

namespace stridemesh::command {

InputFile::InputFile(std::string path, const std::optional<std::string>& tensor)
    : path_(std::move(path)) {
  constexpr std::string_view kFlag = "--input";
  const detail::Format format = detail::format_of(kFlag, path_);
  const detail::Checkpoint checkpoint(kFlag, path_, format);
  const std::vector<TensorInfo>& tensors = checkpoint.info().tensors;
  if (format == detail::Format::npy) {
    shape_ = tensors.front().shape;
    return;
  }
  if (tensors.empty()) detail::fail<ValueError>(kFlag, path_, " has no tensor that can be read");
  if (!tensor && tensors.size() > 1) {
    detail::fail<ValueError>(kFlag, path_, " has ", tensors.size(), " tensors, such as ",
                             detail::in_quotes(tensors.front().name),
                             "; pick one with --tensor NAME");
  }
  name_ = tensor.value_or(tensors.front().name);
  shape_ = checkpoint.select(detail::Checkpoint::Names{*name_}).begin()->second->shape;
}

DistTensor InputFile::load(const ProcessMesh& mesh, const Placements& placements,
                           const Progress& progress) const {
  if (!name_) return load_npy(path_, mesh, placements, progress);
  const LoadOptions options{.names = std::vector{*name_}, .progress = progress};
  return stridemesh::load(path_, mesh, PlacementRule::Table{{*name_, placements}}, options)
      .at(*name_);
}

Reference InputFile::reference() const {
  if (!name_) return Reference::from_npy(path_);
  const DenseTensor x =
      stridemesh::load(path_, Device::cpu(), {.names = std::vector{*name_}}).at(*name_);
  const auto* bytes = reinterpret_cast<const char*>(x.raw_data());
  return Reference::from_row_major({shape_.begin(), shape_.end()}, x.dtype(),
                                   std::string(bytes, bytes + x.nbytes()));
}

void check_output_name(const std::string& path) {
  for (const char* ending : {".npz", ".pt", ".pth"}) {
    if (!detail::folded(path).ends_with(ending)) continue;
    detail::fail<ValueError>("--output", "cannot write ", path, " as a ", ending,
                             " file; name a .npy or .safetensors file");
  }
}

void save_output(const std::string& path, const std::string& name, const DistTensor& x,
                 const Progress& progress) {
  if (!detail::folded(path).ends_with(".safetensors")) return save_npy(path, x, progress);
  save(path, DistTensorMap{{name, x}}, {.progress = progress});
}

}  // namespace stridemesh::command
