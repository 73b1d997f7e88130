#include <stridemesh/dist/ops/copy.h>
#include <stridemesh/dist/ops/views.h>
#include <stridemesh/tools/command/view_chain.h>
#include <stridemesh/transform/copy.h>

namespace stridemesh::command {
namespace {

DistTensor pick_piece(const DistTensor& x, const ViewStep& step) {
  const std::vector<DistTensor> pieces = step.arguments.at("size").is_list
                                             ? split(x, step.list("size"), step.number("dim"))
                                             : split(x, step.number("size"), step.number("dim"));
  const std::int64_t count = std::ssize(pieces);
  if (step.piece < -count || step.piece >= count) {
    detail::fail<IndexError>("split", "there is no piece ", step.piece, " among ", count);
  }
  return pieces[(step.piece + count) % count];
}

DistTensor apply_step(const DistTensor& x, const ViewStep& step) {
  switch (step.op) {
    case ViewOp::index:
      return x[step.index];
    case ViewOp::narrow:
      return narrow(x, step.number("dim"), step.number("start"), step.number("length"));
    case ViewOp::select:
      return select(x, step.number("dim"), step.number("index"));
    case ViewOp::flip:
      return flip(x, step.list("dims"));
    case ViewOp::permute:
      return permute(x, step.list("dims"));
    case ViewOp::transpose:
      return transpose(x, step.number("dim0"), step.number("dim1"));
    case ViewOp::reverse_dims:
      return transpose(x);
    case ViewOp::diagonal:
      return diagonal(x, step.number("offset"), step.number("dim1"), step.number("dim2"));
    case ViewOp::unfold:
      return unfold(x, step.number("dim"), step.number("size"), step.number("step"));
    case ViewOp::expand:
      return expand(x, step.list("shape"));
    case ViewOp::squeeze:
      return step.has("dim") ? squeeze(x, step.number("dim")) : squeeze(x);
    case ViewOp::unsqueeze:
      return unsqueeze(x, step.number("dim"));
    case ViewOp::split:
      return pick_piece(x, step);
    case ViewOp::unbind:
      return select(x, step.number("dim"), step.piece);
    case ViewOp::view:
      return step.dtype ? view(x, *step.dtype) : view(x, step.list("shape"));
    case ViewOp::reshape:
      return reshape(x, step.list("shape"));
    case ViewOp::flatten:
      return flatten(x, step.number("start_dim"), step.number("end_dim"));
    case ViewOp::as_real:
      return as_real(x);
    case ViewOp::as_complex:
      return as_complex(x);
    case ViewOp::real:
      return real(x);
    case ViewOp::imag:
      return imag(x);
    case ViewOp::as_strided:
      return as_strided(
          x, step.list("size"), step.list("stride"),
          step.has("storage_offset") ? std::optional(step.number("storage_offset")) : std::nullopt);
    case ViewOp::contiguous:
      return contiguous(x);
    case ViewOp::clone:
      break;
  }
  return clone(x);
}

}  // namespace

DistTensor apply_view_chain(const DistTensor& x, const ViewChain& chain) {
  DistTensor result = x;
  for (const ViewStep& step : chain) result = apply_step(result, step);
  return result;
}

}  // namespace stridemesh::command
