// Each view by its definition: which element of x lies at a given index of the result.

#include <algorithm>
#include <numeric>

#include <stridemesh/dense/error.h>
#include <stridemesh/tools/command/reference.h>

namespace stridemesh::command {
namespace {

using Numbers = Reference::Numbers;
using Number = std::int64_t;

Number from_end(Number index, std::size_t size) {
  return index < 0 ? index + static_cast<Number>(size) : index;
}

Numbers counting(std::size_t count) {
  Numbers numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

Numbers without(Numbers numbers, Number position) {
  numbers.erase(numbers.begin() + position);
  return numbers;
}

Numbers with(Numbers numbers, Number position, Number value) {
  numbers.insert(numbers.begin() + position, value);
  return numbers;
}

Reference reshaped(Reference x, Numbers shape) {
  const auto open = std::ranges::find(shape, -1);
  if (open != shape.end()) {
    *open = std::ssize(x.places) /
            std::reduce(shape.begin(), shape.end(), Number{-1}, std::multiplies());
  }
  x.shape = std::move(shape);
  return x;
}

/// Keeps the indices of `dim` that Python's `range(size)[range]` gives.
Reference sliced(const Reference& x, Number dim, const Slice& range) {
  const Number size = x.shape.at(dim);
  const bool forwards = range.step > 0;
  const Number start = range.start ? from_end(*range.start, size) : (forwards ? 0 : size);
  const Number stop = range.stop ? from_end(*range.stop, size) : (forwards ? size : -1);
  const Number first = forwards ? std::max<Number>(start, 0) : std::min(start, size - 1);

  std::vector<Numbers> indices;
  for (const Number each : x.shape) indices.push_back(counting(each));
  std::erase_if(indices[dim], [&](Number i) {
    const bool between = forwards ? first <= i && i < stop : stop < i && i <= first;
    return !between || (i - first) % range.step != 0;
  });
  if (!forwards) std::ranges::reverse(indices[dim]);
  return x.take(indices);
}

Reference selected(const Reference& x, Number dim, Number index) {
  const Number at = from_end(index, x.shape.at(dim));
  return x.remap(without(x.shape, dim), [&](Numbers i) { return with(std::move(i), dim, at); });
}

Reference indexed(Reference x, const std::vector<Index>& entries) {
  const auto uses_dim = [](const Index& entry) {
    return std::holds_alternative<Number>(entry) || std::holds_alternative<Slice>(entry);
  };
  const Number unnamed = std::ssize(x.shape) - std::ranges::count_if(entries, uses_dim);
  Number dim = 0;
  for (const Index& entry : entries) {
    if (const auto* index = std::get_if<Number>(&entry)) {
      x = selected(x, dim, *index);
    } else if (const auto* range = std::get_if<Slice>(&entry)) {
      x = sliced(x, dim++, *range);
    } else if (std::holds_alternative<NewAxis>(entry)) {
      x.shape = with(x.shape, dim++, 1);
    } else {
      dim += unnamed;
    }
  }
  return x;
}

Reference permuted(const Reference& x, const Numbers& order) {
  Numbers shape;
  for (const Number dim : order) shape.push_back(x.shape.at(from_end(dim, order.size())));
  return x.remap(shape, [&](const Numbers& index) {
    Numbers source(order.size());
    for (std::size_t i = 0; i < order.size(); ++i)
      source[from_end(order[i], order.size())] = index[i];
    return source;
  });
}

Reference diagonal_of(const Reference& x, Number offset, Number dim1, Number dim2) {
  Numbers rows = counting(x.shape.at(dim1));
  std::erase_if(rows,
                [&](Number row) { return offset < -row || offset >= x.shape.at(dim2) - row; });
  const auto [low, high] = std::pair<Number, Number>(std::minmax(dim1, dim2));
  Numbers shape = without(without(x.shape, high), low);
  shape.push_back(std::ssize(rows));
  return x.remap(shape, [&, first = low, second = high](Numbers index) {
    const Number row = rows[index.back()];
    index.pop_back();
    index = with(with(index, first, 0), second, 0);
    index[dim1] = row;
    index[dim2] = row + offset;
    return index;
  });
}

Reference unfolded(const Reference& x, Number dim, Number size, Number step) {
  Numbers shape = with(x.shape, std::ssize(x.shape), size);
  shape.at(dim) = (shape.at(dim) - size) / step + 1;
  return x.remap(shape, [&](Numbers index) {
    index[dim] = index[dim] * step + index.back();
    index.pop_back();
    return index;
  });
}

Reference expanded(Reference x, Numbers shape) {
  x.shape.insert(x.shape.begin(), shape.size() - x.shape.size(), 1);
  for (std::size_t dim = 0; dim < shape.size(); ++dim) {
    if (shape[dim] == -1) shape[dim] = x.shape[dim];
  }
  return x.remap(shape, [&](Numbers index) {
    for (std::size_t dim = 0; dim < index.size(); ++dim) index[dim] %= x.shape[dim];
    return index;
  });
}

Reference piece_of(const Reference& x, Number dim, const ViewArgument& size, Number piece) {
  Numbers bounds{0};
  if (size.is_list) {
    std::partial_sum(size.values.begin(), size.values.end(), std::back_inserter(bounds));
  } else {
    do {
      bounds.push_back(bounds.back() + size.values.at(0));
    } while (bounds.back() < x.shape.at(dim));
  }
  const Number i = from_end(piece, bounds.size() - 1);
  return sliced(x, dim, Slice(bounds.at(i), bounds.at(i + 1)));
}

/// The same bytes in the same order, read as elements of another size.
Reference retyped(const Reference& x, DType dtype) {
  const Number from = element_size(x.dtype);
  const Number to = element_size(dtype);
  Reference result{x.shape, dtype, x.bytes, {}};
  if (from != to) result.shape.back() = x.shape.back() * from / to;
  for (Number byte = 0; byte < std::ssize(x.places) * from; byte += to) {
    result.places.push_back(x.places[byte / from] + byte % from);
  }
  return result;
}

Reference as_pairs(Reference x) {
  x.shape.push_back(1);
  return retyped(x, x.dtype == DType::complex64 ? DType::float32 : DType::float64);
}

Reference from_pairs(const Reference& x) {
  Reference result = retyped(x, x.dtype == DType::float32 ? DType::complex64 : DType::complex128);
  result.shape.pop_back();
  return result;
}

Reference restrided(const Reference& x, const ViewStep& step) {
  const Number size = element_size(x.dtype);
  const bool has_offset = step.has("storage_offset");
  if (!has_offset && x.places.empty()) {
    detail::fail<ValueError>("run", "as_strided of an empty view needs a storage_offset");
  }
  Reference result{step.list("size"), x.dtype, x.bytes, {}};
  for_each_index(result.shape, [&](const Numbers& index) {
    const Number distance =
        std::inner_product(index.begin(), index.end(), step.list("stride").begin(), Number{0});
    result.places.push_back(distance * size +
                            (has_offset ? step.number("storage_offset") * size : x.places[0]));
  });
  return result;
}

Reference flattened(const Reference& x, Number first, Number last) {
  if (x.shape.empty()) return reshaped(x, {1});
  Numbers shape = x.shape;
  for (Number dim = last; dim > first; --dim) {
    shape[dim - 1] *= shape[dim];
    shape = without(shape, dim);
  }
  return reshaped(x, shape);
}

Reference apply_step(Reference x, const ViewStep& step) {
  const std::size_t ndim = x.shape.size();
  const auto dim = [&](const char* name) { return from_end(step.number(name), ndim); };
  Numbers order = counting(ndim);
  switch (step.op) {
    case ViewOp::index:
      return indexed(x, step.index);
    case ViewOp::narrow: {
      const Number start = from_end(step.number("start"), x.shape.at(dim("dim")));
      return sliced(x, dim("dim"), Slice(start, start + step.number("length")));
    }
    case ViewOp::select:
      return selected(x, dim("dim"), step.number("index"));
    case ViewOp::flip:
      for (const Number each : step.list("dims")) x = sliced(x, from_end(each, ndim), {{}, {}, -1});
      return x;
    case ViewOp::permute:
      return permuted(x, step.list("dims"));
    case ViewOp::transpose:
      std::swap(order.at(dim("dim0")), order.at(dim("dim1")));
      return permuted(x, order);
    case ViewOp::reverse_dims:
      return permuted(x, {order.rbegin(), order.rend()});
    case ViewOp::diagonal:
      return diagonal_of(x, step.number("offset"), dim("dim1"), dim("dim2"));
    case ViewOp::unfold:
      return unfolded(x, dim("dim"), step.number("size"), step.number("step"));
    case ViewOp::expand:
      return expanded(x, step.list("shape"));
    case ViewOp::squeeze:
      if (!step.has("dim")) {
        std::erase(x.shape, 1);
      } else if (ndim > 0 && x.shape.at(dim("dim")) == 1) {
        x.shape = without(x.shape, dim("dim"));
      }
      return x;
    case ViewOp::unsqueeze:
      return reshaped(x, with(x.shape, from_end(step.number("dim"), ndim + 1), 1));
    case ViewOp::split:
      return piece_of(x, dim("dim"), step.arguments.at("size"), step.piece);
    case ViewOp::unbind:
      return selected(x, dim("dim"), step.piece);
    case ViewOp::view:
    case ViewOp::reshape:
      return step.dtype ? retyped(x, *step.dtype) : reshaped(x, step.list("shape"));
    case ViewOp::flatten:
      return flattened(x, dim("start_dim"), dim("end_dim"));
    case ViewOp::as_real:
      return as_pairs(x);
    case ViewOp::as_complex:
      return from_pairs(x);
    case ViewOp::real:
    case ViewOp::imag:
      if (!is_complex(x.dtype)) return x;
      return selected(as_pairs(x), static_cast<Number>(ndim), step.op == ViewOp::imag ? 1 : 0);
    case ViewOp::as_strided:
      return restrided(x, step);
    case ViewOp::contiguous:
    case ViewOp::clone:
      break;
  }
  return x;
}

bool may_copy(ViewOp op) {
  return op == ViewOp::reshape || op == ViewOp::flatten || op == ViewOp::contiguous ||
         op == ViewOp::clone;
}

}  // namespace

Reference apply_view_chain(Reference x, const ViewChain& chain) {
  const ViewStep* copy = nullptr;
  for (const ViewStep& step : chain) {
    if (step.op == ViewOp::as_strided && copy != nullptr) {
      detail::fail<ValueError>("run", "cannot check as_strided after ", copy->text,
                               ", which may give the tensor other storage");
    }
    if (may_copy(step.op)) copy = &step;
    x = apply_step(std::move(x), step);
  }
  return x;
}

}  // namespace stridemesh::command
