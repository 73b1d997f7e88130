#pragma once

// What `run` and `plan` share: a sharded tensor, a view of it and a layout to move that view to.

#include <optional>
#include <string>
#include <vector>

#include <stridemesh/dense/dtype.h>
#include <stridemesh/dist/layout/placement.h>
#include <stridemesh/dist/layout/process_mesh.h>
#include <stridemesh/tools/command/view_chain.h>

namespace stridemesh::command {

inline constexpr int kMostRanks = 1 << 24;

/// The options as they were typed.
struct JobText {
  std::optional<std::string> shape;
  std::optional<std::string> dtype;
  std::optional<std::string> mesh;
  std::optional<std::string> mesh_ranks;
  std::optional<std::string> placements;
  std::optional<std::string> view;
  std::optional<std::string> to;
  std::optional<std::string> to_mesh;
  std::optional<std::string> to_ranks;

  friend bool operator==(const JobText&, const JobText&) = default;
};

struct Layout {
  Dims grid;
  std::vector<int> ranks;
  std::optional<Placements> given_placements;

  ProcessMesh mesh(const Context& context) const { return {context, grid, {}, ranks}; }
  /// By default mesh axis i shards dim i, as far as a tensor of `ndim` dims has one.
  Placements placements(int ndim) const;
};

struct Job {
  Dims shape;  ///< With `dtype`, it describes the tensor unless that comes from a file.
  DType dtype = DType::float32;
  Layout source;
  ViewChain view;
  std::optional<Layout> target;
  int world_size = 0;
};

/// Without a `world_size`, the job gets as many ranks as its meshes name.
Job parse_job(const JobText& text, std::optional<int> world_size);

}  // namespace stridemesh::command
