// What indexing takes beside its operands and its result, at sizes that need many batches and
// rounds.

#include <atomic>
#include <cstdlib>
#include <new>

#include <malloc.h>

#include <stridemesh/dense/allocator.h>

#include "dist/fixtures.h"

// Lists of ids are no tensors, so all that a thread takes from `new` is counted too. A sanitizer
// keeps its own `new`, and the counts then stay 0.
namespace {

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define STRIDEMESH_COUNTS_NEW 0
#else
#define STRIDEMESH_COUNTS_NEW 1
#endif

thread_local std::int64_t heap_live = 0;
thread_local std::int64_t heap_peak = 0;

}  // namespace

#if STRIDEMESH_COUNTS_NEW
[[gnu::noinline]] void* operator new(std::size_t size) {
  void* block = std::malloc(size);
  if (block == nullptr) throw std::bad_alloc();
  heap_live += static_cast<std::int64_t>(malloc_usable_size(block));
  heap_peak = std::max(heap_peak, heap_live);
  return block;
}

[[gnu::noinline]] void operator delete(void* block) noexcept {
  heap_live -= static_cast<std::int64_t>(malloc_usable_size(block));
  std::free(block);
}

[[gnu::noinline]] void operator delete(void* block, std::size_t /*size*/) noexcept {
  operator delete(block);
}
#endif

namespace stridemesh::test {
namespace {

/// While it lives, it counts the bytes of each thread's host tensors, and so of each rank's.
class CountingAllocator {
 public:
  CountingAllocator() : before_(set_allocator(DeviceType::cpu, allocate)) {}
  ~CountingAllocator() { set_allocator(DeviceType::cpu, before_); }
  CountingAllocator(const CountingAllocator&) = delete;
  CountingAllocator& operator=(const CountingAllocator&) = delete;

  /// The most that `work` takes at once.
  static std::int64_t peak_of(const std::function<void()>& work) {
    const std::int64_t before = counts()->peak = counts()->live;
    work();
    return counts()->peak - before;
  }

 private:
  struct Counts {
    std::atomic<std::int64_t> live = 0;
    std::int64_t peak = 0;
  };

  static const std::shared_ptr<Counts>& counts() {
    thread_local const auto own = std::make_shared<Counts>();
    return own;
  }

  static std::shared_ptr<void> allocate(Device /*device*/, std::size_t size) {
    const auto bytes = static_cast<std::int64_t>(size);
    counts()->peak = std::max(counts()->peak, counts()->live += bytes);
    return {operator new(size), [bytes, own = counts()](void* block) {
              own->live -= bytes;
              operator delete(block);
            }};
  }

  Allocator before_;
};

const auto peak_of = CountingAllocator::peak_of;
constexpr std::int64_t kRows = 600;
constexpr std::int64_t kColumns = 500;
constexpr std::int64_t kElements = kRows * kColumns;
/// One batch of keys. All the keys of the mask below are six times as much.
constexpr std::int64_t kBatchBytes = 340 << 10;

/// Mostly true, with a gap of many tiles.
bool is_picked(std::int64_t i) {
  return (i < 100000 || i > 120000) && i * i % 11 != 3 && i % 97 != 0;
}

struct Masked {
  Masked() {
    for (std::int64_t i = 0; i < kElements; ++i) {
      flags.push_back(is_picked(i) ? 1 : 0);
      if (is_picked(i)) picked.push_back(i);
      filled.push_back(is_picked(i) ? -1 : i);
      restored.push_back(is_picked(i) ? i - 1 : i);
    }
  }
  DenseTensor mask() const { return to(from_vector(flags, {kRows, kColumns}), DType::bool_); }

  Ints flags;
  Ints picked;    // x[mask], where x counts from 0.
  Ints filled;    // After x[mask] = -1.
  Ints restored;  // And then x[mask] += picked.
};

Ints flat(const DenseTensor& x) { return to_vector<std::int64_t>(x); }
Ints flat(const DistTensor& x) { return values_of(x); }

template <class T>
void check_mask(const Masked& wanted, const T& x, const T& mask, std::int64_t most) {
  std::optional<T> picked;
  const std::int64_t reading = peak_of([&] { picked = index_get(x, {mask}); });
  if constexpr (std::same_as<T, DenseTensor>) {
    EXPECT_LE(reading, picked->nbytes() + most);
  } else {
    EXPECT_LE(reading, picked->local().nbytes() + most);
  }
  EXPECT_TRUE(flat(*picked) == wanted.picked);
  EXPECT_LE(peak_of([&] { index_put_(x, {mask}, -1); }), most);
  EXPECT_TRUE(flat(x) == wanted.filled);
  EXPECT_LE(peak_of([&] { index_put_(x, {mask}, *picked, true); }), most);
  EXPECT_TRUE(flat(x) == wanted.restored);
}

TEST(IndexingMemory, ADenseMaskTakesOneBatchOfKeys) {
  const CountingAllocator counting_allocator;
  const Masked wanted;
  check_mask(wanted, counting({kRows, kColumns}, DType::int32), wanted.mask(), kBatchBytes);

  Ints indices;
  for (const std::int64_t i : wanted.picked)
    indices.insert(indices.end(), {i / kColumns, i % kColumns});
  EXPECT_TRUE(flat(nonzero(wanted.mask())) == indices);
}

TEST(IndexingMemory, AShardedMaskTakesAboutItself) {
  const CountingAllocator counting_allocator;
  const Masked wanted;
  const auto check = [&](const ProcessMesh& mesh) {
    const std::vector<Placements> layouts{{Shard(0)}, {Shard(1)}, {Replicate()}};
    for (const auto& [of_x, of_mask] : {std::pair{0, 0}, {1, 1}, {0, 2}, {2, 0}}) {
      SCOPED_TRACE(detail::concat(of_x, " and ", of_mask));
      check_mask(wanted, distribute(counting({kRows, kColumns}, DType::int32), mesh, layouts[of_x]),
                 distribute(wanted.mask(), mesh, layouts[of_mask]), kElements + kBatchBytes);
    }
  };
  on_mesh({2}, check, {.context = {.staging_bytes = 1 << 20}});
}

TEST(IndexingMemory, AMaskOverLeadingDimsRepeatsOneRowInPlace) {
  const CountingAllocator counting_allocator;
  on_mesh({2}, [](const ProcessMesh& mesh) {
    for (const int dim : {0, 1}) {
      const DistTensor x = zeros({kRows, kColumns}, mesh, {Shard(dim)}, DType::int32);
      const DistTensor mask = to(arange(kRows, mesh, {Shard(0)}), DType::bool_);
      const DenseTensor row = counting({kColumns}, DType::int16);
      EXPECT_LE(peak_of([&] { index_put_(x, {mask}, row); }), 16 * (kRows + kColumns));
      Ints wanted(kElements);
      for (std::int64_t i = kColumns; i < kElements; ++i) wanted[i] = i % kColumns;
      EXPECT_TRUE(flat(x) == wanted);
    }
  });
}

TEST(IndexingMemory, LaterBatchesSeeTheOperandsAsTheyWere) {
  constexpr std::int64_t kSize = 100000;
  Ints reversed;
  for (std::int64_t i = kSize; i-- > 0;) reversed.push_back(i);
  const auto check = [&](const auto& x, const auto& all) {
    index_put_(x, {all}, flip(x, {0}));
    EXPECT_TRUE(flat(x) == reversed);
    // Each batch clears the first flag of the next.
    index_put_(all[Slice(1, {})], {all[Slice({}, -1)]}, false);
    Ints first_alone(kSize);
    first_alone[0] = 1;
    EXPECT_TRUE(flat(all) == first_alone);
  };
  check(counting({kSize}), full({kSize}, true, DType::bool_));
  on_mesh({2}, [&](const ProcessMesh& mesh) {
    for (const Placements& layout : {Placements{Shard(0)}, Placements{Replicate()}}) {
      check(distribute(counting({kSize}), mesh, layout),
            full({kSize}, true, mesh, layout, DType::bool_));
    }
  });
}

TEST(IndexingMemory, ARefusalInALaterBatchChangesNothing) {
  const auto check = [](const ProcessMesh& mesh) {
    const DistTensor x = zeros({8}, mesh, {Shard(0)}, DType::int64);
    const DistTensor mask = full({8}, true, mesh, {Shard(0, {5, 3})}, DType::bool_);
    const DistTensor values = full({8}, 1, mesh, {Shard(0, {5, 3})}, DType::int64);
    {
      const NoCommunication local = no_communication(mesh.context());
      EXPECT_REFUSED(ValueError, "no_communication()", index_put_(x, {mask}, values));
    }
    EXPECT_EQ(flat(x), Ints(8));
  };
  on_mesh({2}, check, {.context = {.staging_bytes = 64}});
}

/// The bits of a table after a read, a put and sums, and the most memory that any of those took.
std::pair<Ints, std::int64_t> run_ids(const ProcessMesh& mesh, const Placements& layout,
                                      DType dtype) {
  constexpr std::int64_t kCount = 600;
  const DistTensor table = randn({400, 128}, 1, mesh, layout, dtype);
  const DistTensor terms = randn({kCount, 128}, 2, mesh, {Shard(0)}, dtype);
  // Most ids are one rank's, and many repeat.
  const DistTensor ids =
      distribute(from_vector(Random(3).values(kCount, 0, 150)), mesh, {Shard(0)});
  Ints bits;
  const auto note = [&](const DistTensor& x) {
    const Ints own = flat(view(gather(x), DType::int16));
    bits.insert(bits.end(), own.begin(), own.end());
  };

  std::optional<DistTensor> rows;
  std::int64_t most = peak_of([&] { rows = embedding(table, ids); });
  most -= rows->local().nbytes();
  note(*rows);
  for (const bool accumulate : {true, false}) {
    most = std::max(most, peak_of([&] { index_put_(table, {ids}, terms, accumulate); }));
    note(table);
  }
  note(embedding_sparse_grad(table, terms, ids).values());
  most = std::max(most, peak_of([&] { index_put_(table, {ids}, 0); }));
  note(table);
  return {bits, most};
}

TEST(IndexingMemory, RowsKeepToTheStagingLimitAndItChangesNoBit) {
  const CountingAllocator counting_allocator;
  constexpr std::int64_t kLimit = 48 << 10;
  constexpr std::int64_t kListsOfIds = 8 << 10;
  const std::vector<std::pair<DType, Placements>> tables{{DType::float32, {Shard(0)}},
                                                         {DType::bfloat16, {Shard(1)}},
                                                         {DType::bfloat16, {Replicate()}}};
  for (const auto& table : tables) {
    std::array<Ints, 3> unlimited;
    on_mesh({3}, [&](const ProcessMesh& mesh) {
      unlimited[mesh.position()] = run_ids(mesh, table.second, table.first).first;
    });
    const auto check = [&](const ProcessMesh& mesh) {
      const auto [bits, most] = run_ids(mesh, table.second, table.first);
      EXPECT_TRUE(bits == unlimited[mesh.position()]);
      EXPECT_LE(most, kLimit + kListsOfIds);
      EXPECT_LE(mesh.context().stats().peak_staging_bytes, kLimit);
    };
    on_mesh({3}, check, {.context = {.staging_bytes = kLimit}});
  }
}

/// The most that `work` takes at once, in tensors and in anything else. A stream's thread frees
/// what its launches took, which a count for each thread cannot follow, so a GPU gives 0.
std::int64_t heap_peak_of(const DistTensor& operand, const std::function<void()>& work) {
  const std::int64_t before = heap_peak = heap_live;
  work();
  return operand.local().device().type == DeviceType::cuda ? 0 : heap_peak - before;
}

/// Reads, adds to and overwrites a table with one number in each row. Each op may take the staging
/// limit and three times the bytes of a rank's ids.
void check_many_ids(const ProcessMesh& mesh, const Placements& layout, const Ints& all_ids) {
  const std::int64_t count = std::ssize(all_ids);
  const DistTensor ids = distribute(from_vector(all_ids), mesh, {Shard(0)});
  const DistTensor terms = arange(count, mesh, {Shard(0)});
  const DistTensor table = arange(count, mesh, layout);
  const std::int64_t most = mesh.context().options().staging_bytes + 3 * ids.local().nbytes();

  std::optional<DistTensor> rows;
  const std::int64_t reading = heap_peak_of(ids, [&] { rows = embedding(table, ids); });
  EXPECT_LE(reading - rows->local().nbytes(), most);
  if (ids.local().device().is_cpu()) {  // A device's tensors do not come from `new`.
    EXPECT_GE(reading, STRIDEMESH_COUNTS_NEW * 2 * ids.local().nbytes());
  }
  EXPECT_TRUE(flat(*rows) == all_ids);

  Ints wanted = iota(count);
  EXPECT_LE(heap_peak_of(ids, [&] { index_add_(table, 0, ids, terms); }), most);
  for (std::int64_t i = 0; i < count; ++i) wanted[all_ids[i]] += i;
  EXPECT_TRUE(flat(table) == wanted);

  EXPECT_LE(heap_peak_of(ids, [&] { index_put_(table, {ids}, terms); }), most);
  for (std::int64_t i = 0; i < count; ++i) wanted[all_ids[i]] = i;
  EXPECT_TRUE(flat(table) == wanted);

  fill_(ids[-1], count);
  EXPECT_REFUSED(IndexError, "out of range", index_put_(table, {ids}, -1));
  EXPECT_TRUE(flat(table) == wanted);
}

TEST(IndexingMemory, ListsOfIdsKeepToTheStagingLimit) {
  const CountingAllocator counting_allocator;
  constexpr int kCount = 150000;
  const Ints scattered = Random(1).values(kCount, 0, kCount - 1);
  const Ints for_one_rank = Random(2).values(kCount, 0, kCount / 3 - 1);
  Ints padded = scattered;
  for (std::int64_t& id : padded) id = id % 10 == 0 ? id : 7;
  const auto check = [&](const ProcessMesh& mesh) {
    for (const Ints& ids : {scattered, for_one_rank, padded}) check_many_ids(mesh, {Shard(0)}, ids);
    check_many_ids(mesh, {Replicate()}, scattered);
  };
  on_mesh({3}, check, {.context = {.staging_bytes = 512 << 10}});
}

}  // namespace
}  // namespace stridemesh::test
