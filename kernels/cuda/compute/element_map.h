#pragma once

// What the elementwise kernels do once they know their addresses. The op is an argument, so that
// there is one kernel for each dtype and access pattern, and all threads take the same branch.

#include <span>

#include <stridemesh/kernels/cuda/compute/numbers.h>

// NOLINTBEGIN(modernize-avoid-c-arrays): device code cannot call the members of std::array.
namespace stridemesh::detail::cuda {

inline constexpr int kMaxInputs = kMaxOperands - 1;

/// The op on each lane. Results of another type, such as truth values, come back as a Number too.
template <class Number, int kLanes, std::size_t kIndex = 0>
STRIDEMESH_THREAD_CODE Pack<Number, kLanes> pick_op(ElementOp op, Pack<Number, kLanes> a,
                                                    const Pack<Number, kLanes>& b,
                                                    const Pack<Number, kLanes>& c) {
  constexpr auto kOp = static_cast<ElementOp>(kIndex);
  if constexpr (kServes<kOp, Number>) {
    if (op == kOp) {
      STRIDEMESH_UNROLLED
      for (int i = 0; i < kLanes; ++i) {
        if constexpr (kInputsOf<kOp> == 1) {
          a.lane[i] = convert<Number>(evaluate<kOp>(a.lane[i]));
        } else if constexpr (kInputsOf<kOp> == 2) {
          a.lane[i] = convert<Number>(evaluate<kOp>(a.lane[i], b.lane[i]));
        } else {
          using First = std::conditional_t<kOp == ElementOp::where, Bool, Number>;
          a.lane[i] = evaluate<kOp>(convert<First>(a.lane[i]), b.lane[i], c.lane[i]);
        }
      }
      return a;
    }
  }
  if constexpr (kIndex + 1 < std::tuple_size_v<decltype(kElementOps)>) {
    a = pick_op<Number, kLanes, kIndex + 1>(op, a, b, c);
  }
  return a;
}

/// A real call, so that a kernel holds the code of all ops once.
template <class Number, int kLanes>
STRIDEMESH_CALLED_CODE Pack<Number, kLanes> apply_op(ElementOp op, Pack<Number, kLanes> a,
                                                     Pack<Number, kLanes> b,
                                                     Pack<Number, kLanes> c) {
  return pick_op(op, a, b, c);
}

/// Where a run of neighbouring elements starts in each operand.
struct PackPlace {
  std::byte* of[kMaxOperands];
  int lanes;  ///< None, if it is 0 or less.
};

template <class T>
class ElementMap {
 public:
  static constexpr int kLanes = pack_lanes_of(kElementDType<T>);
  /// The packs that a thread loads before it uses the first.
  static constexpr int kPacks = 2;

  ElementMap(ElementOp op, std::span<const DenseTensor> tensors, std::span<const Scalar> attributes)
      : op_(op), result_(tensors[0].dtype()) {
    auto number = attributes.begin();
    for (std::size_t i = 1; i < tensors.size(); ++i) {
      if (!tensors[i].has_storage()) {
        numbers_[i - 1] = element_from<Number>(*number++);
      } else {
        sources_[i - 1] = op == ElementOp::where && i == 1 ? Source::condition : Source::elements;
      }
    }
  }

  bool holds_elements(int operand) const { return sources_[operand - 1] == Source::elements; }

  /// Works on the packs at `locate(0)` to `locate(kPacks - 1)`.
  template <class Locate>
  STRIDEMESH_THREAD_CODE void run(const Locate& locate) const {
    Item items[kPacks] = {};
    STRIDEMESH_UNROLLED
    for (int k = 0; k < kPacks; ++k) {
      const PackPlace place = locate(k);
      Item& item = items[k];
      item.target = place.of[0];
      item.lanes = place.lanes;
      if (item.lanes <= 0) continue;
      STRIDEMESH_UNROLLED
      for (int i = 0; i < kMaxInputs; ++i) {
        if (sources_[i] != Source::elements) continue;
        item.inputs[i] = load_lanes<T, kLanes>(place.of[i + 1], steps[i + 1], item.lanes);
      }
      if (sources_[0] == Source::condition) {
        item.condition = load_lanes<Bool, kLanes>(place.of[1], steps[1], item.lanes);
      }
    }
    STRIDEMESH_UNROLLED
    for (const Item& item : items) {
      if (item.lanes > 0) write(item, compute(item));
    }
  }

  std::int64_t steps[kMaxOperands] = {};  ///< The bytes from one lane to the next.

 private:
  using Number = ComputeType<T>;
  using Numbers = Pack<Number, kLanes>;
  /// The lanes of one call. Wide elements take long enough to load for a call each.
  static constexpr int kGroupLanes = sizeof(T) <= 4 ? 4 : 1;
  using Group = Pack<Number, kGroupLanes>;

  enum class Source : std::uint8_t { number, elements, condition };

  struct Item {
    Packed<T, kLanes> inputs[kMaxInputs];
    Packed<Bool, kLanes> condition;
    std::byte* target;
    int lanes;
  };

  STRIDEMESH_THREAD_CODE Group group_of(const Item& item, int input, int first) const {
    Group group;
    if (sources_[input] == Source::elements) {
      const auto elements = same_bits<Pack<T, kLanes>>(item.inputs[input]);
      STRIDEMESH_UNROLLED
      for (int i = 0; i < kGroupLanes; ++i) group.lane[i] = widened(elements.lane[first + i]);
    } else if (input == 0 && sources_[0] == Source::condition) {
      const auto truths = same_bits<Pack<Bool, kLanes>>(item.condition);
      STRIDEMESH_UNROLLED
      for (int i = 0; i < kGroupLanes; ++i) group.lane[i] = convert<Number>(truths.lane[first + i]);
    } else {
      STRIDEMESH_UNROLLED
      for (Number& lane : group.lane) lane = numbers_[input];
    }
    return group;
  }

  STRIDEMESH_THREAD_CODE Numbers compute(const Item& item) const {
    Numbers results;
    STRIDEMESH_UNROLLED
    for (int first = 0; first < kLanes; first += kGroupLanes) {
      const Group group = apply_op(op_, group_of(item, 0, first), group_of(item, 1, first),
                                   group_of(item, 2, first));
      STRIDEMESH_UNROLLED
      for (int i = 0; i < kGroupLanes; ++i) results.lane[first + i] = group.lane[i];
    }
    return results;
  }

  STRIDEMESH_THREAD_CODE void write(const Item& item, const Numbers& results) const {
    if (result_ == kElementDType<T>) return write_as<T>(item, results);
    if constexpr (kIsComplex<T>) {
      if (result_ != DType::bool_) return write_as<decltype(T::re)>(item, results);
    }
    write_as<Bool>(item, results);
  }

  template <class Out>
  STRIDEMESH_THREAD_CODE void write_as(const Item& item, const Numbers& results) const {
    Pack<Out, kLanes> pack;
    STRIDEMESH_UNROLLED
    for (int i = 0; i < kLanes; ++i) {
      pack.lane[i] = rounded<Out>(convert<ComputeType<Out>>(results.lane[i]));
    }
    store_lanes(item.target, steps[0], item.lanes, pack);
  }

  ElementOp op_;
  DType result_;
  Source sources_[kMaxInputs] = {};
  Number numbers_[kMaxInputs] = {};
};

}  // namespace stridemesh::detail::cuda
// NOLINTEND(modernize-avoid-c-arrays)
