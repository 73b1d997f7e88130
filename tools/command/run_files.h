#pragma once

// The files of `run`.

#include <optional>
#include <string>

#include <stridemesh/dist/tensor/dist_tensor.h>
#include <stridemesh/io/format/file_info.h>
#include <stridemesh/tools/command/reference.h>

namespace stridemesh::command {

/// The array of an .npy file, or one tensor of a checkpoint.
class InputFile {
 public:
  /// Reads only the headers. A checkpoint of several tensors needs a `tensor`.
  InputFile(std::string path, const std::optional<std::string>& tensor);

  const Dims& shape() const { return shape_; }
  /// Nothing for an .npy file.
  const std::optional<std::string>& name() const { return name_; }

  DistTensor load(const ProcessMesh& mesh, const Placements& placements,
                  const Progress& progress) const;
  Reference reference() const;

 private:
  std::string path_;
  std::optional<std::string> name_;
  Dims shape_;
};

/// Refuses the endings of formats that are only read.
void check_output_name(const std::string& path);

/// Writes safetensors if `path` ends in ".safetensors", and else an .npy file, which has no `name`.
void save_output(const std::string& path, const std::string& name, const DistTensor& x,
                 const Progress& progress);

}  // namespace stridemesh::command
