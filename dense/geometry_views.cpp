#include <algorithm>

#include <stridemesh/dense/error.h>
#include <stridemesh/dense/geometry_views.h>

namespace stridemesh::detail {
namespace {

void erase_dim(Geometry& geometry, int dim) {
  geometry.shape.erase_at(dim);
  geometry.strides.erase_at(dim);
  geometry.layout = MemoryLayout::nchw;
}

void append_dim(std::string_view op, Geometry& geometry, std::int64_t size, std::int64_t stride) {
  check_ndim(op, geometry.shape.size() + 1);
  geometry.shape.push_back(size);
  geometry.strides.push_back(stride);
  geometry.layout = MemoryLayout::nchw;
}

void check_unit_last_stride(std::string_view op, const Geometry& geometry) {
  if (geometry.numel() > 0 && geometry.shape.back() > 1 && geometry.strides.back() != 1) {
    fail<ValueError>(op, "the last dim must have stride 1, but shape ", geometry.shape,
                     " has strides ", geometry.strides, "; call contiguous() first");
  }
}

/// Counts in units of `factor` neighbours of the last dim.
void widen_elements(std::string_view op, Geometry& geometry, std::int64_t factor) {
  check_unit_last_stride(op, geometry);
  const bool has_elements = geometry.numel() > 0;
  for (int d = 0; d + 1 < geometry.ndim(); ++d) {
    if (has_elements && geometry.shape[d] > 1 && geometry.strides[d] % factor != 0) {
      fail<ValueError>(op, "the stride of dim ", d, " must be a multiple of ", factor,
                       ", but shape ", geometry.shape, " has strides ", geometry.strides,
                       "; call contiguous() first");
    }
  }
  if (has_elements && geometry.offset % factor != 0) {
    fail<ValueError>(op, "the offset must be a multiple of ", factor, ", but it is ",
                     geometry.offset, "; call clone() first");
  }
  for (std::int64_t& stride : geometry.strides) stride /= factor;
  geometry.offset /= factor;
  geometry.shape.back() /= factor;
  geometry.strides.back() = 1;
}

void scale_positions(Geometry& geometry, std::int64_t factor) {
  for (std::int64_t& stride : geometry.strides) stride *= factor;
  geometry.offset *= factor;
}

/// From the innermost dim out, each new dim takes its size from a run of evenly spaced elements.
bool find_view_strides(const Geometry& geometry, const Dims& shape, Dims& strides) {
  std::int64_t taken = 1;  // The product of the new dims so far.
  std::int64_t given = 1;  // And of the old ones.
  std::int64_t stride = 1;
  std::int64_t run_end = 1;  // The stride that would continue the run.
  int next = geometry.ndim() - 1;
  for (int d = shape.ndim() - 1; d >= 0; --d) {
    for (; given < taken * shape[d]; --next) {
      if (geometry.shape[next] == 1) continue;
      if (given == taken) stride = run_end = geometry.strides[next];
      if (geometry.strides[next] != run_end) return false;
      run_end *= geometry.shape[next];
      given *= geometry.shape[next];
    }
    strides[d] = stride;
    stride *= shape[d];
    taken *= shape[d];
  }
  return true;
}

}  // namespace

void slice_dim(Geometry& geometry, int dim, const Progression& indices) {
  geometry.shape[dim] = indices.length;
  if (indices.length > 0) geometry.offset += indices.start * geometry.strides[dim];
  if (indices.length > 1) geometry.strides[dim] *= indices.step;
}

void select_index(Geometry& geometry, int dim, std::int64_t index) {
  geometry.offset += index * geometry.strides[dim];
  erase_dim(geometry, dim);
}

void insert_dim(Geometry& geometry, int dim) {
  check_ndim("unsqueeze", geometry.shape.size() + 1);
  const std::int64_t stride =
      dim < geometry.ndim() ? geometry.shape[dim] * geometry.strides[dim] : 1;
  geometry.shape.insert_at(dim, 1);
  geometry.strides.insert_at(dim, stride);
  geometry.layout = MemoryLayout::nchw;
}

Dims wrap_permutation(const Dims& dims, int ndim) {
  if (dims.ndim() != ndim) {
    fail<ValueError>("permute", dims, " must name each of the tensor's ", ndim, " dims once");
  }
  return wrap_dims("permute", dims, ndim);
}

void permute_dims(Geometry& geometry, const Dims& order) {
  const Geometry before = geometry;
  for (int d = 0; d < order.ndim(); ++d) {
    geometry.shape[d] = before.shape[order[d]];
    geometry.strides[d] = before.strides[order[d]];
    if (order[d] != d) geometry.layout = MemoryLayout::nchw;
  }
}

Diagonal resolve_diagonal(const Dims& shape, std::int64_t offset, std::int64_t dim1,
                          std::int64_t dim2) {
  const int first = wrap_dim("diagonal", dim1, shape.ndim());
  const int second = wrap_dim("diagonal", dim2, shape.ndim());
  if (first == second) {
    fail<ValueError>("diagonal", "dim ", first, " appears twice in ", Dims{dim1, dim2});
  }
  const std::int64_t rows = shape[first];
  const std::int64_t columns = shape[second];
  offset = std::clamp(offset, -rows, columns);
  const std::int64_t row = std::max<std::int64_t>(-offset, 0);
  const std::int64_t column = std::max<std::int64_t>(offset, 0);
  const std::int64_t length = std::min(rows - row, columns - column);
  return {first, second, {row, length}, {column, length}};
}

void take_diagonal(Geometry& geometry, const Diagonal& line) {
  const std::int64_t length = line.along1.length;
  const std::int64_t down = geometry.strides[line.dim1];
  const std::int64_t across = geometry.strides[line.dim2];
  if (length > 0) geometry.offset += line.along1.start * down + line.along2.start * across;
  line.replace_dims(geometry.shape, length);
  line.replace_dims(geometry.strides, length > 1 ? down + across : 1);
  geometry.layout = MemoryLayout::nchw;
}

void unfold_dim(Geometry& geometry, int dim, std::int64_t size, std::int64_t step) {
  if (step <= 0) fail<ValueError>("unfold", "the step must be positive, but it is ", step);
  if (size < 0 || size > geometry.shape[dim]) {
    fail<ValueError>("unfold", "a window of ", size, " does not fit in dim ", dim, " of size ",
                     geometry.shape[dim]);
  }
  append_dim("unfold", geometry, size, geometry.strides[dim]);
  slice_dim(geometry, dim, {0, (geometry.shape[dim] - size) / step + 1, step});
}

void expand_to(std::string_view op, Geometry& geometry, const Dims& shape) {
  const int added = shape.ndim() - geometry.ndim();
  const auto refuse = [&] {
    fail<ValueError>(op, "shape ", geometry.shape, " does not broadcast to ", shape);
  };
  if (added < 0) refuse();
  Geometry result{shape, Dims::filled(shape.ndim(), 0), geometry.offset,
                  added == 0 ? geometry.layout : MemoryLayout::nchw};
  for (int d = 0; d < geometry.ndim(); ++d) {
    if (shape[added + d] == -1 || shape[added + d] == geometry.shape[d]) {
      result.shape[added + d] = geometry.shape[d];
      result.strides[added + d] = geometry.strides[d];
    } else if (geometry.shape[d] != 1) {
      refuse();
    }
  }
  check_shape(op, result.shape);
  geometry = result;
}

bool try_view_in_place(Geometry& geometry, const Dims& shape) {
  if (shape == geometry.shape) return true;
  Dims strides = shape;
  if (geometry.numel() == 0) {
    strides = Geometry::dense(shape).strides;
  } else if (!find_view_strides(geometry, shape, strides)) {
    return false;
  }
  geometry.shape = shape;
  geometry.strides = strides;
  geometry.layout = MemoryLayout::nchw;
  return true;
}

void view_in_place(Geometry& geometry, const Dims& shape) {
  if (!try_view_in_place(geometry, shape)) {
    fail<ValueError>("view", "shape ", geometry.shape, " with strides ", geometry.strides,
                     " has no view of shape ", shape, "; call reshape(), which copies");
  }
}

std::optional<Geometry> try_view(const Geometry& geometry, const Dims& shape) {
  std::optional<Geometry> result = geometry;
  if (!try_view_in_place(*result, shape)) result.reset();
  return result;
}

void retype(Geometry& geometry, DType from, DType to) {
  const std::int64_t from_size = element_size(from);
  const std::int64_t to_size = element_size(to);
  if (from_size == to_size) return;
  if (geometry.ndim() == 0 || geometry.shape.back() * from_size % to_size != 0) {
    fail<ValueError>("view", "the last dim of a ", from, " tensor of shape ", geometry.shape,
                     " does not hold a whole number of ", to);
  }
  geometry.layout = MemoryLayout::nchw;
  if (to_size > from_size) return widen_elements("view", geometry, to_size / from_size);
  check_unit_last_stride("view", geometry);
  scale_positions(geometry, from_size / to_size);
  geometry.shape.back() *= from_size / to_size;
  geometry.strides.back() = 1;
}

DType split_complex(Geometry& geometry, DType dtype) {
  if (!is_complex(dtype)) fail<TypeError>("as_real", "the dtype must be complex, not ", dtype);
  scale_positions(geometry, 2);
  append_dim("as_real", geometry, 2, 1);
  return dtype == DType::complex64 ? DType::float32 : DType::float64;
}

DType join_complex(Geometry& geometry, DType dtype) {
  if (dtype != DType::float32 && dtype != DType::float64) {
    fail<TypeError>("as_complex", "the dtype must be float32 or float64, not ", dtype);
  }
  if (geometry.ndim() == 0 || geometry.shape.back() != 2) {
    fail<ValueError>("as_complex", "the last dim must have size 2, but the shape is ",
                     geometry.shape);
  }
  widen_elements("as_complex", geometry, 2);
  erase_dim(geometry, geometry.ndim() - 1);
  return dtype == DType::float32 ? DType::complex64 : DType::complex128;
}

}  // namespace stridemesh::detail
