// Sorting, and searches in what is sorted. All sorts are stable, and NaN is the largest value.

#include <algorithm>
#include <bit>
#include <cmath>

#include <stridemesh/kernels/sort.h>
#include <stridemesh/transform/generate.h>
#include <stridemesh/transform/ops/derived/table.h>

namespace stridemesh::detail::derived {
namespace {

using enum Inputs;

AnyTensor precedes(X a, X b, bool descending) {
  if (descending) return precedes(b, a, false);
  return is_floating_point(a.dtype()) ? ~(a >= b) & eq(a, a) : a < b;
}

/// For any device: a bitonic network on rows that are padded to a power of two.
AnyTensor order_by_network(A args, X x, bool descending) {
  const DType dtype = is_floating_point(x.dtype()) ? x.dtype() : DType::int64;
  Dims shape = x.shape();
  const auto length = static_cast<Int>(std::bit_ceil<std::uint64_t>(x.size(-1)));
  shape.back() = length;
  const Scalar last = is_floating_point(dtype) && !descending
                          ? Scalar(NAN)
                          : identity_of(descending ? ReduceOp::max : ReduceOp::min, dtype);
  const AnyTensor values = full_as(args, x, shape, last, dtype);
  copy_(narrow(values, -1, 0, x.size(-1)), x);
  const AnyTensor places = clone(expand(x.type().positions(values, x.ndim() - 1), shape));
  for (Int run = 1; run < length; run *= 2) {
    for (Int gap = run; gap > 0; gap /= 2) {
      const auto halves = [&](X all) {
        std::vector<AnyTensor> both = unbind(view(all, {-1, 2, gap}), 1);
        if (gap == run) both[1] = flip(both[1], {1});
        return both;
      };
      const std::array pairs{halves(values), halves(places)};
      const AnyTensor swaps =
          precedes(pairs[0][1], pairs[0][0], descending) |
          (~precedes(pairs[0][0], pairs[0][1], descending) & (pairs[1][1] < pairs[1][0]));
      for (const std::vector<AnyTensor>& pair : pairs) {
        const AnyTensor first = where(swaps, pair[1], pair[0]);
        copy_(pair[1], where(swaps, pair[0], pair[1]));
        copy_(pair[0], first);
      }
    }
  }
  return narrow(places, -1, 0, x.size(-1));
}

void sort_local_rows(const KernelArgs& local) {
  const DenseTensor& x = local.input("x");
  if (x.numel() == 0) return;
  const bool descending = local.args.flag("descending");
  const DType wide = is_floating_point(x.dtype()) ? DType::float64 : DType::int64;
  const DenseTensor order =
      x.device().is_cpu()
          ? sorting_order_on_cpu(contiguous(to(x, wide)), descending, local.args.integer("count"))
          : order_by_network(local.args, AnyTensor(x), descending).as<DenseTensor>();
  const UncheckedIndices in_range;
  copy_(local.output(0), gather(x, -1, order));
  if (local.args.has("ids")) {
    copy_(local.output(1), gather(local.input("ids"), -1, order));
  } else {
    add_out(local.output(1), order, local.output_offset().back());
  }
}

/// Sorts along the last dim, or with `each_shard` within its shards, as far as the first `count`
/// elements. It gives the values, and their `ids`, which by default are their indices.
const OpDef& sort_rows = define_builtin({
    .name = "_sort_rows",
    .params = {{"x"},
               {"descending", ArgType::flag},
               {"count", ArgType::integer},
               {"each_shard", ArgType::flag},
               {"ids", ArgType::tensor, kOptional}},
    .rule =
        [](A args) {
          X x = args.tensor(0);
          const Dims labels = broadcast_labels(x.shape(), x.shape());
          OpRule rule{
              .outputs = {{x.shape(), x.dtype(), labels}, {x.shape(), DType::int64, labels}},
              .unsharded = args.flag("each_shard") ? 0 : label_bits({x.ndim() - 1}),
              .uses_offsets = args.flag("each_shard")};
          rule.labels.assign(args.has("ids") ? 2 : 1, labels);
          return rule;
        },
    .kernels = {on_any_device(sort_local_rows)},
});

/// How many elements of each sorted row precede each needle; with `right`, or equal it.
AnyTensor bisected(A args, X rows, X needles, bool right, bool descending) {
  const UncheckedIndices in_range;
  const Int length = rows.size(-1);
  AnyTensor count = full_as(args, needles, needles.shape(), 0, DType::int64);
  for (auto step = static_cast<Int>(std::bit_floor<std::uint64_t>(length)); step > 0; step /= 2) {
    const AnyTensor more = minimum(count + step, length);
    const AnyTensor probe =
        rows.ndim() == 1 ? embedding(rows, more - 1) : gather(rows, -1, more - 1);
    count =
        where(right ? ~precedes(needles, probe, descending) : precedes(probe, needles, descending),
              more, count);
  }
  return count;
}

void count_in_local_rows(const KernelArgs& local) {
  const auto count = [&](bool right) {
    return bisected(local.args, AnyTensor(local.input("rows")), AnyTensor(local.input("needles")),
                    right, local.args.flag("descending"))
        .as<DenseTensor>();
  };
  if (!local.args.has("places"))
    return void(copy_(local.output(), count(local.args.flag("right"))));
  const Int start = local.offsets.empty() ? 0 : local.offsets[kMaxDims];
  clamp_out(local.output(), local.input("places") - start, count(false), count(true));
}

/// bisected() in each shard of the rows, which gives a Partial sum. If the needles are elements of
/// the rows at `places`, an equal element precedes a needle if it lies before it.
const OpDef& count_in_rows = define_builtin({
    .name = "_count_in_rows",
    .params = {{"rows"},
               {"needles"},
               {"right", ArgType::flag},
               {"descending", ArgType::flag},
               {"places", ArgType::tensor, kOptional}},
    .rule =
        [](A args) {
          const Dims& shape = args.tensor(1).shape();
          const Dims labels = broadcast_labels(shape, shape);
          OpRule rule{.outputs = {{shape, DType::int64, labels}},
                      .uses_offsets = args.has("places")};
          rule.labels.assign(args.has("places") ? 3 : 2, labels);
          rule.labels[0].resize(args.tensor(0).ndim());
          rule.labels[0].back() = kMaxDims;
          return rule;
        },
    .kernels = {on_any_device(count_in_local_rows)},
});

/// Replicated needles visit each shard of the rows. Sharded ones fetch the elements that they
/// probe.
AnyTensor places_in(A args, X rows, X needles, bool right) {
  const GradMode off(false);
  bool are_sharded = false;
  for (int d = rows.ndim() - 1; d < needles.ndim(); ++d) {
    are_sharded |= needles.type().is_sharded(needles, d);
  }
  if (are_sharded && rows.type().is_sharded(rows, rows.ndim() - 1)) {
    return bisected(args, rows, needles, right, false);
  }
  return settled(args.name, run_as(args.name, count_in_rows, rows, needles, right, false, OpArg()));
}

/// For rows whose shards are sorted: the places of the elements that belong in each shard, in the
/// order of the shards that hold them now. `bounds` has the shards' starts, and then the length.
///
/// Each shard bisects its elements for each bound. A step finds the global rank of the middle ones,
/// so only a few numbers move for each pair of shards.
AnyTensor sources_of_merge(A args, X rows, const std::vector<Int>& bounds, bool descending) {
  const UncheckedIndices in_range;
  const auto parts = std::ssize(bounds) - 1;
  const auto for_each_pair = [&](const auto& value) {
    std::vector<Int> values;
    values.reserve((parts + 1) * parts);
    for (Int i = 0; i < (parts + 1) * parts; ++i) values.push_back(value(i / parts, i % parts));
    return from_vector(values);
  };
  Dims column = rows.shape();
  column.back() = 1;
  const AnyTensor origin = placed_like(args.name, rows, AnyTensor(zeros(column, DType::int64)));
  const DenseTensor wanted = for_each_pair([&](Int bound, Int) { return bounds[bound]; });
  AnyTensor low = origin + for_each_pair([&](Int, Int shard) { return bounds[shard]; });
  AnyTensor high = origin + for_each_pair([&](Int, Int shard) { return bounds[shard + 1]; });
  Int longest = 0;
  for (Int shard = 0; shard < parts; ++shard) {
    longest = std::max(longest, bounds[shard + 1] - bounds[shard]);
  }
  for (; longest > 0; longest /= 2) {
    const AnyTensor middle = floor_divide(low + high, 2);
    const AnyTensor places = minimum(middle, bounds.back() - 1);
    const AnyTensor ranks =
        run_as(args.name, count_in_rows, rows, gather(rows, -1, places), false, descending, places);
    const AnyTensor is_before = (ranks < wanted) & (low < high);
    low = where(is_before, middle + 1, low);
    high = where(is_before, high, middle);
  }

  // Shard k sends the run from low[j, k] to low[j + 1, k] to shard j.
  const AnyTensor stops = narrow(low, -1, parts, parts * parts);
  const AnyTensor ends = cumsum(stops - narrow(low, -1, 0, parts * parts), -1);
  const AnyTensor targets = full_as(args, rows, rows.shape(), 0, DType::int64);
  targets += rows.type().positions(rows, rows.ndim() - 1);
  const AnyTensor runs = places_in(args, ends, targets, true);
  return add_(targets, gather(stops - ends, -1, runs));
}

/// The first `count` values of each row in order, and their indices. The rows may be longer.
OpResults sorted_rows(A args, X x, bool descending, Int count) {
  const auto run = [&](X rows, bool each_shard, const OpArg& ids = {}) {
    const std::array<OpArg, 5> values{rows, descending, count, each_shard, ids};
    return dispatch({sort_rows, args.name, values});
  };
  const int last = x.ndim() - 1;
  if (x.numel() == 0 || !x.type().is_sharded(x, last)) return run(x, false);
  const AnyTensor rows = x.type().in_intervals(args.name, x);
  std::vector<Int> bounds = rows.type().shard_starts(rows, last);
  const auto parts = std::ssize(bounds);
  const Int length = x.size(-1);
  bounds.push_back(length);
  if (parts == 1) return run(rows, true);

  // The best of each shard's best, where those are fewer than a merge would move.
  if (count < length && count * parts <= std::max<Int>(2 * length / parts, 256)) {
    std::vector<Int> places;
    for (Int shard = 0; shard < parts; ++shard) {
      const Int end = std::min(bounds[shard] + count, bounds[shard + 1]);
      for (Int place = bounds[shard]; place < end; ++place) places.push_back(place);
    }
    const OpResults own = run(rows, true);
    const DenseTensor best = from_vector(places);
    return run(index_select(own[0], -1, best), false, index_select(own[1], -1, best));
  }

  count = length;
  // With enough rows, the ranks trade their parts of all rows for all of some rows, and back.
  for (int d = 0; d < last; ++d) {
    if (rows.type().is_sharded(rows, d) || rows.size(d) < parts) continue;
    const OpResults traded = run(rows, false);
    return {placed_like(args.name, rows, traded[0]), placed_like(args.name, rows, traded[1])};
  }
  const OpResults own = run(rows, true);
  const AnyTensor sources = sources_of_merge(args, own[0], bounds, descending);
  const auto merged = [&](X all) {
    return placed_like(args.name, own[0], gather(all, -1, sources));
  };
  return run(merged(own[0]), true, merged(own[1]));
}

/// The elements from `first` to `end` of x in order along `dim`, and their indices.
OpResults in_order(A args, X x, int dim, bool descending, Int first, Int end) {
  check_kind(args.name, x.dtype(), kOrdered);
  OpResults results = [&] {
    const GradMode off(false);
    return sorted_rows(args, transpose(with_dim(x), dim, -1), descending, end);
  }();
  for (AnyTensor& rows : results) {
    if (end - first < rows.size(-1)) rows = clone(narrow(rows, -1, first, end - first));
    rows = x.ndim() == 0 && end > first ? select(rows, 0, 0) : transpose(rows, dim, -1);
  }
  if (x.requires_grad() && is_grad_enabled()) results[0] = gather(x, dim, results[1]);
  return results;
}

OpResults all_in_order(X x, A a) {
  const int dim = dim_of(x, a);
  return in_order(a, x, dim, a.flag("descending"), 0, with_dim(x).size(dim));
}

Int checked_count(X x, A a, Int least) {
  const Int size = with_dim(x).size(dim_of(x, a));
  if (a.integer("k") < least || a.integer("k") > size) {
    fail<ValueError>(a.name, "k = ", a.integer("k"), " is out of range for a dim of size ", size);
  }
  return a.integer("k");
}

OpResults without_dim(OpResults results, int dim, A a) {
  for (AnyTensor& x : results) x = a.flag("keepdim") ? x : squeeze(x, dim);
  return results;
}

OpResults kth_smallest(X x, A a) {
  const Int k = checked_count(x, a, 1);
  return without_dim(in_order(a, x, dim_of(x, a), false, k - 1, k), dim_of(x, a), a);
}

OpResults lower_median(X x, A a) {
  ReducedDims(a.name, x.shape(), a.dims("dim")).check_not_empty();
  const AnyTensor rows = a.has("dim") ? x : flatten(with_dim(x));
  const int dim = a.has("dim") ? dim_of(x, a) : 0;
  const Int k = (with_dim(rows).size(dim) + 1) / 2;
  const OpResults middle = in_order(a, rows, dim, false, k - 1, k);
  // amax() keeps NaN, and shares the gradient among equal elements.
  if (!a.has("dim")) {
    return {amax(where(x > select(middle[0], 0, 0), identity_of(ReduceOp::max, x.dtype()), x))};
  }
  const AnyTensor indices = where(any(isnan(x), dim, true), argmax(x, dim, true), middle[1]);
  return without_dim({gather(x, dim, indices), indices}, dim, a);
}

AnyTensor insertion_places(X rows, X given, A a, bool right) {
  check_kind(a.name, rows.dtype(), kOrdered);
  const auto leading = [](X x) {
    return Dims(std::span(x.shape()).first(std::max(x.ndim() - 1, 0)));
  };
  if (rows.ndim() == 0 || (rows.ndim() > 1 && leading(rows) != leading(given))) {
    fail<ValueError>(a.name, "sorted rows of shape ", rows.shape(), " do not fit values of shape ",
                     given.shape(), "; the rows must be one vector, or have the same leading dims");
  }
  // A number comes as a tensor on the host.
  const bool is_number = !rows.is_distributed() && given.ndim() == 0;
  const AnyTensor needles = is_number ? AnyTensor(to(given.as<DenseTensor>(), rows.device()))
                                      : beside(a.name, rows, given);
  return to(places_in(a, rows, needles, right), a.flag("out_int32") ? DType::int32 : DType::int64);
}

AnyTensor search_sorted(X rows, A a) {
  if (a.has("side") && a.integer("side") == 0 && a.flag("right")) {
    fail<ValueError>(a.name, "side='left' contradicts right=True");
  }
  if (a.has("sorter") && a.tensor("sorter").shape() != rows.shape()) {
    fail<ValueError>(a.name, "the sorter has shape ", a.tensor("sorter").shape(),
                     ", but the sequence has ", rows.shape());
  }
  return insertion_places(a.has("sorter") ? gather(rows, -1, a.tensor("sorter")) : rows,
                          a.tensor(1), a,
                          a.flag("right") || (a.has("side") && a.integer("side") == 1));
}

AnyTensor is_among(X x, A a) {
  const GradMode off(false);
  X members = a.tensor(1);
  const auto found = [&] {
    if (members.ndim() == 0) return x == members;
    if (x.ndim() == 0) return any(x == members);
    const AnyTensor rows = sort(flatten(members)).first;
    return (places_in(a, rows, x, false) < places_in(a, rows, x, true)) & eq(x, x);
  };
  return a.flag("invert") ? ~found() : found();
}

/// rand() of x's shape, dtype and layout.
const OpDef& uniform_like = define_builtin({
    .name = "_uniform_like",
    .params = {{"x"}, {"seed", ArgType::number}},
    .rule =
        [](A args) {
          X x = args.tensor(0);
          check_random("rand", x.dtype(), x.device());
          const Dims labels = broadcast_labels(x.shape(), x.shape());
          return OpRule{.outputs = {{x.shape(), x.dtype(), labels}},
                        .labels = {labels},
                        .uses_offsets = true};
        },
    .kernels = {on_any_device([](const KernelArgs& local) {
      Geometry places = Geometry::dense(local.args.tensor(0).shape());
      places.shape = local.output().shape();
      const Dims offset = local.output_offset();
      for (int d = 0; d < offset.ndim(); ++d) places.offset += offset[d] * places.strides[d];
      write_random("rand", local.output(), local.args.number(1).to<std::uint64_t>(), places);
    })},
});

/// No step rounds differently on another mesh, so one seed gives one answer in every layout.
AnyTensor drawn_classes(X x, A a) {
  const GradMode off(false);
  check_kind(a.name, x.dtype(), kFloats);
  const Int count = a.integer("num_samples");
  const bool replaces = a.flag("replacement") && count > 1;
  if (x.ndim() < 1 || x.ndim() > 2 || count < 1 || x.size(-1) < (replaces ? 1 : count)) {
    fail<ValueError>(a.name, "cannot draw ", count, " samples from weights of shape ", x.shape());
  }
  const AnyTensor largest = settled(a.name, amax(where(x >= 0, x, HUGE_VAL), -1, true));
  refuse_any(a, (largest == 0) | isinf(largest),
             "the weights must be finite and not negative, and a row must not be all 0");
  const Scalar seed = a.has("seed") ? a.number("seed") : Scalar(x.type().next_seed(x));
  if (!replaces) {
    // The classes whose exponential clocks ring first.
    const AnyTensor times = -log(run_as(a.name, uniform_like, x, seed));
    return topk(where(x > 0, x / largest / times, -1), count).second;
  }
  // Sums of integers are exact.
  const int bits = 62 - static_cast<int>(std::bit_width<std::uint64_t>(x.size(-1)));
  const AnyTensor shares =
      to(to(x, DType::float64) / largest * std::ldexp(1.0, bits), DType::int64);
  const AnyTensor total = settled(a.name, sum(shares, -1, true));
  Dims shape = x.shape();
  shape.back() = count;
  const AnyTensor draws =
      run_as(a.name, uniform_like, full_as(a, x, shape, 0, DType::float64), seed);
  return places_in(a, cumsum(shares, -1), minimum(to(draws * total, DType::int64), total - 1),
                   true);
}

// clang-format off
constexpr auto kSortingRows = std::to_array<Row>({
    {"x.sort(dim:integer=-1, descending:flag=False, stable:flag=False) -> indices", R"(
Sorts along a dim. The sort is stable, and NaN counts as the largest value.
dim: The dim to sort along.
descending: Whether the largest value comes first.
stable: It changes nothing, and is accepted because PyTorch has it.
Returns: A named tuple `(values, indices)` of the shape of `x`. The indices are of int64.
Communicates: Nothing, unless `dim` is sharded. Then each element moves once or twice, and
  no rank holds the whole tensor.
TypeError: `x` is complex.
>>> [part.tolist() for part in sm.sort([30, 10, 20])]
[[10, 20, 30], [1, 2, 0]])",
     copied,
     all_in_order, "(7); (4,3) 0 True; 3(2,9) 1 True True"},
    {"x.argsort(dim:integer=-1, descending:flag=False, stable:flag=False)", R"(
Returns the indices that sort a tensor along a dim, as `sort()` finds them.
Returns: A tensor of int64 in the shape of `x`.
Like: sort
>>> sm.argsort([30, 10, 20]).tolist()
[1, 2, 0])",
     copied,
     [](X x, A a) {
       const GradMode off(false);
       return all_in_order(x, a)[1];
     }, "3(9) 0 False True"},
    {"x.topk(k:integer, dim:integer=-1, largest:flag=True, sorted:flag=True) -> indices", R"(
Returns the largest or smallest values along a dim, in order. Equal ones keep their order.
k: How many values to return.
dim: The dim to search.
largest: Whether to return the largest values, or else the smallest.
sorted: It changes nothing, since the result is always sorted.
Returns: A named tuple `(values, indices)`, whose `dim` has the size `k`.
Communicates: If `dim` is sharded, the best `k` of each shard. For a large `k` it is as
  `sort()`.
ValueError: `k` is out of range for the size of `dim`.
TypeError: `x` is complex.
>>> [part.tolist() for part in sm.topk([30, 10, 20], 2)]
[[30, 20], [0, 2]])",
     copied,
     [](X x, A a) {
       return in_order(a, x, dim_of(x, a), a.flag("largest"), 0, checked_count(x, a, 0));
     }, "(2,5) 2; (6) 3 0 False"},
    {"x.kthvalue(k:integer, dim:integer=-1, keepdim:flag=False) -> indices", R"(
Returns the k-th smallest value along a dim, and its index.
k: The place in sorted order, counted from 1.
keepdim: Whether `dim` stays in the result, with size 1.
Returns: A named tuple `(values, indices)` without `dim`, unless `keepdim` is set.
Like: topk
>>> [part.item() for part in sm.kthvalue([30, 10, 20], 2)]
[20, 2])",
     copied, kth_smallest,
     "(2,4) 2"},
    {"x.median(dim:integer=None, keepdim:flag=False) -> any", R"(
Returns the median, or NaN if there is one. Of two middle values it takes the lower.
dim: The dim to search, or None for all elements.
Returns: A tensor with no dims. With a dim, a named tuple `(values, indices)`.
Communicates: If `dim` is sharded, up to what `sort()` moves.
ValueError: There are no elements.
Like: kthvalue
>>> sm.median([4, 1, 3, 2]).item()
2)",
     copied,
     lower_median, "(2,3); (4,2) 0"},
    {"searchsorted(sorted_sequence, values:operand, out_int32:flag=False, right:flag=False,"
     " side:left|right=None, sorter:ids=None)", R"(
Returns the places at which values would go into a sorted sequence to keep it sorted.
sorted_sequence: A vector in ascending order, or such rows in the last dim.
values: A tensor or a number. With several rows, it has their leading dims.
out_int32: Whether the result is of int32, and not int64.
right: Whether a value goes after the elements that equal it, and not before them.
side: 'left' or 'right', another way to give `right`.
sorter: Indices that sort the sequence, if that is not sorted itself.
Returns: A tensor of the shape of `values`.
Communicates: In a sharded sequence, a count for each value. Values that are sharded too
  fetch the elements that they probe.
ValueError: The shapes do not fit.
>>> sm.searchsorted([10, 20, 30], [20, 25]).tolist()
[1, 2])",
     promoted, search_sorted, "s(7) (2,3); s(2,4) (2,3) True True"},
    {"bucketize(x:operand, boundaries, out_int32:flag=False, right:flag=False)", R"(
Returns the bucket that each element falls into: `searchsorted(boundaries, x)`.
x: A tensor or a number.
boundaries: A vector in ascending order.
right: Whether an element that equals a boundary goes to the bucket after it.
Returns: A tensor of the shape of `x`.
ValueError: `boundaries` is not a vector.
Like: searchsorted
>>> sm.bucketize([5, 15, 99], [10, 20]).tolist()
[0, 1, 2])",
     promoted,
     [](X x, A a) {
       if (a.tensor(1).ndim() != 1) {
         fail<ValueError>(a.name, "boundaries of shape ", a.tensor(1).shape(), " are no vector");
       }
       return insertion_places(a.tensor(1), x, a, a.flag("right"));
     }, "(2,3) s(4)"},
    {"isin(elements:operand, test_elements:operand, assume_unique:flag=False, invert:flag=False)",
     R"(
Returns whether each element occurs among the test elements.
elements: A tensor or a number.
test_elements: A tensor in any shape, or a number.
assume_unique: It changes nothing, and is accepted because PyTorch has it.
invert: Whether to return the opposite.
Returns: A tensor of bool in the shape of `elements`.
Communicates: Sharded test elements are sorted and searched, as by `sort()` and
  `searchsorted()`.
>>> sm.isin([1, 2, 3], [3, 1]).tolist()
[True, False, True])",
     promoted, is_among, "9(2,4) 9(5)"},
    {"x.multinomial(num_samples:integer, replacement:flag=False, seed:number=None)", R"(
Draws classes at random, with probabilities in proportion to their weights. One seed gives the
same classes in every layout.
x: A vector of weights, or a matrix with a row of weights for each distribution.
num_samples: How many classes to draw from each row.
replacement: Whether a class may be drawn more than once.
seed: The seed. Without one it takes the next of a fixed sequence, as `rand()` does.
Returns: A tensor of int64 whose last dim has the size `num_samples`.
Communicates: With sharded classes, as `topk()`, or with replacement as `cumsum()` and
  `searchsorted()`.
ValueError: A weight is negative or not finite, a row is all 0, or there are too few
  classes.
>>> sm.multinomial([0.0, 1.0, 0.0], 3, replacement=True).tolist()
[1, 1, 1])",
     promoted, drawn_classes, "+(2,5) 3 False 7; +(5) 6 True 7"},
});
// clang-format on

[[maybe_unused]] const bool has_sorting = define_rows(kSortingRows);

}  // namespace
}  // namespace stridemesh::detail::derived
