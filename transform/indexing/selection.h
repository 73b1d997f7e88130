#pragma once

// An advanced index in the form that every op works from, for both tensor types.

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include <stridemesh/dense/derived_views.h>
#include <stridemesh/transform/copy.h>

namespace stridemesh::detail {

/// The indices along one dim.
template <class T>
struct Ids {
  T values;
  int axis;  ///< Of the user's tensor, for errors.
  bool wraps = true;
};

/// A mask whose true elements have been counted.
template <class T>
struct CountedMask;

/// The ids broadcast to the shape `items`, and each item picks one row of `table`. A mask that is
/// the only tensor of its index stands in for the ids, and its true elements are the items.
template <class T>
struct Selection {
  std::string_view op;
  T table;  ///< A view of the tensor: the indexed dims, then those of a row.
  std::vector<Ids<T>> ids;
  Dims items;
  Dims shape;               ///< Of the result, in NumPy's order.
  Dims to_rows;             ///< Permutes the result to the dims of the items, then those of a row.
  std::optional<T> leader;  ///< The tensor whose dim 0, and so whose LoD, is the result's.
  std::optional<T> mask{};
  /// Null if every item is assigned the same row. `items` is then {1}.
  std::shared_ptr<const CountedMask<T>> counted{};

  int key_dims() const { return mask ? mask->ndim() : static_cast<int>(ids.size()); }

  /// `values` with the dims of the items, then those of a row. They are 1 where it broadcasts.
  T as_rows(T values) const {
    for (int n = check_assignable(op, shape, values.shape()); n > 0; --n) {
      values = select(values, 0, 0);
    }
    while (values.ndim() < shape.ndim()) values = unsqueeze(values, 0);
    return permute(values, to_rows);
  }
};

/// Which items a read serves. The others get zeros.
enum class Items : std::uint8_t { all, last_of_each_key };

/// What the ops of indexing.h need of a tensor type.
template <class T>
struct IndexOps;

/// `first` followed by the dims of `rest` from `from` on.
Dims joined_dims(std::string_view op, Dims first, const Dims& rest, int from = 0);

/// Whether check_assignable() would pass.
bool is_assignable(const Dims& target, const Dims& source);

/// Throws IndexError unless the two broadcast.
Dims broadcast_items(std::string_view op, const Dims& a, const Dims& b);

/// Applies the entries of an index in turn.
template <TensorLike T>
class SelectionBuilder {
 public:
  SelectionBuilder(std::string_view op, const T& x, std::span<const AdvancedIndex<T>> entries)
      : op_(op), view_(x), skipped_(x.ndim()) {
    int ellipses = 0;
    for (const AdvancedIndex<T>& entry : entries) {
      ellipses += std::holds_alternative<Ellipsis>(entry) ? 1 : 0;
      skipped_ -= std::visit([](const auto& part) { return dims_taken(part); }, entry);
      tensors_ +=
          std::visit([]<class Entry>(const Entry&) { return TensorLike<Entry> ? 1 : 0; }, entry);
    }
    if (ellipses > 1) fail<IndexError>(op, "there are ", ellipses, " ellipses; one is allowed");
    if (skipped_ < 0) {
      fail<IndexError>(op, x.ndim() - skipped_, " indices are too many for a tensor with ",
                       x.ndim(), " dims");
    }
    for (const AdvancedIndex<T>& entry : entries) {
      std::visit([this](const auto& part) { this->apply(part); }, entry);
    }
  }

  /// `assigned` is the shape of the values, if the selection serves only to write them.
  Selection<T> finish(const Dims* assigned) const {
    if (!mask_) {
      Dims items;
      for (const Ids<T>& ids : ids_) items = broadcast_items(op_, items, ids.values.shape());
      return with_items(items);
    }
    if (assigned != nullptr) {
      Selection<T> uncounted = with_items({1});
      if (is_assignable(uncounted.shape, *assigned)) return uncounted;
    }
    const auto counted = std::make_shared<const CountedMask<T>>(count_mask_());
    Selection<T> selection = with_items({counted->count()});
    selection.counted = counted;
    return selection;
  }

 private:
  Selection<T> with_items(const Dims& items) const {
    Dims order = indexed_;
    for (int d = 0; d < view_.ndim(); ++d) {
      if (std::count(indexed_.begin(), indexed_.end(), d) == 0) order.push_back(d);
    }
    const T table = permute(view_, order);
    const Dims rows = joined_dims(op_, items, table.shape(), indexed_.ndim());

    // The items stand where their entries stood if those are side by side, and else in front.
    const int first = groups_ == 1 ? first_group_ : 0;
    Dims to_rows = memory_order(rows.ndim(), MemoryLayout::nchw);
    std::rotate(to_rows.begin(), to_rows.begin() + first, to_rows.begin() + first + items.ndim());
    Dims shape = rows;
    for (int d = 0; d < rows.ndim(); ++d) shape[to_rows[d]] = rows[d];
    check_shape(op_, shape, element_size(table.dtype()));
    return {op_, table, ids_, items, shape, to_rows, leader(items, first), mask_};
  }

  template <class Entry>
  static int dims_taken(const Entry& entry) {
    if constexpr (TensorLike<Entry>) {
      return entry.dtype() == DType::bool_ ? entry.ndim() : 1;
    } else {
      return std::same_as<Entry, std::int64_t> || std::same_as<Entry, Slice> ? 1 : 0;
    }
  }

  std::optional<T> leader(const Dims& items, int first) const {
    if (first > 0 || items.empty()) {
      if (indexed_.empty() || indexed_[0] > 0) return view_;
      return std::nullopt;
    }
    for (const Ids<T>& ids : ids_) {
      if (ids.values.ndim() == items.ndim() && ids.values.size(0) == items[0]) return ids.values;
    }
    return std::nullopt;
  }

  void enter_group() {
    if (!in_group_ && groups_++ == 0) first_group_ = dim_;
    in_group_ = true;
  }

  void pass(int dims, int axes) {
    in_group_ = false;
    dim_ += dims;
    axis_ += axes;
  }

  void apply(std::int64_t index) {
    enter_group();
    view_ = select(view_, dim_, wrap_index(op_, index, axis_++, view_.shape()[dim_]));
  }
  void apply(const Slice& range) {
    view_ = slice(view_, dim_, range);
    pass(1, 1);
  }
  void apply(NewAxis /*entry*/) {
    view_ = unsqueeze(view_, dim_);
    pass(1, 0);
  }
  void apply(Ellipsis /*entry*/) { pass(skipped_, skipped_); }

  template <TensorLike Entry>
  void apply(const Entry& entry) {
    enter_group();
    if (is_integer(entry.dtype())) return add_ids(entry);
    if (entry.dtype() != DType::bool_) {
      fail<IndexError>(op_, "the index for axis ", axis_, " must be integers or bool, not ",
                       entry.dtype());
    }
    if (entry.ndim() == 0) {  // It picks from a new dim of size 1.
      view_ = unsqueeze(view_, dim_);
      add_ids(select(nonzero(unsqueeze(entry, 0)), 1, 0));
      --axis_;
      return;
    }
    for (int d = 0; d < entry.ndim(); ++d) {
      if (entry.shape()[d] != view_.shape()[dim_ + d]) {
        fail<IndexError>(op_, "a mask of shape ", entry.shape(), " does not match axis ", axis_ + d,
                         " of size ", view_.shape()[dim_ + d]);
      }
    }
    if (tensors_ > 1) {
      for (const Entry& ids : unbind(nonzero(entry), 1)) add_ids(ids);
      return;
    }
    mask_ = IndexOps<T>::operand(op_, view_, entry);
    count_mask_ = [this, entry] { return IndexOps<T>::count_mask(op_, view_, entry); };
    for (int d = 0; d < entry.ndim(); ++d) indexed_.push_back(dim_++);
    axis_ += entry.ndim();
  }

  template <TensorLike Entry>
  void add_ids(const Entry& ids) {
    ids_.push_back({IndexOps<T>::operand(op_, view_, ids), axis_++});
    indexed_.push_back(dim_++);
  }

  std::string_view op_;
  T view_;
  int skipped_;   // The dims that an Ellipsis stands for.
  int dim_ = 0;   // In view_.
  int axis_ = 0;  // In the user's tensor.
  int tensors_ = 0;
  std::vector<Ids<T>> ids_;
  std::optional<T> mask_;
  std::function<CountedMask<T>()> count_mask_;
  Dims indexed_;
  // A group is a run of tensors and integers with nothing between them.
  int groups_ = 0;
  int first_group_ = 0;
  bool in_group_ = false;
};

}  // namespace stridemesh::detail
