#pragma once

// Adds up the gradients that reach one result of a node.

#include <optional>
#include <vector>

#include <stridemesh/transform/autograd/graph.h>
#include <stridemesh/transform/tensor_type.h>

namespace stridemesh::detail {

struct GradientTerm {
  AnyTensor value;
  bool is_new;  ///< Nothing else refers to its storage.
};

/// A tensor of its own, with x's shape, dtype and memory layout.
AnyTensor own_gradient(std::string_view op, const AnyTensor& x, const GradientTerm& term,
                       Device device, GradLayout layout);

/// target += rows.
void add_sparse(std::string_view op, const AnyTensor& target,
                const SelectedRowsOf<AnyTensor>& rows);

class GradientSum {
 public:
  /// `root` is the metadata of the result, if there is one.
  GradientSum(std::string_view op, const std::optional<AnyTensor>& root)
      : op_(op), root_(root ? &*root : nullptr) {}

  bool is_empty() const { return !unmoved_ && !moved_ && !shadow_ && sparse_.empty(); }

  void add(const GradEdge& edge, GradientTerm term);
  void add(const GradEdge& edge, const SelectedRowsOf<AnyTensor>& rows);
  void add_rows(const SelectedRowsOf<AnyTensor>& rows) { sparse_.push_back(rows); }

  /// The sum, in the result's layout or else in any. Call it once, if it is not empty.
  GradientTerm total(bool in_any_layout);
  /// total() as a tensor of its own, or as rows if all terms were.
  GradientValue total_to_keep();

  /// Takes the gradient of one view out, and leaves that of the other elements to `former`.
  GradientTerm take(const AnyTensor& view, GradientSum* former);

 private:
  GradientTerm moved(const GradientTerm& term) const;
  AnyTensor shadow_of(const AnyTensor& view);
  void add_to_shadow(const AnyTensor& view, AnyTensor value);
  std::optional<GradientTerm> without_shadow(bool in_any_layout);

  std::string_view op_;
  const AnyTensor* root_;
  /// Terms that lie alike are added where they lie, so partial values are reduced only once.
  std::optional<GradientTerm> unmoved_;
  std::optional<GradientTerm> moved_;
  std::optional<Shadow> shadow_;
  std::vector<SelectedRowsOf<AnyTensor>> sparse_;
};

}  // namespace stridemesh::detail
