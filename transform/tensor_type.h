#pragma once

// All that the ops know of a tensor type. dense_type.cpp and dist/ops/dist_type.cpp fill it in.

#include <algorithm>

#include <stridemesh/transform/op_def.h>

namespace stridemesh::detail {

struct AttentionCall;

/// An advanced index that has been applied to a tensor; see indexing/selection.h.
class AnySelection {
 public:
  virtual ~AnySelection() = default;
  /// Of what it picks.
  virtual const Dims& shape() const = 0;
  /// False if the tensor's layout has no view for one of the slices.
  virtual bool is_writable() const = 0;
  /// With `only_last`, all but the last of the items that name one element get zeros.
  virtual AnyTensor read(bool only_last = false) const = 0;
  /// `values` is a tensor or a number.
  virtual void write(const OpArg& values, bool accumulate) const = 0;
  /// `values` times `alpha`, in a dtype that is fit to be added to the tensor.
  virtual AnyTensor scaled(const AnyTensor& values, const Scalar& alpha) const = 0;
  /// What an accumulating write along dim 0 would add.
  virtual SelectedRowsOf<AnyTensor> collect(const AnyTensor& values) const = 0;
};

/// Memory that mirrors a storage, for its gradient. See Note [Shadows] in autograd/graph.h.
struct Shadow {
  Storage storage;
  std::int64_t first_byte = 0;   ///< Of the mirrored storage.
  std::shared_ptr<void> shared;  ///< What else the views of one tensor share.
};

/// Where an op's gradient lies, beside the input that it belongs to.
enum class GradLayout : std::uint8_t {
  same,
  reduced,   ///< Partial axes are replicated.
  balanced,  ///< And no slice, diagonal or as_real() of it copies.
};

/// The members that return tensors or communicate are the same on all ranks. `op` names errors.
class TensorType {
 public:
  using Op = std::string_view;
  using X = const AnyTensor&;
  using Int = std::int64_t;

  virtual ~TensorType() = default;

  /// The functions of these names. tensor_functions.h forwards them.
  struct Functions {
    AnyTensor (*copy_handle)(X);
    void (*destroy)(void*);
    Device (*device)(X);
    MemoryLayout (*memory_layout)(X);
    bool (*is_contiguous)(X, MemoryLayout);
    bool (*is_read_only)(X);
    AnyTensor (*as_read_only)(X);
    bool (*requires_grad)(X);
    std::shared_ptr<GradState>& (*own_grad_state)(X);
    StorageGradSlot* (*storage_grad)(X);
    AnyTensor (*index)(X, IndexList);
    AnyTensor (*slice)(X, Int, const Slice&);
    AnyTensor (*select)(X, Int, Int);
    AnyTensor (*permute)(X, const Dims&);
    AnyTensor (*unsqueeze)(X, Int);
    AnyTensor (*diagonal)(X, Int, Int, Int);
    AnyTensor (*unfold)(X, Int, Int, Int);
    AnyTensor (*expand)(X, const Dims&);
    AnyTensor (*view)(X, const Dims&);
    AnyTensor (*reshape)(X, const Dims&);
    AnyTensor (*as_real)(X);
    AnyTensor (*as_complex)(X);
    AnyTensor (*as_strided)(X, const Dims&, const Dims&, std::optional<Int>);
    AnyTensor (*clone)(X);
    AnyTensor (*contiguous)(X, MemoryLayout);
    AnyTensor (*to)(X, DType);
    AnyTensor (*fill)(X, const Scalar&);
    AnyTensor (*nonzero)(X);
    AnyTensor (*copy)(X, X);
    AnyTensor (*join)(const std::vector<AnyTensor>&, Int dim, bool stacks);
    /// `assigned` is as for SelectionBuilder::finish().
    std::unique_ptr<AnySelection> (*resolve)(Op, X, const AdvancedIndices<AnyTensor>&,
                                             const Dims* assigned);
  } functions{};

  /// Runs an op's kernel: the dispatcher's last step. `leader` is of this type. A result that the
  /// caller gave is borrowed from `args`.
  virtual OpResults run(const OpArgs& args, X leader, const OpRule& rule,
                        const OpKernel& kernel) const = 0;
  /// Attention or its gradients, which no rule describes; see ops/attention_block.h.
  virtual OpResults attend(const AttentionCall& call) const = 0;

  /// Refuses two tensors that no op can take together.
  virtual void check_together(Op op, X a, X b) const = 0;
  /// A DenseTensor that every rank has, on the mesh and device of `leader`.
  virtual AnyTensor beside(Op /*op*/, X /*leader*/, X dense) const { return dense; }
  /// x with nothing left to reduce. For a value that is read more than once.
  virtual AnyTensor settled(Op /*op*/, X x) const { return x; }
  /// A `value` that broadcasts to x, on the ranks that hold those parts of x.
  virtual AnyTensor placed_like(Op /*op*/, X /*x*/, X value) const { return value; }
  /// x in a layout whose shards are intervals of each dim.
  virtual AnyTensor in_intervals(Op /*op*/, X x) const { return x; }
  /// Where the shards of `dim` begin, in increasing order; {0} if it is unsharded.
  virtual std::vector<Int> shard_starts(X /*x*/, int /*dim*/) const { return {0}; }
  virtual bool is_sharded(X /*x*/, int /*dim*/) const { return false; }
  /// The int64 index along `dim`, as a tensor that broadcasts to x.
  virtual AnyTensor positions(X x, int dim) const = 0;
  /// Uninitialised, with as many dims as x and sharded along the same. One that has another size is
  /// sharded evenly.
  virtual AnyTensor empty_as(Op op, X x, const Dims& shape, DType dtype) const = 0;
  /// The seed for a random op on x that was given none.
  virtual std::uint64_t next_seed(X x) const = 0;
  /// Runs `check` on each shard of x. If it throws for one, it throws on all ranks of the mesh.
  virtual void check_shards(Op op, X x,
                            const std::function<void(const DenseTensor&)>& check) const = 0;
  /// Runs `check`. If it throws on one rank of the tensors' meshes, it throws on all of them.
  virtual void check_on_all_ranks(Op /*op*/, std::span<const AnyTensor* const> /*tensors*/,
                                  const std::function<void()>& check) const {
    check();
  }

  // For gradients. Of an `x` here, only the metadata is used.

  /// x without its elements, which keeps no memory alive.
  virtual AnyTensor metadata_of(X x) const = 0;
  /// The same, as a table for AnySelection::collect().
  virtual AnyTensor stand_in(X x) const { return metadata_of(x); }
  /// Where x's elements lie as one rank would see them. It is equal on all ranks.
  virtual const Geometry& geometry(X x) const = 0;
  /// Equal for the views of one storage.
  virtual const void* storage_id(X x) const = 0;
  /// Grows with each write to x's storage.
  virtual std::uint64_t version(X x) const = 0;
  virtual bool is_partial(X /*x*/) const { return false; }
  virtual bool have_one_layout(X a, X b) const { return a.device() == b.device(); }
  virtual DenseTensor gathered(Op /*op*/, X x) const { return x.as<DenseTensor>(); }
  /// view(), or nothing where it would copy or throw.
  virtual std::optional<AnyTensor> view_if_any(X x, const Dims& shape) const = 0;
  /// An uninitialised gradient of x.
  virtual AnyTensor empty_grad(Op op, X x, Device device, GradLayout layout) const = 0;
  /// `value` as a gradient of x. It is copied if it lies otherwise, or `must_copy`.
  virtual AnyTensor as_grad(Op op, X x, X value, Device device, GradLayout layout,
                            bool must_copy) const = 0;
  /// The view of `shadow` that x is of its own storage. `root` spans all that is to be mirrored.
  virtual AnyTensor shadow_of(X x, const AnyTensor* root, Shadow& shadow) const = 0;
  /// target += value. Where the target overlaps itself, every term is added.
  virtual void accumulate(Op op, X target, X value) const = 0;
  /// A copy of x, which is left zero. Of the indices that share an element, one gets its value.
  virtual AnyTensor take(Op op, X x) const = 0;
};

/// The tensor of a call whose type runs it: a DistTensor if there is one.
const AnyTensor& leader_of(const OpArgs& args);

/// The last step on one rank, for both types. The lists have an entry for each input and output.
void run_kernel(const OpKernel& kernel, const KernelArgs& args);
/// A new output takes the LoD of an input whose dim 0 is its own.
void pass_lod_on(const KernelArgs& args, std::size_t output, DenseTensor& result);

inline AnyTensor settled(std::string_view op, const AnyTensor& x) {
  return x.type().settled(op, x);
}

inline AnyTensor placed_like(std::string_view op, const AnyTensor& x, const AnyTensor& value) {
  return x.type().placed_like(op, x, value);
}

/// Whether expand() can make `wanted` of `shape`.
inline bool broadcasts_to(const Dims& shape, const Dims& wanted) {
  const auto fits = [](std::int64_t size, std::int64_t full) { return size == 1 || size == full; };
  return shape.ndim() <= wanted.ndim() &&
         std::equal(shape.rbegin(), shape.rend(), wanted.rbegin(), fits);
}

/// x as an operand of the same type as `leader`.
inline AnyTensor beside(std::string_view op, const AnyTensor& leader, const AnyTensor& x) {
  if (x.is_distributed() || !leader.is_distributed()) return x;
  return leader.type().beside(op, leader, x);
}

/// x with nothing left to reduce, and in float32 if it is a narrower float.
inline AnyTensor widened(std::string_view op, const AnyTensor& x) {
  return to(settled(op, x), accumulator_of(x.dtype()));
}

// For both implementations.
DenseTensor shadow_view(const DenseTensor& x, const DenseTensor* root, Shadow& shadow);
void take_into(const DenseTensor& copy, const DenseTensor& x);

}  // namespace stridemesh::detail
