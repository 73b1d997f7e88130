#pragma once

// Layouts whose dim 0 has as many rows on each rank as the data gave it.

#include <string_view>

#include <stridemesh/dist/layout/dist_attr.h>

namespace stridemesh::detail {

/// `layout` if at most one Split shards dim 0, into intervals. Otherwise its balanced form.
Distribution in_intervals(const Distribution& layout);

/// A layout in intervals, in which each rank's rows are replaced by its `count` others. All ranks
/// of the context call it.
Distribution with_counted_rows(std::string_view op, Distribution layout, std::int64_t count);

/// The layout of one number for each row.
Distribution along_dim0(const Distribution& layout);

}  // namespace stridemesh::detail
