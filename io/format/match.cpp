#include <algorithm>
#include <bit>
#include <cstdio>
#include <set>
#include <unordered_map>

#include <stridemesh/dense/int_math.h>
#include <stridemesh/dense/text.h>
#include <stridemesh/dist/transfer/scales.h>
#include <stridemesh/io/format/folder.h>
#include <stridemesh/io/format/json.h>
#include <stridemesh/io/format/match.h>

namespace stridemesh::detail {
namespace {

constexpr std::int64_t kUsualBlock = 128;

/// The `weight_block_size` in the config.json of a Hugging Face model, if there is one. Python may
/// have written Infinity into that file, so it is not parsed as JSON.
Dims configured_block(const Checkpoint& checkpoint, const TensorInfo& weight) try {
  const File file(checkpoint.op(),
                  checkpoint.info().files[weight.file].parent_path() / "config.json");
  const std::string text = file.read_text(0, std::min(file.size(), kLongestJson));
  const std::size_t at = std::min(text.find("\"weight_block_size\""), text.size());
  int rows = 0;
  int columns = 0;
  const int found = std::sscanf(&text[at], "\"weight_block_size\" : [ %9d , %9d", &rows, &columns);
  return found == 2 ? Dims{rows, columns} : Dims();
} catch (const IoError&) {
  return {};
}

/// How many of `size` indices share each of `count` scales, or 0 if that is in doubt.
std::int64_t block_size(std::int64_t size, std::int64_t count, std::int64_t configured) {
  if (count == 1 || count == size) return std::max<std::int64_t>(size / std::max(count, 1L), 1);
  if (count == 0) return 0;
  if (configured > 0 && ceil_div(size, configured) == count) return configured;
  if (size % count != 0) return ceil_div(size, kUsualBlock) == count ? kUsualBlock : 0;
  return std::has_single_bit(static_cast<std::uint64_t>(size / count)) ? size / count : 0;
}

class Matcher {
 public:
  Matcher(const Checkpoint& checkpoint, std::span<const Wanted> wanted)
      : checkpoint_(checkpoint),
        tensors_(checkpoint.info().tensors),
        wanted_(wanted),
        shown_(printable(checkpoint.path().native())) {}

  Match run(bool strict) && {
    std::vector<const Wanted*> absent;
    for (std::size_t i = 0; i < wanted_.size(); ++i) {
      const auto tensor = wanted_[i].is_skipped ? std::nullopt : checkpoint_.find(wanted_[i].name);
      if (tensor) {
        match_.pairs.push_back({i, *tensor, std::nullopt});
        used_.push_back(*tensor);
      } else {
        absent.push_back(&wanted_[i]);
      }
    }
    std::ranges::sort(used_);
    std::ranges::stable_sort(match_.pairs, {}, &Match::Pair::tensor);
    list_missing(absent, strict);
    for (Match::Pair& pair : match_.pairs) {
      check_shape_of(pair);
      pair.scale = find_scale(pair);
    }
    check_casts(absent);
    drop_repeats();
    list_rivals();
    list_unexpected_later();
    return std::move(match_);
  }

 private:
  static std::string_view memory_of(const Wanted& target) {
    return target.tied_to.empty() ? target.name : target.tied_to;
  }
  bool is_wanted(std::size_t tensor) const { return std::ranges::binary_search(used_, tensor); }

  /// A target that is tied to one which the checkpoint has is filled with it.
  void list_missing(std::vector<const Wanted*>& absent, bool strict) {
    if (absent.empty()) return;
    std::set<std::string_view> filled;
    for (const Match::Pair& pair : match_.pairs) filled.insert(memory_of(wanted_[pair.wanted]));
    std::erase_if(absent, [&](const Wanted* own) { return filled.contains(memory_of(*own)); });
    std::ranges::sort(absent, {}, &Wanted::name);
    for (const Wanted* target : absent) {
      if (strict && !target->is_skipped) refuse_missing(target->name, absent.size() - 1);
      if (match_.missing.empty() || match_.missing.back() != target->name) {
        match_.missing.emplace_back(target->name);
      }
    }
  }

  [[noreturn]] void refuse_missing(std::string_view name, std::size_t others) const {
    std::string hint = others > 0 ? concat(", nor ", others, " more of the targets") : "";
    const auto ends_in = [](std::string_view a, std::string_view b) {
      return a.size() > b.size() && a.ends_with(b) && a[a.size() - b.size() - 1] == '.';
    };
    for (const auto& stored : checkpoint_.contents()->by_name) {
      if (is_wanted(stored.second) || !(ends_in(stored.first, name) || ends_in(name, stored.first)))
        continue;
      hint += concat("; it has ", in_quotes(stored.first), ", so the prefixes may differ");
      break;
    }
    if (checkpoint_.contents()->find(name_on_rank(name, 0))) hint = "; it was saved as PerRank";
    fail<ValueError>(checkpoint_.op(), shown_, " has no tensor ", in_quotes(name), hint);
  }

  void check_shape_of(const Match::Pair& pair) const {
    const TensorInfo& tensor = tensors_[pair.tensor];
    if (tensor.shape == wanted_[pair.wanted].shape) return;
    fail<ValueError>(checkpoint_.op(), describe(tensor), " in ", shown_, " has shape ",
                     tensor.shape, ", but its target has shape ", wanted_[pair.wanted].shape);
  }

  /// Where a program loads the scale too, it applies it itself.
  std::optional<StoredScale> find_scale(const Match::Pair& pair) {
    const TensorInfo& weight = tensors_[pair.tensor];
    const DType to = wanted_[pair.wanted].dtype;
    if (!is_dequantizable(weight.dtype) || !is_floating_point(to) || element_size(to) < 2) {
      return std::nullopt;
    }
    const Contents& contents = *checkpoint_.contents();
    std::optional<std::size_t> found = contents.find(weight.name + "_scale_inv");
    if (!found) found = contents.find(weight.name + "_scale");
    if (!found || is_wanted(*found) || !is_floating_point(tensors_[*found].dtype) ||
        contents.scales.count(scale_owner(weight.name)) > 1) {
      return std::nullopt;
    }
    return StoredScale{*found, block_of(weight, tensors_[*found])};
  }

  Dims block_of(const TensorInfo& weight, const TensorInfo& scale) {
    if (!configured_) configured_ = configured_block(checkpoint_, weight);
    const int ndim = weight.shape.ndim();
    Dims counts = scale.shape.product() == 1 ? Dims() : scale.shape;
    while (counts.ndim() < ndim) counts.push_back(1);  // One scale for each row, or each expert.
    Dims block;
    for (int d = 0; d < ndim; ++d) {
      const int place = d - ndim + configured_->ndim();
      block.push_back(
          block_size(weight.shape[d], counts[d], place < 0 ? 0 : (*configured_)[place]));
    }
    // Blocks are square as a rule, so a dim that is in no doubt settles the other.
    for (int d = 0; d < ndim && std::ranges::count(block, kUsualBlock) > 0; ++d) {
      if (block[d] == 0) block[d] = block_size(weight.shape[d], counts[d], kUsualBlock);
    }
    if (counts.ndim() > ndim || block.product() == 0) {
      fail<ValueError>(checkpoint_.op(), describe(weight), " in ", shown_, " has shape ",
                       weight.shape, " and its scale ", in_quotes(scale.name), " has shape ",
                       scale.shape,
                       ", which leaves the size of a block in doubt; give it as "
                       "weight_block_size in a config.json beside the file");
    }
    return block;
  }

  void check_casts(const std::vector<const Wanted*>& absent) const {
    std::vector<NamedCopy> copies;
    copies.reserve(wanted_.size());
    for (const Match::Pair& pair : match_.pairs) {
      if (pair.scale) continue;
      const TensorInfo& tensor = tensors_[pair.tensor];
      const Wanted& target = wanted_[pair.wanted];
      copies.push_back({target.name, tensor.shape.product(), tensor.dtype, target.dtype});
      if (element_size(tensor.dtype) > 1) continue;
      const auto [first, last] =
          checkpoint_.contents()->scales.equal_range(scale_owner(target.name));
      for (auto scale = first; scale != last; ++scale) {
        if (is_wanted(scale->second)) continue;
        const TensorInfo& dropped = tensors_[scale->second];
        copies.push_back({dropped.name, dropped.shape.product(), dropped.dtype, std::nullopt});
      }
    }
    for (const Wanted* target : absent) {
      copies.push_back({target->name, target->shape.product(), std::nullopt, target->dtype});
    }
    check_scales(checkpoint_.op(), copies, true);
  }

  void drop_repeats() {
    const auto is_repeat = [&](const Match::Pair& a, const Match::Pair& b) {
      const Wanted& first = wanted_[a.wanted];
      const Wanted& second = wanted_[b.wanted];
      return a.tensor == b.tensor && first.dtype == second.dtype &&
             memory_of(first) == memory_of(second);
    };
    std::vector<Match::Pair>& pairs = match_.pairs;
    pairs.erase(std::unique(pairs.begin(), pairs.end(), is_repeat), pairs.end());
  }

  void list_rivals() {
    if (std::ranges::all_of(wanted_, &std::string_view::empty, &Wanted::tied_to)) return;
    std::unordered_map<std::string_view, std::size_t> first_of;
    for (const Match::Pair& pair : match_.pairs) {
      const std::size_t first =
          first_of.emplace(memory_of(wanted_[pair.wanted]), pair.tensor).first->second;
      if (first != pair.tensor) match_.rivals.emplace_back(first, pair.tensor);
    }
  }

  void list_unexpected_later() {
    for (const Match::Pair& pair : match_.pairs) {
      if (pair.scale) used_.push_back(pair.scale->tensor);
    }
    std::ranges::sort(used_);
    match_.unexpected = [contents = checkpoint_.contents(), used = std::move(used_)] {
      std::vector<std::string> names;
      for (const auto& [name, tensor] : contents->by_name) {
        if (!std::ranges::binary_search(used, tensor)) names.emplace_back(name);
      }
      for (const auto& entry : contents->info.unreadable) names.push_back(entry.first);
      std::ranges::sort(names);
      return names;
    };
  }

  const Checkpoint& checkpoint_;
  const std::vector<TensorInfo>& tensors_;
  std::span<const Wanted> wanted_;
  std::string shown_;
  std::vector<std::size_t> used_;  // The stored tensors that have a target, sorted.
  std::optional<Dims> configured_;
  Match match_;
};

}  // namespace

Match match_targets(const Checkpoint& checkpoint, std::span<const Wanted> wanted, bool strict) {
  return Matcher(checkpoint, wanted).run(strict);
}

bool is_per_rank_name(std::string_view name) {
  const std::string_view stem = name.substr(0, name.find_last_not_of("0123456789") + 1);
  return stem.size() < name.size() && stem.ends_with("@rank");
}

}  // namespace stridemesh::detail
