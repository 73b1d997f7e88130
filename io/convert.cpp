#include <algorithm>
#include <set>

#include <stridemesh/dense/text.h>
#include <stridemesh/dense/trace.h>
#include <stridemesh/dist/transfer/scales.h>
#include <stridemesh/io/convert.h>
#include <stridemesh/io/dense/reader.h>
#include <stridemesh/io/dense/writer.h>
#include <stridemesh/io/foreign/dcp.h>
#include <stridemesh/io/foreign/model_files.h>
#include <stridemesh/io/format/folder.h>
#include <stridemesh/io/format/pending_save.h>

namespace stridemesh {

namespace fs = std::filesystem;

namespace detail {
namespace {

constexpr std::string_view kConvertOp = "convert";
constexpr std::int64_t kTileElements = 2 << 20;

bool converts_to_folder(const fs::path& to) {
  std::error_code ignored;
  if (fs::is_directory(to, ignored)) return true;
  for (const char* ending : {".npy", ".npz", ".pt", ".pth", ".bin", ".json"}) {
    if (to.extension() != ending) continue;
    fail<ValueError>(kConvertOp, "it writes safetensors, so ", printable(to.native()),
                     " must be a folder or end in .safetensors");
  }
  return to.extension() != ".safetensors";
}

/// Calls `visit` for boxes of at most kTileElements that cover the tensor. They follow the source's
/// order, which a compressed one needs, but are wide enough to be written in long runs.
void for_each_tile(const TensorInfo& source, const std::function<void(const TensorPart&)>& visit) {
  constexpr std::int64_t kShortestRun = 256;
  if (source.nbytes() == 0) return;
  const Dims& shape = source.shape;
  const Dims order = stored_box(source).order;
  Dims tile = Dims::filled(shape.ndim(), 1);
  for (const std::int64_t most : {kShortestRun, kTileElements}) {
    for (int k = shape.ndim() - 1; k >= 0; --k) {
      const std::int64_t d = most == kShortestRun ? k : order[k];
      tile[d] = std::min(shape[d], most / (tile.product() / tile[d]));
      if (tile[d] < shape[d]) break;
    }
  }
  Dims origin = Dims::filled(shape.ndim(), 0);
  for (int k = 0; k >= 0;) {
    TensorPart part;
    for (int d = 0; d < shape.ndim(); ++d) {
      part.emplace_back(Range{origin[d], std::min(origin[d] + tile[d], shape[d])});
    }
    visit(part);
    for (k = shape.ndim() - 1; k >= 0; origin[order[k--]] = 0) {
      origin[order[k]] += tile[order[k]];
      if (origin[order[k]] < shape[order[k]]) break;
    }
  }
}

class Conversion {
 public:
  Conversion(const fs::path& from, const ConvertOptions& options)
      : options_(options),
        source_(kConvertOp, from, format_of(kConvertOp, from)),
        stored_(source_.info().tensors) {}

  void run(const fs::path& to) {
    const SavePlan plan = make_plan(to);
    std::vector<Wanted> wanted;
    std::vector<std::size_t> tensors;
    for (const TensorInfo& tensor : plan.tensors) {
      tensors.push_back(sources_.at(tensor.name));
      wanted.push_back({stored_[tensors.back()].name, tensor.dtype, tensor.shape});
    }
    std::vector<Match::Pair> pairs = match_targets(source_, wanted, true).pairs;
    std::ranges::sort(pairs, {}, &Match::Pair::wanted);

    PendingSave pending(plan);
    std::vector<std::string> copied;
    if (const std::optional<fs::path> folder = source_folder(); folder && plan.is_folder) {
      const bool is_dequantized = std::ranges::any_of(
          pairs, [](const Match::Pair& pair) { return pair.scale.has_value(); });
      copied =
          copy_model_files(kConvertOp, *folder, pending.drafts(), {options_.dtype, is_dequantized});
    }
    CheckpointReader reader(source_, tensors, {.verify = options_.verify}, {});
    DraftWriter writer(plan, pending.drafts(), File::Mode::write, kLargestBlockBytes,
                       {options_.progress, plan.data_bytes(), plan.data_bytes()});
    for (const Match::Pair& pair : pairs)
      copy(pair, plan.tensors[pair.wanted].dtype, reader, writer);
    reader.finish();
    pending.commit(writer.finish());

    // The drafts have become the folder, unless one was there.
    if (copied.empty() || !is_taken(pending.drafts() / copied.front())) return;
    for (const std::string& name : copied)
      move_file(kConvertOp, pending.drafts() / name, to / name);
    sync_folder(kConvertOp, to);
  }

 private:
  bool is_chosen(const std::string& name) const { return name.starts_with(options_.prefix); }
  std::string renamed(const std::string& name) const {
    return name.empty() ? source_.path().stem().native() : name.substr(options_.prefix.size());
  }

  std::optional<fs::path> source_folder() const {
    const fs::path& path = source_.path();
    std::error_code ignored;
    if (fs::is_directory(path, ignored)) return path;
    if (path.extension() != ".json" && path.filename() != kDcpMetadataName) return std::nullopt;
    return path.has_parent_path() ? path.parent_path() : ".";
  }

  std::vector<TensorInfo> chosen_tensors() {
    std::set<std::string> dequantized;
    for (const TensorInfo& tensor : stored_) {
      if (options_.dtype && is_dequantizable(tensor.dtype) && !is_scale_name(tensor.name)) {
        dequantized.insert(scale_owner(tensor.name));
      }
    }
    std::vector<TensorInfo> chosen;
    for (std::size_t k = 0; k < stored_.size(); ++k) {
      const TensorInfo& tensor = stored_[k];
      const bool is_scale = is_scale_name(tensor.name);
      if (is_scale && dequantized.contains(scale_owner(tensor.name))) continue;
      std::vector<std::string> names;
      if (is_chosen(tensor.name)) names.push_back(renamed(tensor.name));
      for (const std::string& alias : tensor.aliases) {
        if (is_chosen(alias) && source_.find(alias) == k) names.push_back(renamed(alias));
      }
      if (names.empty()) continue;
      sources_[names.front()] = k;
      const bool widens = options_.dtype && is_dequantizable(tensor.dtype) && !is_scale;
      chosen.push_back({names.front(), widens ? *options_.dtype : tensor.dtype, tensor.shape});
      chosen.back().aliases.assign(names.begin() + 1, names.end());
    }
    return chosen;
  }

  ValueMap chosen_values(const std::vector<TensorInfo>& tensors) const {
    const ValueMap& all = source_.info().values;
    ValueMap values;
    bool has_per_rank = false;
    for (const auto& [name, value] : all) {
      if (!is_chosen(name)) continue;
      values.emplace(name.substr(options_.prefix.size()), value);
      has_per_rank |= is_per_rank_name(name);
    }
    for (const TensorInfo& tensor : tensors) has_per_rank |= is_per_rank_name(tensor.name);
    if (has_per_rank && all.contains(kRankCountName)) values.insert(*all.find(kRankCountName));
    return values;
  }

  SavePlan make_plan(const fs::path& to) {
    for (const auto& entry : source_.info().unreadable) {
      if (is_chosen(entry.first)) source_.at(entry.first);  // It says why.
    }
    std::vector<TensorInfo> tensors = chosen_tensors();
    ValueMap values = chosen_values(tensors);
    if (!options_.prefix.empty() && tensors.empty() && values.empty()) {
      fail<ValueError>(kConvertOp, "no name in ", printable(source_.path().native()),
                       " begins with ", in_quotes(options_.prefix),
                       stored_.empty() ? "" : "; the first is " + in_quotes(stored_[0].name));
    }
    SaveOptions options{source_.info().metadata, options_.max_file_bytes, nullptr, options_.dtype};
    if (source_.contents()->is_foreign) options.metadata.emplace("format", "pt");
    return plan_save(kConvertOp, to, Format::named, converts_to_folder(to), std::move(tensors),
                     std::move(values), options);
  }

  void copy(const Match::Pair& pair, DType dtype, CheckpointReader& reader, DraftWriter& writer) {
    if (options_.verify) source_.check_crcs(pair.tensor, false);
    if (options_.verify && pair.scale) source_.check_crcs(pair.scale->tensor, false);
    std::uint64_t checksum = 0;
    for_each_tile(stored_[pair.tensor], [&](const TensorPart& part) {
      const Dims shape = shape_of(part);
      const auto bytes = static_cast<std::size_t>(shape.product() * element_size(dtype));
      if (bytes > buffer_.size()) buffer_ = std::vector<std::byte>(bytes);
      const DenseTensor tile = from_blob(buffer_.data(), dtype, shape);
      checksum += reader.read(pair.tensor, part, tile, pair.scale);
      writer.write(pair.wanted, part, tile);
    });
    reader.check(pair.tensor, checksum);
  }

  const ConvertOptions& options_;
  const Checkpoint source_;
  const std::vector<TensorInfo>& stored_;
  std::map<std::string, std::size_t> sources_;  // For each new name.
  std::vector<std::byte> buffer_;
};

}  // namespace
}  // namespace detail

void convert(const fs::path& from, const fs::path& to, const ConvertOptions& options) {
  const detail::TraceScope span(detail::kConvertOp);
  detail::Conversion(from, options).run(to);
}

std::size_t verify_checksums(const fs::path& path, const Progress& progress) {
  constexpr std::string_view kOp = "verify_checksums";
  const detail::Checkpoint checkpoint(kOp, path, detail::format_of(kOp, path));
  const std::vector<TensorInfo>& tensors = checkpoint.info().tensors;
  std::int64_t bytes = 0;
  for (const TensorInfo& tensor : tensors) bytes += tensor.nbytes();
  detail::ProgressMeter meter(progress, bytes, bytes);
  detail::CheckpointReader reader(checkpoint, {}, {}, {});
  std::size_t count = 0;
  for (std::size_t k = 0; k < tensors.size(); ++k) {
    if (reader.verifies(k)) reader.check(k, reader.sum(k, {}));
    if (reader.verifies(k) || checkpoint.check_crcs(k, true)) ++count;
    meter.advance(tensors[k].nbytes());
  }
  reader.finish();
  meter.finish();
  return count;
}

}  // namespace stridemesh
