#pragma once

#include <cstdint>

namespace stridemesh::detail {

enum class Collective : std::uint8_t { all_gather, reduce_scatter, all_reduce, broadcast };

}  // namespace stridemesh::detail
