#include "random_index.h"

#include <algorithm>

#include <stridemesh/dense/error.h>

namespace stridemesh::test {
namespace {

/// A mask with `count` true elements.
Entry random_mask(Random& random, const Ints& shape, std::int64_t count) {
  Entry mask{Entry::kMask, shape, random.permutation(static_cast<int>(product(shape)))};
  for (std::int64_t& value : mask.values) value = value < count ? 1 : 0;
  return mask;
}

Entry random_slice(Random& random, std::int64_t size) {
  if (size == 0 || random.one_in(2)) return {Entry::kSlice, {}, {0, size, 1}};
  const std::int64_t start = random.between(0, size - 1);
  const std::int64_t step = random.between(1, 2);
  if (random.one_in(2)) return {Entry::kSlice, {}, {start, start / step + 1, -step}};
  return {Entry::kSlice, {}, {start, (size - 1 - start) / step + 1, step}};
}

struct AxisIds {
  int axis;  // -1 for a 0-d mask.
  Ints shape;
  Ints values;
};

/// A mask is one list of ids for each of its dims.
void append_mask(std::vector<AxisIds>& ids, const Entry& mask, int axis) {
  std::vector<Ints> found;
  std::size_t i = 0;
  for_each_index(mask.shape, [&](const Ints& index) {
    if (mask.values[i++] != 0) found.push_back(index);
  });
  if (mask.shape.empty()) ids.push_back({-1, {std::ssize(found)}, {}});
  for (int d = 0; d < std::ssize(mask.shape); ++d) {
    ids.push_back({axis + d, {std::ssize(found)}, {}});
    for (const Ints& index : found) ids.back().values.push_back(index[d]);
  }
}

std::int64_t broadcast_position(const Ints& shape, const Ints& index) {
  std::int64_t position = 0;
  for (std::size_t d = 0; d < shape.size(); ++d) {
    position = position * shape[d] + (shape[d] == 1 ? 0 : index[index.size() - shape.size() + d]);
  }
  return position;
}

}  // namespace

Ints broadcastable_to(Random& random, Ints shape) {
  if (random.one_in(2)) return shape;
  shape.erase(shape.begin(), shape.begin() + random.between(0, std::ssize(shape)) / 2);
  for (std::int64_t& size : shape) size = random.one_in(3) ? 1 : size;
  return shape;
}

Picked broadcast(const Ints& from, const Ints& to) {
  const std::string text = detail::concat(".expand((", detail::join(to, ","), "))");
  return command::apply_view_chain(positions_in(from), command::parse_view_chain(text));
}

std::vector<Entry> random_index(Random& random, const Ints& shape) {
  Ints items = random.values(random.between(1, 2), 1, 5);
  if (random.one_in(20)) items.back() = 0;
  const int ndim = static_cast<int>(shape.size());
  std::vector<Entry> entries;
  int ellipsis = -1;
  for (int axis = 0; axis < ndim;) {
    const int choice = random.between(0, 15);
    const std::int64_t size = shape[axis];
    const Ints covered(&shape[axis], &shape[axis] + random.between(1, ndim - axis));
    if (choice == 0 && entries.size() < 3) {
      entries.push_back(random.one_in(2) ? Entry{Entry::kNewAxis} : random_mask(random, {}, 1));
    } else if (choice == 1 && ellipsis < 0) {
      ellipsis = static_cast<int>(entries.size());
      entries.push_back({Entry::kEllipsis, {}, {random.between(0, ndim - axis)}});
      axis += static_cast<int>(entries.back().values[0]);
    } else if (choice < 6 || size == 0) {
      entries.push_back(random_slice(random, shape[axis++]));
    } else if (choice < 8) {
      entries.push_back({Entry::kInteger, {}, {random.between(-size, size - 1)}});
      ++axis;
    } else if (choice < 11 && product(covered) >= items.back()) {
      entries.push_back(random_mask(random, covered, items.back()));
      axis += static_cast<int>(covered.size());
    } else {
      const Ints own = random.one_in(12) ? Ints() : broadcastable_to(random, items);
      const auto high = static_cast<int>(size - 1);
      entries.push_back(
          {Entry::kIds, own, random.values(product(own), random.one_in(2) ? 0 : -1 - high, high)});
      ++axis;
    }
  }
  if (ellipsis < 0 && !entries.empty() && random.one_in(4)) entries.pop_back();
  return entries;
}

Picked picked_by(const Picked& x, const std::vector<Entry>& entries) {
  struct Kept {
    int axis;  // -1 for a new one.
    std::int64_t start, length, step;
  };
  std::vector<Kept> kept;
  std::vector<AxisIds> ids;
  Ints advanced;
  std::size_t place = 0;
  int axis = 0;
  const auto keep_dims = [&](std::int64_t count) {
    for (; count > 0; --count, ++axis) kept.push_back({axis, 0, x.shape[axis], 1});
  };
  for (const Entry& entry : entries) {
    const Ints& v = entry.values;
    if (entry.kind == Entry::kSlice) {
      kept.push_back({axis++, v[0], v[1], v[2]});
    } else if (entry.kind == Entry::kNewAxis) {
      kept.push_back({-1, 0, 1, 0});
    } else if (entry.kind == Entry::kEllipsis) {
      keep_dims(v[0]);
    } else {
      advanced.push_back(&entry - entries.data());
      place = kept.size();
      entry.kind == Entry::kMask ? append_mask(ids, entry, axis)
                                 : ids.push_back({axis, entry.shape, v});
      axis += entry.kind == Entry::kMask ? static_cast<int>(entry.shape.size()) : 1;
    }
  }
  keep_dims(std::ssize(x.shape) - axis);
  if (!advanced.empty() && advanced.back() - advanced.front() >= std::ssize(advanced)) place = 0;

  Ints items;
  for (const AxisIds& along : ids) {
    while (items.size() < along.shape.size()) items.insert(items.begin(), 1);
    for (std::size_t d = 1; d <= along.shape.size(); ++d) {
      if (along.shape.end()[-d] != 1) items.end()[-d] = along.shape.end()[-d];
    }
  }
  Ints shape;
  for (const Kept& dim : kept) shape.push_back(dim.length);
  shape.insert(shape.begin() + place, items.begin(), items.end());

  return x.remap(shape, [&](Ints index) {
    const Ints item(index.begin() + place, index.begin() + place + items.size());
    index.erase(index.begin() + place, index.begin() + place + items.size());
    Ints source(x.shape.size());
    for (std::size_t d = 0; d < kept.size(); ++d) {
      if (kept[d].axis >= 0) source[kept[d].axis] = kept[d].start + index[d] * kept[d].step;
    }
    for (const AxisIds& along : ids) {
      if (along.axis < 0) continue;
      const std::int64_t id = along.values[broadcast_position(along.shape, item)];
      source[along.axis] = id < 0 ? id + x.shape[along.axis] : id;
    }
    return source;
  });
}

std::string to_string(const Entry& entry) {
  constexpr std::array kNames{"integer", "slice", "None", "...", "ids", "mask"};
  return detail::concat(kNames[entry.kind], "<", detail::join(entry.shape, "x"), ">(",
                        detail::join(entry.values, ","), ")");
}

}  // namespace stridemesh::test
