#include <algorithm>
#include <cstdlib>
#include <functional>

#include <stridemesh/kernels/combine.h>
#include <stridemesh/kernels/cpu/compute/tasks.h>
#include <stridemesh/kernels/cpu/index_rows.h>
#include <stridemesh/kernels/cpu/simd.h>
#include <stridemesh/kernels/cpu/tiling.h>
#include <stridemesh/kernels/key_groups.h>

namespace stridemesh::detail::cpu {
namespace {

/// Shorter runs gain nothing from writing past the cache.
constexpr std::int64_t kShortestStreamedRun = 512;

/// One thread's part of the work. Threads that write the table share out the keys by value, so
/// that each row sees its updates in order.
struct Share {
  std::int64_t first_outer;
  std::int64_t end_outer;
  std::int64_t first_item;
  std::int64_t end_item;
  int lane = 0;
  int lanes = 1;

  bool takes(std::int64_t key) const { return lanes == 1 || key % lanes == lane; }
};

/// Calls `work` for consecutive parts of a share, until an interrupt comes.
void work_in_steps(const Share& share, std::int64_t steps, bool splits_items,
                   Interruption& interruption, const std::function<void(const Share&)>& work) {
  const bool by_outer = !splits_items || share.end_outer - share.first_outer >= steps;
  Share part = share;
  std::int64_t& first = by_outer ? part.first_outer : part.first_item;
  std::int64_t& end = by_outer ? part.end_outer : part.end_item;
  const std::int64_t last = end;
  const std::int64_t step = ceil_div(end - first, steps);
  for (; first < last; first = end) {
    end = std::min(first + step, last);
    work(part);
    if (end < last && interruption.is_due()) return;
  }
}

/// Unless it `splits_items`, `work` always gets all the items.
void for_each_share(const IndexPlan& plan, Written written,
                    const std::function<void(const Share&)>& work, bool splits_items = true) {
  constexpr std::int64_t kStepBytes = 32 << 20;
  const std::int64_t outer = plan.outer.count();
  int threads = threads_for(plan.bytes());
  const bool by_outer = outer >= threads;
  const bool shares_lines = plan.inner.count() * plan.run_bytes < 2 * kCacheLine;
  if (!by_outer && written == Written::table && shares_lines) threads = 1;
  const std::int64_t steps = plan.bytes() / threads / kStepBytes + 1;
  Interruption interruption;
  for_each_task(threads, threads, interruption, [&](std::int64_t t, int /*thread*/) {
    Share share{0, outer, 0, plan.count};
    if (by_outer) {
      share = {outer * t / threads, outer * (t + 1) / threads, 0, plan.count};
    } else if (written == Written::rows) {
      share = {0, outer, plan.count * t / threads, plan.count * (t + 1) / threads};
    } else {
      share = {0, outer, 0, plan.count, static_cast<int>(t), threads};
    }
    work_in_steps(share, steps, splits_items, interruption, work);
  });
}

/// Calls `visit(offsets)` for each run of a row.
template <class Visit>
void for_each_run(const IndexLoops& inner, IndexOffsets row, const Visit& visit) {
  const IndexLoop first = inner.empty() ? IndexLoop{} : inner.front();
  for (std::int64_t i = 0, count = inner.count(); i < count; i += first.size) {
    const IndexOffsets line = inner.at(i);
    IndexOffsets at{row.table + line.table, row.rows + line.rows};
    for (std::int64_t j = 0; j < first.size; ++j) {
      visit(at);
      at = {at.table + first.stride.table, at.rows + first.stride.rows};
    }
  }
}

/// The keys of a share under one outer index, where a row is one run and both sides have one
/// stride. It is passed by value, because a store of bytes could change whatever a reference names.
struct Line {
  std::byte* table;
  std::byte* rows;
  const std::int64_t* keys;
  std::int64_t count;
  std::int64_t key_stride;
  std::int64_t item_stride;
  /// Where the keys touch most of the table's line, the next is fetched in order, a step a key.
  const std::byte* next_line;
  std::int64_t next_step;
};

/// Stops at the first key that is negative, and returns how many it has been through.
template <class Visit>
[[gnu::noinline]] std::int64_t walk_line(const Line line, const Visit visit) {
  constexpr std::int64_t kKeysAhead = 16;
  std::int64_t i = 0;
  if (line.next_line != nullptr) {
    for (; i < line.count && line.keys[i] >= 0; ++i) {
      __builtin_prefetch(line.next_line + i * line.next_step);
      visit(line.table + line.keys[i] * line.key_stride, line.rows + i * line.item_stride);
    }
    return i;
  }
  for (; i < line.count && line.keys[i] >= 0; ++i) {
    const std::int64_t soon = line.keys[std::min(i + kKeysAhead, line.count - 1)];
    __builtin_prefetch(line.table + std::max<std::int64_t>(soon, 0) * line.key_stride);
    visit(line.table + line.keys[i] * line.key_stride, line.rows + i * line.item_stride);
  }
  return i;
}

/// Calls `visit(in_table, in_rows)` for each run, in the order of the keys. A get zeroes the rows
/// that have no key.
template <Written kWritten, class Visit>
void walk(const IndexPlan& plan, const Share& share, const Visit& visit) {
  const bool in_lines =
      plan.inner.empty() && plan.by_key.size() == 1 && plan.by_item.size() == 1 && share.lanes == 1;
  const std::int64_t key_stride = plan.by_key.at(1).table;
  const std::int64_t item_stride = plan.by_item.at(1).rows;
  const std::int64_t next_step = key_stride * plan.by_key.count() / plan.count;

  for (std::int64_t o = share.first_outer; o < share.end_outer; ++o) {
    std::byte* table = plan.table + plan.outer.at(o).table;
    std::byte* rows = plan.rows + plan.outer.at(o).rows;
    const bool sweeps = o + 1 < share.end_outer && std::abs(next_step) <= kCacheLine;
    const std::byte* next_line = sweeps ? plan.table + plan.outer.at(o + 1).table : nullptr;
    for (std::int64_t i = share.first_item; i < share.end_item;) {
      const std::int64_t key = plan.keys[i];
      if (key >= 0 && in_lines) {
        i += walk_line({table, rows + i * item_stride, plan.keys + i, share.end_item - i,
                        key_stride, item_stride, next_line, next_step},
                       visit);
        continue;
      }
      if (key >= 0 && share.takes(key)) {
        for_each_run(plan.inner, {plan.by_key.at(key).table, plan.by_item.at(i).rows},
                     [&](IndexOffsets at) { visit(table + at.table, rows + at.rows); });
      } else if (kWritten == Written::rows) {
        for_each_run(plan.inner, plan.by_item.at(i),
                     [&](IndexOffsets at) { std::memset(rows + at.rows, 0, plan.run_bytes); });
      }
      ++i;
    }
  }
}

template <Written kWritten, class Move>
void move_runs(const IndexPlan& plan, const Share& share, Move move) {
  walk<kWritten>(plan, share, [move](std::byte* table, std::byte* rows) {
    kWritten == Written::rows ? move(rows, table) : move(table, rows);
  });
}

template <std::size_t kBytes>
struct MoveFixed {
  void operator()(std::byte* to, const std::byte* from) const { std::memcpy(to, from, kBytes); }
};

template <Written kWritten>
void move_rows(const IndexPlan& plan) {
  const std::int64_t bytes = plan.run_bytes;
  const bool streams = bytes >= kShortestStreamedRun && plan.bytes() >= thresholds().stream;
  const auto stream = streams ? simd().stream : nullptr;
  for_each_share(plan, kWritten, [&](const Share& share) {
    if (bytes == 1) return move_runs<kWritten>(plan, share, MoveFixed<1>());
    if (bytes == 2) return move_runs<kWritten>(plan, share, MoveFixed<2>());
    if (bytes == 4) return move_runs<kWritten>(plan, share, MoveFixed<4>());
    if (bytes == 8) return move_runs<kWritten>(plan, share, MoveFixed<8>());
    Lookahead none;
    move_runs<kWritten>(plan, share, [&none, stream, bytes](std::byte* to, const std::byte* from) {
      stream != nullptr ? stream(to, from, bytes, none) : void(std::memcpy(to, from, bytes));
    });
    if (streams) simd().end_streaming();
  });
}

template <class T>
void add_in_order(const IndexPlan& plan) {
  const auto add = [bytes = plan.run_bytes](std::byte* __restrict sum, const std::byte* term) {
    for (std::int64_t at = 0; at < bytes; at += sizeof(T)) {
      store(sum + at, combine<ReduceOp::sum>(load<T>(sum + at), load<T>(term + at)));
    }
  };
  for_each_share(plan, Written::table,
                 [&](const Share& share) { walk<Written::table>(plan, share, add); });
}

/// Sums runs of a narrow float in float32, and rounds once.
class NarrowAdder {
 public:
  NarrowAdder(const IndexPlan& plan, DType dtype)
      : plan_(plan), element_(element_size(dtype)), steps_(simd().narrow_sums(dtype)) {}

  void add(IndexOffsets run, std::span<const std::int64_t> terms) const {
    constexpr std::int64_t kBlock = 4096;
    std::array<float, kBlock> buffer;
    auto* sums = reinterpret_cast<std::byte*>(buffer.data());
    for (std::int64_t at = 0; at < plan_.run_bytes; at += kBlock * element_) {
      const std::int64_t count = std::min(kBlock, (plan_.run_bytes - at) / element_);
      std::byte* target = plan_.table + run.table + at;
      const auto term = [&](std::int64_t item) {
        return plan_.rows + plan_.by_item.at(item).rows + run.rows + at;
      };
      if (terms.size() == 1) {
        steps_.only({target, target, term(terms.front())}, count);
        continue;
      }
      steps_.first({sums, target, term(terms.front())}, count);
      for (const std::int64_t item : terms.subspan(1, terms.size() - 2)) {
        steps_.middle({sums, sums, term(item)}, count);
      }
      steps_.last({target, sums, term(terms.back())}, count);
    }
  }

 private:
  const IndexPlan& plan_;
  std::int64_t element_;
  NarrowSums steps_;
};

void add_narrow_floats(const IndexPlan& plan, DType dtype) {
  const std::vector<std::int64_t> sorted = sort_keys(std::span(plan.keys, plan.count));
  const NarrowAdder adder(plan, dtype);
  for_each_share(
      plan, Written::table,
      [&](const Share& share) {
        for (std::int64_t o = share.first_outer; o < share.end_outer; ++o) {
          const IndexOffsets outer = plan.outer.at(o);
          for (auto first = sorted.begin(), end = first; first != sorted.end(); first = end) {
            const std::int64_t key = plan.keys[*first];
            while (end != sorted.end() && plan.keys[*end] == key) ++end;
            if (!share.takes(key)) continue;
            for_each_run(plan.inner, {outer.table + plan.by_key.at(key).table, outer.rows},
                         [&](IndexOffsets run) { adder.add(run, std::span(first, end)); });
          }
        }
      },
      false);
}

}  // namespace

void get_rows(const IndexPlan& plan) { move_rows<Written::rows>(plan); }
void put_rows(const IndexPlan& plan) { move_rows<Written::table>(plan); }

// A complex sum is two real ones, and integers of either sign wrap alike.
void add_rows(const IndexPlan& plan, DType dtype) {
  if (accumulator_of(dtype) != dtype) return add_narrow_floats(plan, dtype);
  if (dtype == DType::float32 || dtype == DType::complex64) return add_in_order<float>(plan);
  if (dtype == DType::float64 || dtype == DType::complex128) return add_in_order<double>(plan);
  if (dtype == DType::bool_) return add_in_order<Bool>(plan);
  if (element_size(dtype) == 1) return add_in_order<std::uint8_t>(plan);
  if (element_size(dtype) == 2) return add_in_order<std::uint16_t>(plan);
  if (element_size(dtype) == 4) return add_in_order<std::uint32_t>(plan);
  add_in_order<std::uint64_t>(plan);
}

}  // namespace stridemesh::detail::cpu
