#include <algorithm>

#include <stridemesh/dist/ops/grads.h>
#include <stridemesh/tools/verify/steps.h>

namespace stridemesh::command::cases {
namespace {

std::string draw_slice(Random& random, std::int64_t size) {
  if (random.one_in(4)) return random.among({":", ":", "-1:", ":1", "1:", "::2"});
  const std::int64_t step = random.among({1, 1, 1, 2, 2, 3, 4, -1, -1, -2, -3});
  std::string low = random.one_in(2) ? "" : std::to_string(random.between(0, size / 3));
  std::string high = random.one_in(2) ? "" : std::to_string(random.between(size / 2, size + 1));
  if (random.one_in(8)) high = "-1";
  if (step < 0) std::swap(low, high);
  return detail::concat(low, ":", high, ":", step);
}

std::string draw_basic_index(Random& random, const Shape& shape) {
  std::vector<std::string> entries;
  const std::int64_t skipped = random.one_in(4) ? random.between(0, std::ssize(shape)) : 0;
  if (skipped > 0 || shape.empty()) entries.emplace_back("...");
  for (auto size = shape.begin() + skipped; size != shape.end(); ++size) {
    if (random.one_in(12)) entries.emplace_back("None");
    const bool selects = *size > 0 && random.one_in(5);
    entries.push_back(selects ? std::to_string(random.between(-*size, *size - 1))
                              : draw_slice(random, *size));
  }
  return detail::concat("[", detail::join(entries), "]");
}

/// Another shape with as many elements.
Shape draw_regrouping(Random& random, const Shape& shape) {
  if (random.one_in(6)) return {count_of(shape)};
  if (random.one_in(6)) return {shape.rbegin(), shape.rend()};
  Shape result;
  std::int64_t left = 1;
  for (std::size_t dim = 0; dim < shape.size(); ++dim) {
    left *= shape[dim];
    if (left > 0 && random.one_in(2)) {
      std::int64_t factor = random.between(1, std::max<std::int64_t>(left / 2, 1));
      while (left % factor != 0) --factor;
      result.push_back(factor);
      left /= factor;
    }
    if (dim + 1 == shape.size() || random.one_in(2)) result.push_back(std::exchange(left, 1));
  }
  return result;
}

/// A view that reads x's bytes as another dtype, or "".
std::string draw_retyping(Case& c, const Variable& x, bool needs_grad) {
  if (is_complex(x.dtype()) && !c.random.one_in(4)) {
    return c.random.among({".as_real()", ".real", ".imag"});
  }
  const bool is_part = x.dtype() == DType::float32 || x.dtype() == DType::float64;
  if (is_part && x.ndim() > 0 && x.shape().back() == 2) return ".as_complex()";
  const DType dtype = kAllDTypes[c.random.between(1, std::ssize(kAllDTypes) - 1)];  // Not bool.
  const bool fits =
      x.ndim() > 0 && x.shape().back() * element_size(x.dtype()) % element_size(dtype) == 0;
  // Floats that hold numbers are known only up to the sign of a zero.
  const bool has_known_bits = c.moves_bits || (is_integer(x.dtype()) && is_integer(dtype));
  return has_known_bits && !needs_grad && fits && x.dtype() != DType::bool_
             ? call_text(".view", {dtype})
             : "";
}

/// A view that one rank could take of x, or "" if the kind that was drawn does not suit it.
std::string try_drawing_view(Case& c, const Variable& x, bool needs_grad) {
  Random& random = c.random;
  const std::int64_t kind = random.below(26);
  if (kind < 3 || kind > 22) return draw_basic_index(random, x.shape());
  if (kind < 6) return draw_retyping(c, x, needs_grad);
  if (kind == 6) return call_text(".unsqueeze", {random.between(-x.ndim() - 1, x.ndim())});
  if (kind == 7) {
    Shape shape = x.shape();
    for (std::int64_t& size : shape) size = size == 1 ? random.between(1, 4) : size;
    if (shape.empty() || random.one_in(2)) shape.insert(shape.begin(), random.between(1, 3));
    return call_text(".expand", {shape});
  }
  if (x.ndim() == 0) return "";

  const Shape order = random.permutation(x.ndim());
  const std::int64_t size = x.shape()[order[0]];
  const std::int64_t dim = order[0] - (random.one_in(4) ? x.ndim() : 0);
  const std::int64_t start = random.between(0, size / 2);
  switch (kind) {
    case 8:
      return call_text(".narrow", {dim, start, random.between((size - start) / 2, size - start)});
    case 9:
      return size == 0 ? "" : call_text(".select", {dim, random.between(-size, size - 1)});
    case 10:
      return call_text(".flip",
                       {Shape(order.begin(), order.begin() + random.between(1, x.ndim()))});
    case 11:
      return random.one_in(3) ? ".T" : call_text(".permute", {order});
    case 12:
      return call_text(".transpose", {dim, order.back()});
    case 13:
      return x.ndim() < 2 ? "" : call_text(".diagonal", {random.between(-2, 2), dim, order[1]});
    case 14:
      if (size == 0) return "";
      return call_text(".unfold", {dim, random.between(1, std::min<std::int64_t>(size, 4)),
                                   random.between(1, 3)});
    case 15:
      return random.one_in(2) ? ".squeeze()" : call_text(".squeeze", {dim});
    case 16:
      if (needs_grad || size == 0) return "";
      return random.one_in(2) ? call_text(".unbind", {dim}) + "[-1]"
                              : call_text(".split", {start + 1, dim}) + "[-1]";
    case 17:
    case 18:
      return call_text(".flatten",
                       {std::min(order[0], order.back()), std::max(order[0], order.back())});
    default:
      return call_text(random.one_in(3) ? ".view" : ".reshape",
                       {draw_regrouping(random, x.shape())});
  }
}

std::string draw_view(Case& c, const Variable& x, bool needs_grad) {
  for (;;) {
    std::string text = try_drawing_view(c, x, needs_grad);
    if (!text.empty()) return text;
  }
}

/// "flip" for ".flip(0)".
std::string name_of(const ViewStep& step) {
  if (step.op == ViewOp::index) return "slice";
  return step.dtype ? "view_dtype" : step.text.substr(1, step.text.find('(') - 1);
}

DistTensor grad_of(const ViewStep& step, const DistTensor& x, const DistTensor& dout) {
  const auto number = [&](const char* name) { return step.number(name); };
  switch (step.op) {
    case ViewOp::index:
      return slice_grad(x, dout, step.index);
    case ViewOp::narrow:
      return narrow_grad(x, dout, number("dim"), number("start"), number("length"));
    case ViewOp::select:
      return select_grad(x, dout, number("dim"), number("index"));
    case ViewOp::flip:
      return flip_grad(x, dout, step.list("dims"));
    case ViewOp::permute:
      return permute_grad(x, dout, step.list("dims"));
    case ViewOp::transpose:
      return transpose_grad(x, dout, number("dim0"), number("dim1"));
    case ViewOp::reverse_dims:
      return transpose_grad(x, dout);
    case ViewOp::diagonal:
      return diagonal_grad(x, dout, number("offset"), number("dim1"), number("dim2"));
    case ViewOp::unfold:
      return unfold_grad(x, dout, number("dim"), number("size"), number("step"));
    case ViewOp::expand:
      return expand_grad(x, dout, step.list("shape"));
    case ViewOp::squeeze:
      return step.has("dim") ? squeeze_grad(x, dout, number("dim")) : squeeze_grad(x, dout);
    case ViewOp::unsqueeze:
      return unsqueeze_grad(x, dout, number("dim"));
    case ViewOp::flatten:
      return flatten_grad(x, dout, number("start_dim"), number("end_dim"));
    case ViewOp::as_real:
      return as_real_grad(x, dout);
    case ViewOp::as_complex:
      return as_complex_grad(x, dout);
    case ViewOp::real:
      return real_grad(x, dout);
    case ViewOp::imag:
      return imag_grad(x, dout);
    case ViewOp::as_strided:
      return as_strided_grad(x, dout, step.list("size"), step.list("stride"),
                             number("storage_offset"));
    case ViewOp::view:
      return view_grad(x, dout, step.list("shape"));
    default:
      return reshape_grad(x, dout, step.list("shape"));
  }
}

void check_view_grad(Case& c, const Variable& x, const std::string& text) {
  const ViewChain chain = parse_view_chain(text);
  const Reference view = apply_view_chain(copy_of(x.model), chain);
  const Variable dout =
      c.operand({.shape = view.shape, .dtype = view.dtype, .mesh = x.tensor.mesh()});
  c.define(name_of(chain.front()) + "_grad", {x, dout, text});
  c.expect(grad_of(chain.front(), x.tensor, dout.tensor), scattered_sum(c, x, view, dout.model));
}

/// Merging all dims uses every number of a layout, so it shows a fault that reading does not.
void check_merged(Case& c, const Variable& x) {
  c.define("flatten", {call_text("clone", {x})});
  const DistTensor copy = clone(x.tensor);
  if (!copy.is_contiguous(copy.memory_layout())) {
    c.report(detail::Difference{-1, "the clone should be contiguous"}, copy);
  }
  Reference flat = x.model;
  flat.shape = {count_of(x.shape())};
  c.check(flatten(copy), {flat});
}

}  // namespace

Variable take_view(Case& c, const Variable& x, const std::string& text, Depth depth) {
  const ViewChain chain = parse_view_chain(text);
  const ViewStep& step = chain.front();
  Reference model = apply_view_chain(x.model, chain);
  const Promise promise = promise_for(x.tensor, step, model.shape);
  if (promise == Promise::refusal) {
    c.define_as(name_of(step), x.name + text);
    c.expect_refusal([&] { apply_view_chain(x.tensor, chain); });
    return x;
  }
  // The model can join only elements that are neighbours in its own memory.
  const auto passes_the_end = [&](std::int64_t place) {
    return place + element_size(model.dtype) > std::ssize(*model.bytes);
  };
  if (element_size(model.dtype) > element_size(x.dtype()) &&
      (std::any_of(model.places.begin(), model.places.end(), passes_the_end) ||
       row_major_bytes(model) != row_major_bytes(x.model))) {
    return x;
  }
  c.define_as(name_of(step), x.name + text);
  Variable view =
      c.expect_view(x, apply_view_chain(x.tensor, chain), std::move(model), promise, depth);
  if (step.op == ViewOp::index && view.ndim() > 1 && c.random.one_in(2)) check_merged(c, view);
  return view;
}

Expected scattered_sum(const Case& c, const Variable& x, const Reference& view,
                       const Reference& dout) {
  // A complex element is two parts, which a view may take apart or put together.
  const std::int64_t part = element_size(detail::real_dtype_of(x.dtype()));
  const std::int64_t parts = element_size(x.dtype()) / part;
  Estimates sums(x.model.places.size());
  std::vector<int> terms(sums.size() * parts);
  const auto add = [&](std::int64_t at, double term) {
    sums[at / parts].add(at % parts == 0 ? Number(term) : Number(0, term));
    ++terms[at];
  };
  const std::vector<Number> incoming = numbers_of(dout);
  for (std::size_t i = 0; i < incoming.size(); ++i) {
    add(view.places[i] / part, incoming[i].real());
    if (is_complex(view.dtype)) add(view.places[i] / part + 1, incoming[i].imag());
  }
  for (std::size_t i = 0; i < sums.size(); ++i) {
    if (terms[i * parts] <= 1) sums[i].magnitude = 0;
  }
  return c.estimated(x.shape(), x.dtype(), sums, Rounding::of_sums);
}

void view_step(Case& c) {
  const Variable x = c.operand({.any_values = true});
  take_view(c, x, draw_view(c, x, false));
}

void view_grad_step(Case& c) {
  const Variable x = c.operand();
  check_view_grad(c, x, draw_view(c, x, true));
}

void as_strided_step(Case& c) {
  Shape shape(c.random.between(1, 3));
  Shape strides(shape.size());
  const std::int64_t offset = c.random.below(4);
  std::int64_t last = offset;
  for (std::size_t dim = 0; dim < shape.size(); ++dim) {
    shape[dim] = c.random.between(1, 4);
    strides[dim] = c.random.below(6);
    last += (shape[dim] - 1) * strides[dim];
  }
  const ProcessMesh mesh = c.draw_mesh();
  const Variable x = c.distributed(c.draw_values({last + 2}, c.draw_dtype()), mesh,
                                   Placements(mesh.ndim(), Replicate()));
  const std::string text = call_text(".as_strided", {shape, strides, offset});
  take_view(c, x, text);
  if (!c.moves_bits) check_view_grad(c, x, text);
}

void pieces_grad_step(Case& c) {
  const Variable x = c.operand({.least_dims = 1, .filled = true});
  const std::int64_t dim = c.random.below(x.ndim());
  const std::int64_t size = x.shape()[dim];
  const bool unbinds = size <= 3;
  const Shape sizes = unbinds ? Shape(size, 1) : c.random.partition(size, c.random.between(1, 3));
  const std::string text =
      unbinds ? call_text(".unbind", {dim}) : call_text(".split", {sizes, dim});

  const Reference grad = copy_of(x.model);
  std::vector<Variable> douts;
  std::vector<DistTensor> tensors;
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    const Reference piece =
        apply_view_chain(grad, parse_view_chain(detail::concat(text, "[", i, "]")));
    douts.push_back(c.operand_like(x, piece.shape));
    tensors.push_back(douts.back().tensor);
    write_through(piece, douts.back().model);
  }
  c.define(unbinds ? "unbind_grad" : "split_grad", {x, douts, dim});
  c.expect(unbinds ? unbind_grad(x.tensor, tensors, dim) : split_grad(x.tensor, tensors, dim),
           {grad});
}

}  // namespace stridemesh::command::cases
