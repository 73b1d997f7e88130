#pragma once

// Reads a DimRule, and fits it to the shapes of one call.

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include <stridemesh/kernels/registry.h>

namespace stridemesh {

/// The label of a dim of size 1 that is broadcast, or that a reduction leaves behind.
inline constexpr std::int64_t kNoLabel = -1;

namespace detail {

/// The number of a letter, or kNoLabel.
std::int64_t label_of(char letter);

/// A bit for each of the labels.
std::uint64_t label_bits(const Dims& labels);

/// The labels of a shape that broadcasts to `joint`, whose dims are labelled 0, 1, 2, ...
Dims broadcast_labels(const Dims& shape, const Dims& joint);

/// Widens `shape` so that `other` broadcasts to it. False if they do not broadcast together.
bool broadcast_with(Dims& shape, const Dims& other);

/// One tensor of a call. A list gives several for one term, and one that is left out gives none.
struct RuleOperand {
  std::size_t term;
  Access access;
  const Dims* shape;  ///< If null, it is worked out from the others.
};

struct RuleForm {
  bool broadcasts = false;   ///< The leading dims of inputs.
  bool accumulates = false;  ///< So an in-out argument may lack a label that is sharded.
};

/// The lists have an entry for each operand.
struct BoundRule {
  std::vector<Dims> labels;  ///< Numbers below 64.
  std::vector<Dims> shapes;
  std::vector<int> leading_dims;  ///< -1 for a term without "...".
  std::uint64_t unsharded = 0;    ///< A bit for each label that no rank may have only part of.
};

/// Refuses a rule that is malformed, or whose terms are not used as `accesses` says.
void check_rule(std::string_view op, const DimRule& rule, std::span<const Access> accesses);

/// Refuses shapes that do not fit the rule.
BoundRule bind_rule(std::string_view op, const DimRule& rule, std::span<const Access> accesses,
                    std::span<const RuleOperand> operands, RuleForm form);

}  // namespace detail
}  // namespace stridemesh
