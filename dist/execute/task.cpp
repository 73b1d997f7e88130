#include <algorithm>

#include <stridemesh/dense/views.h>
#include <stridemesh/dist/execute/task.h>
#include <stridemesh/transform/copy.h>

namespace stridemesh::detail {
namespace {

DenseTensor box_of(const DenseTensor& shard, const Slab& slab, Side side) {
  DenseTensor box = shard;
  DenseAccess::geometry(box) = slab.in(DenseAccess::geometry(shard), side);
  return box;
}

/// The box with one copy of each repeated element.
DenseTensor wire_box_of(const DenseTensor& shard, const Slab& slab, Side side) {
  DenseTensor box = box_of(shard, slab, side);
  DenseAccess::geometry(box).shape = slab.wire_shape();
  return box;
}

/// The slab within a flat buffer that starts at wire position `first`.
DenseTensor packed_box_of(const DenseTensor& buffer, const Slab& slab, std::int64_t first) {
  DenseTensor box = buffer;
  Geometry& geometry = DenseAccess::geometry(box);
  geometry = Geometry::dense(slab.wire_shape());
  geometry.offset = buffer.offset() + slab.wire_offset - first;
  return box;
}

/// A repeated dim makes the target's box larger than the wire's, so it never counts as in place.
std::byte* in_place(const DenseTensor& shard, Side side, const Piece& piece, Range range) {
  std::byte* start = nullptr;
  std::byte* end = nullptr;
  bool one_block = true;
  piece.for_each_slab(range, [&](const Slab& slab) {
    const DenseTensor box = box_of(shard, slab, side);
    if (start == nullptr) start = end = box.raw_data();
    one_block = one_block && box.raw_data() == end && box.is_contiguous() &&
                box.shape() == slab.wire_shape();
    end = box.raw_data() + (one_block ? box.nbytes() : 0);
  });
  return one_block ? start : nullptr;
}

void deliver(const Task& task, const Slab& slab, const DenseTensor& values) {
  const DenseTensor box = box_of(task.target, slab, kTarget);
  if (task.accumulates) {
    combine_into(box, box, values, ReduceOp::sum);
  } else {
    copy_disjoint(box, expand(values, box.shape()));
  }
}

}  // namespace

std::byte* Task::send_in_place(Phase phase, int piece, Range range) const {
  const bool from_target = sends_from_target(phase, plan->reduces());
  const DenseTensor& shard = from_target ? target : source;
  if (shard.dtype() != wire_dtype(phase) || shard.device() != wire_device) return nullptr;
  return in_place(shard, from_target ? kTarget : kSource, plan->pieces[piece], range);
}

std::byte* Task::receive_in_place(Phase phase, int piece, Range range) const {
  if (phase == Phase::reduce || accumulates || target.dtype() != wire_dtype(phase) ||
      target.device() != wire_device) {
    return nullptr;
  }
  return in_place(target, kTarget, plan->pieces[piece], range);
}

void Task::pack(Phase phase, int piece, Range range, const DenseTensor& buffer) const {
  const bool from_target = sends_from_target(phase, plan->reduces());
  plan->pieces[piece].for_each_slab(range, [&](const Slab& slab) {
    copy_disjoint(
        packed_box_of(buffer, slab, range.begin),
        wire_box_of(from_target ? target : source, slab, from_target ? kTarget : kSource));
  });
}

void Task::unpack(int piece, Range range, const DenseTensor& buffer) const {
  plan->pieces[piece].for_each_slab(range, [&](const Slab& slab) {
    deliver(*this, slab, packed_box_of(buffer, slab, range.begin));
  });
}

void Task::keep(int piece, Range range) const {
  plan->pieces[piece].for_each_slab(
      range, [&](const Slab& slab) { deliver(*this, slab, wire_box_of(source, slab, kSource)); });
}

std::int64_t Task::fold(int piece, Range range, std::span<const DenseTensor> partial_values,
                        std::int64_t scratch_limit) const {
  const Piece& elements = plan->pieces[piece];
  const auto partial_value = [&](std::size_t k, const Slab& slab) {
    return partial_values[k].has_storage() ? packed_box_of(partial_values[k], slab, range.begin)
                                           : wire_box_of(source, slab, kSource);
  };
  // Two narrow floats round once anyway; more are carried in float32 and rounded at the end.
  const DType dtype = source.dtype();
  const DType carried = partial_values.size() > 2 ? accumulator_of(dtype) : dtype;
  const bool on_wire_device =
      target.device() == wire_device && (!source.has_storage() || source.device() == wire_device);
  if (carried == dtype && target.dtype() == dtype && on_wire_device && !accumulates) {
    elements.for_each_slab(range, [&](const Slab& slab) {
      const DenseTensor box = box_of(target, slab, kTarget);
      for (std::size_t k = 1; k < partial_values.size(); ++k) {
        combine_into(box, k == 1 ? expand(partial_value(0, slab), box.shape()) : box,
                     expand(partial_value(k, slab), box.shape()), reduce);
      }
    });
    return 0;
  }

  const std::int64_t bytes_each = 2 * element_size(carried) + element_size(dtype);
  const std::int64_t step = std::clamp<std::int64_t>(scratch_limit / bytes_each, 1, range.size());
  const DenseTensor total = empty({step}, carried, wire_device);
  const DenseTensor next = empty({step}, carried, wire_device);
  const DenseTensor rounded = empty({step}, dtype, wire_device);
  for (std::int64_t first = range.begin; first < range.end; first += step) {
    elements.for_each_slab({first, std::min(first + step, range.end)}, [&](const Slab& slab) {
      const DenseTensor sum = packed_box_of(total, slab, first);
      const DenseTensor term = packed_box_of(next, slab, first);
      copy_disjoint(sum, partial_value(0, slab));
      for (std::size_t k = 1; k < partial_values.size(); ++k) {
        copy_disjoint(term, partial_value(k, slab));
        combine_into(sum, sum, term, reduce);
      }
      const DenseTensor result = packed_box_of(rounded, slab, first);
      copy_disjoint(result, sum);
      deliver(*this, slab, result);
    });
  }
  return step * bytes_each;
}

}  // namespace stridemesh::detail
