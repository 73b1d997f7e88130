#include <algorithm>
#include <cmath>
#include <numeric>

#include <stridemesh/dense/error.h>
#include <stridemesh/dense/parse.h>
#include <stridemesh/dense/scanner.h>
#include <stridemesh/tools/command/job.h>
#include <stridemesh/tools/command/text.h>

namespace stridemesh::command {
namespace {

using detail::fail;

Dims parse_sizes(std::string_view flag, std::string_view text, std::int64_t least) {
  const Dims sizes = parse_dims(text, {flag});
  for (const std::int64_t size : sizes) {
    if (size >= least) continue;
    detail::refuse_text({flag}, text, "a shape", detail::concat("sizes are at least ", least));
  }
  detail::check_shape(flag, sizes);
  return sizes;
}

/// "4:8" leaves its end out, as in Python. "4-7" includes it, as in Slurm and taskset.
std::vector<int> parse_ranks(std::string_view flag, std::string_view text) {
  const std::string plain = detail::folded(text);
  std::string_view list = plain;
  if ((list.starts_with('[') && list.ends_with(']')) ||
      (list.starts_with('(') && list.ends_with(')'))) {
    list = list.substr(1, list.size() - 2);
  }
  const auto number = [](std::string_view digits) -> std::int64_t {
    return detail::parse_number<int>(detail::folded(digits)).value_or(-1);
  };
  std::vector<int> ranks;
  for (const std::string_view part : split_text(list, ',')) {
    const std::size_t mark = part.find_first_of(":-");
    const std::int64_t begin = number(part.substr(0, mark));
    const std::int64_t end = mark == std::string_view::npos
                                 ? begin + 1
                                 : number(part.substr(mark + 1)) + (part[mark] == '-' ? 1 : 0);
    if (begin < 0 || end <= begin || end > kMostRanks) {
      detail::refuse_text({flag}, text, "ranks", "give a list such as 3,1 or a range such as 4:8");
    }
    for (std::int64_t rank = begin; rank < end; ++rank) ranks.push_back(static_cast<int>(rank));
  }
  if (ranks.empty()) fail<ValueError>(flag, "a mesh needs at least one rank");
  return ranks;
}

/// The ranks as a grid of `axes` axes that is as near to a cube as can be.
Dims even_grid(int ranks, int axes) {
  Dims grid;
  for (int left = std::min(axes, kMaxMeshAxes); left > 0; --left) {
    auto size = static_cast<int>(std::lround(std::pow(ranks, 1.0 / left)));
    while (ranks % size != 0) ++size;
    grid.push_back(size);
    ranks /= size;
  }
  return grid;
}

struct LayoutText {
  std::string_view grid_flag;
  const std::optional<std::string>& grid;
  std::string_view ranks_flag;
  const std::optional<std::string>& ranks;
  const std::optional<std::string>& placements;
};

/// What the text leaves open comes from `fallback`, as far as that fits.
Layout parse_layout(const LayoutText& text, const Layout& fallback) {
  Layout layout = fallback;
  layout.given_placements.reset();
  if (text.placements) layout.given_placements = parse_placements(*text.placements);
  if (text.ranks) layout.ranks = parse_ranks(text.ranks_flag, *text.ranks);
  const auto count = static_cast<int>(layout.ranks.size());

  if (text.grid) {
    layout.grid = parse_sizes(text.grid_flag, *text.grid, 1);
  } else if (layout.grid.empty() || layout.grid.product() != count) {
    const int axes =
        layout.given_placements ? static_cast<int>(layout.given_placements->size()) : 2;
    layout.grid = even_grid(count, std::max(axes, 1));
  }
  const std::int64_t size = layout.grid.product();
  if (layout.grid.empty() || size > kMostRanks) {
    fail<ValueError>(text.grid_flag, "a mesh has from 1 to ", kMostRanks,
                     " ranks, such as 2x3, not '", text.grid.value_or(""), "'");
  }
  if (size != count && text.ranks) {
    fail<ValueError>(text.ranks_flag, "the mesh ", *text.grid, " has ", size, " ranks, but ", count,
                     " are named");
  }
  if (size != count) {
    layout.ranks.resize(size);
    std::iota(layout.ranks.begin(), layout.ranks.end(), 0);
  }
  return layout;
}

int ranks_needed(const Layout& layout) { return *std::ranges::max_element(layout.ranks) + 1; }

}  // namespace

Placements Layout::placements(int ndim) const {
  if (given_placements) return *given_placements;
  Placements result(grid.size(), Replicate());
  for (int axis = 0; axis < std::min(grid.ndim(), ndim); ++axis) result[axis] = Shard(axis);
  return result;
}

Job parse_job(const JobText& text, std::optional<int> world_size) {
  Job job;
  job.shape = parse_sizes("--shape", text.shape.value_or("1000x750"), 0);
  job.dtype = parse_dtype(text.dtype.value_or("float32"), {"--dtype"});
  job.view = parse_view_chain(text.view.value_or(""));

  Layout everyone;
  everyone.ranks.resize(world_size.value_or(1));
  std::iota(everyone.ranks.begin(), everyone.ranks.end(), 0);
  job.source = parse_layout({"--mesh", text.mesh, "--mesh-ranks", text.mesh_ranks, text.placements},
                            everyone);
  if (text.to || text.to_mesh || text.to_ranks) {
    job.target =
        parse_layout({"--to-mesh", text.to_mesh, "--to-ranks", text.to_ranks, text.to}, job.source);
  }

  const int source_ranks = ranks_needed(job.source);
  const int needed = std::max(source_ranks, job.target ? ranks_needed(*job.target) : 0);
  job.world_size = world_size.value_or(needed);
  // Idle ranks are a mistake, unless ranks were picked by number.
  const bool picked = text.mesh_ranks || text.to_ranks;
  if (needed > job.world_size || (needed < job.world_size && !picked)) {
    fail<ValueError>("mesh", "the mesh ",
                     detail::join((needed == source_ranks ? job.source : *job.target).grid, "x"),
                     " needs ", needed, " ranks, but the job has ", job.world_size, "; pass -n ",
                     needed, " or another mesh");
  }
  return job;
}

}  // namespace stridemesh::command
