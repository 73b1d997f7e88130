#include <algorithm>

#include <stridemesh/dist/ops/cat.h>
#include <stridemesh/dist/ops/copy.h>
#include <stridemesh/dist/ops/distribute.h>
#include <stridemesh/dist/ops/grads.h>
#include <stridemesh/dist/ops/reshard.h>
#include <stridemesh/tools/verify/steps.h>
#include <stridemesh/transform/ops/grads.h>

namespace stridemesh::command::cases {
namespace {

void check_reshard(Case& c, const Variable& x) {
  const ProcessMesh mesh = c.random.one_in(2) ? x.tensor.mesh() : c.draw_mesh();
  const Placements placements = c.draw_placements(mesh, x.shape(), x.dtype());
  const bool overlaps = c.random.one_in(5);
  c.define(overlaps ? "reshard_async" : "reshard", {x, placements, mesh});
  const DistTensor result = overlaps ? reshard_async(x.tensor, placements, mesh).wait()
                                     : reshard(x.tensor, placements, mesh);
  c.expect(result, {copy_of(x.model)});
  if (result.dist_attr() != DistAttr(mesh, x.shape(), placements)) {
    c.report(detail::Difference{-1, "it has another layout"}, result);
  }
}

/// A source for a write into `target`, from any mesh.
Variable draw_source(Case& c, const Variable& target, const Shape& shape) {
  const DType dtype = c.moves_bits || c.random.one_in(2) ? target.dtype() : c.draw_dtype();
  return c.operand({.shape = shape, .dtype = dtype});
}

std::vector<DistTensor> tensors_of(const std::vector<Variable>& list) {
  std::vector<DistTensor> tensors;
  tensors.reserve(list.size());
  for (const Variable& x : list) tensors.push_back(x.tensor);
  return tensors;
}

}  // namespace

void reshard_step(Case& c) {
  const Variable x = c.operand({.any_values = true});
  if (!c.random.one_in(8)) return check_reshard(c, x);
  c.define("rebalance", {x});
  c.expect(rebalance(x.tensor), {copy_of(x.model)});
}

/// Megabytes, which travel in several rounds and by the transports' protocols for long messages.
void bulk_step(Case& c) {
  const Shape shape{c.random.between(400, 520), c.random.between(400, 520)};
  const DType dtype = c.random.among({DType::bfloat16, DType::float32, DType::complex128});
  check_reshard(c, c.fresh({.shape = shape, .dtype = dtype}));
}

void copy_step(Case& c) {
  const Variable x = c.operand({.any_values = true});
  if (x.model.places.size() == 1 && !c.moves_bits) {
    c.define("item", {x});
    const std::optional<Scalar> value = item(x.tensor);
    if (value && value->to<Number>() != numbers_of(x.model).front()) {
      c.report(detail::Difference{0, detail::concat("it is ", *value)}, x.tensor);
    }
  }
  const std::optional<Placements> placements = x.tensor.dist_attr().placements();
  if (placements && c.random.one_in(3)) {
    c.define("from_local", {x.name + ".local()", x.tensor.mesh(), *placements});
    return c.check(from_local(x.tensor.local(), x.tensor.mesh(), *placements), {x.model});
  }
  if (c.random.one_in(3)) {
    c.define("clone", {x});
    c.expect(clone(x.tensor), {copy_of(x.model)});
    return;
  }
  const bool channels_last = x.ndim() >= 3 && c.random.one_in(2);
  c.define("contiguous", {x, channels_last ? "nhwc" : "nchw"});
  const MemoryLayout order = channels_last ? MemoryLayout::nhwc : MemoryLayout::nchw;
  c.expect_view(x, contiguous(x.tensor, order), x.model, promise_for_contiguous(x.tensor, order));
}

void cast_step(Case& c) {
  const Variable x = c.operand();
  const DType dtype = kAllDTypes[c.random.below(kAllDTypes.size())];
  if (dtype == x.dtype()) return;
  c.define("to", {x, dtype});
  // A cast keeps a NaN but not its bits, so any bits are compared as numbers.
  c.expect(to(x.tensor, dtype), {cast_of(x.model, dtype),
                                 std::vector<double>(c.moves_bits ? x.model.places.size() : 0)});
}

void cat_step(Case& c) {
  const bool stacks = c.random.one_in(3);
  std::vector<Variable> inputs{c.operand({.least_dims = stacks ? 0 : 1})};
  const Variable first = inputs.front();
  const std::int64_t dim = c.random.below(first.ndim() + (stacks ? 1 : 0));
  const bool promotes = !c.moves_bits && detail::kind_of(first.dtype()) != 0 && c.random.one_in(4);
  DType dtype = first.dtype();
  for (std::int64_t more = c.random.below(3); more > 0; --more) {
    Wish wish{.shape = first.shape(), .dtype = first.dtype(), .mesh = first.tensor.mesh()};
    if (!stacks && c.random.one_in(2)) (*wish.shape)[dim] = c.random.below(6);
    if (promotes) wish.dtype = c.draw_dtype(detail::kAllKinds);
    inputs.push_back(c.operand(wish));
    dtype = promote_types(dtype, *wish.dtype);
  }

  // Each input gives one run of bytes for each index of the dims before `dim`.
  Shape shape = first.shape();
  if (stacks) shape.insert(shape.begin() + dim, 1);
  std::vector<std::string> runs(count_of({shape.begin(), shape.begin() + dim}));
  shape[dim] = 0;
  for (const Variable& x : inputs) {
    shape[dim] += stacks ? 1 : x.shape()[dim];
    const std::string bytes = row_major_bytes(cast_of(x.model, dtype));
    for (std::size_t i = 0; i < runs.size(); ++i) {
      runs[i].append(bytes, i * (bytes.size() / runs.size()), bytes.size() / runs.size());
    }
  }
  const std::vector<DistTensor> tensors = tensors_of(inputs);
  c.define(stacks ? "stack" : "cat", {inputs, dim});
  const Variable joined =
      c.expect(stacks ? stack(tensors, dim) : cat(tensors, dim),
               {Reference::from_row_major(shape, dtype, detail::join(runs, ""))});
  if (!c.random.one_in(3)) return;

  // With the result as dout, each input is its own gradient.
  c.define(stacks ? "stack_grad" : "cat_grad", {inputs, joined, dim});
  const std::vector<DistTensor> grads =
      stacks ? stack_grad(tensors, joined.tensor, dim) : cat_grad(tensors, joined.tensor, dim);
  for (std::size_t i = 0; i < inputs.size(); ++i) c.check(grads.at(i), {inputs[i].model});
}

void write_step(Case& c) {
  const Variable target = c.operand({.writable = true, .any_values = true});
  const std::int64_t kind = c.random.below(6);
  Reference values;
  if (kind == 0) {
    values = c.draw_values({}, target.dtype());
    const Scalar number(values.dtype, values.bytes->data());
    c.state("fill_", {target, number});
    fill_(target.tensor, number);
  } else if (kind == 1) {
    values = c.draw_values(c.draw_narrower(target.shape()), target.dtype());
    c.state("copy_", {target, call_text(to_string(values.dtype), {values.shape})});
    copy_(target.tensor, c.dense(values));
  } else {
    const Variable source =
        kind == 2 && target.ndim() > 0
            ? take_view(c, target, "[::-1]")
            : draw_source(c, target, kind == 3 ? target.shape() : c.draw_narrower(target.shape()));
    values = source.model;
    c.state(kind == 3 ? "reshard_into" : "copy_", {target, source});
    kind == 3 ? reshard_into(target.tensor, source.tensor) : copy_(target.tensor, source.tensor);
  }
  c.expect_written(target, {cast_of(broadcast_to(values, target.shape()), target.dtype())});
}

void write_many_step(Case& c) {
  std::vector<Variable> targets;
  std::vector<Variable> sources;
  std::vector<Reference> values;
  for (std::int64_t pairs = c.random.between(2, 3); pairs > 0; --pairs) {
    const Variable& target = targets.emplace_back(c.operand({.writable = true}));
    sources.push_back(draw_source(c, target, target.shape()));
    values.push_back(cast_of(sources.back().model, target.dtype()));
  }
  if (c.random.one_in(3)) {
    c.state("copy_many_async_", {targets, sources});
    copy_many_async_(tensors_of(targets), tensors_of(sources)).wait();
  } else {
    c.state("copy_many_", {targets, sources});
    copy_many_(tensors_of(targets), tensors_of(sources));
  }
  for (std::size_t i = 0; i < targets.size(); ++i) write_through(targets[i].model, values[i]);
  c.check_all(targets);
}

void refused_write_step(Case& c) {
  const std::optional<Variable> target = c.unwritable_operand();
  if (!target) return;
  if (c.random.one_in(2)) {
    c.state("fill_", {*target, std::int64_t{1}});
    c.expect_refusal([&] { fill_(target->tensor, 1); });
  } else {
    const Variable source = c.operand({.shape = Shape(), .dtype = target->dtype()});
    c.state("copy_", {*target, source});
    c.expect_refusal([&] { copy_(target->tensor, source.tensor); });
  }
  c.check_all({});
}

/// The gradients of `x[1:] = value`.
void write_grad_step(Case& c) {
  const Variable x = c.operand({.least_dims = 1});
  Wish wish{.shape = x.shape(), .dtype = x.dtype(), .mesh = x.tensor.mesh()};
  const Variable dout = c.operand(wish);
  const Reference dx = copy_of(dout.model);
  const Reference written = apply_view_chain(dx, parse_view_chain("[1:]"));
  wish.shape = c.draw_narrower(written.shape);
  const Variable value = c.operand(wish);
  const Expected dvalue =
      scattered_sum(c, value, broadcast_to(copy_of(value.model), written.shape), written);
  write_through(written, broadcast_to(reference_from({}, x.dtype(), {0}), written.shape));

  c.define("setitem_grad", {x, dout, "[1:]", value});
  const auto grads = setitem_grad(x.tensor, dout.tensor, {Slice(1, {})}, value.tensor);
  c.check(grads.first, {dx});
  c.check(grads.second, dvalue);
}

}  // namespace stridemesh::command::cases
