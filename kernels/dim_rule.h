#pragma once

// Reads a kernel's DimRule, and fits it to the shapes of one call.

#include <cstdint>
#include <span>
#include <vector>

#include <stridemesh/kernels/registry.h>

namespace stridemesh::detail {

/// The label of a dim of size 1 that is broadcast, or that a reduction leaves behind.
inline constexpr std::int64_t kNoLabel = -1;

/// A bit for each of the labels.
std::uint64_t label_bits(const Dims& labels);

/// Both lists have an entry for each of the kernel's arguments.
struct BoundRule {
  std::vector<Dims> labels;  ///< Numbers below 64.
  std::vector<Dims> shapes;
  std::uint64_t whole = 0;  ///< A bit for each label that no rank may have only part of.
};

/// Refuses a rule that is malformed or does not fit the kernel's arguments.
void check_rule(const Kernel& kernel);

/// A null shape is worked out from the others. Refuses shapes that do not fit the rule.
BoundRule bind_rule(const Kernel& kernel, std::span<const Dims* const> shapes);

}  // namespace stridemesh::detail
